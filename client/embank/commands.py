"""What both commands share: options from environment variables, and errors of one line."""

import sys
from typing import Any, NoReturn

import click

ENVIRONMENT_PREFIX = "EMBANK_"
INTERRUPTED = 130


def printable(text: str) -> str:
    """`text` on one line, with whatever a terminal would act on written as an escape."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


class CommandGroup(click.Group):
    """Commands whose every option, such as `--tls-cert`, can come from `EMBANK_TLS_CERT`.

    A usage error, or an exception of a type in `errors`, ends the program with one line on stderr.
    """

    def __init__(self, *args: Any, errors: tuple[type[Exception], ...] = (), **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.errors = errors
        for command in self.commands.values():
            _read_options_from_environment(command)

    def add_command(self, cmd: click.Command, name: str | None = None) -> None:
        _read_options_from_environment(cmd)
        super().add_command(cmd, name)

    def main(self, *args: Any, **kwargs: Any) -> NoReturn:
        kwargs["standalone_mode"] = False
        try:
            result = super().main(*args, **kwargs)
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
            sys.exit(error.exit_code)
        except click.ClickException as error:
            _fail(" ".join(error.format_message().split()), error.exit_code)
        except click.Abort:
            _fail("interrupted", INTERRUPTED)
        except self.errors as error:
            _fail(str(error), 1)
        sys.exit(result if isinstance(result, int) else 0)


def _read_options_from_environment(command: click.Command) -> None:
    for option in command.params:
        if isinstance(option, click.Option) and option.envvar is None:
            flag = max(option.opts, key=len).lstrip("-")
            option.envvar = ENVIRONMENT_PREFIX + flag.replace("-", "_").upper()


def _fail(message: str, exit_code: int) -> NoReturn:
    click.echo(f"error: {printable(message)}", err=True)
    sys.exit(exit_code)
