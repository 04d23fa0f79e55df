"""Tensors whose values stay in their file until something computes with them.

Such a tensor has a shape, a dtype and a device, but no memory. Copies, casts and moves of it are
unread too. Any other use reads it, and turns that very object into an ordinary tensor. A model that
is split first is never whole on any rank, because each then reads only its own slices.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardwright._compat import subclasses
from shardwright._compat.autograd import keeping_gradient_hooks, make_leaf, swap_contents
from shardwright._compat.operators import name_of
from shardwright._compat.pytree import tree_map_only

# Writes the stored values into a tensor of the same shape, which may be distributed.
Read = Callable[[torch.Tensor], None]

_COPIES = frozenset(
    ("to", "type", "clone", "cpu", "cuda", "float", "double", "half", "bfloat16", "contiguous")
)
_NEED_NO_VALUES = frozenset(
    (
        *("__get__", "__set__", "__delete__", "__len__", "__dir__", "detach", "requires_grad_"),
        *("size", "dim", "ndimension", "numel", "nelement", "element_size", "stride", "get_device"),
        *("is_floating_point", "is_complex", "is_contiguous", "is_inference", "storage_offset"),
        *("register_hook", "register_post_accumulate_grad_hook", "empty_like", "zeros_like"),
        subclasses.SHALLOW_COPY_CHECK,
    )
)
_VIEW_ATTRIBUTES = frozenset(("T", "mT", "H", "mH", "real"))


@dataclass
class Source:
    """Where values come from. Tensors that would share memory share it."""

    read: Read
    dtypes: tuple[torch.dtype, ...]
    """The values are cast to each in turn, since every cast may round."""
    values: torch.Tensor | None = None

    def fill(self, target: torch.Tensor) -> None:
        first, *later = self.dtypes
        with torch.no_grad():
            values = torch.empty_like(target, dtype=first) if later else target
            self.read(values)
            for dtype in later:
                values = values.to(dtype)
            if later:
                target.copy_(values)

    def cast(self, dtype: torch.dtype) -> "Source":
        return Source(self.read, self.dtypes + (dtype,) * (dtype != self.dtypes[-1]))


class UnreadTensor(torch.Tensor):
    unread_source: Source

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        return nn.Parameter(twin, self.requires_grad) if isinstance(self, nn.Parameter) else twin

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if _needs_values(function, arguments):
            arguments, keywords = tree_map_only(cls, _for_computing, (arguments, keywords))
        with subclasses.without_torch_function():
            return function(*arguments, **keywords)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        """Makes the unread copies, and serves whatever has not come through Python."""
        name, keywords, first = name_of(operator), keywords or {}, arguments[0]
        if isinstance(first, cls):
            dtype, device = keywords.get("dtype") or first.dtype, keywords.get("device")
            device = torch.device(device or first.device)
            if name == "detach":
                return unread_tensor(first.unread_source, first.shape, device)
            if name.endswith("_like") or (name == "_to_copy" and device.type == "meta"):
                blank = torch.empty((), dtype=first.dtype, device=device).expand(first.shape)
                return operator(blank, *arguments[1:], **keywords)
            if name in ("_to_copy", "clone") and is_unread(first) and _is_plain_copy(keywords):
                return unread_tensor(first.unread_source.cast(dtype), first.shape, device)
            if name == "copy_" and _are_unread_alike(*arguments[:2]):
                vars(first.unread_source).update(vars(arguments[1].unread_source.cast(first.dtype)))
                return first
        arguments, keywords = tree_map_only(cls, values_of, (arguments, keywords))
        return operator(*arguments, **keywords)


def unread_tensor(source: Source, shape: torch.Size, device: torch.device) -> UnreadTensor:
    tensor = subclasses.without_memory(UnreadTensor, shape, source.dtypes[-1], device)
    tensor.unread_source = source
    return tensor


def is_unread(tensor: object) -> bool:
    """Returns whether neither it nor a tensor that shares its memory has been read."""
    return isinstance(tensor, UnreadTensor) and tensor.unread_source.values is None


def class_once_read(tensor: torch.Tensor) -> type[torch.Tensor]:
    if not isinstance(tensor, UnreadTensor):
        return type(tensor)
    return nn.Parameter if isinstance(tensor, nn.Parameter) else torch.Tensor


def _are_unread_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    return is_unread(first) and is_unread(second) and first.shape == second.shape


def _is_plain_copy(keywords: dict[str, Any]) -> bool:
    formats = (None, torch.preserve_format, torch.contiguous_format)
    return keywords.get("memory_format") in formats and not keywords.get("pin_memory")


def _needs_values(function: Any, arguments: Any) -> bool:
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return getattr(function.__self__, "__name__", "") in _VIEW_ATTRIBUTES
    if name in _COPIES or (name == "copy_" and _are_unread_alike(*arguments[:2])):
        # A result with a history could not become an ordinary tensor later.
        tensors = [tensor for tensor in arguments[:2] if isinstance(tensor, UnreadTensor)]
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return name not in _NEED_NO_VALUES


def values_of(tensor: UnreadTensor) -> torch.Tensor:
    source = tensor.unread_source
    if source.values is None:
        with torch.inference_mode(False):
            values = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            source.fill(values)
        source.values = values
    return source.values


def become(tensor: UnreadTensor, values: torch.Tensor) -> None:
    """Turns the object into an ordinary tensor that shares the memory of `values`."""
    if subclasses.is_held_in_cpp(tensor):
        # A graph would go on giving gradients to what is swapped out.
        if values is not tensor.unread_source.values:
            source = Source(tensor.unread_source.read, (values.dtype,), values.detach())
            assign_data(tensor, unread_tensor(source, values.shape, values.device))
        return
    with torch.inference_mode(False):
        plain = make_leaf(class_once_read(tensor), values, tensor.requires_grad)
    if (gradient := tensor.grad) is not None:
        plain.grad = gradient.to(plain)
    vars(plain)["unread_source"] = vars(tensor).pop("unread_source")
    with keeping_gradient_hooks(tensor):
        swap_contents(tensor, plain)
        tensor.__class__, plain.__class__ = type(plain), UnreadTensor  # type: ignore[assignment]


def read_now(tensor: torch.Tensor) -> None:
    """Makes a tensor an ordinary one, if it is not."""
    if isinstance(tensor, UnreadTensor):
        become(tensor, values_of(tensor))


def _for_computing(tensor: torch.Tensor) -> torch.Tensor:
    read_now(tensor)
    is_left = isinstance(tensor, UnreadTensor) and not torch.is_grad_enabled()
    return values_of(tensor) if is_left else tensor  # type: ignore[arg-type]


def assign_data(tensor: UnreadTensor, value: torch.Tensor) -> None:
    """Does `tensor.data = value`."""
    if isinstance(value, UnreadTensor):
        subclasses.set_data(tensor, value)
        tensor.unread_source = value.unread_source
    else:
        become(tensor, value)
