"""Opening a run's newest checkpoint in one process, and exporting its model."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from shardwright._checkpoint import sources
from shardwright._checkpoint.export import export_adapter, export_checkpoint
from shardwright._checkpoint.weight_files import is_of_whole_model, remove_other_kind
from shardwright._job.errors import RunError, UsageError
from shardwright._train.options import Notify
from shardwright._train.run_files import ADAPTER
from shardwright._train.run_folder import checkpoints_in


def _open(folder: Path) -> sources.Source:
    return sources.open_source(folder, sources.manifest_text(folder))


def open_newest(folder: Path, skips_damaged: bool, notify: Notify) -> sources.Source:
    """Opens a checkpoint, or the newest one of a run. The oldest is never skipped."""
    *newer, oldest = checkpoints_in(folder) or [folder]
    for candidate in newer:
        if not skips_damaged:
            return _open(candidate)
        try:
            (source := _open(candidate)).verify_all()
        except ValueError as error:
            notify(f"Skipping a checkpoint: {error}")
        else:
            return source
    return _open(oldest)


def _files_from(name: str | None, weights: Mapping[str, torch.Tensor]) -> dict[str, bytes]:
    if any(".lora_" in key for key in weights):
        raise UsageError("this model has adapters; load it in Python, and call save_pretrained.")
    if name is None:
        return {}
    # Imported late, because only some exports need transformers.
    from shardwright._train.model_source import files_for_weights

    return files_for_weights(name, weights)


def _model_for(config: bytes) -> Any:
    from shardwright._train.model_source import model_for_config

    return model_for_config(config)


def export(source: sources.Source, out: Path, key: str, model: str | None, overwrite: bool) -> int:
    """Writes the model under `key` as a Hugging Face folder, and returns its number of tensors.

    The config and the tokenizer come from `model`, or else from the checkpoint.
    """
    if out.exists() and not (out.is_dir() and (overwrite or not any(out.iterdir()))):
        raise UsageError(f"{out} is there already. Choose another --out, or pass --overwrite.")
    files_for = functools.partial(_files_from, model)
    adapter = source.contents.state.get(ADAPTER) if key not in source.contents.state else None
    try:
        if isinstance(adapter, dict) and {"weights", "config"} <= adapter.keys():
            if model or any(is_of_whole_model(path.name) for path in out.glob("*")):
                raise UsageError(
                    "this checkpoint gives an adapter, which takes no --model, and must not lie "
                    "beside a whole model. `train --resume` with --merge writes a whole one."
                )
            return export_adapter(source, out, adapter["weights"], adapter["config"])
        count = export_checkpoint(source, out, key, files_for, _model_for)
        remove_other_kind(out, is_adapter=False)
        return count
    except OSError as error:
        raise RunError(f"cannot write {out}: {error}.") from error
