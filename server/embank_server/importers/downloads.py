"""Files to import that are in a bucket. Every reader needs a local file, so they are downloaded."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from embank_server.importers.options import ImportOptions
from embank_server.store.backends.opening import check_scheme, locate
from embank_server.store.layout import Url


class Downloads(ExitStack):
    """Local copies of files in a bucket, which are deleted on exit."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[Url, Path] = {}

    def localize(self, options: ImportOptions) -> ImportOptions:
        keys = options.keys and self.local(options.keys)
        return replace(options, file=self.local(options.file), keys=keys)

    def local(self, path: Path) -> Path:
        if str(path).startswith("~") or not isinstance(url := locate(path), Url):
            return path
        check_scheme(url)
        from embank_server.store.backends.bucket.fetching import fetched  # It needs the s3 extra.

        if url not in self._copies:
            self._copies[url] = self.enter_context(fetched(url))
        return self._copies[url]
