"""Which reader a file gets. Each is imported on demand, as torch and pyarrow load slowly."""

from dataclasses import replace

from embank_server.importers.options import FILE_TYPES, ImportOptions
from embank_server.importers.source import Source, listing, part_files
from embank_server.importers.stored_tensor import StoredTensor
from embank_server.importers.tensors.tables import tensor_sources
from embank_server.store.errors import InvalidInput


def read_sources(options: ImportOptions) -> list[Source]:
    """The tables that `options` selects, under the names that they get in the store."""
    if not options.file.exists():
        raise InvalidInput(f"{options.file} does not exist")
    if not (options.file.is_file() or options.file.is_dir()):
        raise InvalidInput(f"{options.file} is a pipe or a device; save its content to a file")
    file_type = tell_type(options)
    options.allow_only(FILE_TYPES[file_type].options, f"{file_type} files")
    sources = _read(file_type, options)
    if options.table is not None:
        if len(sources) > 1:
            raise InvalidInput(
                f"{options.file}: --table names one table, but there are "
                f"{listing(each.name for each in sources)}; choose with --tensor, or use --prefix"
            )
        sources = [replace(sources[0], name=options.table)]
    return [replace(each, name=(options.prefix or "") + each.name) for each in sources]


def tell_type(options: ImportOptions) -> str:
    path = options.file
    if options.file_type:
        return options.file_type
    if (path / "emb_vector").exists():
        return "hugectr"
    if (path / ".metadata").exists() or (path.is_dir() and any(path.glob("*.distcp"))):
        return "torch-distributed"
    names = [part.name.lower() for part in part_files(path)]
    found = [kind for kind, (ends, _) in FILE_TYPES.items() if any(n.endswith(ends) for n in names)]
    if path.is_dir() and "safetensors" in found:  # Beside it are a model's vocabulary and settings.
        return "safetensors"
    if len(found) == 1 and (path.is_file() or found[0] in ("parquet", "arrow", "text")):
        if strays := [name for name in names if not name.endswith(FILE_TYPES[found[0]].endings)]:
            raise InvalidInput(f"{path} holds {listing(strays)} beside its {found[0]} parts")
        return found[0]
    raise InvalidInput(
        f"{path}: its type is unclear; name one file, or pass --file-type with one of "
        f"{', '.join(FILE_TYPES)}"
    )


def _read(file_type: str, options: ImportOptions) -> list[Source]:
    if file_type == "hugectr":
        from embank_server.importers.tensors.hugectr import read_hugectr

        return read_hugectr(options)
    if file_type == "text":
        from embank_server.importers.text.tables import read_text

        return read_text(options)
    if file_type in ("parquet", "arrow"):
        from embank_server.importers.columnar.tables import read_columnar

        return read_columnar(options, parquet=file_type == "parquet")
    return tensor_sources(_read_tensors(file_type, options), options)


def _read_tensors(file_type: str, options: ImportOptions) -> dict[str, StoredTensor]:
    if file_type in ("npy", "npz"):
        from embank_server.importers.tensors.numpy_files import read_npy, read_npz

        return read_npy(options.file) if file_type == "npy" else read_npz(options.file)
    if file_type == "safetensors":
        from embank_server.importers.tensors.safetensors_files import read_safetensors

        return read_safetensors(options.file)
    if file_type == "torch":
        from embank_server.importers.tensors.torch_files import read_state_dict

        return read_state_dict(options.file)
    if not options.allow_pickle:
        raise InvalidInput(
            f"{options.file} is a torch.distributed checkpoint, whose metadata is a pickle that "
            "can run any code; if you trust it, pass --allow-pickle"
        )
    from embank_server.importers.tensors.torch_distributed import read_checkpoint

    return read_checkpoint(options.file)
