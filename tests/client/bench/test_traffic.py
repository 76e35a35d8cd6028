import numpy as np
import pytest

from embank import InvalidRequest, TableInfo, hash_id
from embank.bench import traffic
from embank.bench.traffic import Traffic, draw_requests, replay_requests, select_tables
from embank.protobuf.wire import decode_tensor
from embank.v1.lookup_pb2 import LookupRequest


def table(name, rows, keys=()):
    return TableInfo(name, "uint8", 8, rows, len(keys) > 0, 1, 0, "cpu", np.array(keys, np.int64))


def ids_by_table(requests):
    found = {}
    for request in map(LookupRequest.FromString, requests):
        names = [feature.name for feature in request.schema.features]
        sizes = decode_tensor(request.lengths, "lengths").reshape(len(names), -1).sum(axis=1)
        *parts, rest = np.split(decode_tensor(request.ids, "ids"), sizes.cumsum())
        assert not rest.size
        for name, ids in zip(names, parts, strict=True):
            found.setdefault(name, []).extend(ids.tolist())
    return found


@pytest.fixture(autouse=True)
def few_ids(monkeypatch):
    monkeypatch.setattr(traffic, "DRAWN_IDS", 100_000)


@pytest.mark.parametrize("exponent", [None, 0.5, 1, 1.05, 3])
def test_every_id_is_valid_for_its_own_table(exponent):
    tables = [table("one", 1), table("keyed", 9, [-(2**63), 2**62 + 1]), table("dense", 7)]
    shape = Traffic(batch_size=30, bag_lengths=(0, 3), zipf_exponent=exponent)
    found = {name: set(ids) for name, ids in ids_by_table(draw_requests(tables, shape)).items()}
    assert found == {"one": {0}, "keyed": {-(2**63), 2**62 + 1}, "dense": set(range(7))}


@pytest.mark.parametrize("exponent", [0.8, 1, 1.5])
def test_zipf_ids_follow_the_exponent(exponent):
    requests = draw_requests([table("t", 1000)], Traffic(zipf_exponent=exponent))
    counts = np.sort(np.bincount(ids_by_table(requests)["t"]))[::-1]
    slope, _ = np.polyfit(np.log(np.arange(3, 50) + 1.5), np.log(counts[3:50]), 1)
    assert slope == pytest.approx(-exponent, abs=0.05)


def test_a_huge_request_is_refused_before_it_is_made():
    with pytest.raises(InvalidRequest, match="5,000,000,000,000 ids"):
        draw_requests([table("t", 1)], Traffic(batch_size=10**12))


def test_tables_are_chosen_by_name_or_glob_and_empty_ones_are_left_out():
    tables = {each.name: each for each in (table("a[1]", 1), table("a1", 1), table("empty", 0))}
    assert [each.name for each in select_tables(tables, [])] == ["a[1]", "a1"]
    assert [each.name for each in select_tables(tables, ["a[1]"])] == ["a[1]"]
    assert [each.name for each in select_tables(tables, ["a?", "a*"])] == ["a1", "a[1]"]
    with pytest.raises(InvalidRequest, match="no table with rows that matches 'e\\*'"):
        select_tables(tables, ["e*"])


def test_a_file_is_replayed_exactly_however_it_was_saved(tmp_path):
    path = tmp_path / "requests.jsonl"
    path.write_bytes(
        '\ufeff{"b": [["é"]], "a": [[18446744073709551615]]}\r\n\r\n{"a": [[5]]}'.encode()
    )
    assert ids_by_table(replay_requests(path, Traffic())) == {"a": [-1, 5], "b": [hash_id("é")]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n", "has no requests"),
        (b'{"a": [[1]]}\n{"a": [[', "line 2: not JSON"),
        (b"[1, 2]", "line 1: expected an object"),
        (b'{"a": [[1.5]]}', "line 1: .*not float"),
        (b'{"a": [["\xe9"]]}', "line 1: 'utf-8'"),
    ],
)
def test_a_bad_line_is_named(tmp_path, content, cause):
    (path := tmp_path / "requests.jsonl").write_bytes(content)
    with pytest.raises(InvalidRequest, match=cause):
        replay_requests(path, Traffic())
