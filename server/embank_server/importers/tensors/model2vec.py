"""model2vec's files, in which a token's vector is `embeddings[mapping[token]] * weights[token]`."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from embank_server.importers.source import Array
from embank_server.importers.stored_tensor import StoredTensor
from embank_server.store.errors import InvalidInput

_PARTS = {"embeddings", "mapping", "weights"}


def with_a_row_for_each_token(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Applies `mapping` and `weights`, if these are model2vec's tensors. Its tokenizer must lie
    beside them, because other files have tensors of the same names that mean something else."""
    names, table = (
        {name for name, each in tensors.items() if not each.aside},
        tensors.get("embeddings"),
    )
    is_floats = table and len(table.shape) == 2 and table.dtype in ("float16", "float32", "float64")
    if not (table and is_floats and {"embeddings"} < names <= _PARTS):
        return tensors
    if not (table.file.parent / "tokenizer.json").exists():
        return tensors
    rows = table.whole()
    mapping = tensors["mapping"].whole() if "mapping" in names else np.arange(len(rows))
    weights = tensors["weights"].whole() if "weights" in names else None
    _check(table.file, len(rows), mapping, weights)

    def slices(count: int) -> Iterator[Array]:
        for start in range(0, len(mapping), count):
            own = rows[mapping[start : start + count]]
            yield (
                own if weights is None else own * weights[start : start + count, None].astype(float)
            )

    dtype = table.dtype if weights is None else "float64"
    return {"embeddings": StoredTensor(table.file, (len(mapping), rows.shape[1]), dtype, slices)}


def _check(file: Path, rows: int, mapping: Array, weights: Array | None) -> None:
    if mapping.ndim != 1 or mapping.dtype.kind not in "iu":
        raise InvalidInput(
            f"{file}: mapping is {mapping.dtype} {list(mapping.shape)}, not a list of rows"
        )
    if (outside := (mapping < 0) | (mapping >= rows)).any():
        token = outside.argmax()
        raise InvalidInput(
            f"{file}: mapping gives token {token} the row {mapping[token]}, "
            f"but embeddings has {rows} rows"
        )
    if weights is not None and weights.shape != mapping.shape:
        raise InvalidInput(
            f"{file}: weights has shape {list(weights.shape)}, but there are {len(mapping)} tokens"
        )
