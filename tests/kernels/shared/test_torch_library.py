"""The ops as torch sees them: schemas, fake implementations, compilation, export and gradients."""

import io
import warnings

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import embank_kernels as ek
from embank_kernels import reference
from tests.kernels.shared.backend import DEVICE, INTERPRETED, to_device
from tests.kernels.shared.calls import CALLS, UNSIZED_CALLS, bags, jagged
from tests.kernels.shared.samples import assert_same_bytes, embeddings

pytestmark = [
    pytest.mark.skipif(INTERPRETED, reason="tracing is the same for every back end"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:torch"),  # Its use of its own parts.
]
ALL_CALLS = CALLS | UNSIZED_CALLS


class RecordedOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "embank":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(*inputs)


def assert_same_results(results, expected):
    for result, wanted in zip(tree_leaves(results), tree_leaves(expected), strict=True):
        assert_same_bytes(result, wanted)


def compile_counting(function, backend="aot_eager"):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.compiler.reset()  # With a GPU, torch 2.11 warns here.
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, fullgraph=True, dynamic=True, backend=counter), counter


def export(function, inputs):
    shapes = (tuple({0: torch.export.Dim.DYNAMIC} for _ in inputs),)
    return torch.export.export(Model(function), (inputs,), dynamic_shapes=shapes)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Of copies that opcheck itself makes.
@pytest.mark.parametrize("name", ALL_CALLS)
def test_opcheck_passes(name):
    function, make_inputs = ALL_CALLS[name]
    inputs = to_device(make_inputs(4))
    for tensor in inputs:  # To check gradients it sums the results, and CUDA cannot sum FP8.
        tensor.requires_grad_(tensor.dtype == torch.float32 and not name.startswith("to_fp8"))
    with RecordedOps() as recorded:
        function(*inputs)
    [(op, arguments)] = recorded.calls
    assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", CALLS)
def test_meta_tensors_give_the_shapes_of_real_ones(name):
    function, make_inputs = CALLS[name]
    inputs = to_device(make_inputs(4))
    metas = tree_leaves(function(*(tensor.to("meta") for tensor in inputs)))
    for meta, real in zip(metas, tree_leaves(function(*inputs)), strict=True):
        assert meta.is_meta
        assert (meta.shape, meta.stride(), meta.dtype) == (real.shape, real.stride(), real.dtype)


@pytest.mark.parametrize("name", UNSIZED_CALLS)
def test_meta_tensors_ask_for_a_size_that_depends_on_data(name):
    function, make_inputs = UNSIZED_CALLS[name]
    with pytest.raises(ValueError, match="pass total_length"):
        function(*(tensor.to("meta") for tensor in make_inputs(4)))


@pytest.mark.parametrize("name", ALL_CALLS)
def test_one_compiled_graph_serves_every_batch_size(name):
    function, make_inputs = ALL_CALLS[name]
    compiled, counter = compile_counting(function)
    for batch in [7, 4, 33]:
        inputs = to_device(make_inputs(batch))
        assert_same_results(compiled(*inputs), function(*inputs))
    assert counter.frame_count == 1


@pytest.mark.parametrize("name", ALL_CALLS)
def test_one_exported_program_serves_every_batch_size(name):
    function, make_inputs = ALL_CALLS[name]
    program = export(function, to_device(make_inputs(7))).module()
    for batch in [4, 33]:
        inputs = to_device(make_inputs(batch))
        assert_same_results(program(inputs), function(*inputs))


def test_a_compiled_graph_takes_any_64_bit_seed():
    values = embeddings(4, 9)
    compiled, counter = compile_counting(
        lambda values, seed: ek.quantize_rows(values, "uint4", "stochastic", seed)
    )
    for seed in [5, 2**40, 2**63 - 1, 2**63, 2**64 - 1]:
        rows = compiled(values.to(DEVICE), seed)
        assert_same_bytes(rows, reference.quantize_rows(values, "uint4", seed))
    assert counter.frame_count <= 2


