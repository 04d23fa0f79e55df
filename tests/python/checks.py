"""Comparisons with plain PyTorch in one process."""

import contextlib
import copy
import warnings

import torch
import torch.distributed as dist

import shardwright as sw

R, P = sw.Replicate(), sw.Partial()
S0, S1, S2 = sw.Shard(0), sw.Shard(1), sw.Shard(2)


def line():
    return sw.init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("tp",))


def square():
    return sw.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


def counting(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).view(shape)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, sw.DTensor) else tensor


def assert_same(actual, expected, **tolerances):
    torch.testing.assert_close(
        whole(actual), expected, equal_nan=True, check_device=False, **tolerances
    )


def kinds(records):
    return [record.kind for record in records]


@contextlib.contextmanager
def may_gather():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Shardwright has no rule")
        yield


def spread(tensor, mesh, placements):
    """Like distribute_tensor, but every rank holds a real share of a pending sum."""
    result = sw.distribute_tensor(tensor.detach(), mesh, placements)
    if not isinstance(placements, sw.Layout):
        for axis, placement in enumerate(placements):
            if placement == P:
                result.to_local().add_(mesh.get_local_rank(axis) - (mesh.size(axis) - 1) / 2)
    return result.requires_grad_(tensor.requires_grad)


def check_function(function, tensors, mesh, layouts):
    """Compares values and gradients. A layout of None keeps that input plain."""
    plain = [tensor.clone().requires_grad_(tensor.is_floating_point()) for tensor in tensors]
    split = [
        tensor.detach().clone().requires_grad_(tensor.requires_grad)
        if layout is None
        else spread(tensor, mesh, layout)
        for tensor, layout in zip(plain, layouts, strict=True)
    ]
    expected, actual = function(*plain), function(*split)
    if isinstance(expected, torch.Tensor):
        expected, actual = [expected], [actual]
    for result, wanted in zip(actual, expected, strict=True):
        assert_same(result, wanted)
    if not any(result.requires_grad for result in expected):
        return
    for results in (expected, actual):
        sum(
            (result * counting(*result.shape).cos()).sum()
            for result in results
            if result.requires_grad
        ).backward()
    for ours, theirs in zip(split, plain, strict=True):
        assert (ours.grad is None) == (theirs.grad is None)
        if theirs.grad is not None:
            assert isinstance(ours.grad, sw.DTensor) == isinstance(ours, sw.DTensor)
            assert_same(ours.grad, theirs.grad)


def assert_same_gradients(model, reference, tolerance=1e-4):
    """Each within `tolerance` of the reference gradient's largest value."""
    expected = dict(reference.named_parameters())
    assert list(expected) == [name for name, _ in model.named_parameters()]
    for name, parameter in model.named_parameters():
        wanted = expected[name].grad
        assert (parameter.grad is None) == (wanted is None), name
        if wanted is None:
            continue
        if isinstance(parameter, sw.DTensor):
            assert sw.layout_of(parameter.grad) == sw.layout_of(parameter), name
        assert parameter.grad.shape == wanted.shape, name
        if wanted.numel() > 0:
            error = (whole(parameter.grad).to(wanted.device) - wanted).abs().max()
            assert error <= tolerance * wanted.abs().max(), f"{name} is off by {error}"


def _own_loss(model, batch):
    return model(**batch).loss


def assert_as_exact_as_plain(model, reference, batch, autocast_on=None, loss_of=_own_loss):
    """`model` has the batch's gradients, which are judged against float64.

    How plain PyTorch rounds depends on the processor, so its own error sets the bound. That is the
    worst over the parameters, each relative to its norm. With `autocast_on`, it runs on that device
    in bf16.
    """
    exact, plain = copy.deepcopy(reference).double(), copy.deepcopy(reference).to(autocast_on)
    loss_of(exact, batch).backward()
    moved = {
        name: value.to(autocast_on) if torch.is_tensor(value) else value
        for name, value in batch.items()
    }
    with torch.autocast(autocast_on or "cpu", torch.bfloat16, enabled=autocast_on is not None):
        loss = loss_of(plain, moved)
    loss.backward()

    def worst_error(other):
        pairs = zip(other.parameters(), exact.parameters(), strict=True)
        errors = [
            (whole(ours.grad).cpu() - theirs.grad).norm() / theirs.grad.norm()
            for ours, theirs in pairs
        ]
        return torch.stack(errors).max()

    ours, bound = worst_error(model), 3 * worst_error(plain)
    assert ours <= bound < (0.3 if autocast_on else 0.01), f"off by {ours}, against {bound}"
