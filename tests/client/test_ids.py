import re
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch

from embank import Feature, InvalidRequest, NotFound, hash_id
from embank.inputs.ids import as_ids
from tests.client.tables import ROWS

EDGES = [0, 5, 2**53 + 1, 2**63 - 1, 2**63, 2**63 + 1, 2**64 - 1]
SIGNED = [0, 5, 2**53 + 1, 2**63 - 1, -(2**63), -(2**63) + 1, -1]


@pytest.mark.parametrize(
    "ids",
    [
        EDGES,
        tuple(SIGNED),
        [np.uint64(each) if each % 2 else each for each in EDGES],
        np.array(EDGES, np.uint64),
        np.array(EDGES, ">u8"),
        np.array(EDGES, object),
        np.repeat(np.array(SIGNED), 2)[::2],
        torch.tensor(SIGNED),
        torch.tensor(EDGES, dtype=torch.uint64),
        list(torch.tensor(SIGNED)),
    ],
)
def test_no_id_loses_a_bit(ids):
    converted = as_ids(ids)
    assert (converted.dtype, converted.flags.c_contiguous) == (np.int64, True)
    assert converted.tolist() == SIGNED
    assert converted.flags.writeable


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint32])
def test_narrow_ids_keep_their_value(dtype):
    limits = [np.iinfo(dtype).min, np.iinfo(dtype).max]
    assert as_ids(np.array(limits, dtype)).tolist() == limits


@pytest.mark.parametrize("dtype", [None, object, "U", np.dtypes.StringDType()])
def test_strings_are_hashed_even_if_they_look_like_numbers(dtype):
    texts = ["7", "", "Amélie"]
    ids = texts if dtype is None else np.array(texts, dtype)
    assert as_ids(ids).tolist() == [hash_id(text) for text in texts]
    assert as_ids([text.encode() for text in texts]).tolist() == as_ids(ids).tolist()


@pytest.mark.parametrize("ids", [[], np.array([]), torch.tensor([]), range(0)])
def test_an_empty_list_has_no_floats(ids):
    assert (as_ids(ids).dtype, as_ids(ids).shape) == (np.int64, (0,))


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        ([1, 2.0], "not float"),
        (np.array([2**63 + 1, 5.0]), "not float64"),
        (torch.tensor([1.0]), "not float32"),
        (torch.tensor([1.0], dtype=torch.bfloat16), "not bfloat16"),
        ([True], "not bool"),
        (np.array([True]), "not bool"),
        ([1, None], "not NoneType"),
        ([[1]], "not list"),
        ([2**64], "does not fit"),
        ([-(2**63) - 1], "does not fit"),
        (["\ud800"], "UTF-8"),
        ("abc", "not a str"),
        ({1, 2}, "not a set"),
        (np.zeros((2, 2), int), r"shape \[2, 2\]"),
        (np.ma.array([1, 2], mask=[0, 1]), "masked"),
    ],
)
def test_what_is_no_id_is_refused(ids, cause):
    with pytest.raises(InvalidRequest, match=cause):
        as_ids(ids)


def test_hash_id_is_xxh64():
    # The digests that xxHash's own implementations are known by.
    assert hash_id("") % 2**64 == 0xEF46DB3751D8E999
    assert hash_id("abc") == 0x44BC2CF5AD770999


def test_the_documented_test_vectors_hold():
    manual = (Path(__file__).parents[2] / "docs/api.md").read_text("utf-8")
    vectors = re.findall(r'^\| `"(.*)"` \| `([0-9a-f]{16})` \| `(-?\d+)` \|$', manual, re.M)
    assert len(vectors) >= 5
    for text, digest, signed in vectors:
        assert (hash_id(text) % 2**64, hash_id(text)) == (int(digest, 16), int(signed))


def test_a_uuid_is_read_under_the_id_that_import_gives_it(client):
    known, unknown = uuid.UUID(int=1), uuid.UUID(int=2)
    client.upsert({"written": ([str(known)], ROWS[[3]])})
    for ids in [known], np.array([known]):
        np.testing.assert_array_equal(client.rows("written", ids), ROWS[[3]])
    features = [Feature("written", missing="fallback", fallback_id=known)]
    reply = client.lookup(features, {"written": [[known], [unknown]]})
    np.testing.assert_array_equal(reply["written"], ROWS[[3, 3]])
    with pytest.raises(NotFound, match=str(unknown)):
        client.rows("written", [unknown])
    client.upsert(delete={"written": [known]})
