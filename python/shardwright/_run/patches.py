"""Wrapping libraries' functions, without importing a library before the script does.

A script may first set variables such as HF_HOME, which libraries read when they are imported.
"""

import functools
import importlib
import importlib.abc
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Takes the usual function, and then its arguments.
Wrapper = Callable[..., Any]


class _WrappedFunction:
    """A module's function. Like a built-in one, it does not become a method of a class."""

    def __init__(self, place: str, wrapper: Wrapper, usual: Callable[..., Any]) -> None:
        functools.update_wrapper(self, usual)
        self._place, self._call = place, functools.partial(wrapper, usual)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._call(*arguments, **keywords)

    def __reduce__(self) -> Any:
        """`datasets` names a cache by pickling a function with all that it calls."""
        return pkgutil.resolve_name, (self._place,)


def _wrapped_method(found: Any, wrapper: Wrapper) -> Any:
    is_decorated = isinstance(found, classmethod | staticmethod)
    usual = found.__func__ if is_decorated else found

    @functools.wraps(usual)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(usual, *arguments, **keywords)

    return type(found)(wrapped) if is_decorated else wrapped


def wrap(place: str, wrapper: Wrapper, undoing: ExitStack) -> None:
    """Has `wrapper` take the calls of a function such as "module:Class.method".

    One frame lies between the wrapper's and its caller's.
    """
    module, _, path = place.partition(":")
    *parents, name = path.split(".")
    owner: Any = functools.reduce(getattr, parents, importlib.import_module(module))
    if isinstance(owner, type):
        found = inspect.getattr_static(owner, name)
        setattr(owner, name, _wrapped_method(found, wrapper))
    else:
        found = getattr(owner, name)
        setattr(owner, name, function := _WrappedFunction(place, wrapper, found))
        if found in os.supports_dir_fd:
            os.supports_dir_fd.add(function)
    undoing.callback(setattr, owner, name, found)


class _ImportWatch(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, names: Collection[str], action: Callable[[], object]) -> None:
        self._names, self._action = names, action

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self._names:
            return None
        finders = [finder for finder in sys.meta_path if not isinstance(finder, _ImportWatch)]
        specs = (finder.find_spec(name, path) for finder in finders)
        if spec := next(filter(None, specs), None):
            spec.loader = self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        """Imports the module in the usual way. Python then takes it in the place of this one."""
        self.stop()
        sys.modules.pop(module.__name__, None)
        try:
            importlib.import_module(module.__name__)
        finally:
            # The script may well go on without a module that it cannot import.
            self.start()

    def start(self) -> None:
        if sys.modules.keys().isdisjoint(self._names):
            sys.meta_path = [self, *sys.meta_path]
        else:
            self._action()

    def stop(self) -> None:
        # Python may be going through the old list.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]


def after_import(names: Collection[str], action: Callable[[], object], undoing: ExitStack) -> None:
    """Runs `action` once, when the first of these modules has been imported with all it imports."""
    watch = _ImportWatch(names, action)
    undoing.callback(watch.stop)
    watch.start()


def wrap_when_imported(wrappers: Mapping[str, Wrapper], undoing: ExitStack) -> None:
    for place, wrapper in wrappers.items():
        action = functools.partial(wrap, place, wrapper, undoing)
        after_import([place.partition(":")[0]], action, undoing)
