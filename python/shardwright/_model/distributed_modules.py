"""The modules of this process that may communicate when they are called."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeAlias

from torch import nn

from shardwright._compat.modules import intercept_call

# Takes the module, its usual call, and that call's arguments and keywords.
Interceptor: TypeAlias = Callable[
    [nn.Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any
]

_modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class _Membership:
    """Lies in a module's attributes, so that a deep copy of the module is listed too."""

    def __init__(self, module: nn.Module) -> None:
        self._module_id = id(module)
        _modules.add(module)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Membership":
        return _Membership(memo[self._module_id]) if self._module_id in memo else self


def note_distributed(module: nn.Module) -> None:
    vars(module)["_shardwright_membership"] = _Membership(module)


@contextmanager
def intercepting(modules: Iterable[nn.Module], interceptor: Interceptor) -> Iterator[None]:
    """Has `interceptor` take the calls of these modules, with their hooks, but not those that it
    makes itself."""
    is_inside = False

    def call(module: nn.Module, usual: Any, /, *arguments: Any, **keywords: Any) -> Any:
        nonlocal is_inside
        if is_inside:
            return usual(*arguments, **keywords)
        is_inside = True
        try:
            return interceptor(module, usual, arguments, keywords)
        finally:
            is_inside = False

    with ExitStack() as undoing:
        for module in modules:
            intercept_call(module, partial(call, module), undoing)
        yield


def distributed_modules() -> list[nn.Module]:
    return list(_modules)
