"""Once a commit has its name, nothing makes it twice or takes it back unnoticed."""

import errno
import os
import shutil

import pytest

from embank_server import Table, publish
from embank_server.store.errors import Replaced
from embank_server.store.log.publishing import drop
from embank_server.store.reader import Store
from tests.server.store.contents import FIRST, contents, put, vectors

pytestmark = pytest.mark.backend("folder")


def lose_the_next_reply(monkeypatch, code):
    """As NFS can: the link is made, and the call fails."""

    def link(old, new):
        monkeypatch.undo()
        os.link(old, new)
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "link", link)


def test_a_writer_that_finds_its_own_commit_in_the_way_does_not_repeat_it(store, monkeypatch):
    lose_the_next_reply(monkeypatch, errno.EEXIST)
    assert put(store, "dense", {0: 5}) == store.head() == 2


def test_an_import_that_fails_after_its_commit_leaves_its_files(store, monkeypatch):
    lose_the_next_reply(monkeypatch, errno.EIO)
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        publish(store.path, {"new": Table(vectors(7))})
    assert contents(Store(store.path)) == FIRST | {"new": {0: 7}}


def test_a_slow_writer_does_not_move_the_mark_back(store):
    newest = put(store, "dense", {0: 5})
    store.backend.mark(newest - 1)
    store.layout.commit(newest).unlink()
    assert Store(store.path).head() == newest


def test_a_writer_notices_that_its_last_commit_has_been_taken_back(store, tmp_path):
    shutil.copytree(store.path, tmp_path / "older")
    drop(store, ["dense"])
    shutil.rmtree(store.path)
    (tmp_path / "older").rename(store.path)
    with pytest.raises(Replaced, match="gone back to before version 2"):
        drop(store, ["keyed"])
