"""Offloading changes nothing about a model but where its rows are."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from embank import InvalidRequest, NotFound
from embank.torch import offload

pytestmark = pytest.mark.filterwarnings("ignore:::torch", "ignore::DeprecationWarning")

IDS = torch.tensor([[1, 5, 0], [8, 2, 2]])


class Registered(nn.Module):
    def __init_subclass__(cls, *, name):
        """Any subclass of a subclass fails, as it has no name."""


class Scaled(Registered, nn.Embedding, name="scaled"):
    def forward(self, ids):
        return super().forward(ids) * torch.tensor(self.weight.shape[1], dtype=self.weight.dtype)


class Tower(Registered, name="tower"):
    def __init__(self, use=lambda model: 0):
        super().__init__()
        self.items = Scaled(9, 4)
        self.norm = nn.BatchNorm1d(3)
        self.use = use

    def forward(self, ids: torch.Tensor, *, shift=0):
        return self.norm(self.items(ids)) + shift + self.use(self)


def state_of(model):
    """What tells the model from any other, by identity."""
    modules = [(type(each), list(vars(each)), each.training) for each in model.modules()]
    return modules, {key: id(value) for key, value in model.state_dict(keep_vars=True).items()}


def test_classes_and_signatures_stay(offloaded):
    model = Tower(id).eval()
    served = pickle.loads(pickle.dumps(offloaded(model)))
    model.use = served.use = lambda model: 0
    assert [type(each) for each in served.modules()] == [type(each) for each in model.modules()]
    assert inspect.signature(served.forward) == inspect.signature(model.forward)
    assert_close(served(IDS, shift=2), model(IDS, shift=2))
    nested = torch.nested.nested_tensor_from_jagged(IDS.flatten(), torch.tensor([0, 2, 6]))
    assert_close(served.items(nested).values(), model.items(nested).values())


class Restored(Tower, name="restored"):
    def __setstate__(self, state):
        self.__dict__ = state


@pytest.mark.parametrize("kind", [Tower, Restored])
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_runs_on_its_own_attributes(kind, duplicate, offloaded):
    model = kind().eval()
    served = offloaded(model)
    other = duplicate(duplicate(served))
    other.use = lambda model: 5
    assert_close((served(IDS), other(IDS)), (model(IDS), model(IDS) + 5))
    assert vars(other).keys() == vars(served).keys()


def test_a_gradient_by_torch_func_passes_the_layers(offloaded):
    def gradient(model):
        return torch.func.grad(lambda shift: model(IDS, shift=shift).square().sum())(torch.ones(4))

    model = Tower().eval()
    assert_close(gradient(offloaded(model)), gradient(model))


def test_a_weight_tells_its_shape_dtype_and_device(offloaded):
    def use(model):
        weight = model.items.weight
        sizes = torch.tensor([weight.size(0), len(weight), weight.ndim, weight.data.numel()])
        return sizes.to(weight.device, weight.dtype) + weight.new_ones(4) + sizes.type_as(weight)

    model = Tower(use).eval()
    served = offloaded(model, example_inputs=IDS)
    assert_close(served(IDS), model(IDS))
    assert_close(served.double()(IDS), model.double()(IDS))
    served.items.weight = model.items.weight = nn.Parameter(torch.rand(9, 4).double())
    assert_close(served(IDS), model(IDS))


@pytest.mark.parametrize(
    "use",
    [
        lambda model: model.items.weight[0],
        lambda model: model.items.weight.norm(),
        lambda model: torch.ones(9) @ model.items.weight,
        lambda model: (2 * model.items.weight).sum(),
        lambda model: functional.linear(torch.ones(4), model.items.weight).sum(),
        lambda model: torch.cat([model.items.weight]).sum(),
        lambda model: model.kept[0].sum(),
    ],
)
def test_example_inputs_refuse_a_model_that_computes_with_a_weight(use, imported, client):
    model = Tower(use)
    model.kept = [model.items.weight.detach()[2:]]
    prefix, expected, before = imported(model), model(IDS), state_of(model)
    with pytest.raises(InvalidRequest, match=r"computes with items\.weight itself.*tables="):
        offload(model, client, prefix=prefix, example_inputs={"ids": IDS})
    assert state_of(model) == before
    assert_close(model(IDS), expected)


def test_a_trial_leaves_no_trace(imported, client):
    model = Tower(lambda model: torch.rand(1))
    prefix, before, seed = imported(model), state_of(model), torch.get_rng_state()
    with pytest.raises(NotFound):
        offload(model, client, prefix=prefix, example_inputs=(IDS + 9,))
    assert state_of(model) == before
    offload(model, client, prefix=prefix, example_inputs=(IDS,))
    assert model.norm.training and not model.norm.num_batches_tracked
    assert_close(torch.get_rng_state(), seed)


def test_example_inputs_clear_a_subclass_that_only_looks_up(offloaded):
    class Halved(nn.Embedding):
        def forward(self, ids):
            return functional.embedding(ids // 2, self.weight)

    layer = Halved(9, 4)
    assert_close(offloaded(layer, example_inputs=IDS)(IDS), layer(IDS))


def test_the_recorded_forward_equals_the_later_ones(offloaded):
    """Torch's encoder has a fast path, which gives other values at padded positions."""

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.items = nn.Embedding(9, 4)
            layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, 1)

        @torch.no_grad()
        def forward(self, ids):
            return self.encoder(self.items(ids), src_key_padding_mask=ids == 0)

    model = Encoder().eval()
    served = offloaded(model)
    assert_close([served(IDS), served(IDS)], [model(IDS)] * 2)


def test_a_checkpoint_and_a_model_may_each_be_wrapped(imported, client):
    model = Tower().eval()
    prefix = imported(torch.compile(nn.DataParallel(model), backend="eager"))
    compiled = torch.compile(copy.deepcopy(model), backend="eager")
    compiled(IDS)
    for each in copy.deepcopy(model), compiled:
        assert_close(offload(each, client, prefix=prefix)(IDS), model(IDS))
        assert not any("items" in key for key in each.state_dict())


SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 2}


def bert(transformers):
    return transformers.BertModel(transformers.BertConfig(vocab_size=9, **SMALL)), {}


def gemma(transformers):
    config = transformers.Gemma3TextConfig(vocab_size=9, num_key_value_heads=1, head_dim=8, **SMALL)
    return transformers.Gemma3TextModel(config), {"use_cache": False}


def clip(transformers):
    text = {"vocab_size": 9, "bos_token_id": 1, "eos_token_id": 2, **SMALL}
    vision = {"image_size": 8, "patch_size": 4, **SMALL}
    config = transformers.CLIPConfig(text_config=text, vision_config=vision)
    return transformers.CLIPModel(config), {"pixel_values": torch.rand(2, 3, 8, 8)}


@pytest.mark.slow
@pytest.mark.parametrize("make", [bert, gemma, clip])
def test_transformers_models(make, offloaded, requests):
    import transformers

    model, inputs = make(transformers)
    inputs |= {"input_ids": IDS, "output_hidden_states": True}
    served = offloaded(model.eval())
    expected = model(**inputs).to_tuple()
    assert_close(served(**inputs).to_tuple(), expected)
    compiled = torch.compile(served, backend="aot_eager")
    for forward in served, compiled:
        requests.clear()
        assert_close(forward(**inputs).to_tuple(), expected)
        assert len(requests) == 1
