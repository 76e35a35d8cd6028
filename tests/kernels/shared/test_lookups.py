import itertools

import pytest
import torch

import embank_kernels as ek
from embank_kernels import reference
from embank_kernels.backend import METRICS, ZERO_ROW
from embank_kernels.formats import FORMATS
from embank_kernels.pooling import PooledFeature, PoolLayout
from tests.kernels.shared.backend import DEVICE, call_kernel, run, sized, to_device
from tests.kernels.shared.samples import (
    FLOATS,
    QUANTIZED,
    assert_same_bytes,
    embeddings,
    ragged_lengths,
)

ROWS = 23
WIDE_DIMS = [96, 112, 113, 127, 128, 129, 200, 250, 1030]
DIMS = sized([*range(1, 35), 47, 50, 63, 64, 65, *WIDE_DIMS], [1, 3, 64, 131])
MIXED = list(zip(FORMATS, itertools.cycle([3, 17, 1, 64, 33, 50, 7, 37])))


def table(format, dim):
    return reference.quantize_rows(embeddings(ROWS, dim), format), format, dim


def draw_bags(count, longest, dtype=torch.int32):
    lengths = ragged_lengths(count, longest, dtype)
    return torch.randint(ROWS, (int(lengths.sum()),)), lengths


def pool(tables, *inputs, **options):
    return run(ek.EmbeddingBags(tables, **options).to(DEVICE), *inputs)


def addresses_of(rows, ids):
    return (rows.data_ptr() + ids * rows.shape[1]).to(DEVICE)


def assert_pooled(pooled, tables, ids, lengths, weights=None, mode="sum"):
    """Allows the error of fp32 sums of terms as large as their rows, then one rounding."""
    expected = reference.embedding_bags(tables, ids, lengths, weights, mode)
    ceilings = []
    for rows, format, dim in tables:
        largest = reference.dequantize_rows(rows, format, dim).abs().amax(1, keepdim=True)
        ceilings.append((reference.quantize_rows(largest.repeat(1, dim), "fp32"), "fp32", dim))
    sizes = None if weights is None else weights.abs()
    bound = reference.embedding_bags(ceilings, ids, lengths, sizes, mode) * 2.0**-19
    info = torch.finfo(pooled.dtype)
    bound += (expected.abs() + info.smallest_normal) * info.eps / 2
    assert pooled.shape == expected.shape
    assert ((pooled - expected).abs() <= bound).all()


@pytest.mark.parametrize(("mode", "weighted"), [("sum", False), ("mean", True)])
@pytest.mark.parametrize("format", FORMATS)
def test_bags_pool_at_every_dim(format, mode, weighted):
    tables = [table(format, dim) for dim in DIMS]
    ids, lengths = draw_bags(len(tables) * sized(9, 3), sized(12, 5))
    weights = torch.randn(len(ids)) if weighted else None
    pooled = pool(tables, ids, lengths, weights, mode=mode)
    assert_pooled(pooled, tables, ids, lengths, weights, mode)


@pytest.mark.parametrize(
    ("dtype", "mode", "weighted", "ids_dtype", "lengths_dtype"),
    [
        (torch.float32, "sum", True, torch.int32, torch.int32),
        (torch.float16, "mean", False, torch.int32, torch.int64),
        (torch.bfloat16, "sum", False, torch.int64, torch.int64),
    ],
)
def test_formats_and_dims_mix_in_one_call(dtype, mode, weighted, ids_dtype, lengths_dtype):
    tables = [table(format, dim) for format, dim in MIXED]
    ids, lengths = draw_bags(len(tables) * sized(133, 3), 4, lengths_dtype)
    weights = torch.randn(len(ids)) if weighted else None
    pooled = pool(tables, ids.to(ids_dtype), lengths, weights, mode=mode, dtype=dtype)
    assert pooled.dtype == dtype
    assert_pooled(pooled, tables, ids, lengths, weights, mode)


def test_a_long_bag_is_summed_in_fp32_whatever_the_result_is():
    length = sized(60_000, 300)
    tables = [(reference.quantize_rows(torch.ones(1, 2), "bf16"), "bf16", 2)]
    ids, lengths = torch.zeros(length, dtype=torch.int64), torch.tensor([length])
    pooled = pool(tables, ids, lengths, dtype=torch.bfloat16)
    assert_same_bytes(pooled, torch.full((1, 2), length).bfloat16())


def test_weights_apply_and_a_mean_divides_by_the_number_of_ids():
    tables = [(reference.quantize_rows(torch.tensor([[0.0], [1.0], [2.0]]), "uint8"), "uint8", 1)]
    inputs = torch.tensor([1, 2]), torch.tensor([2]), torch.tensor([10.0, 100.0])
    assert pool(tables, *inputs).tolist() == [[210.0]]
    assert pool(tables, *inputs, mode="mean").tolist() == [[105.0]]


