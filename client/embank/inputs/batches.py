"""The inputs of a lookup, from whichever form they come in, as flat buffers."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from embank.errors import InvalidRequest
from embank.inputs.arrays import as_array, as_lengths, as_values
from embank.inputs.features import Schema
from embank.inputs.ids import ids_and_strings, pack_integers

_READY_DTYPES = frozenset(map(np.dtype, ["<i4", "<i8"]))
_ID_DTYPES = _READY_DTYPES | {np.dtype("<u8")}
_LISTS = {list, tuple}
_describe = operator.attrgetter("dtype", "shape", "strides")
_WORTH_NARROWING_BYTES = 8 << 10
_MAX_KEPT_LENGTHS = 1 << 15  # In each entry of a cache.


@dataclass(eq=False, slots=True)
class Batch:
    """Flat buffers, feature by feature in the order of the features: the fastest input.

    Attributes:
        ids: The ids of every bag.
        lengths: The size of each bag. A feature has a bag for each sample, or one if it is shared.
        weights: One for each id of the weighted features, and none for the others.
    """

    ids: Any
    lengths: Any
    weights: Any = None


class Buffers(NamedTuple):
    """Contiguous arrays with one axis, which may be the caller's own."""

    ids: NDArray[Any]
    lengths: NDArray[Any]
    weights: NDArray[np.float32] | None
    strings: NDArray[np.bool_] | None = None  # Which of the ids were strings, if any were.


class Matrices(NamedTuple):
    """The caller's own id matrices, whose bytes go into a request one after the other."""

    ids: list[NDArray[Any]]
    lengths: NDArray[np.int32]
    size_bytes: int  # Of the ids.


def flatten(schema: Schema, inputs: Any, weights: Mapping[str, Any] | None) -> Buffers | Matrices:
    if isinstance(inputs, Batch) and weights is None:
        return _buffers(inputs.ids, inputs.lengths, inputs.weights)
    if isinstance(inputs, Mapping):
        if weights is None and (buffers := _flatten_alike(schema, inputs)):
            return buffers
        return _join(schema, _split_mapping(schema, inputs, weights or {}))
    if weights is not None:
        raise InvalidRequest(f"weights= goes with a dict; a {type(inputs).__name__} holds its own")
    if hasattr(inputs, "keys") and _is_jagged(inputs):
        return _join(schema, _split_keyed_jagged(inputs))
    raise InvalidRequest(
        f"inputs must be a dict, a Batch or a KeyedJaggedTensor, not {type(inputs).__name__}"
    )


def narrowed(parts: list[NDArray[Any]], size_bytes: int) -> tuple[list[NDArray[Any]], int]:
    """The same ids and their bytes, as int32 if they all fit. A few are not worth a look."""
    if size_bytes < _WORTH_NARROWING_BYTES or parts[0].itemsize == 4:
        return parts, size_bytes
    if parts[0].size and not -(2**31) <= parts[0].item(0) < 2**31:  # As with hashes.
        return parts, size_bytes
    wide = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=None)
    narrow = wide.astype(np.int32)
    return ([narrow], narrow.nbytes) if (narrow == wide).all() else (parts, size_bytes)


def string_features(schema: Schema, buffers: Buffers) -> frozenset[str]:
    """The names of those that have a string among their ids."""
    assert buffers.strings is not None
    samples = schema.batch_size(len(buffers.lengths))
    bag_ends = np.cumsum([1 if name in schema.shared else samples for name in schema.names])
    id_ends = np.concatenate([[0], buffers.lengths.cumsum()])[bag_ends]
    parts = np.split(buffers.strings, id_ends[:-1])
    return frozenset(name for name, own in zip(schema.names, parts, strict=True) if own.any())


def _flatten_alike(schema: Schema, inputs: Mapping[str, Any]) -> Buffers | Matrices | None:
    """Converts all features at once if they are all matrices, or all lists, of plain integers.

    Otherwise None: feature by feature is slower, but takes any form and names what is wrong.
    """
    if schema.weighted or len(inputs) != len(schema.names):
        return None
    features: list[Any] = list(map(inputs.get, schema.names))
    forms = set(map(type, features))
    if forms == {np.ndarray}:
        if layout := _matrix_layout(schema, tuple(map(_describe, features))):
            return Matrices(features, *layout)
    elif forms <= _LISTS:
        bags = _chained(features)
        if set(map(type, bags)) <= _LISTS and (ids := pack_integers(_chained(bags))) is not None:
            _check_bag_counts(schema, list(map(len, features)))
            return Buffers(ids, _lengths(bags), None)
    return None


