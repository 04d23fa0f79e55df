"""One step of a shrunk architecture under a layout, beside the same step in one process."""

import contextlib
import copy
import re
import warnings
from dataclasses import dataclass

import torch
import torch.distributed as dist

import shardwright as sw
from checks import may_gather, whole
from shardwright._model.blocks import find_blocks

TOLERANCE = 1e-4
# A gradient that cancels, such as that of a key's bias, is judged against the model's largest.
SMALLEST_SCALE = 1e-2
# Any other error counts as a failure, until someone has seen that it names a limit and its remedy.
_REFUSALS = "ep has no effect|outside the call of the module that gathers|cannot run in a pipeline"


@dataclass
class Outcome:
    verdict: str
    """right, refused, wrong, or failed with an error that is no refusal."""
    reason: str = ""
    weights: float = 1
    activations: float = 1
    collectives: int = 0
    blocks: int = 0

    @property
    def splits_well(self):
        is_quiet = self.collectives <= 6 * self.blocks + 8
        return self.verdict == "right" and self.weights <= 0.65 and is_quiet


def _local(tensor):
    return tensor.to_local() if isinstance(tensor, sw.DTensor) else tensor


@contextlib.contextmanager
def saved_bytes(model):
    """Yields a dict with the size of each storage that autograd keeps, but for the weights."""
    sizes, kept = {}, []
    # Gathered weights and their plain aliases are no leaves.
    shapes = {tuple(sorted(parameter.shape)) for parameter in model.parameters()}

    def note(tensor):
        base = tensor if tensor._base is None else tensor._base
        is_weight = (base.is_leaf and base.requires_grad) or tuple(sorted(tensor.shape)) in shapes
        if not is_weight and tensor.layout == torch.strided:
            with torch.no_grad():
                kept.append(storage := _local(tensor).untyped_storage())
            sizes[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield sizes


def _largest(number):
    numbers = [None] * dist.get_world_size()
    dist.all_gather_object(numbers, number)
    return max(numbers)


def _mismatch(model, reference, loss, expected):
    if not torch.isclose(whole(loss), expected, rtol=TOLERANCE, atol=0):
        return f"the loss is {loss.item()}, not {expected.item()}"
    wanted = {name: own.grad for name, own in reference.named_parameters()}
    largest = max(own.abs().max() for own in wanted.values() if own is not None and own.numel())
    for name, parameter in model.named_parameters():
        ours, theirs = (
            torch.zeros(parameter.shape) if own is None else whole(own)
            for own in (parameter.grad, wanted[name])
        )
        if theirs.numel() == 0:
            continue
        scale = max(theirs.abs().max(), SMALLEST_SCALE * largest)
        if not (error := (ours - theirs).abs().max() / scale) <= TOLERANCE:
            return f"the gradient of {name} is off by {error:.1e}"
    return ""


class Reference:
    """The step in one process. `check` repeats it on a copy of the model."""

    def __init__(self, model, batch, loss_fn=None):
        self.model, self.batch, self.loss_fn = model, batch, loss_fn
        self.trained, calls = copy.deepcopy(model), []
        for _, block in find_blocks(self.trained):
            # Some lists hold single layers.
            if any(block.children()):
                block.register_forward_hook(lambda *_: calls.append(None))

        def loss_of(network):
            output = network(**batch)
            return loss_fn(output, batch) if loss_fn else output.loss

        # Under these hooks, autograd would not notice a write to what it has saved.
        with saved_bytes(model) as saved:
            loss_of(copy.deepcopy(model))
        (loss := loss_of(self.trained)).backward()
        self.loss, self.saved, self.blocks = loss.detach(), sum(saved.values()), len(calls)

    def check(self, parallel):
        model, batch = copy.deepcopy(self.model), self.batch
        try:
            with may_gather(), warnings.catch_warnings():
                warnings.filterwarnings("ignore", message="Under tp|cp gives this model")
                sw.parallelize(model, batch, parallel, loss_fn=self.loss_fn)
                loss = sw.forward_backward(model, batch)
        except (ValueError, RuntimeError) as refusal:
            if not re.search(_REFUSALS, str(refusal)):
                raise
            return Outcome("refused", str(refusal))
        if mismatch := _mismatch(model, self.trained, loss, self.loss):
            return Outcome("wrong", mismatch)
        # The first step also makes the agreements that later ones are spared.
        with may_gather(), sw.record_collectives() as records, saved_bytes(model) as saved:
            sw.forward_backward(model, batch)
        # A tower that the batch does not reach says nothing about the split.
        used = [name for name, own in self.trained.named_parameters() if own.grad is not None]
        held = sum(_local(model.get_parameter(name).detach()).numel() for name in used)
        return Outcome(
            "right",
            " ".join(sw.plan_of(model).poor_splits),
            weights=_largest(held) / sum(model.get_parameter(name).numel() for name in used),
            activations=_largest(sum(saved.values())) / self.saved,
            collectives=_largest(len(records)),
            blocks=self.blocks,
        )
