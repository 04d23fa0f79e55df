"""Changing a call of `generate`: its settings, and where its encoder runs."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from shardwright._model.distributed_modules import intercepting


class GenerationCall:
    """A setting may be a keyword, or in the call's config or the model's. Those stay unchanged."""

    def __init__(self, model: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
        self._defaults = getattr(model, "generation_config", None)
        self._arguments, self.keywords = list(arguments), dict(keywords)
        self._names = list(inspect.signature(type(model).generate).parameters)[1:][: len(arguments)]

    def _argument(self, name: str) -> Any:
        if name in self._names:
            return self._arguments[self._names.index(name)]
        return self.keywords.get(name)

    def _set_argument(self, name: str, value: Any) -> None:
        if name in self._names:
            self._arguments[self._names.index(name)] = value
        else:
            self.keywords[name] = value

    def setting(self, name: str) -> Any:
        if name in self.keywords:
            return self.keywords[name]
        given = getattr(self._argument("generation_config"), name, None)
        return getattr(self._defaults, name, None) if given is None else given

    def change(self, name: str, value: Any) -> None:
        # transformers objects to a setting beside a config.
        config = copy.copy(self._argument("generation_config"))
        if config is None or name in self.keywords:
            self.keywords[name] = value
        else:
            setattr(config, name, value)
            self._set_argument("generation_config", config)

    def stop_also_when(self, criterion: Callable[..., bool]) -> None:
        from transformers import StoppingCriteriaList

        criteria = [*(self._argument("stopping_criteria") or ()), criterion]
        self._set_argument("stopping_criteria", StoppingCriteriaList(criteria))

    def run(self, generate: Callable[..., Any]) -> Any:
        return generate(*self._arguments, **self.keywords)


class _Unencoded(dict[str, Any]):
    """The inputs of an encoder that has yet to run."""


@contextmanager
def encoding_in_each_call(model: Any) -> Iterator[None]:
    """Has the model's calls run its encoder, which `generate` would call alone beforehand.

    Until then the encoder's input stands for its output, and so is repeated for the beams.
    """

    def put_off(module: Any, call: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        if module is not model:
            names = model.main_input_name, "inputs_embeds"
            return _Unencoded({name: keywords[name] for name in names if name in keywords})
        if isinstance(keywords.get("encoder_outputs"), _Unencoded):
            keywords = keywords | keywords["encoder_outputs"] | {"encoder_outputs": None}
        return call(*arguments, **keywords)

    with intercepting([model, model.get_encoder()], put_off):
        yield