@lru_cache(maxsize=128)
def _matrix_layout(
    schema: Schema, described: tuple[Any, ...]
) -> tuple[NDArray[np.int32], int] | None:
    """The lengths and the bytes of the ids, if the server takes the matrices as they are."""
    dtypes, shapes, strides = zip(*described, strict=True)
    dtype = dtypes[0]
    if dtype not in _ID_DTYPES or len(set(dtypes)) > 1 or set(map(len, shapes)) != {2}:
        return None
    counts, widths = zip(*shapes, strict=True)
    gapless = tuple((width * dtype.itemsize, dtype.itemsize) for width in widths)
    if strides != gapless or sum(counts) > _MAX_KEPT_LENGTHS:
        return None
    _check_bag_counts(schema, counts)
    lengths = np.array(widths, np.int32).repeat(counts)
    return lengths, sum(map(operator.mul, counts, widths)) * dtype.itemsize


def _chained(lists: Iterable[Any]) -> list[Any]:
    return reduce(operator.iadd, lists, [])  # Twice as fast as itertools.chain.


def _lengths(bags: Sequence[Any]) -> NDArray[np.int32]:
    return np.fromiter(map(len, bags), np.int32, len(bags))


def _buffers(ids: Any, lengths: Any, weights: Any) -> Buffers:
    numbers, strings = (ids, None) if _is_ready(ids) else ids_and_strings(ids, "ids")
    return Buffers(
        numbers,
        lengths if _is_ready(lengths) else as_lengths(lengths),
        None if weights is None else _as_weights(weights, "weights"),
        strings,
    )


def _is_ready(integers: Any) -> bool:
    """The server takes these bytes as they are."""
    return (
        type(integers) is np.ndarray
        and integers.dtype in _READY_DTYPES
        and integers.strides == (integers.itemsize,)
    )


def _as_weights(weights: Any, what: str) -> NDArray[np.float32]:
    array = as_values(weights, what)
    if array.ndim != 1:
        raise InvalidRequest(f"{what} must have one axis, not shape {list(array.shape)}")
    return np.ascontiguousarray(array, np.float32)


def _is_jagged(bags: Any) -> bool:
    return hasattr(bags, "lengths") and callable(getattr(bags, "values", None))


def _ask(jagged: Any, method: str) -> Any:
    """What an optional method of a TorchRec tensor returns."""
    return getattr(jagged, method)() if hasattr(jagged, method) else None


def _jagged_buffers(jagged: Any) -> Buffers:
    buffers = _buffers(jagged.values(), jagged.lengths(), _ask(jagged, "weights_or_none"))
    ids, lengths, weights, _ = buffers
    # The server sees only the totals, so a fault here could move ids to another feature.
    if lengths.min(initial=0) < 0 or lengths.sum() != len(ids):
        raise InvalidRequest(f"lengths must not be negative, and must add up to the {len(ids)} ids")
    if weights is not None and len(weights) != len(ids):
        raise InvalidRequest(f"there are {len(weights)} weights for {len(ids)} ids")
    return buffers


