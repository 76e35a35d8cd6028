from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

MAPPING = np.array([0, 2, 1, 1, 0, 2, 2, 0] * 4)
WEIGHTS = np.linspace(0.1, 1, 32)


def saved(**tensors):
    Path("model").mkdir(exist_ok=True)
    Path("model/tokenizer.json").write_text("{}")
    save_file(tensors, "model/model.safetensors")
    return "model"


def test_each_token_gets_the_vector_that_model2vec_gives_it(importer, vectors):
    rows, tokens = vectors[:3].astype(np.float16), [f"token{n}" for n in range(32)]
    importer.one(saved(embeddings=rows, mapping=MAPPING)).assert_holds(rows[MAPPING])
    weighted = importer.one(saved(embeddings=vectors[:32], weights=WEIGHTS))
    weighted.assert_holds(vectors[:32] * WEIGHTS[:, None])
    Path("vocab.txt").write_text("\n".join(tokens))
    both = importer.one(
        saved(embeddings=rows, mapping=MAPPING, weights=WEIGHTS), "--keys", "vocab.txt"
    )
    both.assert_holds(rows[MAPPING] * WEIGHTS[:, None], tokens)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"mapping": np.array([0, 3])}, "gives token 1 the row 3"),
        ({"mapping": np.array([0, -1])}, "gives token 1 the row -1"),
        ({"mapping": np.zeros(4)}, "not a list of rows"),
        ({"mapping": MAPPING, "weights": WEIGHTS[:3]}, "but there are 32 tokens"),
    ],
)
def test_tensors_that_do_not_fit_together_are_named(importer, vectors, tensors, cause):
    assert cause in importer.refuses(saved(embeddings=vectors[:3], **tensors))
