"""S3 servers that race, fail, refuse or misbehave."""

import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from click.testing import CliRunner

from embank_server import StoreError, Table, publish, upsert
from embank_server.cli import main
from embank_server.store.backends.bucket import s3 as requests
from embank_server.store.backends.opening import locate
from embank_server.store.errors import InvalidInput, NoStore, OutcomeUnknown, Unreachable
from embank_server.store.layout import Url
from embank_server.store.reader import Store
from embank_server.store.upkeep.verification import verify
from harness.s3 import Reply, refusal
from tests.server.store.contents import contents, encoded, put, vectors


def test_the_server_of_these_tests_gives_each_race_one_winner(bucket):
    s3, start = requests.S3(bucket.bucket), threading.Barrier(8)

    def race(url, content):
        start.wait()
        return s3.create(url, content)

    with ThreadPoolExecutor(8) as racers:
        for round in range(20):
            url, entries = bucket / str(round), [b"%d" % each * 10_000 for each in range(8)]
            won = list(racers.map(race, [url] * 8, entries))
            assert sum(won) == 1 and s3.read(url)[0] == entries[won.index(True)]


def test_a_server_without_conditional_writes_gets_no_commit(store, proxy, s3):
    def ignore_the_condition(request):
        if "if-none-match" not in request.headers:
            return proxy.forward(request)
        s3.client.put(request.path.split("/", 2)[2], request.body)
        return Reply(200, {"etag": '"0"', "content-length": "0"}, b"")

    def know_no_condition(request):
        conditional = "if-none-match" in request.headers
        return refusal(501, "NotImplemented") if conditional else proxy.forward(request)

    proxy.requests.clear()
    for proxy.handle, words in (
        (ignore_the_condition, "4 of 4 writers.*must honour If-None-Match"),
        (know_no_condition, "lacks something, such as conditional writes"),
    ):
        with pytest.raises(StoreError, match=words):
            put(store, "t", {0: 5})
        with pytest.raises(StoreError, match=words):
            publish(store.path / "new", {"t": Table(vectors(1))})
    assert all(each.path.endswith(".probe") for each in proxy.requests if each.method == "PUT")


def test_a_commit_is_made_once_whatever_becomes_of_its_first_try(store, proxy):
    def another_wins_and_our_reply_is_lost(request):
        put(Store(store.path), "t", {1: 9})
        proxy.forward(request)

    spoilers = [
        lambda request: None,
        lambda request: proxy.forward(request) and None,
        lambda request: proxy.forward(request) and refusal(500, "InternalError"),
        lambda request: proxy.forward(request) and refusal(503, "FromAGateway"),
        lambda request: refusal(503, "SlowDown"),
        lambda request: refusal(409, "ConditionalRequestConflict"),
    ]
    for version, spoil in enumerate(spoilers, 2):
        came = proxy.once(lambda request: request.is_commit, spoil)
        assert put(store, "t", {0: version}) == version == store.head() and came.is_set()
    proxy.once(lambda request: request.is_commit, another_wins_and_our_reply_is_lost)
    assert put(store, "t", {0: 8}) == 9
    assert contents(store) == {"t": {0: 8, 1: 9}}


@pytest.mark.parametrize(
    "name",
    ["redirect", "status code: 412", 'status: 404,", kind: Connect,', "<Code>SlowDown</Code>"],
)
def test_no_word_in_a_prefix_changes_what_a_failure_means(bucket, proxy, name):
    publish(place := bucket / name, {"t": Table(vectors(0))})
    store = Store(place)
    for version, reply in enumerate([None, refusal(500, "InternalError")], 2):
        proxy.once(lambda each: each.is_commit, lambda each: proxy.forward(each) and reply)  # noqa: B023
        assert put(store, "t", {0: version}) == version == store.head()
    with pytest.raises(FileNotFoundError):
        requests.S3(bucket.bucket).read(place / "absent")


