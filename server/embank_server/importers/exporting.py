"""Writes a table's values and ids to a Parquet or safetensors file."""

import json
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from embank_kernels import cpu
from embank_kernels.formats import FP32, RowFormat
from embank_server.importers.source import Array
from embank_server.store.errors import InvalidInput
from embank_server.store.tables.sources import RowSource

_SAFETENSORS_DTYPES = {"fp32": "F32", "fp16": "F16", "bf16": "BF16"}


def export_table(table: RowSource, path: Path) -> None:
    """Writes one table to a file, which appears whole or not at all."""
    writers = {".safetensors": _write_safetensors, ".parquet": _write_parquet}
    if path.suffix not in writers:
        raise InvalidInput(f"{path} must end in .safetensors or .parquet")
    draft = path.with_name(f".embank-{secrets.token_hex(8)}")
    if not draft.parent.is_dir():
        raise InvalidInput(f"there is no folder {draft.parent}")
    try:
        with draft.open("xb") as file:
            writers[path.suffix](table, file)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _decode(table: RowSource, dtype: RowFormat) -> Iterator[tuple[Array, Array]]:
    """The ids and the values of each chunk."""
    start = 0
    for rows, keys in table.chunks:
        ids = np.arange(start, start + len(rows)) if keys is None else keys
        yield ids, cpu.dequantize_rows(rows, table.format, table.dim, dtype)
        start += len(rows)


def _write_safetensors(table: RowSource, file: BinaryIO) -> None:
    """Streams the two tensors side by side; the library's writer needs them whole in memory."""
    assert table.rows is not None
    dtype = table.format if table.format.kind == "plain" else FP32
    id_bytes = 8 * table.rows if table.keyed else 0
    header = {
        "vectors": {
            "dtype": _SAFETENSORS_DTYPES[dtype.name],
            "shape": [table.rows, table.dim],
            "data_offsets": [id_bytes, id_bytes + table.rows * dtype.code_bytes(table.dim)],
        }
    }
    if table.keyed:
        header["ids"] = {"dtype": "I64", "shape": [table.rows], "data_offsets": [0, id_bytes]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    ids_end = file.write(len(text).to_bytes(8, "little") + text)
    vectors_end = ids_end + id_bytes
    for ids, values in _decode(table, dtype):
        if table.keyed:
            file.seek(ids_end)
            ids_end += file.write(ids.tobytes())
        file.seek(vectors_end)
        vectors_end += file.write(values.tobytes())


def _write_parquet(table: RowSource, file: BinaryIO) -> None:
    """Values are fp32 whatever the format, since Spark reads no narrower float."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.schema({"id": pa.int64(), "vector": pa.list_(pa.float32(), table.dim)})
    with pq.ParquetWriter(file, schema, use_dictionary=False) as writer:
        for ids, values in _decode(table, FP32):
            vectors = pa.FixedSizeListArray.from_arrays(pa.array(values.ravel()), table.dim)
            writer.write_batch(pa.record_batch([pa.array(ids), vectors], schema))
