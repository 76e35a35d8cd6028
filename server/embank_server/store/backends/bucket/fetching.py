"""Bringing files from a bucket to the local disk, for `import` to read."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from embank_server.store.backends.bucket.cache import default_folder, scratch_folder
from embank_server.store.backends.bucket.s3 import S3
from embank_server.store.errors import InvalidInput
from embank_server.store.layout import Url
from embank_server.store.parallel import in_parallel


@contextmanager
def fetched(url: Url) -> Iterator[Path]:
    """A copy, under the same name, of an object or else of all the objects below a prefix."""
    s3 = S3(url.bucket)
    with scratch_folder(default_folder()) as folder:
        top = folder / url.bucket / url.key
        # Hadoop and S3's console stand an empty object in for a folder.
        own = s3.entry(url) if url.key else None
        names = [] if own and own.size_bytes else [each.name for each in s3.entries(url)]
        folders = {parent for name in names for parent in (top / name).parents}
        wanted = {top / name: url / name for name in names if name and top / name not in folders}
        if not wanted and not own:
            raise InvalidInput(f"{url} does not exist")

        def fetch(path: Path) -> None:
            if ".." in path.relative_to(folder).parts:
                raise InvalidInput(f"{wanted[path]} has a `..` in its name")
            path.parent.mkdir(parents=True, exist_ok=True)
            s3.download(wanted[path], path)

        wanted = wanted or {top: url}
        in_parallel(fetch, wanted, width=2)
        yield top
