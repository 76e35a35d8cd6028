"""Fingerprints on each kind of device, and the flags that hooks set."""

import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from embank_server.training.changes import cpu_scan
from embank_server.training.changes.dirty_rows import DirtyRows
from embank_server.training.changes.fingerprints import Fingerprints, as_words, scan_with_torch
from harness.servers import ROOT

# Words of each size, in rows that are narrow, wide, and wider than a GPU's tile.
SHAPES = [(torch.float32, 6), (torch.float32, 33), (torch.bfloat16, 9), (torch.float64, 2050)]


def assert_scans_as_torch_does(scan, rows=70):
    for dtype, dim in SHAPES:
        words = as_words(torch.randn(rows, dim, dtype=dtype))
        salts = torch.randint(-(2**63), 2**63 - 1, words.shape[1:])
        expected, flags = torch.zeros(rows, dtype=torch.int64), torch.zeros(rows, dtype=torch.bool)
        scan_with_torch(words, salts, expected, flags.clone())
        found = expected.clone()
        found[[1, rows - 1]], flags[4] = 0, True
        scan(words, salts, found, flags)
        assert found.equal(expected)
        assert flags.nonzero()[:, 0].tolist() == [1, 4, rows - 1]


@pytest.mark.parametrize("threads", [1, 3])
def test_the_cpu_kernel_scans_as_torch_does(monkeypatch, threads):
    monkeypatch.setattr(cpu_scan, "_BYTES_A_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert_scans_as_torch_does(cpu_scan.scan)


INTERPRETED = """
import harness.gpu.interpreter
from embank_server.training.changes import gpu_scan
from tests.server.training.test_changes import assert_scans_as_torch_does
assert_scans_as_torch_does(gpu_scan.scan)
"""
COMPILED = """
import torch
from embank_kernels.gpu.launching.prebuilt import pretend_gpu
from embank_server.training.changes import fingerprints, gpu_scan
from tests.server.training.test_changes import SHAPES
pretend_gpu(90)
fingerprints._scan_for = lambda device: gpu_scan.scan
for dtype, dim in SHAPES:
    fingerprints.Fingerprints().refresh(torch.ones(70, dim, dtype=dtype))
[(binaries, *_)] = gpu_scan._scan.device_caches.values()
assert len(binaries) == len(SHAPES) and all(each.asm["cubin"] for each in binaries.values())
"""


@pytest.mark.slow
@pytest.mark.parametrize("program", [INTERPRETED, COMPILED], ids=["interpreted", "compiled"])
def test_the_gpu_kernel(program):
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_flipping_any_one_or_two_bits_or_swapping_values_gives_a_new_fingerprint(dtype):
    bits = torch.eye(256, dtype=torch.bool)
    flips = torch.cat([bits, bits[torch.combinations(torch.arange(256))].any(1)])
    flips = (flips.view(-1, 32, 8) << torch.arange(8)).sum(2).byte()
    for row in torch.zeros(32, dtype=torch.uint8), torch.arange(32, dtype=torch.uint8):
        table = torch.cat([row[None], row ^ flips]).view(dtype)
        table = torch.cat([table, torch.arange(1, 5).repeat(2, 1).view(dtype)])
        table[-1] = table[-1].roll(8 // dtype.itemsize)
        (fingerprints := Fingerprints()).refresh(table)
        assert len(fingerprints._fingerprints.unique()) == len(table)


def test_a_table_may_start_anywhere_in_its_storage_and_hold_nan():
    table, fingerprints = torch.full([61], torch.nan)[1:].view(10, 6), Fingerprints()
    fingerprints.refresh(table)
    fingerprints.mark_served()
    table[9, 5] = 0
    fingerprints.refresh(table)
    assert fingerprints.rows().tolist() == [9]


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.sampled_from([1, 63, 64, 65, 200]), st.lists(st.lists(st.integers(-300, 300))))
def test_marks_are_a_set_in_which_rows_out_of_range_count_as_row_0(rows, batches):
    marks = DirtyRows(rows, torch.device("cpu"))
    marks.add(torch.arange(rows))
    marks.clear()
    for each in batches:
        marks.add(torch.tensor(each, dtype=torch.int32))
    expected = {row if 0 <= row < rows else 0 for each in batches for row in each}
    assert marks.rows().tolist() == sorted(expected)
