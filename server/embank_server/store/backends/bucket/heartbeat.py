"""Showing others that this process lives, by writing an empty object again and again."""

import threading
from contextlib import suppress

from embank_server.store.backends.bucket.s3 import S3
from embank_server.store.errors import StoreError
from embank_server.store.layout import Url


class Heartbeat(threading.Thread):
    """The thread that writes the object. Starts at once. The first beat comes after `every_s`."""

    def __init__(self, s3: S3, url: Url, every_s: float) -> None:
        super().__init__(name="embank-heartbeat", daemon=True)
        self._s3, self._url, self._every_s = s3, url, every_s
        self._stopping = threading.Event()
        self.start()

    def run(self) -> None:
        while not self._stopping.wait(self._every_s):
            with suppress(StoreError):
                self._s3.write(self._url, b"")

    def stop(self) -> None:
        self._stopping.set()
        self.join()