@pytest.mark.parametrize("batch", [0, 3])
def test_empty_bags_give_zeros(batch):
    tables = [table(format, dim) for format, dim in MIXED]
    lengths = torch.zeros(len(tables) * batch, dtype=torch.int32)
    pooled = pool(tables, lengths[:0], lengths, mode="mean")
    assert torch.equal(pooled, torch.zeros(batch, sum(dim for _, dim in MIXED)))


@pytest.mark.parametrize("format", sized(FORMATS, ["uint8", "fp16"]))
def test_a_result_does_not_depend_on_the_rest_of_the_batch(format):
    tables = [table(format, 19)]
    ids, lengths = draw_bags(sized(70, 4), 20)
    weights = torch.randn(len(ids))
    bags = zip(
        ids.split(lengths.tolist()), lengths.split(1), weights.split(lengths.tolist()), strict=True
    )
    alone = torch.cat([pool(tables, *bag) for bag in bags])
    assert_same_bytes(pool(tables, ids, lengths, weights), alone)


def test_the_last_row_of_a_table_past_4_gib_is_found():
    last = reference.quantize_rows(embeddings(1, 56), "uint8")
    # On the host, memory that is never touched is never allocated.
    rows = torch.empty(2**26 + 5, 64, dtype=torch.uint8, device=DEVICE)
    rows[-1:] = last
    ids, lengths = torch.tensor([[len(rows) - 1], [1]], dtype=torch.int32)
    pooled = pool([(rows, "uint8", 56)], ids, lengths)
    assert torch.equal(pooled, reference.dequantize_rows(last, "uint8", 56))


@pytest.mark.parametrize("bad", [ROWS, -1, 2**32, -(2**63)])
def test_an_id_outside_its_table_is_refused_and_later_calls_work(bad):
    tables = [(reference.quantize_rows(embeddings(99, 3), "uint8"), "uint8", 3), table("uint8", 3)]
    lengths = torch.tensor([1, 2])
    with pytest.raises(ValueError, match=f"feature 1: id {bad} .* {ROWS} rows"):
        pool(tables, torch.tensor([98, 0, bad]), lengths)
    ids = torch.tensor([98, 0, ROWS - 1])
    assert_pooled(pool(tables, ids, lengths), tables, ids, lengths)


def test_features_of_one_call_differ_in_mean_and_weights_and_every_element_is_written():
    options = list(itertools.product([False, True], repeat=2))
    tables = [table(format, 5) for format in ["uint8", "uint4", "fp8_e4m3", "bf16"]]
    layout = PoolLayout(
        [
            PooledFeature(FORMATS[format], dim, mean, weighted)
            for (_, format, dim), (mean, weighted) in zip(tables, options, strict=True)
        ]
    )
    resident = [rows.to(DEVICE) for rows, _, _ in tables]
    # Every feature has an empty bag, then one of two rows with ZERO_ROW between them.
    ids, lengths, weights = (
        torch.tensor([4, 0, 9]),
        torch.tensor([0, 3]),
        torch.tensor([2.0, 5, -3]),
    )
    addresses = torch.stack([addresses_of(rows, ids) for rows in resident])
    addresses[:, 1] = ZERO_ROW
    all_weights = torch.cat(
        [weights if weighted else weights * torch.nan for _, weighted in options]
    )
    offsets = reference.lengths_to_offsets(lengths.repeat(4))
    out = torch.full((3, 20), torch.nan, device=DEVICE)

    call_kernel("pool", addresses.flatten(), *to_device((offsets, all_weights)), layout, out[:2])

    assert out[2].isnan().all()
    for pooled, each, (mean, weighted) in zip(
        out[:2].cpu().split(5, 1), tables, options, strict=True
    ):
        applied = (weights if weighted else 1) * torch.tensor([1.0, 0, 1])
        assert_pooled(pooled, [each], ids, lengths, applied, "mean" if mean else "sum")


def with_zero_rows(rows, ids):
    """The addresses of rows on the device, with ZERO_ROW for the last row, which is cleared."""
    rows[-1] = 0
    return addresses_of(rows, ids) * (ids != ROWS - 1).to(DEVICE)


@pytest.mark.parametrize("format", FORMATS)
def test_maxima_are_exact_beside_sums(format):
    for dim, dtype in zip(DIMS, itertools.cycle(FLOATS)):
        rows, batch = table(format, dim)[0].to(DEVICE), sized(9, 4)
        ids, lengths = draw_bags(2 * batch, sized(12, 5))
        layout = PoolLayout([PooledFeature(FORMATS[format], dim, False, False, m) for m in (0, 1)])
        offsets = reference.lengths_to_offsets(lengths).to(DEVICE)
        out = torch.full((batch + 1, 2 * dim), 7.0, dtype=dtype, device=DEVICE)

        call_kernel("pool", with_zero_rows(rows, ids), offsets, None, layout, out[:-1])

        tables, (sums, maxima) = [(rows.cpu(), format, dim)], out[:-1].cpu().split(dim, 1)
        summed = int(lengths[:batch].sum())
        assert_pooled(sums, tables, ids[:summed], lengths[:batch])
        expected = reference.embedding_bags(tables, ids[summed:], lengths[batch:], mode="max")
        assert torch.equal(maxima, expected.to(dtype))
        assert (out[-1] == 7).all()