def test_a_commit_too_large_for_one_request_is_refused_and_other_objects_go_in_parts(
    store, proxy, monkeypatch
):
    monkeypatch.setattr(requests, "MAX_PUT_BYTES", 100)
    with pytest.raises(InvalidInput, match="fewer rows at a time"):
        put(store, "t", {0: 5})
    assert store.head() == 1
    store.backend.replace(store.path / "large", content := bytes(range(200)))
    assert "uploadId" in proxy.requests[-1].path
    assert store.backend.read(store.path / "large") == content


def test_a_part_is_sent_again_alone_and_a_failed_upload_leaves_none(bucket, proxy, tmp_path):
    def is_second(request):
        return "partNumber=2" in request.path

    s3, path = requests.S3(bucket.bucket), tmp_path / "file"
    path.write_bytes(content := np.random.default_rng(0).bytes(requests.PART_BYTES + 10))
    proxy.once(is_second, lambda request: refusal(400, "RequestTimeout"))
    s3.upload(path, bucket / "late")
    parts = [is_second(each) for each in proxy.requests if "partNumber" in each.path]
    assert sorted(parts) == [False, True, True]

    proxy.once(lambda each: b"<Part>" in each.body, lambda each: proxy.forward(each) and None)
    s3.upload(path, bucket / "unanswered")
    assert s3.read(bucket / "late")[0] == s3.read(bucket / "unanswered")[0] == content

    proxy.once(is_second, lambda request: refusal(403, "AccessDenied"))
    with pytest.raises(Unreachable, match="is refused"):
        s3.upload(path, denied := bucket / "denied")
    assert not s3.ask(denied, "list_multipart_uploads", Prefix=denied.key).get("Uploads")


def answer(xml):
    return Reply(200, {"content-length": str(len(xml))}, xml.encode())


def test_a_delete_is_tried_again_only_if_that_can_help(bucket, proxy):
    def fail_with(code):
        error = f"<Error><Key>k</Key><Code>{code}</Code><Message>no</Message></Error>"
        proxy.once(lambda _: True, lambda _: answer(f"<DeleteResult>{error}</DeleteResult>"))
        requests.S3(bucket.bucket).delete([Url("s3", bucket.bucket, "k")])

    with pytest.raises(Unreachable, match=r"is refused.*AccessDenied"):
        fail_with("AccessDenied")
    assert len(proxy.requests) == 1
    fail_with("InternalError")
    assert len(proxy.requests) == 3


def test_a_directory_bucket_loses_no_key_when_its_listing_is_cut(proxy):
    def page(keys, more):
        rest = "<Size>1</Size><LastModified>2027-01-01T00:00:00Z</LastModified>"
        found = "".join(f"<Contents><Key>p/{key}</Key>{rest}</Contents>" for key in keys)
        return answer(f"<ListBucketResult>{found}{more}</ListBucketResult>")

    def list_out_of_order(request):
        if "start-after" in request.path:
            return refusal(501, "NotImplemented")
        if "continuation-token" not in request.path:
            keys = [f"z{number:02}" for number in range(60)]
            return page(keys, "<NextContinuationToken>2</NextContinuationToken>")
        return page("cab", "") if len(proxy.requests) > 2 else None

    proxy.handle = list_out_of_order
    s3, prefix = requests.S3("b--usw2-az1--x-s3"), Url("s3", "b--usw2-az1--x-s3", "p")
    names = [each.name for each in s3.entries(prefix)]
    assert (names[:4], len(names)) == (["a", "b", "c", "z00"], 63)
    assert [each.name for each in s3.entries(prefix, after="a")] == names[1:]


def test_a_writer_that_gives_up_says_whether_it_may_have_written(store, proxy, monkeypatch):
    monkeypatch.setattr(requests, "PATIENCE_S", 0.1)
    for reply, error, words in (
        (refusal(503, "SlowDown"), Unreachable, "too busy.*SlowDown"),
        (None, OutcomeUnknown, "2.commit may or may not have been written"),
    ):
        proxy.handle = lambda each, reply=reply: reply if each.is_commit else proxy.forward(each)
        with pytest.raises(error, match=words):
            put(store, "t", {0: 5})


