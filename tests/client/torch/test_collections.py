"""TorchRec's collections, from a saved checkpoint through `import`, against the originals."""

import copy
import io
import warnings
from contextlib import closing

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from embank import InvalidRequest, NotFound
from embank.torch import offload

with warnings.catch_warnings(action="ignore"):  # TorchRec uses parts of torch that are deprecated.
    import torchrec
    from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
    from torchrec.inference.modules import quantize_inference_model
    from torchrec.modules import mc_embedding_modules, mc_modules
    from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
    from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
    from torchrec.quant import embedding_modules as quantized

    from embank_server.torchrec import Publisher
    from examples import torchrec_model
    from tests.server.importers.tensors.test_torchrec import hashed_ids_model, one_id_bags

pytestmark = pytest.mark.filterwarnings("ignore:::torch", "ignore::DeprecationWarning")

KEYS = ["extra", "liked", "user", "watched", "genre"]
INT8 = "--layout", "torchrec-int8", "--dim", 16
MEAN = torchrec.PoolingType.MEAN


class Holder(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.sparse = sparse

    def forward(self, features):
        return self.sparse(features)


def bags(weighted=False, dims=(3, 8, 5), shared=("liked",)):
    pooling = {} if weighted else {"pooling": MEAN}
    configs = [
        torchrec.EmbeddingBagConfig(30, dims[0], "movies", feature_names=["watched", "liked"]),
        torchrec.EmbeddingBagConfig(
            30, dims[1], "tags", feature_names=["genre", *shared], **pooling
        ),
        torchrec.EmbeddingBagConfig(30, dims[2], "user"),
    ]
    return torchrec.EmbeddingBagCollection(configs, is_weighted=weighted)


def sequences(shared=("liked",), **options):
    configs = [
        torchrec.EmbeddingConfig(30, 16, "movies", feature_names=["watched", "liked"]),
        torchrec.EmbeddingConfig(30, 16, "tags", feature_names=["genre", *shared]),
    ]
    return torchrec.EmbeddingCollection(configs, **options)


def batch(size=7, choices=None, strides=None):
    """With `strides`, each key has its own number of bags, and each sample picks one."""
    choices = torch.arange(30) if choices is None else choices
    lengths = torch.randint(4, (sum(strides) if strides else size * len(KEYS),))
    ids = choices[torch.randint(len(choices), (int(lengths.sum()),))]
    variable = {}
    if strides:
        picks = torch.stack([torch.randint(stride, (size,)) for stride in reversed(strides)])
        variable["inverse_indices"] = KEYS[::-1], picks
        variable["stride_per_key_per_rank"] = [[stride] for stride in strides]
    return KeyedJaggedTensor(KEYS, ids, torch.rand(len(ids)), lengths, **variable)


def batches(choices=None):
    return [batch(7, choices), batch(1, choices), batch(6, choices, strides=[9, 1, 4, 6, 2])]


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, tuple):
        assert found[1] is None
        assert_same(found[0], expected[0])
    elif isinstance(expected, KeyedTensor):
        assert (found.keys(), found.length_per_key()) == (
            expected.keys(),
            expected.length_per_key(),
        )
        assert_close(found.values(), expected.values())
    elif isinstance(expected, JaggedTensor):
        for part in "values", "lengths", "weights_or_none":
            assert_close(getattr(found, part)(), getattr(expected, part)())
    else:
        assert list(found) == list(expected)
        for key in expected:
            assert_same(found[key], expected[key])


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "make",
    [bags, lambda: bags(weighted=True), sequences, lambda: sequences(need_indices=True)],
    ids=["bags", "weighted", "sequences", "need_indices"],
)
def test_a_collection_takes_one_request(make, imported, client, monkeypatch):
    model = make()
    prefix = imported(model)
    whole = offload(copy.deepcopy(model), client, prefix=prefix)
    part = offload(copy.deepcopy(model), client, prefix=prefix, tables=["tags"])
    assert not whole.state_dict()
    assert list(part.state_dict()) == [key for key in model.state_dict() if "tags" not in key]
    requests, attempt = [], client._attempt
    monkeypatch.setattr(client, "_attempt", lambda call: requests.append(call) or attempt(call))
    for features in batches():
        for served in whole, part:
            assert_same(served(features), model(features))
    assert len(requests) == 6
    assert_same(reloaded(whole)(features), model(features))
    assert_same(offload(part, client, prefix=prefix)(features), model(features))
    with pytest.raises(InvalidRequest, match="leaves out 'movies'"):
        offload(whole, client, prefix=prefix, tables=["tags"])


