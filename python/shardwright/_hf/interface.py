"""What a Hugging Face model declares about itself, through its class, signature and config."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from torch import nn


def hugging_face_models_in(model: nn.Module) -> list[Any]:
    # Without transformers there can be no such model.
    kind = getattr(sys.modules.get("transformers"), "PreTrainedModel", ())
    return [module for module in model.modules() if isinstance(module, kind)]


def files_of(model: nn.Module) -> set[ModuleType]:
    """Returns the files that define the classes of its modules, and their bases."""
    classes = {base for kind in set(map(type, model.modules())) for base in kind.__mro__}
    return {sys.modules[kind.__module__] for kind in classes if kind.__module__ in sys.modules}


class _Wrapped(functools.partial[Any]):
    """A wrapper, with the function whose place it has taken as its last argument."""


def wrap_functions(model: nn.Module, wrappers: Mapping[str, Callable[..., Any]]) -> bool:
    """Wraps for good the functions with these names in `transformers`' files of the model.

    A wrapper gets the function as its first argument. Returns whether there are any.
    """
    found = [
        (vars(file), name)
        for file in files_of(model)
        if file.__name__.startswith("transformers.")
        for name in wrappers.keys() & vars(file).keys()
    ]
    for functions, name in found:
        if not isinstance(functions[name], _Wrapped):
            functions[name] = _Wrapped(wrappers[name], functions[name])
    return bool(found)


def _takes_any_keyword(module: nn.Module) -> bool:
    return inspect.getfullargspec(inspect.unwrap(module.forward)).varkw is not None


def hugging_face_model_behind(model: nn.Module) -> Any:
    """Returns the Hugging Face model that gets this model's arguments, or None.

    An adapter library's wrapper passes any keyword on, so the model inside it counts.
    """
    first = next(iter(hugging_face_models_in(model)), None)
    return first if first is model or _takes_any_keyword(model) else None


def predicts_next_tokens(model: Any) -> bool:
    return bool(model.can_generate() and not model.config.is_encoder_decoder)


def takes_positions(module: nn.Module) -> bool:
    return "position_ids" in inspect.signature(module.forward).parameters


def cache_arguments(module: nn.Module) -> dict[str, Any]:
    """Returns the arguments that turn its cache off. With one, it ignores restarts in positions."""
    has_cache = "use_cache" in inspect.signature(module.forward).parameters
    return {"use_cache": False} if has_cache or _takes_any_keyword(module) else {}


def attends_in_chunks(model: Any) -> bool:
    """Returns whether attention restarts at fixed places in a row, which no short probe reaches."""
    return bool(getattr(model.config.get_text_config(), "attention_chunk_size", None))
