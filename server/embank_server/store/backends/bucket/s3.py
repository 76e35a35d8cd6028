"""Requests to S3 through obstore, with their retries and their error messages.

The retries are ours, since a conditional write must know whether a failed attempt took effect.
"""

import itertools
import os
import random
import re
import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

from embank_server.store.errors import OutcomeUnknown, StoreError, Unreachable
from embank_server.store.layout import Url
from embank_server.store.parallel import WIDTH, in_parallel

try:
    from obstore.exceptions import BaseError
    from obstore.store import S3Store
except ImportError:
    raise StoreError('s3:// needs the s3 extra: pip install "embank[s3]"') from None

T = TypeVar("T")

PATIENCE_S = 20.0  # For how long a request that keeps failing is tried again.
PART_BYTES = 8 << 20
_MAX_PARTS = 10_000  # S3's limit.
_PAUSES_S = 0.02, 1.0  # The first and the longest.
_SMALL_BYTES = 1 << 20
_IMPORTED_IN = os.getpid()


class Entry(NamedTuple):
    name: str  # Below the prefix that was listed.
    size_bytes: int
    time: float  # Of its last write, by the bucket's clock.


class _Failure:
    """An error of obstore, classified by its text, since most of them have one class."""

    def __init__(self, error: Exception) -> None:
        text, _, debug = str(error).partition("\n\nDebug source")
        self.status = int(_find(r"status code: (\d{3})", text) or 0)
        self.code = _find(r"<Code>(\w+)</Code>", text)
        self.is_redirect = "redirect" in text.lower() and not self.status
        self.is_missing = isinstance(error, FileNotFoundError) and self.code != "NoSuchBucket"
        # Whether a write can have been carried out all the same.
        turned_away = self.code == "SlowDown" or self.status == 501 or "kind: Connect," in debug
        self.is_doubtful = not (turned_away or self.is_redirect or 300 <= self.status < 500)
        self.text = " ".join(text.partition("<?xml")[0].split())[:400].rstrip(":")
        if self.status:
            message = _find(r"<Message>(.*?)</Message>", text)[:300]
            self.text = f"HTTP {self.status} {self.code} {message}".strip()

    @property
    def may_pass(self) -> bool:
        if self.is_redirect or self.is_missing or self.status == 501:
            return False
        passing = self.status in (0, 408, 409, 429) or self.code == "RequestTimeout"
        return passing or self.status >= 500

    def explain(self, url: Url) -> str:
        if self.code == "NoSuchBucket":
            return f"there is no bucket {url.bucket!r}; make it first, or check AWS_ENDPOINT_URL"
        if self.is_redirect or self.status == 301 or self.code == "AuthorizationHeaderMalformed":
            return f"bucket {url.bucket!r} is in another region ({self.text}); set AWS_REGION"
        if self.status in (401, 403) or self.code in ("ExpiredToken", "InvalidToken"):
            return (
                f"access to {url} is refused ({self.text}); check the credentials, such as "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and what their policy allows"
            )
        if self.status == 501:
            return f"the server of {url} lacks something, such as conditional writes ({self.text})"
        if self.status in (429, 503):
            return f"the server of {url} has been too busy for {PATIENCE_S:g} s ({self.text})"
        return f"a request for {url} failed ({self.text})"


def _find(pattern: str, text: str) -> str:
    return match[1] if (match := re.search(pattern, text)) else ""


