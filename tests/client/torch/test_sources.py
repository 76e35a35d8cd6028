"""An offloaded model's values may travel in 8 bits, or come from a store in its own process."""

import copy
import pickle

import pytest
import torch
from torch import nn

import embank_server
from embank import InvalidRequest
from embank.torch import offload

IDS = torch.arange(24).reshape(4, 6)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.bags, self.means = (
            nn.Embedding(30, 8),
            nn.EmbeddingBag(30, 5),
            nn.EmbeddingBag(30, 3),
        )

    def forward(self, ids):
        return self.rows(ids), self.bags(ids), self.means(ids)


@pytest.mark.parametrize("dtype", ["fp8_e4m3", "uint8"])
def test_replies_in_8_bits_are_the_layers_results_converted(offloaded, client, dtype):
    model = Towers()
    exact, coded = offloaded(model), offloaded(model, reply_dtype=dtype, example_inputs=IDS)
    for ours, values in zip(coded(IDS), exact(IDS), strict=True):
        assert torch.equal(ours, client.convert(values, dtype).to_torch("cpu"))
    with pytest.raises(InvalidRequest, match="rounding applies to a reply_dtype of 8 bits"):
        offloaded(model, rounding="stochastic")


def test_a_store_in_the_same_process_stands_in_for_a_client(imported, store):
    model = Towers()
    prefix = imported(model, *(f"--tensor={key}" for key in model.state_dict()), "--ids", "none")
    with embank_server.open(store, tables=[f"{prefix}*"]) as local:
        here = offload(copy.deepcopy(model), local, prefix=prefix, example_inputs=IDS)
        torch.testing.assert_close(here(IDS), model(IDS))
        saved = pickle.dumps(here)
    torch.testing.assert_close(pickle.loads(saved)(IDS), model(IDS))  # It opens the store again.
