"""The methods of Hugging Face's models that would read a distributed parameter's memory."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardwright import _C
from shardwright._hf.interface import hugging_face_models_in
from shardwright._job.agreement import agree
from shardwright._job.job import current_job, place_in_job

_PREPARED = "_is_accelerate_prepared"
# Every rank takes part in an export, which always writes safetensors.
_WITHOUT_EFFECT = ("is_main_process", "safe_serialization", "save_function")
_export: Callable[..., None]


def export_through(export: Callable[..., None]) -> None:
    """Names the function that `model.save_pretrained` calls, which belongs to a later layer."""
    global _export
    _export = export


def _is_own_state(model: nn.Module, state: Mapping[str, torch.Tensor]) -> bool:
    def place_of(tensor: torch.Tensor) -> tuple[torch.Size, int]:
        local = _C.local_of(tensor.detach(), False, None) if _C.is_distributed(tensor) else tensor
        return tensor.shape, local.data_ptr()

    own = model.state_dict()
    is_own = own.keys() == state.keys() and all(
        place_of(own[name]) == place_of(state[name]) for name in own
    )
    # A stage sees only its own weights' memory.
    job = current_job("cpu")
    outcome = agree(job.communicator, range(job.rank_count), "a state dict", flags=[not is_own])
    return not outcome.flags[0]


def _save_pretrained(model: Any, /, *arguments: Any, **keywords: Any) -> None:
    """Exports the model without gathering it. Every rank must call it."""
    from transformers.utils.hub import convert_file_size_to_int

    usual = functools.partial(type(model).save_pretrained, model)
    signature = inspect.signature(usual)
    given = signature.bind(*arguments, **keywords).arguments
    given |= given.pop("kwargs", {})
    state = given.pop("state_dict", None)
    if state is not None and not any(map(_C.is_distributed, state.values())):
        usual(*arguments, **keywords)
        return
    path, size = given.pop("save_directory"), given.pop("max_shard_size", None)
    defaults = {name: parameter.default for name, parameter in signature.parameters.items()}
    refused = [
        name for name in given if name not in _WITHOUT_EFFECT and given[name] != defaults.get(name)
    ]
    if state is not None and not _is_own_state(model, state):
        refused.append("state_dict")
    if refused:
        raise ValueError(
            f"save_pretrained of a distributed model cannot follow {refused[0]}. Leave it out, or "
            "give it a state_dict of each tensor's full_tensor()."
        )
    limit = {} if size is None else {"max_shard_bytes": convert_file_size_to_int(size)}
    _export(model, path, **limit)


def _resize_token_embeddings(
    model: Any,
    /,
    new_num_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    **_: Any,
) -> Any:
    """Returns the embedding if it has that size already, and otherwise raises."""
    embedding = model.get_input_embeddings()
    rows = len(embedding.weight)
    if (new_num_tokens or rows) + -(new_num_tokens or rows) % (pad_to_multiple_of or 1) == rows:
        return embedding
    raise RuntimeError(
        "a distributed model cannot change the size of its embedding. Load it with transformers, "
        "and call resize_token_embeddings before parallelize or fully_shard."
    )


@dataclass
class _PreparedFlag:
    """Stands for a model's flag that accelerate reads before it would wrap the model in DDP."""

    was_prepared: bool

    def __bool__(self) -> bool:
        if place_in_job()[1] > 1:
            raise RuntimeError(
                "a model that Shardwright has split cannot go to a plain Trainer or to accelerate, "
                "which would give each rank another batch. Build the trainer from "
                "sw.trainer(Trainer), or start the script with `shardwright run`."
            )
        return self.was_prepared


def _refuse_accelerate(model: nn.Module) -> None:
    if not isinstance(flag := vars(model).get(_PREPARED, False), _PreparedFlag):
        vars(model)[_PREPARED] = _PreparedFlag(flag)


@contextmanager
def allow_accelerate(model: nn.Module) -> Iterator[None]:
    """Lets an accelerator that sees one process prepare the model."""
    if is_split := isinstance(flag := vars(model).get(_PREPARED), _PreparedFlag):
        vars(model)[_PREPARED] = flag.was_prepared
    try:
        yield
    finally:
        if is_split:
            _refuse_accelerate(model)


def adapt_methods(model: nn.Module) -> None:
    """Makes those methods work, or name their remedy, in a model that has been distributed."""
    _refuse_accelerate(model)
    owners = hugging_face_models_in(model)
    for owner in owners:
        owner.resize_token_embeddings = functools.partial(_resize_token_embeddings, owner)
    # An adapter library's wrapper has a method of its own.
    for owner in {model, *owners} if owners else ():
        if hasattr(type(owner), "save_pretrained"):
            vars(owner)["save_pretrained"] = functools.partial(_save_pretrained, owner)