class S3:
    """One bucket, at the endpoint and with the credentials that the AWS_* variables give."""

    def __init__(self, bucket: str) -> None:
        self._bucket = bucket
        names = "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"
        self.endpoint = next(filter(None, map(os.environ.get, names)), "")
        self._quick = self._connect(timeout_s=10, retries=0)

    @cached_property
    def _patient(self) -> S3Store:
        return self._connect(timeout_s=300, retries=0)

    @cached_property
    def _in_parts(self) -> S3Store:
        """Only obstore can send a single part again."""
        return self._connect(timeout_s=300, retries=10)

    def _connect(self, timeout_s: float, retries: int) -> S3Store:
        first, longest = (timedelta(seconds=each) for each in _PAUSES_S)
        try:
            return S3Store(
                self._bucket,
                client_options={
                    "allow_http": self.endpoint.startswith("http://"),
                    "timeout": timedelta(seconds=timeout_s),
                },
                retry_config={
                    "max_retries": retries,
                    "retry_timeout": timedelta(minutes=4),
                    "backoff": {"init_backoff": first, "max_backoff": longest, "base": 2},
                },
            )
        except (BaseError, ValueError) as error:
            raise StoreError(f"the AWS_* variables are wrong: {_Failure(error).text}") from None

    def read(self, url: Url, start: int = 0, end: int | None = None) -> tuple[bytes, int]:
        """Those bytes, and the size of the whole. Raises FileNotFoundError."""

        def get() -> tuple[bytes, int]:
            client = self._patient if end and end - start > _SMALL_BYTES else self._quick
            try:
                got = client.get(url.key, options={"range": (start, end)} if end else None)
            except BaseError as error:
                if _Failure(error).status == 416:  # It ends before `start`.
                    return b"", 0
                raise
            size_bytes = got.meta["size"]
            return got.bytes().to_bytes(), size_bytes

        return self._retry(url, get)

    def entry(self, url: Url) -> Entry | None:
        try:
            found = self._retry(url, lambda: self._quick.head(url.key))
        except FileNotFoundError:
            return None
        return Entry(url.name, found["size"], found["last_modified"].timestamp())

    def entries(self, prefix: Url, after: str = "") -> list[Entry]:
        """All below the prefix, however many pages that takes, by name."""
        found: list[Entry] = []
        skip = len(prefix.key) + bool(prefix.key)

        def go_on() -> None:
            last = found[-1].name if found else after
            offset = (prefix / last).key if last else None
            for chunk in self._quick.list(prefix.key, offset=offset):
                found.extend(
                    Entry(each["path"][skip:], each["size"], each["last_modified"].timestamp())
                    for each in chunk
                )

        self._retry(prefix, go_on)
        return found

    def write(self, url: Url, content: bytes) -> None:
        self._retry(url, lambda: self._for(content).put(url.key, content, use_multipart=False))

    def create(self, url: Url, content: bytes) -> bool:
        """Writes the object if it is absent. No other writer may have the same `content`.

        If a reply is lost, the next try finds the object there, and its content tells whose it is.
        """
        doubtful = False

        def put() -> bool:
            nonlocal doubtful
            try:
                self._for(content).put(url.key, content, mode="create")
                return True
            except (BaseError, OSError) as error:
                if (failure := _Failure(error)).status not in (304, 412):
                    doubtful |= failure.is_doubtful
                    raise
                return False

        try:
            if (created := self._retry(url, put)) or not doubtful:
                return created
            if found := self.read(url, 0, len(content) + 1)[0]:
                return found == content
            cause = "it has been pruned since"
        except (Unreachable, FileNotFoundError) as error:
            if not doubtful:
                raise
            cause = str(error)
        raise OutcomeUnknown(url, cause)

    def delete(self, urls: Iterable[Url]) -> None:
        if listed := list(urls):
            self._retry(listed[0], lambda: self._quick.delete([url.key for url in listed]))

    def upload(self, path: Path, url: Url) -> None:
        """In parallel parts, of which only those under way are in memory."""
        part_bytes = max(PART_BYTES, -(-path.stat().st_size // _MAX_PARTS))
        self._retry(
            url,
            lambda: self._in_parts.put(url.key, path, chunk_size=part_bytes, max_concurrency=WIDTH),
        )

    def download(self, url: Url, path: Path) -> None:
        """Into a new, read-only file, as `upload` sends it. Raises FileNotFoundError."""
        meta = self._retry(url, lambda: self._quick.head(url.key))

        def fetch(start: int) -> None:
            span = start, min(start + PART_BYTES, meta["size"])
            data = memoryview(
                self._retry(
                    url,
                    lambda: self._patient.get(
                        url.key, options={"range": span, "if_match": meta["e_tag"]}
                    ).bytes(),
                )
            )
            while data:
                written = os.pwrite(descriptor, data, start)
                start, data = start + written, data[written:]

        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o444)
        try:
            in_parallel(fetch, range(0, meta["size"], PART_BYTES))
        finally:
            os.close(descriptor)

    def _for(self, content: bytes) -> S3Store:
        return self._patient if len(content) > _SMALL_BYTES else self._quick

    def _retry(self, url: Url, request: Callable[[], T]) -> T:
        if os.getpid() != _IMPORTED_IN:  # It would hang.
            raise StoreError(
                f"cannot reach {url} from a process that was forked after its parent had used S3; "
                "start it with multiprocessing's `spawn`"
            )
        give_up_at = None
        for tries in itertools.count():
            try:
                return request()
            except (BaseError, OSError) as error:
                failure = _Failure(error)
            if failure.is_missing:
                raise FileNotFoundError(str(url))
            give_up_at = give_up_at or time.monotonic() + PATIENCE_S
            if not failure.may_pass or time.monotonic() > give_up_at:
                break
            first_s, longest_s = _PAUSES_S
            time.sleep(random.uniform(0.5, 1) * min(first_s * (2**tries - 1), longest_s))
        raise Unreachable(failure.explain(url))
