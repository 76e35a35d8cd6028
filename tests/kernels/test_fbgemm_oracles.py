"""FBGEMM as an outside oracle. Its CPU ops that move values refuse uint8 and FP8."""

import warnings

import pytest
import torch

import embank_kernels as ek
from tests.kernels.shared.samples import assert_same_bytes, ragged_lengths

with warnings.catch_warnings(action="ignore"):
    from fbgemm_gpu.split_embedding_configs import SparseType
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode
    from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
        IntNBitTableBatchedEmbeddingBagsCodegen,
    )

fbgemm = torch.ops.fbgemm
ROWS, FEATURES, BATCH_SIZES = 50, 3, [4, 1, 6]
SPARSE_TYPES = {
    "uint8": SparseType.INT8,
    "uint4": SparseType.INT4,
    "uint2": SparseType.INT2,
    "fp16": SparseType.FP16,
    "fp32": SparseType.FP32,
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def offsets_of(lengths):
    return fbgemm.asynchronous_complete_cumsum(lengths)


def fill_table(their_codes, their_header, format, dim):
    """Fills one of FBGEMM's tables, and returns ours with the same values."""
    if format in ("fp16", "fp32"):
        values = torch.randn(ROWS, dim).to(getattr(torch, format.replace("fp", "float")))
        their_codes.copy_(values.view(torch.uint8))
        return ek.quantize_rows(values, format)
    header = torch.stack([torch.rand(ROWS) / 50, -torch.rand(ROWS)], dim=1).half()
    their_codes.random_(256)
    their_header.copy_(header.view(torch.uint8))
    rows = torch.cat([header.float().view(torch.uint8), their_codes], dim=1)
    return torch.nn.functional.pad(rows, (0, -rows.shape[1] % 8))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_pooling_matches_the_table_batched_module(mode, weighted):
    shapes = [(format, dim) for format in SPARSE_TYPES for dim in (8, 56, 136)]
    theirs = IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", ROWS, dim, SPARSE_TYPES[format], EmbeddingLocation.HOST) for format, dim in shapes],
        device="cpu",
        pooling_mode=PoolingMode[mode.upper()],
        output_dtype=SparseType.FP32,
    )
    theirs.fill_random_weights()
    tables = [
        (fill_table(*parts, format, dim), format, dim)
        for parts, (format, dim) in zip(theirs.split_embedding_weights(), shapes, strict=True)
    ]
    lengths = ragged_lengths(len(tables) * 11, 9)
    ids = torch.randint(ROWS, (int(lengths.sum()),), dtype=torch.int32)
    weights = torch.randn(len(ids)) if weighted else None

    pooled = ek.EmbeddingBags(tables, mode)(ids, lengths, weights)

    torch.testing.assert_close(pooled, theirs(ids, offsets_of(lengths), weights))


def test_uint8_rows_match_fused_8_bit_rows():
    values = torch.randn(200, 64)
    ours, theirs = (
        ek.quantize_rows(values, "uint8"),
        fbgemm.FloatToFused8BitRowwiseQuantized(values),
    )
    assert_same_bytes(ours[:, :8], theirs[:, 64:])
    # The two invert the scale differently, which can decide a tie.
    differences = (ours[:, 8:].int() - theirs[:, :64].int()).abs()
    assert differences.max() <= 1 and differences.sum() <= 2


@pytest.mark.parametrize("broadcast", [False, True])
def test_rebatch_matches_the_reordering_of_ad_lengths_and_indices(broadcast):
    samples = sum(BATCH_SIZES)
    starts = offsets_of(torch.tensor(BATCH_SIZES, dtype=torch.int32))
    lengths = ragged_lengths(FEATURES * (len(BATCH_SIZES) if broadcast else samples), 5)
    ids = torch.randint(2**62, (int(lengths.sum()),))
    their_lengths = fbgemm.reorder_batched_ad_lengths(lengths, starts, samples, broadcast)
    their_ids = fbgemm.reorder_batched_ad_indices(
        offsets_of(lengths),
        ids,
        offsets_of(their_lengths),
        starts,
        samples,
        broadcast,
        int(their_lengths.sum()),
    )

    our_ids, our_lengths = ek.rebatch(ids, lengths, BATCH_SIZES, broadcast)

    assert_same_bytes(our_lengths, their_lengths)
    assert_same_bytes(our_ids, their_ids)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_rebatch_matches_the_reordering_of_sequence_embeddings(dtype):
    samples = sum(BATCH_SIZES)
    starts = offsets_of(torch.tensor(BATCH_SIZES, dtype=torch.int32))
    lengths = ragged_lengths(FEATURES * samples, 5)
    rows = torch.randn(int(lengths.sum()), 13).to(dtype)
    their_lengths = fbgemm.reorder_batched_ad_lengths(lengths, starts, samples)
    theirs = fbgemm.reorder_batched_sequence_embeddings(
        offsets_of(lengths), rows, offsets_of(their_lengths), starts, samples
    )
    assert_same_bytes(ek.rebatch(rows, lengths, BATCH_SIZES)[0], theirs)


@pytest.mark.parametrize("max_length", [1, 4, 9])
def test_pad_matches_jagged_to_padded_dense_and_jagged_1d_to_dense(max_length):
    lengths = ragged_lengths(20, 7)
    offsets, count = offsets_of(lengths), int(lengths.sum())
    rows, ids = torch.randn(count, 13).half(), torch.randint(2**62, (count,))
    assert_same_bytes(
        ek.pad(rows, lengths, max_length, -2.5),
        fbgemm.jagged_to_padded_dense(rows, [offsets], [max_length], -2.5),
    )
    assert_same_bytes(
        ek.pad(ids, lengths, max_length, -1),
        fbgemm.jagged_1d_to_dense(ids, offsets, max_length, -1),
    )


def test_unpad_matches_dense_to_jagged():
    dense, lengths = torch.randn(20, 7, 13), ragged_lengths(20, 7)
    theirs, _ = fbgemm.dense_to_jagged(dense, [offsets_of(lengths)])
    assert_same_bytes(ek.unpad(dense, lengths), theirs)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_offsets_match_asynchronous_complete_cumsum(dtype):
    lengths = ragged_lengths(1000, 50, dtype)
    assert_same_bytes(ek.lengths_to_offsets(lengths), offsets_of(lengths).long())
