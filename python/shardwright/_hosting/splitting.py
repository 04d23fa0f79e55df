"""Splitting a trainer's models, with what its arguments and its data add to the plan."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from shardwright._hf.interface import hugging_face_models_in
from shardwright._hosting.examples import with_longest_rows, with_rows_scaled
from shardwright._hosting.ranks import is_first_rank
from shardwright._hosting.request import Request
from shardwright._hosting.script_state import unnoticed_by_hooks
from shardwright._job.next_plan import failed_plan_count
from shardwright._model import initialize
from shardwright._model.batch import Batch, count_rows
from shardwright._model.blocks import find_blocks
from shardwright._model.isolation import restoring_generators
from shardwright._parallel.generation import generate_plain_tensors
from shardwright._parallel.parallelize import parallelize_and_fill
from shardwright._parallel.queries import plan_of
from shardwright._parallel.state import state_of
from shardwright._plan import modes
from shardwright._plan.options import Options
from shardwright._plan.plan import Plan
from shardwright._plan.policies import MixedPrecisionPolicy

# These say how to hold weights and how to compute, and so apply to a frozen model too.
_FOR_FROZEN = (
    "device_type",
    "mp_policy",
    "offload_policy",
    "cluster",
    "cp_method",
    "float8",
    "compile",
)
_AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# A narrower matrix is an adapter's or a router's, which models also use outside autocast.
_MOST_ASPECT_RATIO = 8


def _autocast_policy(model: nn.Module, mixed_precision: str) -> MixedPrecisionPolicy | None:
    """Gathers the blocks' matrices as autocast would cast them, which changes no product.

    Autograd would otherwise keep a cast copy of each, and so the whole model on every rank.
    """
    if (dtype := _AUTOCAST_TYPES.get(mixed_precision)) is None:
        return None
    matrices = {
        id(module.weight)
        for _, block in find_blocks(model)
        for module in block.modules()
        if type(module) is nn.Linear
        and module.weight.dtype == torch.float32
        and max(module.weight.shape) < _MOST_ASPECT_RATIO * min(module.weight.shape)
    }
    return MixedPrecisionPolicy(
        reduce_dtype=torch.float32,
        param_dtype_override_fn=lambda weight: dtype if id(weight) in matrices else None,
    )


def turn_checkpointing_off(model: nn.Module) -> bool:
    """Returns whether the model has had its own on. The plan recomputes in its place."""
    modules = [
        module for module in model.modules() if vars(module).get("gradient_checkpointing") is True
    ]
    for module in modules:
        vars(module)["gradient_checkpointing"] = False
    return bool(modules)


def _largest_call(trainer: Any, example: Batch) -> tuple[Batch, bool]:
    """Returns an example of a training call's size, and whether none can need more memory."""
    args, config = trainer.args, getattr(trainer.model, "config", None)
    is_from_training = trainer.samples_at_work in (0, args.train_batch_size)
    if not is_from_training:
        factor = args.train_batch_size / trainer.samples_at_work
        example = with_rows_scaled(trainer.model, example, factor)
    limits = getattr(args, "max_length", None), getattr(config, "max_position_embeddings", None)
    if (longest := with_longest_rows(example, trainer.train_dataset, *limits)) is None:
        return example, False
    # Without padding, the samples are joined into one row whose length varies.
    has_all_rows = is_from_training and count_rows(example) >= args.train_batch_size
    return longest, has_all_rows and trainer.model.training and not trainer.has_own("compute_loss")


def split_trained(
    trainer: Any, request: Request, example: Batch, frozen: Sequence[nn.Module]
) -> None:
    model, args, options = trainer.model, trainer.args, dict(request.options)
    searches = modes.asks_for_search(request.parallel, options.get("memory_limit"))
    example, is_largest = _largest_call(trainer, example) if searches else (example, False)
    if any(True for _ in find_blocks(model)):
        is_asked = getattr(args, "activation_checkpointing", args.gradient_checkpointing)
        is_asked = turn_checkpointing_off(model) or is_asked
        # It only saves memory, and a search that knows the largest call sees if that is needed.
        if is_asked and not is_largest and options.get("recompute") is None:
            options["recompute"] = "full"
    weights = [weight for other in frozen for weight in other.parameters()]
    own_count = sum(weight.numel() for weight in model.parameters())
    options["frozen_pass_count"] = sum(weight.numel() for weight in weights) / own_count
    options["frozen_bytes"] = sum(weight.numel() * weight.element_size() for weight in weights)
    options["failed_plan_count"] = failed_plan_count()
    options["needs_whole_batch"] = not trainer.only_scales_own_loss()
    _split(trainer, model, example, request.parallel, trainer.plan_options(options))
    if is_first_rank():
        print(f"shardwright: {plan_of(model).parallel}", file=sys.stderr, flush=True)


def split_frozen(trainer: Any, request: Request, example: Batch, model: nn.Module) -> None:
    """Gives it the degrees of the model that trains."""
    options = {name: value for name, value in request.options.items() if name in _FOR_FROZEN}
    degrees = dict(plan_of(trainer.model).degrees)
    # Another architecture may have no experts.
    if type(model) is not type(next(iter(hugging_face_models_in(trainer.model)), trainer.model)):
        degrees["ep"] = 1
    turn_checkpointing_off(model)
    parallel = ",".join(f"{name}={degree}" for name, degree in degrees.items())
    _split(trainer, model, example, parallel, options | {"needs_whole_batch": True})


def _split(
    trainer: Any, model: nn.Module, example: Batch, parallel: str | Plan, options: dict[str, Any]
) -> None:
    device, accelerator = trainer.args.device, trainer.accelerator
    options["device_type"] = options.get("device_type") or device.type
    if trainer.args.torch_compile:
        options["compile"] = options.get("compile") or trainer.args.torch_compile_backend or True
    text = parallel.parallel if isinstance(parallel, Plan) else parallel
    may_shard, needs_autocast = modes.is_automatic(text) or modes.names(text, "fsdp"), False
    if may_shard and options.get("mp_policy") is None:
        options["mp_policy"] = _autocast_policy(model, accelerator.mixed_precision)
        needs_autocast = options["mp_policy"] is not None
    trainer.before_split(model)
    with (
        restoring_generators(device, True),
        unnoticed_by_hooks(model),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        parallelize_and_fill(model, example, parallel, Options(**options), initialize.initialize)
    generate_plain_tensors(model, accelerator.autocast if needs_autocast else nullcontext)
    # A trainer accumulates by itself, and so a micro-batch must not change the result.
    state = state_of(model)
    state.plan = state.plan and replace(state.plan, accumulates=False)
