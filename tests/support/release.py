"""The first release, taken from git history, to run beside today's code."""

import io
import os
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.servers import ROOT, START_TIMEOUT_S
from tests.support.tools import missing

COMMIT = "d0e28dc"
_PACKAGES = "client", "kernels", "server"


@dataclass(frozen=True)
class Release:
    root: Path  # Has all the files of that commit.

    @property
    def env(self):
        """Makes a Python process import the release, as in `serve(store, env=release.env)`."""
        return {"PYTHONPATH": os.pathsep.join(str(self.root / each) for each in _PACKAGES)}

    def python(self, *arguments, check=True):
        """Runs the interpreter on the release's packages, and returns the finished process."""
        ran = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=self.root,
            env=os.environ | self.env,
            capture_output=True,
            text=True,
            timeout=START_TIMEOUT_S,
        )
        assert not (check and ran.returncode), ran.stderr
        return ran


def unpack(folder):
    """Leaves what an earlier call has put into the folder."""
    root = folder / COMMIT
    if not root.exists():
        archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
        if archive.returncode:
            missing(f"commit {COMMIT}, which a shallow clone lacks,")
        unpacked = root.with_suffix(f".{os.getpid()}")
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(unpacked, filter="data")
        try:
            unpacked.rename(root)
        except OSError:  # Another test process was quicker.
            assert root.exists()
    found = Release(root)
    where = found.python("-c", "import embank_server; print(embank_server.__file__)").stdout
    assert Path(where.strip()).is_relative_to(root)
    return found


@pytest.fixture(scope="session")
def release(request, tmp_path_factory):
    """Kept in pytest's cache between runs, and so are the kernels that it has compiled."""
    cache = getattr(request.config, "cache", None)
    return unpack(cache.mkdir("releases") if cache else tmp_path_factory.mktemp("releases"))
