"""Logs on stderr: a line of text for people, or a line of JSON for collectors."""

import logging
from typing import Literal

from embank.commands import printable

LogFormat = Literal["text", "json"]


def configure_logs(format: LogFormat, level: str) -> None:
    handler = logging.StreamHandler()
    if format == "json":
        from pythonjsonlogger.json import JsonFormatter

        formatter = JsonFormatter(
            "%(levelname)s %(process)d %(message)s",
            rename_fields={"levelname": "level"},
            timestamp=True,
        )
        handler.setFormatter(formatter)
    else:
        handler.setFormatter(_TextFormatter("%(asctime)s %(levelname)-7s %(message)s"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    for package in "embank_server", "embank_kernels":
        logging.getLogger(package).setLevel(level.upper())
    logging.captureWarnings(True)


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        """Whatever a table is called, it cannot start a line of its own."""
        return printable(super().formatMessage(record))
