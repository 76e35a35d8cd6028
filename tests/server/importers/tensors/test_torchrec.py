"""TorchRec and PyTorch make the files, and their own outputs are the oracle."""

import warnings

import numpy as np
import pytest
import safetensors.torch
import torch

from embank import Client, Feature, NotFound
from harness.servers import serve
from tests.server.importers.conftest import Importer

with warnings.catch_warnings(action="ignore"):  # TorchRec uses parts of torch that are deprecated.
    import torchrec
    from torchrec.inference.modules import quantize_inference_model
    from torchrec.modules import hash_mc_modules, mc_embedding_modules, mc_modules
    from torchrec.quant import embedding_modules as quantized

pytestmark = pytest.mark.filterwarnings("ignore:::torch.*")

DTYPES = {
    "torchrec-int8": torch.qint8,
    "torchrec-int4": torch.quint4x2,
    "torchrec-int2": torch.quint2x4,
    "torchrec-fp16": torch.float16,
}
CPU = torch.device("cpu")


def config(name, dim, rows=40, **settings):
    settings.setdefault("feature_names", [name])
    return torchrec.EmbeddingBagConfig(
        name=name, embedding_dim=dim, num_embeddings=rows, **settings
    )


def model_of(*configs, weighted=False):
    torch.manual_seed(0)
    bags = torchrec.EmbeddingBagCollection(list(configs), is_weighted=weighted)
    return torch.nn.ModuleDict({"sparse": bags})


def one_id_bags(name, ids):
    ids = torch.as_tensor(ids)
    return torchrec.KeyedJaggedTensor([name], ids, lengths=torch.ones_like(ids))


def random_bags(names, choices, weighted=False):
    lengths = torch.randint(0, 6, (len(names) * 17,))
    ids = choices[torch.randint(len(choices), (int(lengths.sum()),))]
    weights = torch.rand(len(ids)) if weighted else None
    return torchrec.KeyedJaggedTensor(names, ids, lengths=lengths, weights=weights)


def assert_same_rows(found, expected):
    """FBGEMM decodes with a fused multiply-add, so the last bit may differ."""
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-6)


def managed_model(module):
    configs = [config("users", 8, 64)]
    collection = mc_modules.ManagedCollisionCollection({"users": module}, configs)
    bags = mc_embedding_modules.ManagedCollisionEmbeddingBagCollection(
        model_of(*configs)["sparse"], collection
    )
    return torch.nn.ModuleDict({"sparse": bags}), torch.randint(2**60, 2**62, (40,))


def sorted_ids_model():
    """Trained on more and more ids, so that rows are not in the order of their ids."""
    policy = mc_modules.LFU_EvictionPolicy()
    model, ids = managed_model(mc_modules.MCHManagedCollisionModule(64, CPU, policy, 1))
    for batch in ids.split(10):
        model["sparse"](one_id_bags("users", batch))
    return model.eval(), ids


def hashed_ids_model():
    """FBGEMM inserts only on a GPU, so each id is put where its probe would first find room."""
    module = hash_mc_modules.HashZchManagedCollisionModule(64, CPU, total_num_buckets=1)
    model, ids = managed_model(module)
    homes = module.eval()(one_id_bags("users", ids).to_dict())["users"].values()
    slots = module._hash_zch_identities.data
    for id, home in zip(ids, homes.tolist(), strict=True):
        slots[next(at % 64 for at in range(home, home + 64) if slots[at % 64] == -1)] = id
    return model.eval(), ids


def test_collections_give_their_table_names_and_nothing_else(importer):
    model = model_of(config("movies", 8))
    model["history"] = torchrec.EmbeddingCollection(
        [torchrec.EmbeddingConfig(name="shows", embedding_dim=4, num_embeddings=9)]
    )
    model["top"] = torch.nn.Linear(8, 2)
    torch.save({"state_dict": model.state_dict()}, "model.pt")
    importer.output("model.pt")
    tables = importer.tables()
    assert set(tables) == {"movies", "shows"}
    tables["shows"].assert_holds(model["history"].embeddings["shows"].weight.detach())


@pytest.mark.parametrize("layout", DTYPES)
@pytest.mark.parametrize("dim", [16, 56])
def test_quantized_rows_keep_their_values(importer, layout, dim):
    model = quantize_inference_model(model_of(config("t", dim)), quantization_dtype=DTYPES[layout])
    torch.save(model.state_dict(), "model.pt")
    table = importer.one("model.pt", "--layout", layout, "--dim", dim)
    assert_same_rows(table.values, model["sparse"](one_id_bags("t", range(40))).values())


@pytest.mark.parametrize("layout", ["torchrec-int8", "torchrec-int4", "torchrec-int2"])
@pytest.mark.parametrize("file", ["model.pt", "model.safetensors"])
def test_split_scales_and_biases(importer, layout, file):
    model = model_of(config("t", 24))
    quantized.quant_prep_enable_quant_state_dict_split_scale_bias(model["sparse"])
    model = quantize_inference_model(model, quantization_dtype=DTYPES[layout])
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    if file == "model.pt":
        torch.save(state, file)
    else:
        safetensors.torch.save_file({k: getattr(v, "elem", v) for k, v in state.items()}, file)
    table = importer.one(file, "--layout", layout)
    assert_same_rows(table.values, model["sparse"](one_id_bags("t", range(40))).values())


