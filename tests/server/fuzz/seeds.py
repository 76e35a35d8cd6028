"""Good requests for every RPC, which mutants are made from, and the tables that they name."""

from dataclasses import asdict

import numpy as np

from embank.inputs.arrays import REPLY_DTYPES
from embank.protobuf.wire import DTYPES, FORMAT_NUMBERS, encode_tensor
from embank.v1 import table_pb2, tensor_pb2, transform_pb2
from embank_kernels.cpu.arrays import DTYPES as CODE_DTYPES
from embank_kernels.formats import FORMATS
from embank_server import Table, publish
from harness.raw import bundle, lookup_request
from tests.server.rpc.model import TABLES, random_bags, random_features

WRITTEN = "written/"  # Upserts go to copies, so that the model stays true of the other tables.
VALUE_DTYPES = [tensor_pb2.D_TYPE_FP32, tensor_pb2.D_TYPE_FP16, tensor_pb2.D_TYPE_BF16]


def publish_tables(path):
    tables = {
        prefix + name: Table(table.values, keys=table.keys, format=table.format)
        for name, table in TABLES.items()
        for prefix in ("", WRITTEN)
    }
    publish(path, tables)


def lookup(rng, features=None, prefix=""):
    features = features or random_features(rng)
    bags, weights = random_bags(rng, features)
    in_order = [bag for feature in features for bag in bags[feature.name]]
    request = lookup_request(
        [_feature_fields(feature, prefix) for feature in features],
        [id for bag in in_order for id in bag],
        [len(bag) for bag in in_order],
        next((len(bags[feature.name]) for feature in features if not feature.shared), 1),
        dtype=_pick(rng, list(REPLY_DTYPES.values())),
    )
    if weights:
        every = [bag for own in weights.values() for bag in own]
        request.weights.CopyFrom(encode_tensor(np.concatenate([np.empty(0, np.float32), *every])))
    return request


def score(rng):
    name, count = _pick(rng, list(TABLES)), rng.integers(4)
    table = TABLES[name]
    features = [{"name": name, "output": "OUTPUT_SCORES", "metric": rng.integers(4)}]
    features[0] |= {"top_k": _pick(rng, [None, 1, 5]), "missing": rng.integers(2, 4)}
    features += [{"name": "query", "table": name, "output": "OUTPUT_MAX"}] * rng.integers(2)
    lengths = rng.integers(0, 20, count * len(features))
    request = lookup_request(features, rng.choice(table.ids, lengths.sum()), lengths, count)
    if len(features) == 1:
        queries = rng.standard_normal(count * table.values.shape[1], np.float32)
        request.queries.CopyFrom(encode_tensor(queries))
    return request


def search(rng):
    request = score(rng)
    first = request.schema.features[0]
    first.output, first.missing, first.top_k = "OUTPUT_SEARCH", 0, _pick(rng, [1, 5, 99])
    first.within = _pick(rng, ["", *TABLES])
    return request


def stream_message(rng):
    """Its requests have one schema, so they are batched together."""
    features = random_features(rng)
    return bundle(*(lookup(rng, features) for _ in range(3)))


def convert(rng):
    format, axes, dim = _pick(rng, list(FORMATS.values())), _axes(rng), _dim(rng)
    if rng.integers(2):
        request = transform_pb2.Quantize(
            values=_floats(rng, [*axes, dim]), format=FORMAT_NUMBERS[format.name]
        )
        if format.kind != "plain" and rng.integers(2):
            request.rounding, request.seed = tensor_pb2.ROUNDING_STOCHASTIC, 7
        if format.kind == "fp8" and rng.integers(3):
            request.scaling = rng.integers(4)
        elif format.kind == "fp8":
            request.scale.CopyFrom(_ones(_pick(rng, [[1], [*axes, 1], [1] * len(axes) + [dim]])))
        return transform_pb2.ConvertRequest(quantize=request)
    top = 64 if format.kind == "plain" else 120  # So that every value fits fp16.
    codes = rng.integers(0, top, [*axes, format.code_bytes(dim)], np.uint8)
    header = dict.fromkeys(
        ["scales", "biases"][: format.header_values], _ones(_pick(rng, [[1], [*axes, 1]]))
    )
    quantized = tensor_pb2.QuantizedTensor(
        format=FORMAT_NUMBERS[format.name],
        dim=dim,
        codes=encode_tensor(codes.view(CODE_DTYPES[format.name])),
        **header,
    )
    request = transform_pb2.Dequantize(quantized=quantized, dtype=_pick(rng, VALUE_DTYPES))
    return transform_pb2.ConvertRequest(dequantize=request)