def test_compiled_and_exported_graphs_draw_a_fresh_seed_for_each_call():
    def twice(values):
        return [ek.quantize_rows(values, "uint8", "stochastic") for _ in range(2)]

    values = embeddings(4, 64).to(DEVICE)
    compiled, exported = compile_counting(twice)[0], export(twice, (values,)).module()
    results = [*compiled(values), *compiled(values), *exported((values,)), *exported((values,))]
    assert len(torch.stack(results).unique(dim=0)) == 8


def test_ops_compose_over_sizes_that_depend_on_data():
    ids, lengths, weights, rows = to_device(bags(3))
    pool = ek.EmbeddingBags([(rows, "uint4", 5)] * 2)

    def rank(ids, lengths, weights, batch_sizes):
        weights, _ = ek.rebatch(weights, lengths, batch_sizes, broadcast=True)
        ids, lengths = ek.rebatch(ids, lengths, batch_sizes, broadcast=True)
        padded = ek.pad(ids, lengths, 3)
        return pool(ek.unpad(padded, lengths), lengths, weights)

    inputs = ids, lengths, weights, torch.tensor([2, 1, 4])
    assert_same_results(compile_counting(rank)[0](*inputs), rank(*inputs))


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")  # torch 2.11's own loader.
def test_a_saved_program_carries_its_tables():
    *inputs, rows = to_device(bags(4))
    pool = ek.EmbeddingBags([(rows, "uint4", 5)] * 2)
    expected = pool(*inputs)
    saved = io.BytesIO()
    torch.export.save(export(pool, tuple(inputs)), saved)
    rows.zero_()
    assert_same_results(torch.export.load(saved).module()(tuple(inputs)), expected)


@pytest.mark.parametrize("name", ["rebatch", "broadcast", "pad", "unpad"])
def test_ops_that_move_values_have_the_right_gradient(name):
    function, make_inputs = CALLS[name]
    values, lengths = to_device(make_inputs(3))
    values = values.double().requires_grad_()
    assert torch.autograd.gradcheck(
        lambda values: tree_leaves(function(values, lengths))[0], values
    )


def test_a_profiler_and_a_tracer_see_the_op():
    lengths = torch.tensor([1, 2], device=DEVICE)
    with torch.autograd.profiler.profile() as profile:
        ek.lengths_to_offsets(lengths)
    assert "embank::lengths_to_offsets" in [event.name for event in profile.function_events]
    traced = make_fx(ek.lengths_to_offsets)(lengths)
    assert traced(lengths * 2).tolist() == [0, 2, 6]


@pytest.mark.filterwarnings("ignore:.*(torch.jit.trace|vmap|batching rule)")
def test_torchscript_and_vmap_see_the_op():
    lengths = torch.tensor([[1, 2], [3, 4]], device=DEVICE)
    assert torch.jit.trace(ek.lengths_to_offsets, lengths[0])(lengths[1]).tolist() == [0, 3, 7]
    assert torch.vmap(ek.lengths_to_offsets)(lengths).tolist() == [[0, 1, 3], [0, 3, 7]]


def test_a_tensor_can_still_be_resized_after_an_op_has_read_it():
    lengths = torch.tensor([1, 2], device=DEVICE)
    ek.lengths_to_offsets(lengths)
    assert len(lengths.resize_(1000)) == 1000


def test_a_lazily_conjugated_input_is_read_by_its_value():
    values, lengths = to_device((torch.tensor([1 + 2j]), torch.tensor([1])))
    assert ek.pad(values.conj(), lengths, 2).tolist() == [[1 - 2j, 0]]


def test_conversions_take_parameters_and_give_no_gradient():
    weight = torch.nn.Parameter(jagged(4)[0].to(DEVICE))
    codes, scale = ek.to_fp8(weight, "fp8_e4m3")
    assert_same_results((codes, scale), reference.to_fp8(weight.detach().cpu(), "fp8_e4m3"))
    assert not codes.requires_grad and not scale.requires_grad
