"""The kernel cache, over several starts of a small package that imports a constant."""

import importlib
import sys

import pytest

KERNELS = """
from embank_kernels.cpu.jit import kernel
from embank_kernels.cpu.vectors.values import Int, vectorized
from embank_sample.constants import STEP


@kernel
def advance(number):
    return number + STEP


def multiplier(factor):
    @vectorized
    def multiply(number: Int) -> Int:
        return number * factor

    return kernel(lambda number: multiply(number))
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    folder = tmp_path / "embank_sample"
    folder.mkdir()
    (folder / "kernels.py").write_text(KERNELS)
    (folder / "constants.py").write_text("STEP = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("EMBANK_CACHE_DIR", str(tmp_path / "cache"))
    return folder


@pytest.fixture
def start(package):
    """Imports the package as a new process would."""
    from embank_kernels.cpu import jit

    def forget():
        for name in [name for name in sys.modules if name.startswith(package.name)]:
            del sys.modules[name]
        jit._source_digest.cache_clear()
        jit._read_module.cache_clear()

    def start():
        forget()
        return importlib.import_module("embank_sample.kernels")

    yield start
    forget()


def advance(kernels):
    """The result, and whether it came from the cache."""
    return kernels.advance(10), bool(kernels.advance.stats.cache_hits)


def test_a_second_start_loads_from_the_cache(start):
    assert advance(start()) == (11, False)
    assert advance(start()) == (11, True)


def test_only_a_start_that_compiles_says_so(start, package, monkeypatch, caplog):
    from embank_kernels.cpu import entry

    source = (
        "from embank_kernels.cpu.entry import EntryPoint\n@EntryPoint\ndef one() -> int: return 1"
    )
    (package / "kernels.py").write_text(source)
    monkeypatch.setattr(entry.os, "cpu_count", lambda: 1)
    caplog.set_level("INFO", "embank_kernels")
    for _ in range(2):
        monkeypatch.setattr(entry, "_declared", [])
        start()
        entry.warm_up()
    assert caplog.text.count("compiling the kernels") == 1


def test_a_change_to_an_imported_file_is_noticed(start, package):
    advance(start())
    (package / "constants.py").write_text("STEP = 2")
    assert advance(start()) == (12, False)


def test_code_from_before_an_upgrade_is_not_saved_as_the_new_code(start, package):
    running = start()
    (package / "constants.py").write_text("STEP = 2")
    assert advance(running) == (11, False)
    assert advance(start()) == (12, False)


def test_kernels_that_differ_only_deep_in_a_closure_are_kept_apart(start):
    assert start().multiplier(2)(10) == 20
    kernels = start()
    double, triple = kernels.multiplier(2), kernels.multiplier(3)
    assert (double(10), triple(10)) == (20, 30)
    assert double.stats.cache_hits


def test_a_damaged_file_is_replaced(start, tmp_path):
    advance(start())
    (saved,) = (tmp_path / "cache").iterdir()
    saved.write_bytes(saved.read_bytes()[:-9])
    assert advance(start()) == (11, False)
    assert advance(start()) == (11, True)


def test_kernels_run_where_nothing_can_be_written(start, package, monkeypatch):
    # Not even root can make a folder under a file.
    monkeypatch.setenv("EMBANK_CACHE_DIR", str(package / "constants.py" / "cache"))
    assert advance(start()) == (11, False)
    assert advance(start()) == (11, False)
