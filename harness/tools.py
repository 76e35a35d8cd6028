"""Programs that tests run besides our own. `make tools` installs most of them."""

import importlib.util
import shutil

import pytest

from harness.servers import ROOT


def tool(name):
    """The program's path, from .tools/bin or else PATH."""
    return shutil.which(name, path=ROOT / ".tools/bin") or shutil.which(name) or missing(name)


def missing(what):
    pytest.skip(f"{what} is not installed; .ci/run shows how to get it")


def named_transport():
    """The flags for what `auto` takes, without the warning that it gives where there is no Rust."""
    is_built = importlib.util.find_spec("embank_server.transport._native")
    return "--transport", "native" if is_built else "grpcio"
