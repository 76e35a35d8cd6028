"""What the bytes in golden.json mean. They are the contract: add to them, and change none."""

import numpy as np

from embank.protobuf.wire import encode_tensor
from embank.v1 import lookup_pb2 as lookup
from embank.v1 import table_pb2 as table
from embank.v1 import transform_pb2 as transform


def tensor(dtype, values):
    return encode_tensor(np.array(values, dtype))


RANKING = lookup.LookupRequest(
    schema={
        "features": [
            {
                "name": "history",
                "table": "movies",
                "output": "OUTPUT_PADDED",
                "max_length": 2,
                "side": "SIDE_LEFT",
                "missing": "MISSING_SKIP",
                "shared": True,
            },
            {"name": "genres", "output": "OUTPUT_MEAN", "weighted": True},
            {
                "name": "movies",
                "output": "OUTPUT_JAGGED",
                "missing": "MISSING_FALLBACK",
                "fallback_id": 31,
                "max_length": 1,
                "keep": "KEEP_LAST",
                "quantized": True,
            },
            {"name": "taste", "table": "genres", "output": "OUTPUT_SUM", "shared": True},
        ]
    },
    batch_size=2,
    ids=tensor("i8", [-1, 1029, 1, 2, 3, 1029, 7, 1, 2]),
    lengths=tensor("i4", [2, 1, 2, 2, 0, 2]),
    weights=tensor("f4", [2, 1, 3]),
    dtype="D_TYPE_FP16",
    version=1,
)
RANKED = lookup.LookupResponse(
    version=1,
    pooled={"values": tensor("f2", [[2, 4], [9, 12.5]]), "column_offsets": [0, 2]},
    shared_pooled={"values": tensor("f2", [[4, 6]]), "column_offsets": [0, 2]},
    sequences=[
        {
            "name": "history",
            "lengths": tensor("i4", [1]),
            "values": tensor("f2", [[[0, 0], [255, 0]]]),
        },
        {
            "name": "movies",
            "lengths": tensor("i4", [1, 0]),
            "quantized": {
                "format": "ROW_FORMAT_UINT8",
                "dim": 2,
                "codes": tensor("u1", [[0, 255]]),
                "scales": tensor("f4", [[1]]),
                "biases": tensor("f4", [[0]]),
            },
        },
    ],
    missing_counts=[1, 0, 1, 0],
)
TYPED = lookup.LookupRequest(
    schema={"features": [{"name": "genres"}]},
    batch_size=1,
    ids={"ints": [4]},
    lengths={"ints": [1]},
    min_version=1,
)
NO_SUCH_ID = {
    "code": 5,
    "reason": "ERROR_REASON_ID_NOT_FOUND",
    "metadata": {"feature": "genres", "table": "genres", "id": "4"},
}
UINT4 = {
    "format": "ROW_FORMAT_UINT4",
    "dim": 3,
    "codes": tensor("u1", [[0xF0, 0x03]]),
    "scales": tensor("f4", [[2]]),
    "biases": tensor("f4", [[1]]),
}
CPU = {"generation": 1, "dim": 2, "placement": "PLACEMENT_CPU"}

# By name: the RPC, its request and its reply, in the order in which they are sent.
EXCHANGES = {
    "lookup": ("Lookup", RANKING, RANKED),
    "streamed lookup": (
        "LookupStream",
        lookup.LookupStreamRequest(requests=[{"tag": 7, "request": RANKING, "timeout_us": 10**8}]),
        lookup.LookupStreamResponse(responses=[{"tag": 7, "response": RANKED}]),
    ),
    "streamed error": (
        "LookupStream",
        lookup.LookupStreamRequest(requests=[{"tag": 8, "request": TYPED}]),
        lookup.LookupStreamResponse(responses=[{"tag": 8, "error": NO_SUCH_ID}]),
    ),
    "quantize": (
        "Convert",
        transform.ConvertRequest(
            quantize={"values": tensor("f4", [[1, 31, 7]]), "format": "ROW_FORMAT_UINT4"}
        ),
        transform.ConvertResponse(quantized=UINT4),
    ),
    "dequantize": (
        "Convert",
        transform.ConvertRequest(dequantize={"quantized": UINT4, "dtype": "D_TYPE_FP16"}),
        transform.ConvertResponse(values=tensor("f2", [[1, 31, 7]])),
    ),
    "rebatch": (
        "Rebatch",
        transform.RebatchRequest(
            values=tensor("i8", [1, 2, 3, 4]),
            lengths=tensor("i4", [1, 2, 1, 0]),
            batch_sizes=[1, 1],
        ),
        transform.RebatchResponse(
            values=tensor("i8", [1, 4, 2, 3]), lengths=tensor("i4", [1, 1, 2, 0])
        ),
    ),
    "pad": (
        "Pad",
        transform.PadRequest(
            values=tensor("i8", [1, 2, 3, 4]),
            lengths=tensor("i4", [3, 1]),
            max_length=2,
            pad_value=tensor("i8", [-1]),
            keep="KEEP_LAST",
            side="SIDE_LEFT",
        ),
        transform.PadResponse(values=tensor("i8", [[2, 3], [-1, 4]])),
    ),
    "list tables": (
        "ListTables",
        table.ListTablesRequest(min_version=1),
        table.ListTablesResponse(
            version=1,
            tables=[
                {"name": "genres", "format": "ROW_FORMAT_FP32", "rows": 4, **CPU},
                {"name": "movies", "format": "ROW_FORMAT_UINT8", "rows": 2, "keyed": True, **CPU},
            ],
        ),
    ),
    "upsert": (
        "Upsert",
        table.UpsertRequest(
            tables=[
                {
                    "table": "movies",
                    "ids": tensor("i8", [5]),
                    "vectors": tensor("f4", [[0, 1]]),
                    "delete_ids": tensor("i8", [6]),
                    "if_generation": 1,
                }
            ],
            metadata={"run": "7"},
        ),
        table.UpsertResponse(version=2),
    ),
}
