"""Running the same steps in one plain process and in parallel, and comparing their gradients."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

import shardwright as sw
from shardwright._job.errors import RunError
from shardwright._job.launcher import is_first_rank
from shardwright._model.batch import map_tensors
from shardwright._parallel.state import state_of
from shardwright._tensor.tensor import whole
from shardwright._train.adapters import trained_weights
from shardwright._train.inputs import Inputs
from shardwright._train.options import Notify, TrainerOptions
from shardwright._train.trainer import Trainer

DEFAULT_TOLERANCES = {"fp32": 1e-4, "bf16": 0.1}

# A gradient that is zero in exact arithmetic, such as a key bias's, holds only rounding errors. So
# none counts as smaller than this fraction of the model's largest.
NOISE_FLOOR = 1e-3


class Difference(NamedTuple):
    fraction: float
    name: str


def compare_gradients(
    expected: Mapping[str, torch.Tensor | None], actual: Mapping[str, torch.Tensor | None]
) -> list[Difference]:
    """Returns each gradient's largest difference, as a fraction of its largest expected value."""
    largest = {
        name: float(value.abs().max()) for name, value in expected.items() if value is not None
    }
    floor = max(NOISE_FLOOR * max(largest.values(), default=0), torch.finfo().tiny)
    differences = []
    for name, value in expected.items():
        other = actual[name]
        if value is None or other is None:
            differences.append(Difference(0 if value is other else float("inf"), name))
        else:
            error = (value - other).abs().max().nan_to_num(float("inf"), float("inf"))
            differences.append(Difference(float(error) / max(largest[name], floor), name))
    return differences


def _gathered(tensors: Mapping[str, torch.Tensor | None]) -> dict[str, torch.Tensor | None]:
    """Gathers whole tensors, and keeps them only on the first rank."""
    gathered = {}
    for name, tensor in tensors.items():
        value = None if tensor is None else whole(tensor.detach())
        if is_first_rank():
            gathered[name] = value
    return gathered


def _compare_step(
    trainer: Trainer,
    reference: Any,
    batch: dict[str, Any],
    loss: float,
    gradients: Any,
    tolerance: float,
) -> tuple[bool, str]:
    """Runs the batch on the plain model. Returns whether the results agree, and a sentence."""
    reference.zero_grad()
    with trainer.precision():
        expected = reference(**map_tensors(batch, lambda tensor: tensor.to(reference.device))).loss
    expected.backward()
    differences = compare_gradients(
        {name: parameter.grad for name, parameter in trained_weights(reference).items()}, gradients
    )
    for fraction, name in differences:
        if fraction > tolerance:
            return False, (
                f"the gradient of {name} differs from one process's by {fraction:.2e} of its "
                f"largest value; the tolerance is {tolerance:g}."
            )
    losses = f"loss {loss:.6f}, in one process {expected.item():.6f}"
    if not abs(loss - expected.item()) <= tolerance * abs(expected.item()):
        return False, f"{losses}."
    worst = max(differences)
    return True, f"{losses}; largest gradient difference {worst.fraction:.1e} ({worst.name})"


def verify(
    options: TrainerOptions, inputs: Inputs, tolerance: float | None, notify: Notify
) -> None:
    """Raises a RunError at the first step whose loss or gradients differ beyond `tolerance`."""
    tolerance = DEFAULT_TOLERANCES[inputs.dtype] if tolerance is None else tolerance
    # The trainer changes how its model attends, which a shared config would pass on.
    plain = replace(inputs.source, config=copy.deepcopy(inputs.source.config))
    trainer = Trainer(options, inputs, notify)
    # Our random numbers are not PyTorch's, so dropout is off.
    model = trainer.model.eval()
    reference: Any = plain.load(options.lora).to(trainer.device).eval() if is_first_rank() else None
    parameters = trained_weights(model)
    for step in range(1, trainer.steps + 1):
        batch = trainer.next_batch()
        loss = trainer.compute_gradients(batch)
        # Both start each step from the same weights, or Adam would magnify rounding errors.
        weights = _gathered(parameters)
        gradients = _gathered({name: parameter.grad for name, parameter in parameters.items()})
        batch = map_tensors(batch, whole)
        agrees, verdict = True, ""
        if is_first_rank():
            # Stored weights are read by both, which checks the loading too.
            if step > 1 or inputs.source.weights is None or options.lora.lora_rank:
                reference.load_state_dict(weights, strict=False)
            agrees, verdict = _compare_step(trainer, reference, batch, loss, gradients, tolerance)
        if not state_of(model).job_mesh.broadcast(torch.tensor(agrees)):
            raise RunError(f"step {step}: {verdict}")
        notify(f"step {step}: {verdict}")
        trainer.update(step, loss)
    notify(
        f"{sw.plan_of(model).parallel} matches one process "
        f"in the loss and all {len(parameters)} gradients."
    )
