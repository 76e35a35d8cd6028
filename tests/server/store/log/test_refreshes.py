"""Tables that are imported again and again."""

from click.testing import CliRunner

from embank_server import Table, publish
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