def rebatch(rng):
    sizes, broadcast = rng.integers(0, 4, rng.integers(1, 4)).tolist(), bool(rng.integers(2))
    bags = rng.integers(1, 4) * (len(sizes) if broadcast else sum(sizes))
    return transform_pb2.RebatchRequest(
        **_jagged(rng, bags), batch_sizes=sizes, broadcast=broadcast
    )


def pad(rng):
    request = transform_pb2.PadRequest(
        **_jagged(rng, rng.integers(5)),
        max_length=rng.integers(6),
        keep=rng.integers(3),
        side=rng.integers(3),
    )
    if rng.integers(2):
        request.pad_value.CopyFrom(encode_tensor(np.ones(1, DTYPES[request.values.dtype])))
    return request


def list_tables(rng):
    return table_pb2.ListTablesRequest(min_version=1, sample_ids=rng.integers(4))


def upsert(rng):
    request = table_pb2.UpsertRequest(metadata={"step": "1"})
    for name in rng.choice(list(TABLES), rng.integers(1, 3), replace=False):
        table, count = TABLES[name], rng.integers(1, 6)
        ids = rng.permutation(table.ids)
        edit = request.tables.add(
            table=WRITTEN + name,
            ids=encode_tensor(ids[:count]),
            vectors=_floats(rng, [count, table.values.shape[1]]),
        )
        if table.keys is not None:
            edit.delete_ids.CopyFrom(encode_tensor(ids[-2:]))
    return request


def erase(rng):
    name = rng.choice(list(TABLES))
    ids = encode_tensor(rng.choice(TABLES[name].ids, rng.integers(1, 4)))
    return table_pb2.EraseRequest(tables=WRITTEN + name, ids=ids, metadata={"ticket": "1"})


UNARY = {
    "Lookup": lookup,
    "Score": score,
    "Search": search,
    "Convert": convert,
    "Rebatch": rebatch,
    "Pad": pad,
    "ListTables": list_tables,
    "Upsert": upsert,
    "Erase": erase,
    "ListSources": lambda rng: table_pb2.ListSourcesRequest(),
}


def _feature_fields(feature, prefix):
    fields = asdict(feature) | {"report_missing": feature.missing == "skip"}
    for name in "output", "missing", "keep", "side":
        fields[name] = fields[name] and f"{name}_{fields[name]}".upper()
    return fields | {"table": prefix + feature.table}


def _pick(rng, choices):
    return choices[rng.integers(len(choices))]


def _axes(rng):
    return rng.integers(0, 4, rng.integers(3)).tolist()


def _dim(rng):
    return _pick(rng, [1, 3, 16, 17, 65])


def _floats(rng, shape):
    return encode_tensor(rng.standard_normal(shape).astype(DTYPES[_pick(rng, VALUE_DTYPES)]))


def _ones(shape):
    return encode_tensor(np.ones(shape, np.float32))


def _jagged(rng, bags):
    lengths = rng.integers(0, 5, bags, _pick(rng, [np.int32, np.int64]))
    values = rng.integers(0, 9, [lengths.sum(), *_axes(rng)]).astype(np.float32)
    values = values.astype(_pick(rng, list(DTYPES.values())))
    return {"values": encode_tensor(values), "lengths": encode_tensor(lengths)}
