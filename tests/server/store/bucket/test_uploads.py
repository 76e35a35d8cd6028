"""A killed import's unfinished upload holds rows that no listing of objects shows."""

import pytest

from embank_server import erase
from embank_server.store.backends.bucket import claims, uploads
from embank_server.store.backends.bucket.s3 import S3
from embank_server.store.log.history import Retention
from embank_server.store.upkeep.compaction import compact
from embank_server.store.upkeep.pruning import prune
from harness.s3 import Reply, refusal
from tests.server.store.contents import run, vectors

NAME = f"{7:032}.safetensors"


def begin_upload(url):
    s3 = S3(url.bucket)
    id = s3.ask(url, "create_multipart_upload", Key=url.key)["UploadId"]
    s3.ask(url, "upload_part", Key=url.key, UploadId=id, PartNumber=1, Body=vectors(1).tobytes())
    return id


@pytest.fixture
def swept(store):
    erase(store.path, "t", [1])
    compact(store)
    prune(store, Retention(days=0))
    return store


def test_it_is_counted_and_aborted_once_its_writer_is_dead(swept, monkeypatch):
    s3, layout = S3(swept.path.bucket), swept.layout
    s3.write(layout.drafts / f"{1:032}.files", NAME.encode())
    begin_upload(layout.tables / NAME)
    prune(swept)
    assert '"stray_files": 2' in run("erasures", swept, "--json").output
    monkeypatch.setattr(claims, "SILENCE_S", -1)
    prune(swept)
    assert not uploads.unfinished(s3, layout, [NAME])
    compact(swept)
    prune(swept, Retention(days=0))
    assert run("erasures", swept).exit_code == 0


def test_one_without_a_claim_is_found_by_its_prefix_as_aws_lists_it(swept, proxy):
    """Over two pages, beside another program's upload."""
    ours, other = swept.layout.tables / NAME, swept.layout.tables / "theirs.bin"
    waiting = {url.key: begin_upload(url) for url in (other, ours)}

    def as_aws(request):
        if request.method == "DELETE" and "uploadId=" in request.path:
            waiting.pop(request.path.split("?")[0].split("/", 2)[2])
        if request.method != "GET" or "?uploads" not in request.path:
            return proxy.forward(request)
        is_first = "key-marker" not in request.path
        listed = [*waiting.items()][:1] if is_first else [*waiting.items()][1:]
        body = "".join(
            f"<Upload><Key>{key}</Key><UploadId>{id}</UploadId>"
            "<Initiated>2020-01-01T00:00:00Z</Initiated></Upload>"
            for key, id in listed
        )
        body += (
            f"<IsTruncated>{str(is_first).lower()}</IsTruncated><NextKeyMarker>k</NextKeyMarker>"
        )
        body = f"<ListMultipartUploadsResult>{body}</ListMultipartUploadsResult>".encode()
        return Reply(200, {"content-length": str(len(body))}, body)

    proxy.handle = as_aws
    assert run("erasures", swept).exit_code == 1
    prune(swept)
    assert (run("erasures", swept).exit_code, [*waiting]) == (0, [other.key])


def test_without_the_right_to_list_them_pruning_goes_on_and_nothing_is_called_clean(
    swept, proxy, caplog
):
    def deny(request):
        return (
            refusal(403, "AccessDenied") if "?uploads" in request.path else proxy.forward(request)
        )

    proxy.handle = deny
    prune(swept)
    assert "unfinished uploads stay" in caplog.text
    told = run("erasures", swept)
    assert told.exit_code and "refused" in told.output
