"""Living beside torch.compile, which cannot trace a distributed tensor or this package.

It runs our frames as they are, and compiles those that they call. So it is enough to give a
block's own code plain tensors. The hooks that this takes are private in torch 2.11 to 2.16.
"""

import contextlib
import functools
import logging
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeAlias, TypeVar

import torch
from torch import fx, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.meta_utils import MetaConverter
from torch.utils.checkpoint import checkpoint

from shardwright import _C

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Backend: TypeAlias = str | Callable[..., Any]

_frames: Any = torch._C._dynamo.eval_frame
_waiting_compiler: ContextVar[Any] = ContextVar("shardwright_compiler", default=None)
_warned: set[str] = set()
_traced_files: set[str] = set()
_opaque_functions: list[Callable[..., Any]] = []
# Training and evaluation, masks, single rows and other models of a class all count as kinds.
_MOST_KINDS_OF_CALLS = 64
# Whether the compiler is given distributed tensors, which it then takes for whole ones.
takes_distributed_tensors = False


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


@untraced
def eagerly(function: Callable[..., Result], /, *arguments: Any, **keywords: Any) -> Result:
    """Ends the compiler's graph, and calls the function as it is."""
    return function(*arguments, **keywords)


def _tracing(**settings: Any) -> Any:
    from torch._dynamo import config

    return config.patch(**settings)


def _with_guards() -> Any:
    """Returns a context in which a new hook or float is traced anew, and not overlooked."""
    from torch._dynamo import config

    limit = max(config.recompile_limit, _MOST_KINDS_OF_CALLS)
    return _tracing(specialize_float=True, skip_nnmodule_hook_guards=False, recompile_limit=limit)


@contextlib.contextmanager
def for_all_sizes() -> Iterator[None]:
    """Has each graph made for all sizes at once, apart from those of weights."""
    from torch.fx.experimental import _config as shapes

    # Otherwise a length that happens to equal another size would be tied to it.
    untied = shapes.patch(use_duck_shape=False)  # type: ignore[attr-defined]
    with _with_guards(), _tracing(assume_static_by_default=False), untied:
        yield


def for_open_sizes(dims: Iterable[tuple[torch.Tensor, int]]) -> Any:
    """Returns a context in which a graph is made for all sizes of these dimensions alone."""
    for tensor, dim in dims:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return _tracing(assume_static_by_default=True)


@contextlib.contextmanager
def taking_distributed_tensors() -> Iterator[None]:
    global takes_distributed_tensors
    before, takes_distributed_tensors = takes_distributed_tensors, True
    try:
        with _with_guards():
            yield
    finally:
        takes_distributed_tensors = before


def traced_sizes(traced: fx.GraphModule) -> tuple[list[list[Any]], list[Any]]:
    """Returns each input's sizes, and the conditions on them, as expressions of SymPy.

    An integer is its own one size.
    """
    import sympy

    values = [node.meta["example_value"] for node in traced.graph.find_nodes(op="placeholder")]
    shapes: list[Any] = [
        value.shape if torch.is_tensor(value) else [value] * isinstance(value, torch.SymInt)
        for value in values
    ]
    known = {size.node.shape_env for shape in shapes for size in shape if type(size) is not int}
    return [
        [sympy.sympify(size if type(size) is int else size.node.expr) for size in shape]
        for shape in shapes
    ], [symbols.replace(guard.expr) for symbols in known for guard in symbols.guards]


def _checkpoint_of(body: Callable[..., Any], *inputs: Any, **_: Any) -> Any:
    return checkpoint(body, *inputs, use_reentrant=False)


def with_real_checkpoints(traced: fx.GraphModule, _: object = None) -> fx.GraphModule:
    """Lets a graph run as it is. The compiler's own checkpoint would draw new random numbers."""
    for part in traced.modules():
        if isinstance(part, fx.GraphModule):
            for node in part.graph.nodes:
                if getattr(node.target, "__name__", "") == "tag_activation_checkpoint":
                    node.target = _checkpoint_of
            part.recompile()
    return traced


def is_checkpoint(node: fx.Node) -> bool:
    return node.target is _checkpoint_of


def is_traced(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


class Compiler:
    """Asks for torch.compile, as `module.compile()` would, in a context of its own settings."""

    def __init__(self, backend: Backend, settings: Callable[[], Any] = for_all_sizes) -> None:
        @untraced
        def enter(function: Callable[[], Any]) -> Any:
            return function()

        # torch.compile would wrap a function of any other name in one that it traces.
        enter.__name__ = "_wrapped_call_impl"
        keep_package_from_tracing()
        backend = with_real_checkpoints if backend == "eager" else backend
        self._enter, self._settings = torch.compile(enter, backend=backend), settings

    def ask_for(
        self, function: Callable[..., Result], /, *arguments: Any, **keywords: Any
    ) -> Result:
        """Calls a function as `untraced` does, so that `compiled` lets this compiler in."""
        with self._settings():
            result: Result = self._enter(functools.partial(function, *arguments, **keywords))
        return result

    def run(self, function: Callable[..., Result], /, *arguments: Any, **keywords: Any) -> Result:
        call = functools.partial(compiled, function, *arguments, **keywords)
        return self.ask_for(call)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Compiler":
        return self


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


def opaque_when_traced(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Has a call become one node of the compiler's graph. The function must take traced tensors."""
    _opaque_functions.append(function)
    return function


@functools.cache
def _skip_package() -> Any:
    from torch._dynamo import trace_rules

    trace_rules.add("shardwright")
    torch.compiler.allow_in_graph(_opaque_functions)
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


def _whole_stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a plain tensor that looks the same, and whose memory is never touched."""
    plain = torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
    )
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(plain, tensor.requires_grad)
    if tensor.is_leaf:
        return plain.requires_grad_(tensor.requires_grad)
    with torch.enable_grad():
        return _WithHistory.apply(torch.empty(0, requires_grad=True), [plain])  # type: ignore[no-any-return]


class _WithHistory(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, _: torch.Tensor, held: list[torch.Tensor]) -> torch.Tensor:
        return held[0]


def keep_tensors_from_tracing() -> None:
    """Makes a distributed tensor break the graph, since reading its storage would fail, unless it
    is to be taken for a whole one."""
    convert = MetaConverter.__call__

    @functools.wraps(convert)
    def convert_if_plain(self: Any, tensor: Any, *arguments: Any, **keywords: Any) -> Any:
        if not _C.is_distributed(tensor):
            return convert(self, tensor, *arguments, **keywords)
        if takes_distributed_tensors:
            return convert(self, _whole_stand_in(tensor), *arguments, **keywords)
        warn_of_eager_run(
            "code on distributed tensors",
            "it can compile only the blocks of a model that has been through parallelize or "
            "fully_shard",
        )
        logging.getLogger("torch._dynamo.utils").addFilter(_is_worth_logging)
        return NotImplemented

    MetaConverter.__call__ = convert_if_plain  # type: ignore[method-assign, assignment]
