"""Where these tests run: under Triton's interpreter, or with EMBANK_TEST_BACKEND=cuda on a GPU."""

import os
from pathlib import Path

BACKEND = os.environ.get("EMBANK_TEST_BACKEND")
ON_GPU = BACKEND == "cuda"
ROOT = Path(__file__).parents[2]
