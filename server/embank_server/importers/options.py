"""The options for importing one file, from the command line or a TOML file."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal

from embank_server.store.errors import InvalidInput

IdKind = Literal["none", "integer", "string"]

LAYOUT_NAMES = (
    "torchrec-int8",
    "torchrec-int4",
    "torchrec-int2",
    "torchrec-fp16",
    "fused-8bit",
    "fused-4bit",
)

_FOR_EVERY_FILE = (
    "file",
    "file_type",
    "table",
    "prefix",
    "format",
    "rounding",
    "seed",
    "partitions",
    "allow_pickle",
    "hashed",
)


@dataclass(frozen=True)
class ImportOptions:
    """Each field is the option of `embank-server import` with the same name."""

    file: Path
    file_type: str | None = None
    table: str | None = None
    prefix: str | None = None
    format: str | None = None
    rounding: str | None = None
    seed: int | None = None
    partitions: int | None = None

    tensor: tuple[str, ...] = ()
    keys: Path | None = None
    keys_tensor: str | None = None
    layout: str | None = None
    dim: int | None = None
    fallback_id: int | None = None
    allow_pickle: bool = False

    ids: IdKind | None = None
    hashed: bool | None = None
    id_column: str | None = None
    vector_columns: str | None = None

    header: bool | None = None
    skip_lines: int | None = None
    delimiter: str | None = None
    decimal: str | None = None
    quoting: str | None = None
    encoding: str | None = None

    def allow_only(self, names: Collection[str], subject: str) -> None:
        others = {field.name for field in fields(self)} - {*_FOR_EVERY_FILE, *names}
        self.refuse(sorted(others), subject)

    def refuse(self, names: Collection[str], subject: str) -> None:
        for name in names:
            if getattr(self, name) not in (None, ()):
                flag = "no-header" if getattr(self, name) is False else name.replace("_", "-")
                raise InvalidInput(f"{self.file}: --{flag} does not apply to {subject}")
