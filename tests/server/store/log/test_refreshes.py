"""Tables that are imported again and again."""

import numpy as np
import pytest
from click.testing import CliRunner

from embank_server import StoreError, Table, publish
from embank_server.cli import main
from embank_server.store.log.history import read_history, read_retention
from embank_server.store.log.rollback import rollback
from embank_server.store.upkeep.verification import verify
from tests.server.store.contents import contents, files, put, vectors


def test_a_saved_limit_on_imports_applies_by_itself(store):
    def refresh(day):
        publish(store.path, {"dense": Table(vectors(day, day, day))}, replace=True)
        return put(store, "dense", {0: -day})

    def days_kept():
        kept = read_history(store.backend).versions(store.head())
        return {contents(store, version)["dense"][1] for version in kept}

    def prune(*arguments):
        return CliRunner().invoke(main, ["prune", str(store.path), "--keep-imports", *arguments])

    for day in range(2, 6):
        refresh(day)
    assert "--keep-imports 3" in prune("3").output
    assert days_kept() == {3, 4, 5}
    prune("2", "--save")
    ends = [refresh(day) for day in range(6, 10)]
    assert days_kept() == {8, 9}
    assert len(files(store.layout.tables)) == 3
    rollback(store, ends[-2])
    assert contents(store)["dense"] == {0: -8, 1: 8, 2: 8}
    assert not verify(store).damage

    assert prune("0").exit_code == prune("some").exit_code == 2
    prune("all", "--save")
    assert read_retention(store.backend).imports is None


@pytest.mark.parametrize(
    ("table", "words"),
    [
        (Table(np.zeros((3, 5)), keys=[1, 2, 3]), "dim 5 instead of 4"),
        (Table(vectors(1, 2, 3)), "dense ids instead of integer"),
        (Table(vectors(1, 2, 3), keys=["a", "b", "c"]), "string ids instead of integer"),
        (Table(vectors(1), keys=[1]), "1 rows instead of 3"),
    ],
)
def test_a_surprising_replacement_warns_or_is_refused(store, caplog, table, words):
    before = files(store.path)
    with pytest.raises(StoreError, match=words):
        publish(store.path, {"keyed": table}, replace=True, strict=True)
    assert files(store.path) == before
    publish(store.path, {"keyed": table}, replace=True)
    [message] = caplog.messages
    assert words in message


def test_a_like_replacement_is_quiet(store, caplog):
    table = Table(vectors(1, 2), keys=[1, 2], format="uint8")
    publish(store.path, {"keyed": table}, replace=True, strict=True)
    assert not caplog.messages
    with pytest.raises(StoreError, match="only with --replace"):
        publish(store.path, {"new": table}, strict=True)


@pytest.mark.backend("folder")
@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (["1,1,1,1", "2,2,2,2", "3,3,3,3"], "dim 3 instead of 2"),
        (["ann,1,1", "bo,2,2", "cy,3,3"], "string ids instead of integer"),
        (["1,1,1"], "1 rows instead of 3"),
    ],
)
def test_the_import_command_warns_or_refuses(place, tmp_path, caplog, lines, words):
    def load(lines, *flags):
        names = ["id", *(f"v{n}" for n in range(lines[0].count(",")))]
        (file := tmp_path / "t.csv").write_text("\n".join([",".join(names), *lines, ""]))
        return CliRunner().invoke(
            main, ["import", str(place), str(file), "--id-column", "id", *flags]
        )

    usual = ["1,1,1", "2,2,2", "3,3,3"]
    assert load(usual).exit_code == load(usual, "--replace", "--strict").exit_code == 0
    assert "only with --replace" in load(usual, "--strict").stderr
    assert "does not apply" in load(usual, "--replace", "--strict", "--dry-run").stderr
    assert not caplog.messages
    refused = load(lines, "--replace", "--strict")
    assert refused.exit_code and words in refused.stderr
    assert "version 3" in load(lines, "--replace").stdout
    assert words in caplog.text
