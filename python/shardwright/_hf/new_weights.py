"""Which of a Hugging Face model's weights a folder may lack, because they are new on purpose."""

import copy
import re
from collections.abc import Iterable
from typing import Any

import torch

from shardwright._hf.empty_model import build_without_weights


def _is_constant(tensor: torch.Tensor) -> bool:
    """Returns whether it is a counter or a table of indices. A table of zeros awaits its values."""
    if tensor.is_floating_point() or tensor.is_meta:
        return False
    return tensor.numel() <= 1 or bool(tensor.any())


def never_stored(model: Any, names: Iterable[str]) -> set[str]:
    """Picks the tensors that the model says it makes itself, and its constant integers."""
    patterns = [
        *(model._keys_to_ignore_on_load_missing or ()),
        *map(re.escape, model._keys_to_ignore_on_save or ()),
    ]
    # Some classes say so of their head, but mean only a head that is tied.
    head = getattr(model.get_output_embeddings(), "weight", None)
    state = model.state_dict(keep_vars=True)
    return {
        name
        for name in names
        if _is_constant(state[name])
        or (state[name] is not head and any(re.search(pattern, name) for pattern in patterns))
    }


def added_by_class(model: Any, config: Any, names: Iterable[str]) -> set[str]:
    """Picks the tensors that the class which `config` names has no place for, such as a head's."""
    stored = build_without_weights(copy.deepcopy(config), None, torch.float32)
    # Classes nest the same modules at different depths.
    endings = {
        name.split(".", depth)[-1]
        for name in stored.state_dict()
        for depth in range(name.count(".") + 1)
    }
    prefix, has_same_base = (
        f"{model.base_model_prefix}.",
        (type(model.base_model) is type(stored.base_model)),
    )
    return {
        name
        for name in names
        if name.removeprefix(prefix) not in endings
        and (has_same_base or not (model.base_model is model or name.startswith(prefix)))
    }
