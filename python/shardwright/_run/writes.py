"""The functions through which a script changes files, made to change each of them once."""

import functools
import gc
import inspect
import io
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from itertools import islice
from typing import IO, Any

from shardwright._hf.script_writes import SAVING_FUNCTIONS, is_collective_save
from shardwright._job.launcher import launched_number
from shardwright._model.entries import map_nested_tensors
from shardwright._model.isolation import with_whole_weights
from shardwright._run.patches import Wrapper, wrap_when_imported
from shardwright._run.single_writer import SingleWriter, Write
from shardwright._tensor.tensor import whole

# By function, the position of the argument that names what it changes.
_CHANGES = {
    **{f"os:{name}": 0 for name in ("mkdir", "makedirs", "rmdir", "remove", "unlink")},
    **{f"os:{name}": 1 for name in ("rename", "replace", "link", "symlink")},
    **{f"shutil:{name}": 1 for name in ("copyfile", "copy", "copy2", "copytree", "move")},
    **{f"shutil:{name}": 0 for name in ("rmtree", "make_archive")},
    **SAVING_FUNCTIONS,
}
# The frames between a wrapper's own code and the caller: the wrapper's, and that of `wrap`.
_OWN_FRAMES = 2


def _is_path(value: object) -> bool:
    """Devices such as /dev/stdout are not files that ranks share."""
    return isinstance(value, str | bytes | os.PathLike) and not os.fsdecode(value).startswith(
        ("/dev/null", "/dev/std", "/dev/fd/", "/dev/tty", "/proc/")
    )


def _argument(usual: Any, position: int, arguments: Any, keywords: dict[str, Any]) -> Any:
    if position < len(arguments):
        return arguments[position]
    return keywords.get(list(inspect.signature(usual).parameters)[position])


def _carry_out(writer: SingleWriter, write: Write, work: Callable[[], Any]) -> Any:
    if not write.is_ours:
        return write.result()
    with write.sharing_errors(), writer.paused():
        write.finish(result := work())
    return result


def _change(
    writer: SingleWriter, position: int, usual: Any, /, *arguments: Any, **keywords: Any
) -> Any:
    work = functools.partial(usual, *arguments, **keywords)
    site = writer.site_of(sys._getframe(_OWN_FRAMES))
    path = site and _argument(usual, position, arguments, keywords)
    if site is None or not _is_path(path) or keywords.get("dir_fd") is not None:
        return work()
    if arguments and is_collective_save(arguments[0]):
        return work()
    return _carry_out(writer, writer.begin(site, path), work)


def _make_temporary_folder(
    writer: SingleWriter, usual: Any, /, *arguments: Any, **keywords: Any
) -> Any:
    """Gives ranks of one host the same folder, so that all can read what the first has saved."""
    work = functools.partial(usual, *arguments, **keywords)
    site = writer.site_of(sys._getframe(_OWN_FRAMES))
    if site is None or launched_number("GROUP_WORLD_SIZE", 1) > 1:
        return work()
    return _carry_out(writer, writer.begin(site, "."), work)


class _Nowhere(io.RawIOBase):
    def write(self, data: Any) -> int:
        return len(data)


def _save_tensors(writer: SingleWriter, usual: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Stands in for `torch.save`. Every rank pickles, since that gathers distributed tensors."""
    site = writer.site_of(sys._getframe(_OWN_FRAMES))
    given = inspect.signature(usual).bind(*arguments, **keywords)
    if site is None or not _is_path(path := given.arguments["f"]):
        return usual(*arguments, **keywords)
    write = writer.begin(site, path)
    if not write.is_ours:
        given.arguments["f"] = _Nowhere()
        usual(*given.args, **given.kwargs)
    return _carry_out(writer, write, functools.partial(usual, *arguments, **keywords))


def _save_safetensors(writer: SingleWriter, usual: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Stands in for `save_file` and `save_model`, which take plain tensors only."""
    if (site := writer.site_of(sys._getframe(_OWN_FRAMES))) is None:
        return usual(*arguments, **keywords)
    given = inspect.signature(usual).bind(*arguments, **keywords)
    (name, saved), (_, path) = islice(given.arguments.items(), 2)
    with with_whole_weights(saved) if is_collective_save(saved) else nullcontext():
        if isinstance(saved, dict):
            given.arguments[name] = map_nested_tensors(saved, whole)
        work = functools.partial(usual, *given.args, **given.kwargs)
        return _carry_out(writer, writer.begin(site, path), work)


class _Opener:
    """Stands in for `open`. Ranks that do not write get a file without a name in its place."""

    def __init__(self, writer: SingleWriter, undoing: ExitStack) -> None:
        self._writer, self._is_collecting = writer, False
        gc.callbacks.append(self._note_collection)
        undoing.callback(gc.callbacks.remove, self._note_collection)

    def _note_collection(self, phase: str, _: object) -> None:
        self._is_collecting = phase == "start"

    def __call__(
        self, usual: Any, /, file: Any, mode: str = "r", *arguments: Any, **keywords: Any
    ) -> Any:
        work = functools.partial(usual, file, mode, *arguments, **keywords)
        if set(mode).isdisjoint("wax+") or not _is_path(file) or keywords.get("opener"):
            return work()
        if (site := self._writer.site_of(sys._getframe(_OWN_FRAMES))) is None:
            return work()
        with tempfile.TemporaryFile(buffering=0) as substitute:
            if "+" in mode and "w" not in mode and os.path.isfile(file):
                with usual(file, "rb") as earlier:
                    shutil.copyfileobj(earlier, substitute)
                substitute.seek(0)
            write = self._writer.begin(site, file)
            if write.is_ours:
                with write.sharing_errors():
                    opened = work()
                write.finish()
            else:
                write.result()
                opened = work(opener=lambda *_: os.dup(substitute.fileno()))
        self._watch_closing(opened, write.step("closed"))
        return opened

    def _watch_closing(self, opened: IO[Any], closing: Write) -> None:
        """Has `close` wait for the rank that writes, so that the script can read the file back."""
        buffer = getattr(opened, "buffer", opened)
        raw: Any = getattr(buffer, "raw", buffer)
        # A reference to itself would keep an unbuffered file from being closed when it is dropped.
        reference = weakref.ref(raw)

        def close() -> None:
            if (file := reference()) is not None:
                io.FileIO.close(file)
            # The garbage collector comes at another moment on each rank.
            if closing.is_ours and self._writer.is_running:
                closing.finish()
            elif self._writer.is_active and not self._is_collecting:
                closing.result()

        raw.close = close


def write_once(writer: SingleWriter, undoing: ExitStack) -> None:
    """Has one rank make each change that the script asks for, until `undoing` closes."""
    opener = _Opener(writer, undoing)
    wrappers: dict[str, Wrapper] = {
        "builtins:open": opener,
        "io:open": opener,
        "torch:save": functools.partial(_save_tensors, writer),
        "safetensors.torch:save_file": functools.partial(_save_safetensors, writer),
        "safetensors.torch:save_model": functools.partial(_save_safetensors, writer),
        "tempfile:mkdtemp": functools.partial(_make_temporary_folder, writer),
        **{place: functools.partial(_change, writer, at) for place, at in _CHANGES.items()},
    }
    if sys.version_info < (3, 11):
        # There, pathlib keeps the functions that it found when it was imported.
        for name in ("open", "mkdir", "rmdir", "unlink", "rename", "replace"):
            wrappers[f"pathlib:_normal_accessor.{name}"] = wrappers.get(f"os:{name}", opener)
    wrap_when_imported(wrappers, undoing)
    undoing.callback(writer.stop)
