"""Picks the reader for a file, and names and checks the tables that it gives."""

import contextlib
import pkgutil
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from embank_server.importers.file_types import FILE_TYPES, unpacked
from embank_server.importers.ids.keys import read_keys, refuse_text_options, with_keys
from embank_server.importers.options import ImportOptions
from embank_server.importers.parts import check_order, part_files
from embank_server.importers.source import Block, Source, listing
from embank_server.importers.tensors.tables import tensor_sources
from embank_server.importers.text.word2vec import word2vec_type
from embank_server.store.errors import InvalidInput, StoreError


def read_sources(options: ImportOptions) -> list[Source]:
    """The tables that `options` selects, under the names that they get in the store."""
    for path in filter(None, (options.file, options.keys)):
        if not path.exists():
            raise InvalidInput(f"{path} does not exist")
        # A plain list of keys is read only once, so that one may come from a pipe.
        if not (
            path.is_file() or path.is_dir() or (path == options.keys and path.suffix != ".tsv")
        ):
            raise InvalidInput(f"{path} is a pipe or a device; save its content to a file")
    with _naming_the_file(options.file):
        sources = _read(tell_type(options), options)
    if options.table is not None:
        if len(sources) > 1:
            raise InvalidInput(
                f"{options.file}: --table names one table, but there are "
                f"{listing(each.name for each in sources)}; choose with --tensor, or use --prefix"
            )
        sources = [replace(sources[0], name=options.table)]

    def blocks(source: Source) -> Iterator[Block]:
        with _naming_the_file(options.file):
            yield from source.blocks

    prefix = options.prefix or ""
    return [replace(each, name=prefix + each.name, blocks=blocks(each)) for each in sources]


def tell_type(options: ImportOptions) -> str:
    path = options.file
    if options.file_type:
        return options.file_type
    if (path / "emb_vector").exists():
        return "hugectr"
    if (path / ".metadata").exists() or (path.is_dir() and any(path.glob("*.distcp"))):
        return "torch-distributed"
    if path.suffix == ".distcp":
        raise InvalidInput(
            f"{path} is one rank's share of a checkpoint; import its folder, with --allow-pickle"
        )
    is_bin = path.is_file() and unpacked(path).suffix.lower() == ".bin"
    if is_bin and (kind := word2vec_type(path)):
        return kind
    names = [part.name.lower() for part in part_files(path)]
    found = [
        kind for kind, each in FILE_TYPES.items() if any(n.endswith(each.endings) for n in names)
    ]
    if path.is_dir():  # Beside a model's weights are its vocabulary and settings.
        if "safetensors" in found:
            return "safetensors"
        if any(path.glob("pytorch_model*.bin")):
            return "torch"
    if len(found) == 1 and (path.is_file() or FILE_TYPES[found[0]].gives == "table"):
        if strays := [name for name in names if not name.endswith(FILE_TYPES[found[0]].endings)]:
            raise InvalidInput(f"{path} holds {listing(strays)} beside its {found[0]} parts")
        return found[0]
    raise InvalidInput(
        f"{path}: its type is unclear; name one file, or pass --file-type with one of "
        f"{', '.join(FILE_TYPES)}"
    )


def _read(kind: str, options: ImportOptions) -> list[Source]:
    file_type = FILE_TYPES[kind]
    options.allow_only(file_type.options, f"{kind} files")
    if kind == "torch-distributed" and not options.allow_pickle:
        raise InvalidInput(
            f"{options.file} is a torch.distributed checkpoint, whose metadata is a pickle that "
            "can run any code; if you trust it, pass --allow-pickle"
        )
    if kind == "torch-distributed" and find_spec("torch") is None:
        raise InvalidInput(
            f"{options.file} is a torch.distributed checkpoint, whose metadata only torch can "
            "read: pip install torch"
        )
    if kind not in ("text", "word2vec-binary"):
        refuse_text_options(options)
    read = pkgutil.resolve_name(f"{__package__}.{file_type.reader}")
    if file_type.gives == "tensors":
        return tensor_sources(read(options.file), options)
    source: Source = read(options)
    if source.ids == "none":
        check_order(options.file)
    if options.keys is not None:
        # Of two text files, --header speaks of the table.
        key_options = replace(options, header=None) if kind == "text" else options
        source = with_keys(source, read_keys(options.keys, key_options, source.rows), options)
    return [source]


@contextlib.contextmanager
def _naming_the_file(path: Path) -> Iterator[None]:
    """Turns whatever a parser raises on a damaged file into an error that names the file."""
    try:
        yield
    except StoreError:
        raise
    except Exception as error:
        raise InvalidInput(f"{path} cannot be read: {type(error).__name__}: {error}") from error
