"""The examples in the store's pages, run from top to bottom."""

import re

import numpy as np
import pytest

from embank_server.store.listing import read_values
from embank_server.store.reader import Store
from embank_server.store.upkeep.verification import verify
from tests.support.manual import Shell, text_of


@pytest.fixture
def run_page(tmp_path, monkeypatch):
    def run(page):
        variables = {}
        for language, code in re.findall(r"```(python|sh)\n(.*?)```", text_of(page), re.DOTALL):
            if language == "python":
                exec(code, variables)
            else:
                Shell().run(code)
        return variables

    monkeypatch.chdir(tmp_path)
    return run


def test_the_store_page(run_page):
    rows = run_page("store.md")["rows"]
    backup = Store("backup")
    assert not verify(backup).damage
    found = read_values(backup.state(backup.head()), "movies", np.array([31, 260, 1029]))
    np.testing.assert_allclose(found[:2], rows[:2], atol=0.01)
    assert found[2] is None


def test_the_erasure_page(run_page):
    run_page("erasure.md")
    store = Store("store")
    found = read_values(store.state(store.head()), "tue/users", np.array([7, 8, 9]))
    assert [row is not None for row in found] == [False, False, True]


def test_the_updates_page(run_page):
    fresh = run_page("updates.md")["fresh"]
    assert list((restored := Store("models").state(6)).tables) == ["mon/movies", "tue/movies"]
    assert restored.aliases == {"live/": "mon/"}
    found = read_values(Store("store").state(2), "movies", np.array([31, 260]))
    np.testing.assert_allclose(found, fresh, atol=0.01)
