"""Hugging Face's attention masks, without building them whole."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, ClassVar, TypeAlias

import torch
from torch import nn

from shardwright import _C
from shardwright._compat.dynamo import trace_when_called
from shardwright._compat.modules import forward_pre_hooks
from shardwright._compat.pytree import tree_map_only
from shardwright._hf.host_copies import HostCopies, host_copy_of
from shardwright._hf.interface import hugging_face_models_in
from shardwright._model.recording import current_recording

trace_when_called(__file__)

NO_SKIPS = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
# It is given the function that the model would use, and that function's arguments.
MaskMaker: TypeAlias = Callable[..., Any]


class DeferredMask:
    """A mask that is built whole only if the model computes with it, instead of passing it on."""

    def __init__(self, dense: Callable[[], torch.Tensor]) -> None:
        self.dense = functools.cache(dense)

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        dropout: float,
        scaling: float | None,
    ) -> torch.Tensor | None:
        """Returns attention as (rows, tokens, heads, features), or None if it needs `dense`."""
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        return getattr(self.dense(), name)

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self.dense()[index]

    def __invert__(self) -> torch.Tensor:
        return ~self.dense()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        arguments, keywords = tree_map_only(
            DeferredMask, lambda mask: mask.dense(), (arguments, keywords)
        )
        return function(*arguments, **(keywords or {}))


class _MaskChoice:
    """A model's forward pre-hook, which has its masks made in another way while it runs.

    The attention keeps its name, because models' own code branches on "sdpa".
    """

    running: ClassVar[dict[int, "_MaskChoice"]] = {}

    def __init__(self, make_mask: MaskMaker, implementation: str) -> None:
        self.make_mask, self.implementation = make_mask, implementation

    def __call__(self, model: nn.Module, arguments: Any, keywords: dict[str, Any]) -> Any:
        self.running[id(model)] = self
        # A model that is handed a finished mask knows that only by its type.
        if isinstance(mask := keywords.get("attention_mask"), DeferredMask):
            return arguments, keywords | {"attention_mask": mask.dense()}
        return None

    def attach(self, model: nn.Module) -> None:
        model.register_forward_pre_hook(self, with_kwargs=True)
        model.register_forward_hook(self.leave, always_call=True)

    def leave(self, model: nn.Module, *_: object) -> None:
        self.running.pop(id(model), None)

    @classmethod
    def make(cls, implementation: str, usual: Callable[..., Any], given: dict[str, Any]) -> Any:
        choices = [own for own in cls.running.values() if own.implementation == implementation]
        return choices[-1].make_mask(usual, **given) if choices else usual(**given)


def _make_mask(usual: Callable[..., Any], /, *arguments: Any, **given: Any) -> Any:
    if arguments or torch.compiler.is_compiling():
        return usual(*arguments, **given)
    # With the padding's values at hand, nothing need be read to see if the mask can be left out.
    live = host_copy_of(given.get("attention_mask"))
    if live is not None and is_square(given) and live.shape[-1] == given["kv_length"]:
        given |= {"attention_mask": None} if live.all() else NO_SKIPS
    return _MaskChoice.make("sdpa", usual, given)


def _make_eager_mask(usual: Callable[..., Any], /, *arguments: Any, **given: Any) -> Any:
    if arguments or torch.compiler.is_compiling():
        return usual(*arguments, **given)
    return _MaskChoice.make("eager", usual, given)


def _attend(
    usual: Callable[..., Any],
    /,
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    *further: Any,
    **others: Any,
) -> Any:
    if isinstance(attention_mask, DeferredMask):
        is_usual = not further and all(
            others.get(name) is None for name in ("position_bias", "softcap")
        )
        result = attention_mask.attend(query, key, value, dropout, scaling) if is_usual else None
        if result is not None:
            return result, None
        attention_mask = attention_mask.dense()
    return usual(module, query, key, value, attention_mask, dropout, scaling, *further, **others)


@functools.cache
def _wrap_sdpa() -> None:
    """Lets "sdpa" make and take deferred masks. It changes nothing for other models."""
    from transformers import AttentionInterface, AttentionMaskInterface

    for interface, own in ((AttentionInterface, _attend), (AttentionMaskInterface, _make_mask)):
        interface.register("sdpa", functools.partial(own, interface()["sdpa"]))


@functools.cache
def _wrap_eager() -> None:
    from transformers import AttentionMaskInterface

    usual = AttentionMaskInterface()["eager"]
    AttentionMaskInterface.register("eager", functools.partial(_make_eager_mask, usual))


@contextmanager
def reading_masks_from(copies: HostCopies) -> Iterator[None]:
    """Has masks chosen from these values, where `transformers` would read the device."""
    if copies:
        _wrap_sdpa()
    with copies.in_use() if copies else nullcontext():
        yield


def _choice_of(model: nn.Module) -> _MaskChoice | None:
    hooks = forward_pre_hooks(model)
    return next((hook for hook in hooks if isinstance(hook, _MaskChoice)), None)


def defers_masks(owner: Any) -> bool:
    uses_sdpa = owner.config.get_text_config()._attn_implementation == "sdpa"
    return uses_sdpa and _choice_of(owner) is not None


def defer_masks(model: nn.Module, make_mask: MaskMaker, overrides: bool) -> None:
    """Has `make_mask` make the masks of the Hugging Face models in it that use "sdpa"."""
    for owner in hugging_face_models_in(model):
        if choice := _choice_of(owner):
            if overrides and choice.implementation == "sdpa":
                choice.make_mask = make_mask
        elif owner.config._attn_implementation == "sdpa" and owner._can_set_attn_implementation():
            _wrap_sdpa()
            _MaskChoice(make_mask, "sdpa").attach(owner)


def defer_eager_masks(owners: Sequence[Any], make_mask: MaskMaker) -> None:
    """Has `make_mask` make the masks of these models, which use "eager"."""
    for owner in owners:
        _wrap_eager()
        _MaskChoice(make_mask, "eager").attach(owner)


def is_square(given: dict[str, Any]) -> bool:
    """Returns whether a mask is asked for all keys and all queries, with none in a cache."""
    length = given.get("q_length")
    has_offset = any(given.get(name) for name in ("q_offset", "kv_offset"))
    return length is not None and length == given.get("kv_length") and not has_offset


def may_be_left_out(given: dict[str, Any]) -> bool:
    """Returns whether attention needs no mask, but only to know if it is causal."""
    padding, window = given.get("attention_mask"), given.get("local_size")
    return bool(
        (given.get("allow_is_causal_skip", True) or given.get("allow_is_bidirectional_skip"))
        and (window is None or given["kv_length"] < window)
        and (padding is None or (padding.shape[-1] >= given["kv_length"] and padding.all()))
    )


def stands_for_tiles(mask: Any) -> bool:
    """Returns whether a capture has this in the place of an eager mask that cp would defer."""
    return isinstance(mask, torch.Tensor) and hasattr(mask, "_stands_for_tiles")


@contextmanager
def masks_as_shapes(mesh: _C.Mesh, least_length: int, with_eager: bool = False) -> Iterator[None]:
    """Makes the masks of rows of at least this length shape-only tensors, for a capture."""
    if "transformers.masking_utils" not in sys.modules:
        yield
        return
    from transformers import AttentionMaskInterface

    def make_mask(is_eager: bool, usual: Callable[..., Any], /, **given: Any) -> Any:
        may_skip = given.get("allow_is_bidirectional_skip") if is_eager else True
        is_large = is_square(given) and given["q_length"] >= least_length
        if not is_large or (may_skip and may_be_left_out(given)):
            return usual(**given)
        length, dtype = given["q_length"], given["dtype"] if is_eager else torch.bool
        like = torch.empty(given["batch_size"], 1, length, length, device="meta")
        mask = _C.make_shape_only(mesh, like.shape, like.stride(), dtype)
        if window := given.get("local_size"):
            mask = _C.mark_window(mask, 2, window - 1)
        if is_eager and (recording := current_recording()) and recording.splits_tokens:
            vars(mask)["_stands_for_tiles"] = True
        return mask

    with ExitStack() as undoing:
        for name in ("sdpa", "eager")[: 1 + with_eager]:
            before = AttentionMaskInterface()[name]
            undoing.callback(AttentionMaskInterface.register, name, before)
            own = functools.partial(make_mask, name == "eager", before)
            AttentionMaskInterface.register(name, own)
        yield
