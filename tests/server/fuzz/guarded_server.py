"""`embank-server` under the guards. With $CARELESS set it lacks two checks, so that they fire."""

import os

from tests.server.fuzz import guards

# isort: split
from embank_server.cli import main
from embank_server.engine.tables.table import LoadedTable
from embank_server.engine.tables.versions import Versions
from embank_server.lookup import workspace


def wait_briefly_for_versions():
    """Many mutants ask for a version that never comes, which would look like a hang."""
    wait_for = Versions.wait_for

    def briefly(versions, version, min_version, timeout_s):
        return wait_for(versions, version, min_version, min(timeout_s or 1, 0.002))

    Versions.wait_for = briefly


def drop_checks():
    descriptor = LoadedTable.descriptor

    def with_a_row_too_many(table):
        fields = descriptor(table)
        fields.base_rows += 1
        return fields

    LoadedTable.descriptor = with_a_row_too_many
    resize = workspace.resize
    workspace.resize = lambda work, bags, **others: resize(work, bags=min(bags, 1), **others)


if __name__ == "__main__":
    guards.install()
    wait_briefly_for_versions()
    if "CARELESS" in os.environ:
        drop_checks()
    main()
