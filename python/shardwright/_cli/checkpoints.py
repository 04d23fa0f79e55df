"""shardwright checkpoint"""

import functools
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from shardwright._checkpoint import sources
from shardwright._checkpoint.export import export_checkpoint
from shardwright._checkpoint.manifest import Contents
from shardwright._checkpoint.values import map_references
from shardwright._job.errors import RunError, UsageError
from shardwright._train.run_folder import checkpoints_in


def _size(count: float) -> str:
    unit = next((power for power in (4, 3, 2, 1) if count >= 1000**power), 0)
    return f"{count / 1000**unit:.3g} {['bytes', 'kB', 'MB', 'GB', 'TB'][unit]}"


def _summary(contents: Contents, key: str, value: Any) -> str:
    names: set[str] = set()
    map_references(value, lambda reference: names.add(reference.name))
    about = contents.about.get(key, {})
    kind = about.get("class") or about.get("kind")
    if not names:
        text = repr(value)
        return f"{kind}, no tensors" if kind else text[:200] + "..." * (len(text) > 200)
    size = _size(sum(contents.tensors[name].nbytes for name in names))
    return f"{kind}, " * bool(kind) + f"{len(names)} tensor{'s' * (len(names) > 1)}, {size}"


def _inspect(contents: Contents, lists_tensors: bool) -> None:
    count = len(contents.random_states)
    writer = f"{count} rank{'s' * (count > 1)}" if count else "torch.distributed.checkpoint"
    print(f"{contents.path.parent}, written by {writer}:")
    for key, value in contents.state.items():
        print(f"  {key}: {_summary(contents, key, value)}")
    for name, tensor in contents.tensors.items() if lists_tensors else ():
        print(f"{name}\t{tensor.dtype}\t{list(tensor.shape)}\tpieces: {len(tensor.pieces)}")


def _files_from(name: str | None, weights: Mapping[str, torch.Tensor]) -> dict[str, bytes]:
    if any(".lora_" in key for key in weights):
        raise UsageError("this model has adapters; load it in Python, and call save_pretrained.")
    if name is None:
        return {}
    from shardwright._train.model_source import files_for_weights

    return files_for_weights(name, weights)


def _model_for(config: bytes) -> Any:
    from shardwright._train.model_source import model_for_config

    return model_for_config(config)


def _open_newest(folders: list[Path], must_be_whole: bool) -> sources.Source:
    try:
        source = sources.open_source(folders[0], sources.manifest_text(folders[0]))
        if must_be_whole and folders[1:]:
            source.verify_all()
    except ValueError as error:
        if not (must_be_whole and folders[1:]):
            raise
        print(f"Skipping a checkpoint: {error}")
        return _open_newest(folders[1:], must_be_whole)
    return source


def _export(source: sources.Source, options: Namespace) -> None:
    out: Path = options.out
    if out.exists() and not (out.is_dir() and (options.overwrite or not any(out.iterdir()))):
        raise UsageError(f"{out} is there already. Choose another --out, or pass --overwrite.")
    try:
        count = export_checkpoint(
            source, out, options.key, functools.partial(_files_from, options.model), _model_for
        )
    except OSError as error:
        raise RunError(f"cannot write {out}: {error}.") from error
    print(f"Wrote {count} tensors of {source.contents.path.parent} to {out}.")


def run_checkpoint_command(options: Namespace) -> int:
    try:
        source = _open_newest(
            checkpoints_in(options.folder) or [options.folder], options.action == "export"
        )
        folder = source.contents.path.parent
        if options.action == "verify":
            print(f"{folder} is whole: {_size(source.verify_all())} match their checksums.")
        elif options.action == "inspect":
            _inspect(source.contents, options.tensors)
        else:
            _export(source, options)
    except (ValueError, OSError) as error:
        raise UsageError(f"{error}.") from error
    return 0