def test_a_layout_is_never_guessed(importer):
    model = quantize_inference_model(
        model_of(config("a", 56), config("b", 56)), per_table_weight_dtype={"b": torch.quint4x2}
    )
    torch.save(model.state_dict(), "model.pt")
    int8 = "model.pt", "--layout", "torchrec-int8"
    assert "pass --layout" in importer.refuses("model.pt")
    assert "pass --dim" in importer.refuses(*int8)
    assert "b.weight holds 4-bit codes" in importer.refuses(*int8, "--dim", 56)
    assert "has 64 bytes a row" in importer.refuses(*int8, "--dim", 32)
    assert "tables of dim 56, but none of 60" in importer.refuses(*int8, "--dim", 60)

    torch.save(model["sparse"].embedding_bags["a"].weight, "model.pt")
    assert "row 0 has data beyond dim 52" in importer.refuses(*int8, "--dim", 52)


@pytest.mark.parametrize(("bits", "dim"), [(8, 3), (8, 64), (4, 6), (4, 50)])
def test_pytorchs_prepacked_rows(importer, bits, dim):
    ops, kind = torch.ops.quantized, "byte" if bits == 8 else "4bit"
    packed = getattr(ops, f"embedding_bag_{kind}_prepack")(torch.randn(40, dim))
    np.save("t.npy", packed.numpy())
    table = importer.one("t.npy", "--layout", f"fused-{bits}bit")
    assert_same_rows(table.values, getattr(ops, f"embedding_bag_{kind}_unpack")(packed))
    assert (table.rows[:, 8 : 8 + dim * bits // 8] == packed[:, : dim * bits // 8].numpy()).all()

    widened = importer.one("t.npy", "--layout", f"fused-{bits}bit", "--format", "fp32")
    widened.assert_holds(table.values)

    packed[29, -4:] = 0xFF
    np.save("t.npy", packed.numpy())
    assert "t.npy, row 29 has a scale" in importer.refuses("t.npy", "--layout", f"fused-{bits}bit")


@pytest.mark.parametrize("make_model", [sorted_ids_model, hashed_ids_model])
def test_managed_collisions_become_keyed_tables(importer, make_model):
    model, ids = make_model()
    torch.save(model.state_dict(), "model.pt")
    table = importer.one("model.pt")
    assert sorted(table.ids) == sorted(ids.tolist())
    pooled, _ = model["sparse"](one_id_bags("users", table.ids))
    table.assert_holds(pooled.values().detach(), table.ids)


def test_a_fallback_id_goes_to_the_tables_that_have_such_a_row(importer):
    model, _ = sorted_ids_model()
    model["plain"] = model_of(config("movies", 8, 64))["sparse"]
    torch.save(model.state_dict(), "model.pt")
    importer.output("model.pt", "--fallback-id", -1)
    movies, users = (importer.tables()[name] for name in ("movies", "users"))
    movies.assert_holds(model["plain"].embedding_bags["movies"].weight.detach())
    unknown, _ = model["sparse"](one_id_bags("users", [5]))
    np.testing.assert_array_equal(users.values[[users.ids.index(-1)]], unknown.values().detach())
    error = importer.refuses("model.pt", "--tensor", "movies", "--fallback-id", -1)
    assert "--fallback-id does not apply" in error


def test_a_managed_table_without_its_ids_is_refused(importer):
    state = sorted_ids_model()[0].state_dict()
    torch.save({name: each for name, each in state.items() if name.endswith("weight")}, "model.pt")
    assert "behind managed collisions" in importer.refuses("model.pt")


def test_served_tables_give_torchrecs_own_outputs(tmp_path):
    mean = torchrec.PoolingType.MEAN
    configs = [
        config("movies", 52, feature_names=["watched", "liked"]),
        config("genres", 24, pooling=mean),
        config("cities", 16),
    ]
    layouts = {"movies": "torchrec-int8", "genres": "torchrec-int4", "cities": "torchrec-int2"}
    plain = quantize_inference_model(
        model_of(*configs), per_table_weight_dtype={k: DTYPES[v] for k, v in layouts.items()}
    )
    weighted = quantize_inference_model(model_of(config("clicks", 8), weighted=True))
    managed, known = sorted_ids_model()
    managed = quantize_inference_model(managed)
    for name, model in {"plain": plain, "weighted": weighted, "managed": managed}.items():
        torch.save(model.state_dict(), tmp_path / f"{name}.pt")
    sections = [
        *(
            f'file = "plain.pt"\ntensor = "{c.name}"\nlayout = "{layouts[c.name]}"\n'
            f"dim = {c.embedding_dim}"
            for c in configs
        ),
        'file = "weighted.pt"\nlayout = "torchrec-int8"\ndim = 8',
        'file = "managed.pt"\nlayout = "torchrec-int8"\ndim = 8\nfallback-id = -1',
    ]
    (tmp_path / "all.toml").write_text("".join(f"[[import]]\n{each}\n" for each in sections))
    Importer(tmp_path / "store").output(tmp_path / "all.toml")

    def assert_same(features, bags, expected):
        reply = client.lookup(features, bags)
        for feature in features:
            np.testing.assert_allclose(reply[feature.name], expected[feature.name], atol=1e-6)

    with serve(tmp_path / "store") as server, Client(server.address) as client:
        features = [
            Feature("watched", table="movies"),
            Feature("liked", table="movies"),
            Feature("genres", output="mean"),
            Feature("cities"),
        ]
        bags = random_bags(["cities", "liked", "genres", "watched"], torch.arange(40))
        assert_same(features, bags, plain["sparse"](bags))

        bags = random_bags(["clicks"], torch.arange(40), weighted=True)
        assert_same([Feature("clicks", weighted=True)], bags, weighted["sparse"](bags))

        bags = random_bags(["users"], known)
        assert_same([Feature("users")], bags, managed["sparse"](bags)[0])

        bags = random_bags(["users"], torch.cat([known, torch.arange(40)]))
        with pytest.raises(NotFound):
            client.lookup([Feature("users")], bags)
        fallback = Feature("users", missing="fallback", fallback_id=-1)
        assert_same([fallback], bags, managed["sparse"](bags)[0])