class Doubled(torchrec.EmbeddingBagCollection):
    def __init_subclass__(cls):
        raise TypeError("it is final")

    def forward(self, features):
        return super().forward(features).values() * self.embedding_bags["user"].weight.shape[1]


def test_a_subclass_keeps_its_class_and_its_forward(imported, client):
    model, features = Doubled(bags().embedding_bag_configs()), batch()
    served = reloaded(offload(copy.deepcopy(model), client, prefix=imported(model)))
    assert type(served) is Doubled and not served.state_dict()
    assert_close(served(features), model(features))


class TwoCollections(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = bags()
        self.second = torchrec.EmbeddingBagCollection([torchrec.EmbeddingBagConfig(30, 4, "extra")])

    def forward(self, features):
        return self.first(features).values(), self.second(features).values()


def test_two_collections_share_a_request(imported, client, requests):
    model = TwoCollections()
    served = offload(copy.deepcopy(model), client, prefix=imported(model), example_inputs=batch())
    requests.clear()
    features = batch(5)
    assert_close(served(copy.deepcopy(features)), model(features))
    assert len(requests) == 1


class Reordering(TwoCollections):
    def __init__(self):
        super().__init__()
        self.register_buffer("order", torch.arange(len(KEYS)).int().flip(0), persistent=False)

    def forward(self, features):
        first = self.first(features).values()
        return first, self.second(features.permute(self.order.tolist(), self.order)).values()


def test_no_guess_gives_fbgemm_the_sizes_of_an_earlier_batch(imported, client):
    """It would write past its output, and end the process."""
    model = Reordering()
    served = offload(copy.deepcopy(model), client, prefix=imported(model), example_inputs=batch())
    lengths = torch.full([7 * len(KEYS)], 10_000)
    ids = torch.randint(30, [int(lengths.sum())])
    features = KeyedJaggedTensor(KEYS, ids, torch.rand(len(ids)), lengths)
    assert_close(served(copy.deepcopy(features)), model(features), rtol=1e-3, atol=1e-2)


def position_weighted():
    processors = PositionWeightedModuleCollection(dict.fromkeys(KEYS, 4))
    for weights in processors.parameters():
        nn.init.uniform_(weights)
    return Holder(FeatureProcessedEmbeddingBagCollection(bags(True, [16] * 3), processors))


def test_feature_processors_stay_and_learn(imported, client):
    model, features = position_weighted(), batch()
    served = offload(copy.deepcopy(model), client, prefix=imported(model))
    for each in served, model:
        each(features).values().square().sum().backward()
    assert_same(served(features), model(features))
    for name, weights in served.named_parameters():
        assert_close(weights.grad, model.get_parameter(name).grad)


def managed(collection, hash=None, **options):
    """Trained on some large ids, which it returns."""
    pooled = isinstance(collection, torchrec.EmbeddingBagCollection)
    configs = collection.embedding_bag_configs() if pooled else collection.embedding_configs()
    modules = {
        config.name: mc_modules.MCHManagedCollisionModule(
            30, torch.device("cpu"), mc_modules.LFU_EvictionPolicy(), 1, input_hash_func=hash
        )
        for config in configs
    }
    wrapper = mc_embedding_modules.ManagedCollisionEmbeddingCollection
    if pooled:
        wrapper = mc_embedding_modules.ManagedCollisionEmbeddingBagCollection
    collisions = mc_modules.ManagedCollisionCollection(modules, configs)
    model = Holder(wrapper(collection, collisions, **options))
    ids = torch.randint(2**60, 2**62, (20,))
    for some in ids.split(5):
        model(batch(20, some))
    return model.eval(), ids


def scramble(ids, size):
    return (ids ^ 12345) % size


@pytest.mark.parametrize("hash", [None, scramble])
@pytest.mark.parametrize("make", [bags, sequences])
def test_managed_collisions_take_known_and_unknown_ids(make, hash, imported, client):
    model, known = managed(make(shared=()), hash)
    served = offload(copy.deepcopy(model), client, prefix=imported(model, "--fallback-id", -1))
    assert not served.state_dict()
    *even, uneven = batches(torch.cat([known, torch.arange(9)]))
    for features in even if make is bags else [*even, uneven]:  # TorchRec drops inverse_indices.
        assert_same(served(features), model(features))
    assert_same(reloaded(served)(features), model(features))


def test_unknown_ids_are_an_error_without_a_row_for_them(imported, client):
    model, known = managed(bags(shared=()))
    prefix = imported(model, "--fallback-id", 77)
    with pytest.warns(UserWarning, match="no row for unknown ids"):
        served = offload(copy.deepcopy(model), client, prefix=prefix)
    features = batch(choices=known)
    assert_same(served(features), model(features))
    with pytest.raises(NotFound):
        served(features := batch())
    with pytest.raises(InvalidRequest, match="no row under fallback_id 78"):
        offload(served, client, prefix=prefix, fallback_id=78)
    assert_same(offload(served, client, prefix=prefix, fallback_id=77)(features), model(features))


def test_it_reads_what_a_publisher_wrote(store, client):
    model, known = managed(bags(shared=()))
    model.plain = nn.Embedding(9, 4)
    with closing(Publisher(model, store, prefix="published/", fallback_id=-1)) as publisher:
        client.tables(min_version=publisher.publish())
    served = offload(copy.deepcopy(model), client, prefix="published/")
    features = batch(choices=torch.cat([known, torch.arange(9)]))
    assert_same(served(features), model(features))
    assert_close(served.plain(torch.arange(9)), model.plain.weight)


def test_hashed_collisions(imported, client):
    model, known = hashed_ids_model()
    prefix = imported(model)
    with pytest.warns(UserWarning, match="no row for unknown ids"):
        served = offload(copy.deepcopy(model), client, prefix=prefix)
    features = one_id_bags("users", known)
    assert_same(served.sparse(features), model.sparse(features))

    collisions = model.sparse._managed_collision_collection
    collisions._managed_collision_modules["users"]._disable_fallback = True
    served = offload(copy.deepcopy(model), client, prefix=prefix)
    features = one_id_bags("users", [5, *known, 6])
    assert_same(served.sparse(features), model.sparse(features))


def test_collisions_that_a_server_cannot_reproduce_are_refused(client):
    for model, options, message in [
        (managed(bags(shared=()), return_remapped_features=True), {}, "return_remapped_features"),
        (managed(bags()), {}, "two tables share a feature"),
        (managed(bags(shared=())), {"tables": ["tags"]}, "leaves out 'movies'"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            offload(model[0], client, **options)


MANAGED_QUANTIZERS = {
    f"{cls.__module__}.{cls.__name__}": getattr(quantized, f"Quant{cls.__name__}")
    for cls in [
        mc_embedding_modules.ManagedCollisionEmbeddingBagCollection,
        mc_embedding_modules.ManagedCollisionEmbeddingCollection,
    ]
}
QUANTIZABLE = {
    "bags": lambda: (Holder(bags(dims=[16] * 3)), None),
    "sequences": lambda: (Holder(sequences(need_indices=True)), None),
    "processed": lambda: (Holder(position_weighted()), None),
    "within_managed": lambda: managed(bags(dims=[16] * 3, shared=())),
    "managed_bags": lambda: managed(bags(dims=[16] * 3, shared=())),
    "managed_sequences": lambda: managed(sequences(shared=())),
}


@pytest.mark.parametrize("kind", QUANTIZABLE)
def test_quantized_collections(kind, imported, client):
    model, known = QUANTIZABLE[kind]()
    mapping = MANAGED_QUANTIZERS if kind.startswith("managed") else None
    model = quantize_inference_model(model, mapping)
    assert "Quant" in repr(model)
    features = batch(choices=None if known is None else torch.cat([known, torch.arange(9)]))
    expected = model(features)
    flags = [] if known is None else ["--fallback-id", -1]
    offload(model, client, prefix=imported(model, *INT8, *flags))
    assert_same(model(features), expected)
    assert_same(reloaded(model)(features), expected)
    assert all("feature_processor" in key for key in model.state_dict())


class Flat(nn.Module):
    def __init__(self):
        super().__init__()
        self.pooled = bags(weighted=True)
        self.rows = torchrec.EmbeddingCollection(
            [torchrec.EmbeddingConfig(30, 4, "shows", feature_names=["watched"])]
        )

    def forward(self, features):
        return self.pooled(features).values(), self.rows(features)["watched"].values()


@pytest.mark.slow
def test_collections_compile_and_export(imported, client):
    model = Flat()
    served = offload(copy.deepcopy(model), client, prefix=imported(model))
    compiled = torch.compile(served, backend="aot_eager", fullgraph=True)
    for features in batches()[::2]:
        assert_close(compiled(copy.deepcopy(features)), model(features))
    program = torch.export.export(served, (copy.deepcopy(features := batch()),))
    assert_close(program.module()(copy.deepcopy(features)), model(features))


def test_the_example_moves_a_quantized_dlrm(capsys):
    local, served = torchrec_model.main()
    assert local.std() > 1e-3
    assert_close(served, local, rtol=0, atol=1e-6)
    assert "largest difference" in capsys.readouterr().out
