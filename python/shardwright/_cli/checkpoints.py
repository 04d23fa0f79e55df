"""shardwright checkpoint"""

from argparse import Namespace
from typing import Any

from shardwright._checkpoint import sources
from shardwright._checkpoint.contents import Contents
from shardwright._checkpoint.values import map_references
from shardwright._cli.printing import say
from shardwright._job.errors import UsageError
from shardwright._job.paths import Address
from shardwright._train.run_checkpoints import export, open_newest
from shardwright._train.stored_run import discard_copies, local_copy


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


def _inspect(source: sources.Source, lists_tensors: bool) -> None:
    contents = source.contents
    count = contents.rank_count
    writer = f"{count} rank{'s' * (count > 1)}" if count else "torch.distributed.checkpoint"
    say(f"{contents.path.parent}, written by {writer}:")
    for key, value in contents.state.items():
        say(f"  {key}: {_summary(contents, key, value)}")
    for name, tensor in contents.tensors.items() if lists_tensors else ():
        say(f"{name}\t{tensor.dtype}\t{list(tensor.shape)}\tpieces: {source.piece_count(name)}")


def run_checkpoint_command(options: Namespace) -> int:
    is_remote = isinstance(options.folder, Address)
    given = local_copy(options.folder, with_checkpoint=True) if is_remote else options.folder
    try:
        source = open_newest(given, options.action == "export", say)
        folder = source.contents.path.parent
        if options.action == "verify":
            say(f"{folder} is whole: {_size(source.verify_all())} match their checksums.")
        elif options.action == "inspect":
            _inspect(source, options.tensors)
        else:
            count = export(source, options.out, options.key, options.model, options.overwrite)
            say(f"Wrote {count} tensors of {folder} to {options.out}.")
    except (ValueError, OSError) as error:
        raise UsageError(f"{error}.") from error
    finally:
        discard_copies()
    return 0