def _split_keyed_jagged(jagged: Any) -> dict[str, Buffers]:
    if _ask(jagged, "inverse_indices_or_none") is not None:
        raise InvalidRequest("inverse indices are not supported; mark repeated bags as shared")
    ids, lengths, weights, strings = _jagged_buffers(jagged)
    keys = list(jagged.keys())
    strides = _ask(jagged, "stride_per_key") or [len(lengths) // len(keys) for _ in keys]
    if sum(strides) != len(lengths):
        raise InvalidRequest(f"{len(lengths)} lengths do not divide among {len(keys)} keys")
    features = {}
    first_bag = first_id = 0
    for key, stride in zip(keys, strides, strict=True):
        own_lengths = lengths[first_bag : first_bag + stride]
        own = slice(first_id, first_id + int(own_lengths.sum()))
        features[key] = Buffers(
            ids[own],
            own_lengths,
            None if weights is None else weights[own],
            None if strings is None else strings[own],
        )
        first_bag, first_id = first_bag + stride, own.stop
    return features


def _split_mapping(
    schema: Schema, inputs: Mapping[str, Any], weights: Mapping[str, Any]
) -> dict[str, Buffers]:
    if not isinstance(weights, Mapping):
        raise InvalidRequest("weights must be a dict from a feature's name to its bags of weights")
    for name in chain(inputs, weights):
        if name not in schema.names:
            raise InvalidRequest(f"there are inputs for {name!r}, but no feature has that name")
        if name in weights and name not in schema.weighted:
            raise InvalidRequest(f"feature {name!r} has weights; give it weighted=True")
    return {name: _feature(name, bags, weights.get(name)) for name, bags in inputs.items()}


def _feature(name: str, bags: Any, weights: Any) -> Buffers:
    what = f"the ids of feature {name!r}"
    if _is_jagged(bags):
        buffers = _jagged_buffers(bags)
    else:
        ids, lengths = _unnest(bags, what)
        numbers, strings = ids_and_strings(ids, what)
        buffers = Buffers(numbers, lengths, None, strings)
    if weights is None:
        return buffers
    what = f"the weights of feature {name!r}"
    if buffers.weights is not None:
        raise InvalidRequest(f"{what} are given twice")
    weights, lengths = _unnest(weights, what)
    if not np.array_equal(lengths, buffers.lengths):
        raise InvalidRequest(
            f"{what} must have the same bags as its ids, with a weight for each id"
        )
    return buffers._replace(weights=_as_weights(weights, what))


def _unnest(bags: Any, what: str) -> tuple[Any, NDArray[np.int32]]:
    """The entries and the lengths of a list of bags, or of an array [bags, entries]."""
    if not isinstance(bags, list | tuple):
        array = as_array(bags, what)
        if array.ndim == 2:
            return array.reshape(-1), np.full(len(array), array.shape[1], np.int32)
        bags = array.tolist() if array.ndim else [bags]
    if not set(map(type, bags)) <= _LISTS:
        bags = [_as_list(bag, what) for bag in bags]
    return _chained(bags), _lengths(bags)


def _as_list(bag: Any, what: str) -> Any:
    if isinstance(bag, list | tuple | range):
        return bag
    array = as_array(bag, what)
    if array.ndim != 1:
        raise InvalidRequest(
            f"{what} must be a list of bags, such as [[1, 2]] for one sample or [[1], [2]] for "
            f"two; found {bag!r:.40} in place of a bag"
        )
    return array.tolist()


def _check_bag_counts(schema: Schema, counts: Sequence[int]) -> None:
    """The server sees only their sum, so a fault here would move bags to another feature."""
    first = samples = None
    for name, bags in zip(schema.names, counts, strict=True):
        if name in schema.shared:
            if bags != 1:
                raise InvalidRequest(f"feature {name!r} is shared and takes one bag, not {bags}")
        elif first is None:
            first, samples = name, bags
        elif bags != samples:
            raise InvalidRequest(f"feature {name!r} has {bags} bags, but {first!r} has {samples}")


def _join(schema: Schema, features: Mapping[str, Buffers]) -> Buffers:
    for name in schema.names:
        if name not in features:
            raise InvalidRequest(f"the inputs have no bags for feature {name!r}")
    _check_bag_counts(schema, [len(features[name].lengths) for name in schema.names])
    weights = []
    for name in schema.names:
        own = features[name]
        if name in schema.weighted:
            if own.weights is None:
                raise InvalidRequest(f"feature {name!r} is weighted, but has no weights")
            weights.append(own.weights)
        # A KeyedJaggedTensor has weights for all its keys or for none, so ones stand for none.
        elif own.weights is not None and (own.weights != 1).any():
            raise InvalidRequest(f"feature {name!r} has weights; give it weighted=True")
    parts, strings = [features[name] for name in schema.names], None
    if any(own.strings is not None for own in parts):
        strings = np.concatenate(
            [np.zeros(len(own.ids), bool) if own.strings is None else own.strings for own in parts]
        )
    return Buffers(
        np.concatenate([own.ids for own in parts]),
        np.concatenate([own.lengths for own in parts]),
        np.concatenate(weights) if weights else None,
        strings,
    )
