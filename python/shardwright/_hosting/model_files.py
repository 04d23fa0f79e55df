"""Saving and loading a trainer's model, in the files that one process uses."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from shardwright._checkpoint.export import save_model_alone
from shardwright._checkpoint.ranks import checkpoint_ranks, run_on_all
from shardwright._compat.modules import override
from shardwright._hf.stored_weights import StoredWeights
from shardwright._hosting.ranks import is_first_rank
from shardwright._model.isolation import with_whole_weights
from shardwright._parallel.state import find_state
from shardwright._tensor.tensor import whole


def _is_saved_whole(model: Any) -> bool:
    """Returns whether it is a Hugging Face model without adapters, and so may be large."""
    return isinstance(model, PreTrainedModel) and not hasattr(model, "peft_config")


def _saved_entries(model: Any) -> dict[str, torch.Tensor]:
    """Returns the entries of the state dict that saving reads, which may be only the adapters'."""
    state: dict[str, torch.Tensor] = model.state_dict()
    if not (adapters := getattr(model, "peft_config", None)):
        return state
    from peft import get_peft_model_state_dict

    read = {
        id(tensor)
        for adapter in adapters
        for tensor in get_peft_model_state_dict(model, dict(state), adapter).values()
    }
    return {
        name: tensor
        for name, tensor in state.items()
        if id(tensor) in read or not adapters.keys().isdisjoint(name.split("."))
    }


def _gathered_on_first_rank(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    wholes = ((name, whole(tensor)) for name, tensor in state.items())
    return {name: tensor.to("cpu", copy=True) for name, tensor in wholes if is_first_rank()}


@contextmanager
def weights_for_first_rank(model: Any, folder: str) -> Iterator[None]:
    """Lets the first rank save the model alone. All ranks enter it, and then wait for that one."""
    ranks, failure = checkpoint_ranks(f"save {folder}"), None
    with ExitStack() as undoing:
        if find_state(model) and _is_saved_whole(model):
            save_model_alone(model, folder)
            override(vars(model), "save_pretrained", lambda *_, **__: None, undoing)
        elif find_state(model):
            # peft calls it to save a learned prompt.
            if encoder := getattr(model, "prompt_encoder", None):
                undoing.enter_context(with_whole_weights(encoder))
            state = _gathered_on_first_rank(_saved_entries(model))
            override(vars(model), "state_dict", lambda *_, **__: dict(state), undoing)
            if usual := getattr(type(model), "save_pretrained", None):
                override(vars(model), "save_pretrained", functools.partial(usual, model), undoing)
        try:
            yield
        except Exception as error:
            failure = error

    def report() -> None:
        if failure is not None:
            raise failure

    run_on_all(ranks, "a trainer's files", report)


def load_weights(model: nn.Module, folder: str, usual: Callable[[], None]) -> None:
    """Reads a checkpoint's weights. Of a large model, each rank reads only its own slices."""
    if not _is_saved_whole(model):
        usual()
        return
    weights = StoredWeights(model, str(folder))
    weights.account_for(model)
    weights.reader_for(model)(model, ())
