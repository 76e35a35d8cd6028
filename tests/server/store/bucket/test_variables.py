"""The AWS_* variables. Every address that credentials could be asked of is a mock on loopback."""

import json

import pytest

from embank_server import StoreError
from embank_server.store.backends.bucket import s3 as requests
from embank_server.store.layout import Url
from harness.s3 import Proxy, Reply, refusal

URL = Url("s3", "bucket", "key")
ENDPOINTS = "ENDPOINT_URL", "ENDPOINT_URL_STS", "METADATA_ENDPOINT", "EC2_METADATA_SERVICE_ENDPOINT"


@pytest.fixture
def mock(monkeypatch):
    """Stands for S3, the container's credentials and the machine's role, and no key is set."""

    def handle(request):
        if request.path == "/container" and request.headers.get("authorization") == "right":
            key = {"AccessKeyId": "OFTHETASK", "SecretAccessKey": "s", "Token": "t"}
            body = json.dumps(key | {"Expiration": "2099-01-01T00:00:00Z"}).encode()
            return Reply(200, {"content-length": str(len(body))}, body)
        return refusal(404, "NoSuchKey")

    with Proxy(upstream_port=None) as server:
        server.handle = handle
        for name in ENDPOINTS:
            monkeypatch.setenv(f"AWS_{name}", f"http://127.0.0.1:{server.port}")
        for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
            monkeypatch.delenv(name)
        yield server


@pytest.mark.parametrize("in_a_file", [False, True])
def test_a_containers_credentials_are_used(mock, monkeypatch, tmp_path, in_a_file):
    (tmp_path / "token").write_text("right")
    suffix, value = ("_FILE", str(tmp_path / "token")) if in_a_file else ("", "right")
    address = f"http://127.0.0.1:{mock.port}/container"
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", address)
    monkeypatch.setenv(f"AWS_CONTAINER_AUTHORIZATION_TOKEN{suffix}", value)
    s3 = requests.S3(URL.bucket)
    assert s3.entry(URL) is None
    with pytest.raises(FileNotFoundError):
        s3.ask(URL, "list_multipart_uploads")
    asked, *signed = mock.requests
    assert asked.path == "/container" and len(signed) == 2
    assert all("Credential=OFTHETASK/" in each.headers["authorization"] for each in signed)


def test_the_machines_role_does_not_stand_in_for_a_container_that_refuses(mock, monkeypatch):
    monkeypatch.setattr(requests, "PATIENCE_S", 0)
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    address = f"http://127.0.0.1:{mock.port}/container"
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", address)
    with pytest.raises(StoreError, match="credentials from container-role"):
        requests.S3(URL.bucket).create(URL, b"")
    assert {each.path for each in mock.requests} == {"/container"}


def test_having_no_credentials_is_named(mock):
    with pytest.raises(StoreError, match="no credentials were found"):
        requests.S3(URL.bucket).entry(URL)
    assert all(each.path.startswith("/latest/") for each in mock.requests)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AWS_ENDPOINT_URL", "127.0.0.1:9"),
        ("AWS_ENDPOINT_URL", ""),
        ("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:9\n"),
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:nine"),
        ("AWS_ENDPOINT_URL", "http://key:hush@127.0.0.1:9"),
        ("AWS_REGION", "eu west"),
        ("AWS_ACCESS_KEY_ID", "hush\n"),
        ("AWS_SECRET_ACCESS_KEY", "hush"),
        ("AWS_ROLE_ARN", "arn:aws:iam::1:role/embank"),
        ("AWS_CONTAINER_AUTHORIZATION_TOKEN", "hush"),
    ],
)
def test_a_variable_that_cannot_be_right_is_named_before_any_request(
    mock, monkeypatch, name, value
):
    monkeypatch.setenv(name, value)
    with pytest.raises(StoreError, match=f"^{name} ") as raised:
        requests.S3(URL.bucket)
    assert "hush" not in str(raised.value) and not mock.requests
