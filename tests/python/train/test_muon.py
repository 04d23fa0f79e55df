"""Muon gives PyTorch's update, with each matrix orthogonalised once."""

import pytest
import torch
import torch.distributed as dist

import shardwright as sw
from checks import assert_same, whole
from models import build, make_batch
from ranks import on_ranks


@pytest.mark.parametrize("parallel", ["fsdp=4", "fsdp=2,tp=2", "dp=4"])
@on_ranks(4)
def test_it_matches_pytorchs_muon_and_adamw(parallel):
    model, reference = sw.parallelize(build("llama"), make_batch(), parallel), build("llama")
    matrices = [
        parameter for parameter in reference.model.layers.parameters() if parameter.dim() == 2
    ]
    others = [
        parameter
        for parameter in reference.parameters()
        if all(parameter is not matrix for matrix in matrices)
    ]
    optimizers = [
        sw.Muon(model, 0.02, adamw_lr=0.003),
        torch.optim.Muon(matrices, 0.02),
        torch.optim.AdamW(others, 0.003, weight_decay=0.1),
    ]
    schedules = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in optimizers]
    counts, orthogonalise = [], sw._C.orthogonalise_each
    for step in range(3):
        model.zero_grad()
        sw.forward_backward(model, make_batch(seed=step))
        # The iteration is in bf16, which would turn rounding in the gradients into visible
        # differences.
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            theirs.grad = whole(ours.grad)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                sw._C,
                "orthogonalise_each",
                lambda *arguments: counts.append(orthogonalise(*arguments)),
            )
            for stepper in optimizers + schedules:
                stepper.step()
        optimizers[0].load_state_dict(optimizers[0].state_dict())
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_same(ours, theirs)
    by_rank = [None] * 4
    dist.all_gather_object(by_rank, counts[0])
    assert sum(by_rank) == len(matrices)
    assert min(by_rank) >= 2


def test_plain_parameters_and_wrong_arguments():
    ours, theirs = (torch.nn.Parameter(torch.ones(5, 3)) for _ in range(2))
    ours.grad = theirs.grad = torch.arange(15.0).view(5, 3).cos()
    sw.Muon([("weight", ours)], nesterov=False, adjust_lr_fn="match_rms_adamw").step()
    torch.optim.Muon([theirs], nesterov=False, adjust_lr_fn="match_rms_adamw").step()
    assert_same(ours, theirs)
    with pytest.raises(ValueError, match="adjust_lr_fn"):
        sw.Muon([ours], adjust_lr_fn="other")
