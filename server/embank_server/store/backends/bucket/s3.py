"""Requests to S3, with their retries.

The retries are ours, since a conditional write must know whether a failed attempt took effect.
"""

import itertools
import os
import random
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from embank_server.store.errors import InvalidInput, OutcomeUnknown, StoreError, Unreachable
from embank_server.store.layout import Url
from embank_server.store.parallel import in_parallel

try:
    from obstore.store import S3Store

    from embank_server.store.backends.bucket.clients import Clients
    from embank_server.store.backends.bucket.failures import ERRORS, failure_of
except ImportError:
    raise StoreError('s3:// needs the s3 extra: pip install "embank[s3]"') from None

T = TypeVar("T")

PATIENCE_S = 20.0  # For how long a request that keeps failing is tried again.
PART_BYTES = 8 << 20
MAX_PUT_BYTES, _MAX_PARTS, _MAX_DELETES = 5 * 10**9, 10_000, 1000  # S3's limits.
_PAUSES_S = 0.02, 1.0  # The first and the longest.
_SMALL_BYTES = 1 << 20
_IMPORTED_IN = os.getpid()


class Entry(NamedTuple):
    name: str  # Below the prefix that was listed.
    size_bytes: int
    time: float  # Of its last write, by the bucket's clock.


class S3:
    """One bucket, at the endpoint and with the credentials that the AWS_* variables give."""

    def __init__(self, bucket: str) -> None:
        self._clients = Clients(bucket)
        self._quick, self.endpoint = self._clients.quick, self._clients.endpoint

    def read(self, url: Url, start: int = 0, end: int | None = None) -> tuple[bytes, int]:
        """Those bytes, and the size of the whole. Raises FileNotFoundError."""

        def get() -> tuple[bytes, int]:
            client = self._for((end or 0) - start)
            try:
                got = client.get(url.key, options={"range": (start, end)} if end else None)
            except ERRORS as error:
                if failure_of(error).status == 416:  # It ends before `start`.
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
        skip = len(prefix.key) + bool(prefix.key)
        # A directory bucket lists in no order, so a listing cannot start or go on at a name.
        offset = (prefix / after).key if after and not self._clients.is_directory_bucket else None
        listed = self._retry(prefix, lambda: self._quick.list(prefix.key, offset=offset).collect())
        found = (
            Entry(each["path"][skip:], each["size"], each["last_modified"].timestamp())
            for each in listed
        )
        return sorted(each for each in found if each.name > after)

    def write(self, url: Url, content: bytes) -> None:
        if len(content) > MAX_PUT_BYTES:
            self._send_in_parts(url, len(content), lambda size, at: content[at : at + size])
        else:
            client = self._for(len(content))
            self._retry(url, lambda: client.put(url.key, content, use_multipart=False))

    def create(self, url: Url, content: bytes) -> bool:
        """Writes the object if it is absent. No other writer may have the same `content`.

        If a reply is lost, the next try finds the object there, and its content tells whose it is.
        """
        if len(content) > MAX_PUT_BYTES:  # Not every S3 server can end a multipart upload so.
            raise InvalidInput(
                f"this commit has {len(content):,} bytes, and one in a bucket can have "
                f"{MAX_PUT_BYTES:,}; upsert fewer rows at a time; nothing was written"
            )
        doubtful = False

        def put() -> bool:
            nonlocal doubtful
            try:
                self._for(len(content)).put(url.key, content, mode="create")
                return True
            except ERRORS as error:
                if (failure := failure_of(error)).status not in (304, 412):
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
        def delete_all(keys: list[str]) -> None:
            try:
                self._quick.delete(keys)
            except ERRORS as error:  # obstore takes a key with "SlowDown" in it for an error.
                if failure_of(error).status != 200:
                    raise

        listed = list(urls)
        for start in range(0, len(listed), _MAX_DELETES):
            keys = [url.key for url in listed[start : start + _MAX_DELETES]]
            self._retry(listed[start], partial(delete_all, keys))

    def upload(self, path: Path, url: Url) -> None:
        """In parallel parts, of which only those under way are in memory."""
        with path.open("rb") as file:
            if (size_bytes := os.fstat(file.fileno()).st_size) <= PART_BYTES:
                self.write(url, file.read())
            else:
                self._send_in_parts(url, size_bytes, partial(os.pread, file.fileno()))

    def ask(self, url: Url, operation: str, **arguments: Any) -> dict[str, Any]:
        """Makes a request about multipart uploads by its name in botocore. `url` is for errors.

        Raises FileNotFoundError if there is no such upload.
        """

        def request() -> dict[str, Any]:
            return dict(getattr(self._clients.multipart, operation)(Bucket=url.bucket, **arguments))

        return self._retry(url, request)

    def _send_in_parts(self, url: Url, size_bytes: int, read: Callable[[int, int], bytes]) -> None:
        """`read` takes a size and an offset. A part that fails is sent again alone."""
        part_bytes = max(PART_BYTES, -(-size_bytes // _MAX_PARTS))
        ask = partial(self.ask, url, Key=url.key)
        begun = ask("create_multipart_upload", **self._clients.encryption)
        ask, parts = partial(ask, UploadId=begun["UploadId"]), []

        def send(number: int) -> None:
            body = read(part_bytes, (number - 1) * part_bytes)
            sent = ask("upload_part", PartNumber=number, Body=body)
            parts.append({"PartNumber": number, "ETag": sent["ETag"]})

        try:
            with suppress(FileNotFoundError):  # Aborted, or completed by a try that got no reply.
                in_parallel(send, range(1, -(-size_bytes // part_bytes) + 1))
                parts.sort(key=lambda each: each["PartNumber"])
                ask("complete_multipart_upload", MultipartUpload={"Parts": parts})
                return
        except BaseException:
            with suppress(*ERRORS):  # One try: the bucket may be out of reach.
                abort = self._clients.multipart.abort_multipart_upload
                abort(Bucket=url.bucket, Key=url.key, UploadId=begun["UploadId"])
            raise
        if not ((found := self.entry(url)) and found.size_bytes == size_bytes):
            raise Unreachable(f"something aborted the upload of {url}; try again")

    def download(self, url: Url, path: Path) -> None:
        """Into a new, read-only file, as `upload` sends it. Raises FileNotFoundError."""
        meta = self._retry(url, lambda: self._quick.head(url.key))

        def fetch(start: int) -> None:
            span = start, min(start + PART_BYTES, meta["size"])
            data = memoryview(
                self._retry(
                    url,
                    lambda: self._clients.patient.get(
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

    def _for(self, size_bytes: int) -> S3Store:
        return self._clients.patient if size_bytes > _SMALL_BYTES else self._quick

    def _retry(self, url: Url, request: Callable[[], T]) -> T:
        if os.getpid() != _IMPORTED_IN:  # It would hang.
            raise StoreError(
                f"cannot reach {url} from a process that was forked after its parent had used S3; "
                "start it with multiprocessing's `spawn`"
            )
        give_up_at = None
        for tries in itertools.count():
            try:
                self._clients.find_credentials()
                return request()
            except ERRORS as error:
                failure = failure_of(error)
            if failure.is_missing:
                raise FileNotFoundError(str(url))
            give_up_at = give_up_at or time.monotonic() + PATIENCE_S
            if not failure.may_pass or time.monotonic() > give_up_at:
                break
            first_s, longest_s = _PAUSES_S
            time.sleep(random.uniform(0.5, 1) * min(first_s * (2**tries - 1), longest_s))
        raise Unreachable(failure.explain(url, PATIENCE_S))
