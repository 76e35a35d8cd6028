"""Unfinished multipart uploads. No listing of objects shows them, yet they hold rows."""

import logging
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from embank_server.store.backends.bucket import claims
from embank_server.store.backends.bucket.s3 import S3
from embank_server.store.errors import Unreachable
from embank_server.store.layout import COMMIT_NAME, TABLE_FILE_NAME, Layout, Url
from embank_server.store.parallel import in_parallel

logger = logging.getLogger(__name__)


class Upload(NamedTuple):
    url: Url
    id: str
    time: float  # When it began, by the bucket's clock.


def unfinished(s3: S3, layout: Layout[Url], claimed: Collection[str]) -> set[Upload]:
    """Those of the store's files. MinIO lists only by a whole key, so each `claimed` is tried."""
    root, found = layout.root, set[Upload]()
    prefixes = [f"{root.key}/".lstrip("/"), *((layout.tables / name).key for name in claimed)]
    in_parallel(lambda prefix: found.update(list(_listed(s3, root, prefix))), prefixes)
    return {
        each for each in found if _is_table_file(layout, each.url) or _is_commit(layout, each.url)
    }


def abort_dead(s3: S3, layout: Layout[Url], now: float, dead_claims: Collection[str]) -> None:
    """For the holder of the maintenance lock. `dead_claims` are the files of writers given up on.

    A writer claims a table file before it uploads it. A commit has no claim, so it gets the time
    that a writer may be silent. If its writer lives after all, it only has to try again.
    """
    try:
        uploads = unfinished(s3, layout, dead_claims)
        living = claims.claimed_files(s3, layout.drafts) - {*dead_claims}
        for url, id, time in uploads:
            is_dead = (
                now - time > claims.SILENCE_S if _is_commit(layout, url) else url.name not in living
            )
            if is_dead:
                with suppress(FileNotFoundError):
                    s3.ask(url, "abort_multipart_upload", Key=url.key, UploadId=id)
    except Unreachable as error:  # A policy that lacks these rights must not stop pruning.
        logger.warning("unfinished uploads stay in %s: %s", layout.root, error)


def _is_table_file(layout: Layout[Url], url: Url) -> bool:
    return url == layout.tables / url.name and bool(TABLE_FILE_NAME.fullmatch(url.name))


def _is_commit(layout: Layout[Url], url: Url) -> bool:
    return url == layout.commits / url.name and bool(COMMIT_NAME.fullmatch(url.name))


def _listed(s3: S3, root: Url, prefix: str) -> Iterator[Upload]:
    after: dict[str, str] = {}
    while True:
        page = s3.ask(root, "list_multipart_uploads", Prefix=prefix, **after)
        for each in page.get("Uploads", ()):
            url = Url(root.scheme, root.bucket, each["Key"])
            yield Upload(url, each["UploadId"], each["Initiated"].timestamp())
        if not page.get("IsTruncated"):
            return
        after = {
            name: page[f"Next{name}"]
            for name in ("KeyMarker", "UploadIdMarker")
            if page.get(f"Next{name}")
        }
