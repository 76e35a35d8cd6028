"""The sparse model folders of HugeCTR and its Hierarchical Parameter Server."""

import numpy as np

from embank_kernels.formats import FP32
from embank_server.importers.file_types import default_name
from embank_server.importers.options import ImportOptions
from embank_server.importers.source import Block, Source, block_rows
from embank_server.importers.stored_tensor import map_array
from embank_server.store.errors import InvalidInput

KEY_FILE, VECTOR_FILE = "key", "emb_vector"
_KEY, _VALUE = np.dtype("<i8"), np.dtype("<f4")


def read_hugectr(options: ImportOptions) -> Source:
    """Reads a folder's keys and vectors. Neither has a header, so their sizes give the dim."""
    key_file, vector_file = options.file / KEY_FILE, options.file / VECTOR_FILE
    rows, stray_bytes = divmod(key_file.stat().st_size, _KEY.itemsize)
    if stray_bytes or not rows:
        raise InvalidInput(f"{key_file} is cut off in row {rows}: each key is 8 bytes")
    size = vector_file.stat().st_size
    dim = options.dim or max(1, size // _VALUE.itemsize // rows)
    if size != rows * dim * _VALUE.itemsize:
        found = "are no whole number of fp32 values for each"
        if options.dim:
            found = f"end in row {size // (dim * _VALUE.itemsize)} at --dim {dim}"
        raise InvalidInput(
            f"{key_file} has {rows} keys, but the {size} bytes of {vector_file} {found}; "
            "one of the two files is cut off or belongs to another table"
        )
    keys = map_array(key_file, 0, (rows,), _KEY)
    vectors = map_array(vector_file, 0, (rows, dim), _VALUE)
    step = block_rows(dim)
    blocks = (
        Block(
            vectors[start : start + step], keys[start : start + step], min(1, (start + step) / rows)
        )
        for start in range(0, rows, step)
    )
    name = default_name(options.file)
    return Source(name, dim, FP32, "integer", rows, blocks, lambda r: f"{options.file}, row {r}")
