"""A scan's bound is never below a row's score, and not far above it."""

import platform

import numpy as np
import pytest

from embank_kernels import cpu
from embank_kernels.backend import METRICS
from embank_kernels.bounds import bar_of
from embank_kernels.cpu.entry import EntryPoint, _declared
from embank_kernels.cpu.ops import scanning
from embank_kernels.cpu.ops.scanning import (
    AHEAD,
    ROWS,
    TOGETHER,
    Layout,
    Sieve,
    multiply,
    passing,
    unpack,
)
from embank_kernels.formats import FORMATS
from embank_kernels.records import Span
from tests.kernels.cpu.test_targets import run_for
from tests.server.search.oracle import awkward_queries, awkward_rows


@EntryPoint
def _pass_at(
    layout: Layout, sieve: Sieve, addresses: Span[int], scores: Span[float], passed: Span[int]
) -> None:
    unpack(layout, sieve, addresses.address)
    for query, probe in enumerate(layout.probes):
        if query % TOGETHER == 0:
            multiply(layout, sieve, query, min(TOGETHER, len(layout.probes) - query))
        for at in range(query * ROWS, (query + 1) * ROWS):
            probe.bar = bar_of(probe, scores[at])
            passed[at] = passing(sieve, probe, query % TOGETHER) >> at % ROWS & 1


_declared.remove(_pass_at)  # It is no part of a server's warm-up.


def passes(values, queries, format, metric, better_by=0.0):
    """[queries, ROWS]: whether each row passes the bar of its own score, or of a better one."""
    rows, count = cpu.quantize_rows(values, format), len(queries)
    addresses = rows.ctypes.data + rows.shape[1] * (np.arange(ROWS + AHEAD) % ROWS)
    scores, offsets = np.empty(count * ROWS, np.float32), ROWS * np.arange(count + 1)
    cpu.score(np.tile(addresses[:ROWS], count), offsets, queries, format, metric, scores)
    bars = np.float64(scores)
    if better_by:
        bars += better_by * bars.std() * (-1 if metric == "l2" else 1)
    layout = scanning.layout_of(format, queries, np.full(count, METRICS.index(metric)))
    passed = Span.zeros(int, len(bars))
    _pass_at(layout, scanning.new_sieve(layout), Span(addresses), Span(bars), passed)
    return passed.array.reshape(count, ROWS)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_a_row_passes_the_bar_of_its_own_score_and_no_much_higher_one(format, metric):
    rng = np.random.default_rng(0)
    for dim in [1, 2, 7, 16, 63, 64, 65, 200, 1024] * 5:
        rows = awkward_rows(rng, ROWS, dim, largest=1e3 if format.name == "fp16" else 1e30)
        assert passes(rows, awkward_queries(rng, rows), format, metric).all(), dim
    rows, queries = (rng.standard_normal((count, 64), np.float32) for count in (ROWS, 9))
    assert not passes(rows, queries, format, metric, better_by=0.3).any()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 CPU")
@pytest.mark.slow
def test_the_bounds_hold_without_avx512():
    run = run_for("haswell", "-m", "pytest", "-q", __file__, "-k", "own_score")
    assert run.returncode == 0, run.stdout
