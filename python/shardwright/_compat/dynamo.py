"""Living beside torch.compile, which cannot trace a distributed tensor or this package.

It runs our frames as they are, and compiles those that they call. So it is enough to give a
block's own code plain tensors. The hooks that this takes are private in torch 2.11 to 2.16.
"""

import contextlib
import functools
import logging
import sys
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import torch
from torch import nn
from torch._subclasses.meta_utils import MetaConverter

from shardwright import _C

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_frames: Any = torch._C._dynamo.eval_frame
_waiting_compiler: ContextVar[Any] = ContextVar("shardwright_compiler", default=None)
_warned: set[str] = set()
_traced_files: set[str] = set()


def untraced(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Keeps the compiler from what the function calls, until `compiled` lets it in again."""

    @functools.wraps(function)
    def run(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if not (compiler := _frames.get_eval_frame_callback()):
            return function(*arguments, **keywords)
        _frames.set_eval_frame(None)
        token = _waiting_compiler.set(compiler)
        try:
            return function(*arguments, **keywords)
        finally:
            _waiting_compiler.reset(token)
            _frames.set_eval_frame(compiler)

    return run


def is_asked_for() -> bool:
    """Returns whether the user has asked for the running `untraced` function to be compiled."""
    return _waiting_compiler.get() is not None


def compiled(function: Callable[..., Result], /, *arguments: Any, **keywords: Any) -> Result:
    """Calls it under the user's own torch.compile, if there is one."""
    before = _frames.set_eval_frame(_waiting_compiler.get())
    try:
        return function(*arguments, **keywords)
    finally:
        _frames.set_eval_frame(before)


def as_asked_now(function: Callable[..., Result]) -> Callable[..., Result]:
    """Wraps a function so that it is compiled as now when the backward pass calls it again."""
    compiler = _waiting_compiler.get()

    def run(*arguments: Any, **keywords: Any) -> Result:
        token = _waiting_compiler.set(compiler)
        try:
            return function(*arguments, **keywords)
        finally:
            _waiting_compiler.reset(token)

    return function if compiler is None else run


def uncompiled(module: nn.Module) -> nn.Module:
    """Returns the module that was given to torch.compile, or else this one."""
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner


def undo_compile(module: nn.Module) -> None:
    """Undoes `module.compile()`, whose result holds on to the way the module was called then."""
    vars(module).pop("_compiled_call_impl", None)


def without_compiling() -> Any:
    """Returns a context in which even compiled functions run eagerly."""
    is_loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_loaded else contextlib.nullcontext()


def warn_of_eager_run(what: str, why: str) -> None:
    if what not in _warned:
        _warned.add(what)
        warnings.warn(f"torch.compile leaves {what} to run eagerly, because {why}.", stacklevel=2)


def trace_when_called(file: str) -> None:
    """Lets the compiler trace a file whose hooks every model calls, so that no graph breaks."""
    _traced_files.add(file)


@functools.cache
def _skip_package() -> Any:
    from torch._dynamo import trace_rules

    trace_rules.add("shardwright")
    return trace_rules


def keep_package_from_tracing() -> None:
    # Each time, because init_process_group resets this list.
    _skip_package().get_mod_inlinelist().update(_traced_files)


def keep_draws_from_fusing() -> None:
    """Has compiled code call the usual random operators, whose numbers no layout changes."""
    from torch._dynamo import config as tracing
    from torch._inductor import config as lowering

    tracing.use_numpy_random_stream = lowering.fallback_random = True


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Drops the records in which the compiler repeats our warning for each tensor."""
    return "meta converter nyi" not in str(record.msg)


def keep_tensors_from_tracing() -> None:
    """Makes a distributed tensor break the graph, since reading its storage would fail."""
    convert = MetaConverter.__call__

    @functools.wraps(convert)
    def convert_if_plain(self: Any, tensor: Any, *arguments: Any, **keywords: Any) -> Any:
        if not _C.is_distributed(tensor):
            return convert(self, tensor, *arguments, **keywords)
        warn_of_eager_run(
            "code on distributed tensors",
            "it can compile only the blocks of a model that has been through parallelize or "
            "fully_shard",
        )
        logging.getLogger("torch._dynamo.utils").addFilter(_is_worth_logging)
        return NotImplemented

    MetaConverter.__call__ = convert_if_plain  # type: ignore[method-assign, assignment]
