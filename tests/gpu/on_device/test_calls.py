"""What a public op asks of the driver: few launches and one wait, or none in a CUDA graph."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._pytree import tree_leaves

import embank_kernels as ek
from embank_kernels import reference
from embank_kernels.ops import targets
from harness.gpu.driver import capture, watching
from tests.kernels.shared.backend import DEVICE
from tests.kernels.shared.samples import assert_same_bytes

ROWS = 4
ONLY_ON_THE_HOST = {
    *("empty", "empty_strided", "new_empty", "view", "reshape", "_reshape_alias", "expand"),
    *("as_strided", "contiguous", "to", "detach", "resolve_conj", "resolve_neg"),
}


@pytest.fixture(autouse=True)
def on_triton(monkeypatch):
    monkeypatch.setattr(targets, "numba_target", targets.triton_target)


class Inputs:
    """Bags of one id each, then empty ones. A graph's replay reads them where they are."""

    def __init__(self, bags=ROWS):
        values = torch.randn(ROWS, 8, generator=torch.Generator().manual_seed(0))
        self.values, self.rows = (
            values.to(DEVICE),
            reference.quantize_rows(values, "uint8").to(DEVICE),
        )
        self.codes, self.scale = (each.to(DEVICE) for each in reference.to_fp8(values, "fp8_e4m3"))
        self.ids = torch.arange(ROWS, device=DEVICE)
        self.lengths = (torch.arange(bags, device=DEVICE) < ROWS).long()
        self.dense = torch.ones(bags, 2, device=DEVICE)
        self.bags = ek.EmbeddingBags([(self.rows, "uint8", 8)] * 2)


def broadcast(given):
    return ek.rebatch(given.values, given.lengths, [2, 2], True, total_length=2 * ROWS)


TAKE_LENGTHS = {
    "bags": lambda given: given.bags(given.ids, given.lengths),
    "pad": lambda given: ek.pad(given.values, given.lengths, 2),
    "unpad": lambda given: ek.unpad(given.dense, given.lengths, ROWS, "left"),
    "rebatch": lambda given: ek.rebatch(given.values, given.lengths, [1, 1]),
    "broadcast": broadcast,
    "offsets": lambda given: ek.lengths_to_offsets(given.lengths),
}
TAKE_VALUES = {
    "to uint4": lambda given: ek.quantize_rows(given.values, "uint4", "stochastic", seed=1),
    "to fp16": lambda given: ek.quantize_rows(given.values, "fp16"),
    "fp8 by row": lambda given: ek.to_fp8(given.values, "fp8_e4m3"),
    "fp8 by column": lambda given: ek.to_fp8(given.values, "fp8_e4m3", "column"),
    "fp8 by tensor": lambda given: ek.to_fp8(given.values, "fp8_e4m3", "tensor"),
    "fp8 by a scale": lambda given: ek.to_fp8(given.values, "fp8_e4m3", scale=given.scale),
}
CHECK_NOTHING = {
    "from uint8": lambda given: ek.dequantize_rows(given.rows, "uint8", 8),
    "from fp8": lambda given: ek.from_fp8(given.codes, given.scale),
}
OPS = TAKE_LENGTHS | TAKE_VALUES | CHECK_NOTHING


@pytest.mark.parametrize("name", OPS)
def test_an_op_takes_at_most_three_launches_one_wait_and_no_kernel_of_torch(name):
    # The sum of 1,100 lengths takes a second launch.
    given = Inputs(1100 if name in ("bags", "pad", "unpad", "offsets") else ROWS)
    OPS[name](given)
    with watching() as seen, torch.autograd.profiler.profile() as profile:
        OPS[name](given)
    assert 1 <= seen.count("cuLaunchKernel") <= 3
    assert seen.count("cuStreamSynchronize") == (name not in CHECK_NOTHING)
    ran = {each.name for each in profile.function_events if each.name.startswith("aten::")}
    assert ran and {each.removeprefix("aten::") for each in ran} <= ONLY_ON_THE_HOST


def test_a_new_thread_can_call_an_op():
    lengths = torch.tensor([2, 3], device=DEVICE)
    ek.lengths_to_offsets(lengths)  # Torch now has the memory, and need not call CUDA.
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(ek.lengths_to_offsets, lengths).result().tolist() == [0, 2, 5]


@pytest.mark.parametrize("name", OPS)
def test_a_graph_replays_an_op_on_new_data_and_keeps_its_error_until_it_is_asked_for(name):
    given, op = Inputs(), OPS[name]
    op(given)
    with capture() as replay, watching() as seen:
        results = op(given)
    assert "cuStreamSynchronize" not in seen

    def replays_right():
        replay()
        ek.check_cuda_graphs()
        for found, expected in zip(tree_leaves(results), tree_leaves(op(given)), strict=True):
            assert_same_bytes(found.cpu(), expected.cpu())

    given.values *= 3
    given.lengths.copy_(torch.tensor([2, 0, 1, 1]))
    replays_right()
    # Were these believed, the op would read memory that is not there.
    faults = [(given.values, [[torch.nan]])] * (name in TAKE_VALUES)
    faults += [(given.lengths, [2**40, 4 - 2**40, 0, 0]), (given.lengths, [2**62] * 4)] * (
        name in TAKE_LENGTHS
    )
    faults += [(given.lengths, [1, 1, 1, 2])] * (name in TAKE_LENGTHS and name != "offsets")
    faults += [(given.ids, [0, 2**40, -(2**40), 1])] * (name == "bags")
    for tensor, bad in faults:
        good = tensor.clone()
        tensor.copy_(torch.tensor(bad))
        replay()
        with pytest.raises(ValueError, match=r"in a CUDA graph, .* got"):
            ek.check_cuda_graphs()
        tensor.copy_(good)
    replays_right()


def test_a_graph_cannot_draw_a_seed_for_each_replay(monkeypatch):
    values = Inputs().values
    for name in "is_initialized", "is_current_stream_capturing":
        monkeypatch.setattr(torch.cuda, name, lambda: True)
    with pytest.raises(ValueError, match="pass a seed"):
        ek.quantize_rows(values, "uint8", "stochastic")


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_graph_cannot_hold_a_result_of_unknown_size():
    given = Inputs()
    ek.unpad(given.dense, given.lengths)
    with capture(), pytest.raises(ValueError, match="pass total_length"):
        ek.unpad(given.dense, given.lengths)
