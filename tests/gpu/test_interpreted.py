import os
import re
import subprocess
import sys

import pytest

from harness.gpu.target import ROOT


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_the_shared_kernel_tests_and_the_device_tests_pass_under_the_interpreter():
    folders = ["tests/kernels/shared", "tests/gpu/on_device"]
    tracing = "tests/kernels/shared/test_torch_library.py"  # It is the same for every back end.
    options = "-p", "harness.gpu.interpreter", "-v", f"--ignore={tracing}"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *folders],
        cwd=ROOT,
        env={**os.environ, "EMBANK_TEST_BACKEND": "interpreter"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr
    files = {str(path.relative_to(ROOT)) for f in folders for path in (ROOT / f).glob("test_*.py")}
    passed = re.findall(r"^(tests/\S+?)::.* PASSED", done.stdout, re.MULTILINE)
    assert set(passed) == files - {tracing}