@pytest.mark.slow
def test_large_files_go_in_parts_over_connections_that_fail(bucket, proxy):
    seen, lock = set(), threading.Lock()

    def spoil_each_first_try(request):
        key = request.method, request.path, request.headers.get("range")
        with lock:
            is_first = key not in seen
            seen.add(key)
        if not is_first:
            return proxy.forward(request)
        if request.method == "GET" and (reply := proxy.forward(request)).status == 206:
            return reply._replace(body=reply.body[: len(reply.body) // 2])
        return None if "partNumber=2" in request.path else refusal(503, "SlowDown")

    proxy.handle = spoil_each_first_try
    rows = np.random.default_rng(0).random((5000, 1024), np.float32)
    publish(bucket, {"t": Table(rows)})
    store = Store(bucket)
    upsert(bucket, {"t": (np.arange(500), rows[:500])})
    assert (encoded(store, "t")[1].view(np.float32) == rows).all()
    assert len({path for _, path, _ in seen if "partNumber" in path}) == 3
    assert len({span for _, path, span in seen if span and "safetensors" in path}) == 3
    assert max(len(each.body) for each in proxy.requests) == requests.PART_BYTES


@pytest.mark.slow
def test_a_listing_of_many_pages_survives_a_cut_between_them(bucket, proxy, s3):
    names = [f"{number:04}" for number in range(1005)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: s3.client.put((bucket / name).key, b""), names))
    came = proxy.once(lambda request: "continuation-token" in request.path, lambda request: None)
    assert [each.name for each in requests.S3(bucket.bucket).entries(bucket)] == names
    assert came.is_set()


def test_each_mistake_is_named_at_once(store, proxy, monkeypatch):
    def error_of(*arguments):
        proxy.requests.clear()
        result = CliRunner().invoke(main, list(map(str, arguments)))
        assert result.exit_code == 1 and len(proxy.requests) <= 2
        [line] = result.output.splitlines()
        return line

    assert "there is no bucket 'typo'" in error_of("versions", "s3://typo/store")
    assert f"there is no store at {store.path}/x;" in error_of("versions", store.path / "x")
    with monkeypatch.context() as patch:
        patch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
        line = error_of("verify", store.path)
        assert (
            re.search("refused.*SignatureDoesNotMatch.*AWS_SECRET", line) and "not-the" not in line
        )
    proxy.handle = lambda request: refusal(301, "PermanentRedirect")
    assert "set AWS_REGION" in error_of("versions", store.path)
    proxy.handle = lambda request: None
    monkeypatch.setattr(requests, "PATIENCE_S", 0)
    assert f"127.0.0.1:{proxy.port}" in error_of("versions", store.path)


@pytest.mark.parametrize("url", ["s3://", "s3://key:secret@bucket/x", "s3://bucket/a/../b"])
def test_a_bad_url_is_refused(url):
    with pytest.raises(InvalidInput) as raised:
        locate(url)
    assert "secret" not in str(raised.value)


def test_a_prefix_may_be_any_text_and_is_apart_from_those_that_start_with_it(bucket):
    publish(f"{bucket}/a b%ü+#?/", {"t": Table(vectors(1))})
    assert not verify(Store(f"{bucket}//a b%ü+#?")).damage
    with pytest.raises(NoStore):
        Store(f"{bucket}/a b")


WITHOUT_THE_EXTRA_THEN_FORKED = """
import os, sys
import pytest
from embank_server import StoreError
from embank_server.store.reader import Store

assert "obstore" not in sys.modules
with pytest.MonkeyPatch.context() as patch, pytest.raises(StoreError, match="needs the s3 extra"):
    patch.setitem(sys.modules, "obstore", None)
    Store(sys.argv[1])
store = Store(sys.argv[1])
if not (child := os.fork()):
    with pytest.raises(StoreError, match="spawn"):
        store.head()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.slow
def test_a_missing_extra_and_a_fork_are_named(store):
    subprocess.run(
        [sys.executable, "-c", WITHOUT_THE_EXTRA_THEN_FORKED, str(store.path)], check=True
    )
