"""The clients of one bucket, made from the AWS_* variables. Neither tries a request again.

obstore reads and writes whole objects, without the GIL. botocore finds credentials, and makes the
requests of multipart uploads, which obstore does not offer one by one.
"""

import os
import re
import threading
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from obstore.exceptions import BaseError
from obstore.store import S3Store

from embank_server.store.backends.bucket.failures import failure_of
from embank_server.store.errors import StoreError

if TYPE_CHECKING:
    from obstore.store import S3Credential

_ENDPOINTS = "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"
_REGIONS = "AWS_REGION", "AWS_DEFAULT_REGION"
_KEYS = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"
_ENCRYPTION = {
    "AWS_SERVER_SIDE_ENCRYPTION": "ServerSideEncryption",
    "AWS_SSE_KMS_KEY_ID": "SSEKMSKeyId",
}
_QUICK_S, _PATIENT_S = 10, 300
_CREDENTIALS_LAST = timedelta(minutes=10)  # botocore renews those that have less left.


class Clients:
    """May be shared between threads. Raises StoreError if a variable cannot be right."""

    def __init__(self, bucket: str) -> None:
        _check_variables()
        self._bucket = bucket
        self.endpoint, self._region = _first(_ENDPOINTS), _first(_REGIONS) or "us-east-1"
        self.is_directory_bucket = bucket.endswith("--x-s3")
        self.encryption = {key: os.environ[at] for at, key in _ENCRYPTION.items() if os.getenv(at)}
        self._has_key = bool(os.getenv(_KEYS[0]))
        self._is_anonymous = _is_on("AWS_SKIP_SIGNATURE")
        self._lock = threading.Lock()  # A botocore session is for one thread.
        self.quick = self._connect(_QUICK_S)

    @cached_property
    def patient(self) -> S3Store:
        return self._connect(_PATIENT_S)

    @cached_property
    def multipart(self) -> Any:
        from botocore.config import Config

        endpoint, style = self.endpoint or None, "path" if self.endpoint else "auto"
        if endpoint and _is_on("AWS_VIRTUAL_HOSTED_STYLE_REQUEST"):  # It has the bucket in it.
            endpoint, style = endpoint.replace(f"//{self._bucket}.", "//", 1), "virtual"
        config = Config(
            connect_timeout=_QUICK_S,
            read_timeout=_PATIENT_S,
            max_pool_connections=32,
            retries={"total_max_attempts": 1},
            s3={"addressing_style": style},
            request_checksum_calculation="when_required",  # Not every S3 server knows them.
        )
        with self._lock:
            return self._session.create_client("s3", endpoint_url=endpoint, config=config)

    def find_credentials(self) -> None:
        """Before a request, so that a failure to get them is not taken for one of that request."""
        if not (self._has_key or self._is_anonymous):
            self._credentials()

    @cached_property
    def _session(self) -> Any:
        from botocore.session import Session  # Slow to import, and a reader with a key needs none.

        session = Session()
        session.set_config_variable("region", self._region)
        if not os.getenv("AWS_ENDPOINT_URL_STS"):  # Or roles would be asked for at S3's endpoint.
            session.set_config_variable("ignore_configured_endpoint_urls", True)
        return session

    def _credentials(self) -> "S3Credential":
        from botocore.exceptions import NoCredentialsError

        with self._lock:
            if (found := self._session.get_credentials()) is None:
                raise NoCredentialsError
        key = found.get_frozen_credentials()
        return {
            "access_key_id": key.access_key,
            "secret_access_key": key.secret_key,
            "token": key.token,
            "expires_at": datetime.now(UTC) + _CREDENTIALS_LAST,
        }

    def _connect(self, timeout_s: float) -> S3Store:
        try:
            return S3Store(
                self._bucket,
                config={"s3_express": self.is_directory_bucket and not self.endpoint},
                client_options={
                    "allow_http": urlsplit(self.endpoint).scheme == "http",
                    "timeout": timedelta(seconds=timeout_s),
                },
                retry_config={"max_retries": 0},
                credential_provider=None if self._has_key else self._credentials,
            )
        except (BaseError, ValueError) as error:
            cause = failure_of(error).message
            raise StoreError(f"the AWS_* variables are wrong: {cause}") from None


def _first(names: tuple[str, ...]) -> str:
    return next(filter(None, map(os.getenv, names)), "")


def _is_on(name: str) -> bool:
    return os.getenv(name, "").lower() in ("1", "true", "on", "yes", "y")


def _check_variables() -> None:
    """obstore panics at what fits no URL or header. A value may be secret, so none is shown."""
    for name in filter(os.environ.__contains__, _ENDPOINTS):
        if not _is_endpoint(os.environ[name]):
            raise StoreError(f"{name} must be a URL such as https://s3.example.com:9000, or unset")
    for name in filter(os.environ.__contains__, _REGIONS):
        if not re.fullmatch(r"[\w.-]+", os.environ[name], re.ASCII):
            raise StoreError(f"{name} must be a region's name such as eu-west-1, or unset")
    for name in _KEYS:
        if not re.fullmatch(r"[ -~]*", os.getenv(name, "")):
            raise StoreError(f"{name} has a line break in it, or another character that no key has")
    if os.getenv(_KEYS[0]):
        return
    # With half of an identity, the machine's own role would be used in its place.
    addresses = ["AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"]
    needs = {
        "AWS_SECRET_ACCESS_KEY": ["AWS_ACCESS_KEY_ID"],
        "AWS_ROLE_ARN": ["AWS_WEB_IDENTITY_TOKEN_FILE"],
        "AWS_CONTAINER_AUTHORIZATION_TOKEN": addresses,
        "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": addresses,
    }
    for name, others in needs.items():
        if os.getenv(name) and not any(map(os.getenv, others)):
            raise StoreError(f"{name} is set, and needs {others[0]} too")


def _is_endpoint(text: str) -> bool:
    with suppress(ValueError):  # Reading the port checks it.
        url = urlsplit(text)
        is_plain = re.fullmatch(r"[\w.:/\[\]~%-]+", text, re.ASCII)
        return bool(is_plain and url.scheme in ("http", "https") and url.hostname and url.port != 0)
    return False
