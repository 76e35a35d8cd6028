"""Models that Hugging Face saved as a folder, or as several files with an index."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from embank_server.importers.stored_tensor import StoredTensor
from embank_server.store.errors import InvalidInput

Tensors = dict[str, StoredTensor]


def read_sharded(path: Path, globs: Sequence[str], read_file: Callable[[Path], Tensors]) -> Tensors:
    """Reads a file, an index of files, or a folder, in which `globs` are tried in turn."""
    if path.is_dir():
        found = next(filter(None, (list(path.glob(glob)) for glob in globs)), [])
        if len(found) != 1:
            raise InvalidInput(
                f"{path} holds {len(found)} files like {' or '.join(globs)}; name the one to import"
            )
        path = found[0]
    if path.suffix != ".json":
        return read_file(path)
    try:
        weight_map = json.loads(path.read_bytes())["weight_map"]
        files = {name: path.parent / file for name, file in weight_map.items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InvalidInput(f"{path} is not an index with a weight_map") from error
    if missing := sorted(file.name for file in set(files.values()) if not file.is_file()):
        raise InvalidInput(f"{path} lists {missing[0]}, which is not beside it")
    shards = {file: read_file(file) for file in sorted(set(files.values()))}
    for name, file in files.items():
        if name not in shards[file]:
            raise InvalidInput(f"{path} says that {file.name} holds {name}, but it does not")
    notes = {name: each for shard in shards.values() for name, each in shard.items() if each.aside}
    return notes | {name: shards[file][name] for name, file in files.items()}
