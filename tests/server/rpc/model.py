"""Tables of every format, random requests, and what the contract says that they return."""

import functools
from dataclasses import dataclass

import numpy as np

from embank import Feature
from embank_kernels import cpu
from embank_kernels.formats import FORMATS, FP32

ROWS = 50
POOLED = "sum", "mean", "max"
ABSENT = [-7, ROWS, 2**62]


@dataclass(frozen=True, eq=False)
class ModelTable:
    values: np.ndarray
    format: str
    keys: np.ndarray | None

    @property
    def ids(self):
        return list(range(ROWS)) if self.keys is None else self.keys.tolist()

    @functools.cached_property
    def rows(self):
        """By id, as they are after quantizing."""
        format = FORMATS[self.format]
        packed = cpu.quantize_rows(self.values, format)
        stored = cpu.dequantize_rows(packed, format, self.values.shape[1], FP32)
        return dict(zip(self.ids, stored, strict=True))


def _tables():
    rng = np.random.default_rng(0)
    keys = rng.integers(-(2**63), 2**63, ROWS)
    keys[:4] = -1, 0, -(2**63), 2**63 - 1
    tables = {}
    for format, dims in zip(
        FORMATS,
        [(4, 1), (3, 64), (8, 33), (1, 65), (5, 16), (64, 3), (7, 130), (37, 67)],
        strict=True,
    ):
        for name, dim, ids in (format, dims[0], None), (f"keyed/{format}", dims[1], keys):
            tables[name] = ModelTable(rng.standard_normal((ROWS, dim), np.float32), format, ids)
    return tables


TABLES = _tables()


def random_features(rng):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    features = []
    for number in range(rng.integers(1, 8)):
        table = pick(*TABLES)
        output, missing = (
            pick("sum", "mean", "max", "jagged", "padded"),
            pick("error", "zero", "skip", "fallback"),
        )
        pooled = output in POOLED
        max_length = pick(1, 3, 9) if output == "padded" else pick(None, None, 1, 4)
        features.append(
            Feature(
                f"f{number}",
                table,
                output,
                weighted=output in ("sum", "mean") and pick(False, True),
                shared=pick(False, False, True),
                missing=missing,
                fallback_id=pick(*TABLES[table].ids) if missing == "fallback" else None,
                max_length=max_length,
                keep=max_length and pick(None, "first", "last"),
                side=pick(None, "right", "left") if output == "padded" else None,
                quantized=not pooled
                and FORMATS[TABLES[table].format].kind != "plain"
                and pick(False, True),
                padding_id=pick(None, None, TABLES[table].ids[1], ABSENT[0]),
            )
        )
    return features


def random_bags(rng, features):
    """The bags and the weights of one request, by feature."""
    batch_size = int(rng.choice([0, 1, 2, 5]))
    bags, weights = {}, {}
    for feature in features:
        ids = TABLES[feature.table].ids + ABSENT * 4 * (feature.missing != "error")
        ids += [feature.padding_id] * 12 * (feature.padding_id is not None)
        lengths = rng.integers(0, 8, 1 if feature.shared else batch_size)
        bags[feature.name] = [[ids[i] for i in rng.integers(len(ids), size=n)] for n in lengths]
        if feature.weighted:
            weights[feature.name] = [rng.standard_normal(n, np.float32) for n in lengths]
    return bags, weights or None


def expected(feature, bags, weights):
    """The values in float64, the kept lengths, and the number of missing ids."""
    table = TABLES[feature.table]
    dim = table.values.shape[1]
    substitute = table.rows.get(feature.fallback_id, np.zeros(dim))
    results, lengths = [], []
    for number, bag in enumerate(bags):
        factors = weights[number] if feature.weighted else np.ones(len(bag))
        rows = []
        for id, factor in zip(bag, factors, strict=True):
            if id == feature.padding_id:
                rows += [np.zeros(dim)] * (feature.output not in POOLED)
            elif id in table.rows or feature.missing != "skip":
                rows.append(np.float64(factor) * table.rows.get(id, substitute))
        if limit := feature.max_length:
            rows = rows[-limit:] if feature.keep == "last" else rows[:limit]
        lengths.append(len(rows))
        if feature.output == "padded":
            padding = [np.zeros(dim)] * (limit - len(rows))
            rows = padding + rows if feature.side == "left" else rows + padding
        elif feature.output == "max":
            rows = [np.max(rows or [np.zeros(dim)], axis=0)]
        elif feature.output != "jagged":
            rows = [
                sum(rows, np.zeros(dim)) / (max(len(rows), 1) if feature.output == "mean" else 1)
            ]
        results += rows
    shape = (len(bags), feature.max_length, dim) if feature.output == "padded" else (-1, dim)
    return np.array(results).reshape(shape), lengths, len(missing_ids(feature, bags))


def missing_ids(feature, bags):
    rows = TABLES[feature.table].rows
    return [id for bag in bags for id in bag if id not in rows and id != feature.padding_id]
