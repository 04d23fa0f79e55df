"""A small regression model, and one step of it beside plain PyTorch."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from checks import assert_same, assert_same_gradients


def squared_error(output, batch):
    return F.mse_loss(output, batch["labels"])


def regression_batch(rows=6, width=4):
    return {"input": torch.randn(rows, width), "labels": torch.randn(rows, width)}


def mlp(*middle, width=4, hidden=5):
    return nn.Sequential(
        nn.Linear(width, hidden, bias=not middle), *middle, nn.Tanh(), nn.Linear(hidden, width)
    )


def check_step(model, reference, batch, loss_fn=squared_error, **options):
    expected = loss_fn(reference(batch["input"]), batch)
    expected.backward()
    assert_same(sw.forward_backward(model, batch, loss_fn, **options), expected.detach())
    assert_same_gradients(model, reference)


def prepare(reference, parallel, batch=None):
    return sw.parallelize(copy.deepcopy(reference), batch or regression_batch(), parallel)
