"""TorchRec's own tensors as inputs."""

import pytest
import torch
from numpy.testing import assert_array_equal

from embank import Feature, InvalidRequest
from tests.client.tables import ROWS

pytestmark = pytest.mark.filterwarnings("ignore:::torch", "ignore::DeprecationWarning")


@pytest.fixture(scope="module")
def keyed():
    from torchrec import KeyedJaggedTensor

    def make(lengths, weights=None, **options):
        weights = weights and torch.tensor(weights)
        ids = torch.arange(1, 1 + sum(lengths))
        return KeyedJaggedTensor(["b", "a"], ids, weights, torch.tensor(lengths), **options)

    return make


def test_weights_follow_their_keys(client, keyed):
    features = [Feature("a", "dense", weighted=True), Feature("b", "dense")]
    inputs = keyed([1, 0, 2, 1], weights=[1.0, 2.0, 3.0, 4.0])
    for form in inputs, inputs.to_dict():
        reply = client.lookup(features, form)
        assert_array_equal(reply["a"], [2 * ROWS[2] + 3 * ROWS[3], 4 * ROWS[4]])
        assert_array_equal(reply["b"], [ROWS[1], [0] * 5])
    with pytest.raises(InvalidRequest, match="'a' has weights; give it weighted=True"):
        client.lookup([Feature("a", "dense")], inputs)


def test_a_key_with_a_stride_of_one_is_a_shared_feature(client, keyed):
    features = [Feature("a", "dense"), Feature("b", "dense", shared=True)]
    strides = {"stride_per_key_per_rank": [[1], [3]]}
    reply = client.lookup(features, keyed([2, 1, 1, 1], **strides))
    assert_array_equal(reply["a"], ROWS[3:6])
    assert_array_equal(reply["b"], [ROWS[1] + ROWS[2]])
    inverse = ["b", "a"], torch.tensor([[0, 0, 0], [2, 1, 0]])
    with pytest.raises(InvalidRequest, match="inverse indices"):
        client.lookup(features, keyed([2, 1, 1, 1], inverse_indices=inverse, **strides))