@pytest.mark.parametrize("format", FORMATS)
def test_scores_at_every_dim_depend_on_their_row_and_query_alone(format):
    for dim, metric in itertools.product(DIMS, METRICS):
        rows, lengths = table(format, dim)[0].to(DEVICE), torch.tensor([sized(37, 17), 0, 3, 2])
        ids, queries = torch.randint(ROWS, (int(lengths.sum()),)), embeddings(4, dim)
        ids[0], ids[1], ids[16], queries[3] = ROWS - 1, 5, 5, 0
        if metric == "cosine":
            queries *= torch.tensor([[1e25], [1], [1e-25], [1]])
        inputs = to_device((reference.lengths_to_offsets(lengths), queries))
        out = torch.full((len(ids) + 1,), 7.0, device=DEVICE)

        call_kernel("score", with_zero_rows(rows, ids), *inputs, FORMATS[format], metric, out[:-1])

        stored = rows.cpu()[ids]
        expected = reference.score(stored, format, lengths, queries, metric)
        # The error of an fp32 sum of terms as large as those of the row's largest value.
        largest = reference.dequantize_rows(stored, format, dim).abs().amax(1)
        sizes = {"dot": largest * queries.abs().sum(1).repeat_interleave(lengths), "l2": expected}
        bound = sizes.get(metric, expected != 0) * 2.0**-19
        assert ((out[:-1].cpu() - expected).abs() <= bound).all(), (dim, metric)
        assert out[1] == out[16] and out[-1] == 7


@pytest.mark.parametrize("metric", ["cosine", "l2"])
@pytest.mark.parametrize("format", ["fp32", "bf16", "uint8", "fp8_e4m3"])
def test_cosines_and_distances_are_right_at_any_norm(format, metric):
    sizes = torch.tensor([0, 1e-36, 1e-25, 1e-15, 1, 1e18, 1e25, 1e37])[:, None]
    rows = reference.quantize_rows(sizes * (torch.rand(8, 20) + 0.5), format)
    queries, ids = sizes * (torch.rand(8, 20) + 0.5), torch.arange(64) % 8
    lengths, out = torch.full((8,), 8), torch.zeros(64, device=DEVICE)
    inputs, placed = to_device((reference.lengths_to_offsets(lengths), queries)), rows.to(DEVICE)

    call_kernel("score", addresses_of(placed, ids), *inputs, FORMATS[format], metric, out)

    expected = reference.score(rows[ids], format, lengths, queries, metric)
    torch.testing.assert_close(out.cpu().double(), expected, rtol=2.0**-19, atol=0)


@pytest.mark.parametrize("format", FORMATS)
def test_gather_decodes_rows_and_writes_nothing_past_its_output(format):
    for dim, dtype in zip(DIMS, itertools.cycle(FLOATS)):
        rows, ids = table(format, dim)[0].to(DEVICE), torch.randint(ROWS, (sized(41, 5),))
        addresses = addresses_of(rows, ids)
        addresses[1] = ZERO_ROW
        out = torch.full((len(ids) + 1, dim), 7.0, dtype=dtype, device=DEVICE)

        call_kernel("gather", addresses, FORMATS[format], out[:-1])

        expected = reference.dequantize_rows(rows.cpu()[ids], format, dim, dtype)
        expected[1] = 0
        assert_same_bytes(out[:-1], expected)
        assert (out[-1] == 7).all()


@pytest.mark.parametrize("format", QUANTIZED)
def test_gather_codes_splits_rows_and_writes_nothing_past_its_outputs(format):
    for dim in DIMS:
        rows, ids = table(format, dim)[0].to(DEVICE), torch.randint(ROWS, (sized(41, 5),))
        addresses = addresses_of(rows, ids)
        addresses[1] = ZERO_ROW
        wanted = rows.cpu()[ids]
        wanted[1] = 0
        expected = reference.split_rows(wanted, format, dim)
        outs = [part.new_full((len(ids) + 1, *part.shape[1:]), 7).to(DEVICE) for part in expected]

        call_kernel("gather_codes", addresses, FORMATS[format], *(out[:-1] for out in outs))

        for out, part in zip(outs, expected, strict=True):
            assert_same_bytes(out[:-1], part)
            assert (out[-1] == 7).all()
