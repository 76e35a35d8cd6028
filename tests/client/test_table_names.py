import pytest

from embank.names.table_names import table_names

NAMES = {
    "items.weight": "items.weight",
    "weight": "weight",
    "sparse.embedding_bags.movies.weight": "movies",
    "embeddings.word.weight": "word",
    "text.embeddings.position.weight": "text.embeddings.position.weight",
    "vision.embeddings.position.weight": "vision.embeddings.position.weight",
}


@pytest.mark.parametrize("wrapper", ["", "module.", "_orig_mod.", "_orig_mod.module."])
def test_wrappers_change_no_name(wrapper):
    around_model = [wrapper + key for key in NAMES]
    around_layers = [key.removesuffix("weight") + f"{wrapper}weight" for key in NAMES]
    for keys in around_model, around_layers:
        assert list(table_names(keys).values()) == list(NAMES.values())


def test_no_two_keys_share_a_name():
    keys = ["items.weight", "module.items.weight", "module", "a.embeddings.module.weight"]
    assert list(table_names(keys).values()) == [*keys[:3], "a.embeddings.weight"]
