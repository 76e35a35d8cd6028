"""The `embank` command. Commands import gRPC and NumPy when they run, so that --help is quick."""

import click

from embank.cli.bench import bench
from embank.cli.reading import lookup, tables
from embank.cli.scoring import score, search
from embank.commands import CommandGroup


@click.group(cls=CommandGroup, commands=[tables, lookup, score, search, bench], errors=(OSError,))
@click.version_option(package_name="embank")
def main() -> None:
    """Looks into an Embank server or router, and measures it.

    ADDRESS is HOST:PORT or unix:PATH. Every option can also come from a variable, such as
    EMBANK_TLS_CA for --tls-ca. A bearer token comes from --token-file or EMBANK_TOKEN.
    """
