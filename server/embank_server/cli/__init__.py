"""The `embank-server` command. Each subcommand imports what it needs when it runs."""

from importlib.util import find_spec

import click

from embank.commands import CommandGroup
from embank_server.cli import erasing, history, importing, rollouts, route, serve, upkeep
from embank_server.cli.arguments import selecting_by_flags_only
from embank_server.errors import CannotServe
from embank_server.store.errors import StoreError

_ON_A_STORE = (
    *importing.COMMANDS,
    *history.COMMANDS,
    *rollouts.COMMANDS,
    *upkeep.COMMANDS,
    *erasing.COMMANDS,
)


@click.group(
    "embank-server",
    cls=CommandGroup,
    commands=[serve.serve, route.route, *map(selecting_by_flags_only, _ON_A_STORE)],
    errors=(CannotServe, StoreError, OSError),
)
@click.version_option(package_name="embank")
def main() -> None:
    """Import, serve and look after a store of embedding tables.

    An option can also come from a variable: --allow-writes from EMBANK_ALLOW_WRITES. Only the
    command line chooses the tables, ids or version that a command changes.
    """
    if find_spec("numba") is None:
        raise click.ClickException('embank-server needs the server extra: pip install ".[server]"')
