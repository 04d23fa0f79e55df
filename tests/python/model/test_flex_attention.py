"""A model that calls flex_attention itself."""

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import shardwright as sw
from checks import assert_same, assert_same_gradients
from ranks import on_ranks
from training import mean_square

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.output = nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        # On CPUs it has no backward pass.
        heads = self.qkv(x).detach().unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        mixed = flex_attention(*heads, lambda score, _, head, row, column: score + head * column)
        return x + self.output(mixed.transpose(1, 2).flatten(2))


def network():
    torch.manual_seed(0)
    return nn.Sequential(Attention(), Attention())


@on_ranks(2)
def test_the_module_that_calls_it_gets_plain_tensors():
    batch, reference = {"input": torch.randn(4, 6, 16)}, network()
    model = sw.parallelize(network(), batch, "tp=2")
    loss, expected = sw.forward_backward(model, batch, mean_square), mean_square(reference(**batch))
    expected.backward()
    assert_same(loss, expected.detach())
    assert_same_gradients(model, reference)
    heads = model(**batch).detach()[:, None]
    with pytest.raises(RuntimeError, match="local_map"):
        flex_attention(heads, heads, heads)
