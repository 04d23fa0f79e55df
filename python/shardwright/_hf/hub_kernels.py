"""Keeping the kernels that `transformers` has chosen for a model's layers.

It chooses anew at each `train()` and `eval()`, and then replaces those layers' `forward`, with
whatever has been wrapped around it.
"""

from contextlib import suppress
from typing import Any

from torch import nn

from shardwright._hf.interface import hugging_face_models_in


def _refuse_other_kernels(*_: Any, **__: Any) -> None:
    raise RuntimeError(
        "a parallelized model keeps its kernels. Choose them before parallelize, or with "
        "use_kernels in from_pretrained."
    )


def _keep_kernels(use_kernels: bool, kernel_config: Any = None, mode: Any = None, **_: Any) -> None:
    is_change_of_mode = use_kernels and kernel_config is None and mode is not None
    if not is_change_of_mode:
        _refuse_other_kernels()


def choose_training_kernels(model: nn.Module) -> None:
    """Those also serve for inference, whereas the others may have no backward pass."""
    for owner in hugging_face_models_in(model):
        if getattr(owner, "use_kernels", False):
            from kernels import Mode

            # It raises for a device without any kernels, such as meta.
            with suppress(ValueError):
                owner.set_use_kernels(True, mode=Mode.TRAINING)


def keep_kernels(model: nn.Module) -> None:
    for owner in hugging_face_models_in(model):
        vars(owner).update(set_use_kernels=_keep_kernels, reset_kernels=_refuse_other_kernels)
