"""Letting `transformers` look at a batch's padding and positions on the host.

It reads them in every forward pass, to choose a mask. On an accelerator each such read would make
the host wait for all the work that it has queued.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shardwright import _C
from shardwright._compat.autograd import base_of, version_of
from shardwright._compat.dynamo import trace_when_called
from shardwright._compat.pytree import tree_map_only

trace_when_called(__file__)

_READ_BY_MASKS = ("attention_mask", "position_ids")
_current: ContextVar["HostCopies | None"] = ContextVar("shardwright_host_copies", default=None)


def _is_read(value: Any) -> bool:
    is_plain = isinstance(value, torch.Tensor) and not _C.is_distributed(value)
    return is_plain and value.dim() == 2 and not value.is_floating_point()


class HostCopies:
    """Knows the values of some tensors on an accelerator, for one step."""

    def __init__(self) -> None:
        # By id: the tensor, its version, and its values.
        self._known: dict[int, tuple[torch.Tensor, int, torch.Tensor]] = {}

    def upload(self, values: torch.Tensor, device: torch.device) -> torch.Tensor:
        values = values.clone(memory_format=torch.contiguous_format)
        return self.note(values.to(device, non_blocking=True), values)

    def note(self, tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        self._known[id(tensor)] = tensor, version_of(tensor), values
        return tensor

    def find(self, tensor: Any) -> torch.Tensor | None:
        """Returns the values of a known tensor or of a view of one, unless it has been written."""
        if not isinstance(tensor, torch.Tensor):
            return None
        base, version, values = self._known.get(id(base_of(tensor)), (tensor, -1, None))
        if values is None or version != version_of(base) or tensor.dtype != values.dtype:
            return None
        return values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def move_masks(self, batches: Sequence[dict[str, Any]], device: torch.device) -> None:
        """Puts the micro-batches' masks and positions on the device, and keeps their values.

        Those that are there already come to the host together, in one read.
        """
        if device.type == "cpu" or "transformers.masking_utils" not in sys.modules:
            return
        places = [
            (batch, name)
            for batch in batches
            for name in _READ_BY_MASKS
            if _is_read(batch.get(name))
        ]
        for batch, name in places:
            if (known := self.find(batch[name])) is not None:
                batch[name] = known
        away = [(batch, name) for batch, name in places if not batch[name].is_cpu]
        if away:
            flat = [batch[name].flatten().to(device, torch.long) for batch, name in away]
            parts = torch.cat(flat).cpu().split(list(map(len, flat)))
            for (batch, name), values in zip(away, parts, strict=True):
                batch[name] = values.view(batch[name].shape).to(batch[name].dtype)
        for batch, name in places:
            batch[name] = self.upload(batch[name], device)

    def read_masks(self, batch: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
        """Makes that read for a whole batch, and returns what replaces the tensors concerned."""
        away = {
            name: batch[name]
            for name in _READ_BY_MASKS
            if _is_read(batch.get(name)) and not batch[name].is_cpu
        }
        self.move_masks([away], device)
        return away

    def __bool__(self) -> bool:
        return bool(self._known)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        _wrap_preprocessing()
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


def host_copy_of(tensor: Any) -> torch.Tensor | None:
    copies = _current.get()
    return copies.find(tensor) if copies else None


def _preprocess(
    usual: Callable[..., Any], signature: inspect.Signature, /, *arguments: Any, **keywords: Any
) -> Any:
    if torch.compiler.is_compiling() or (copies := _current.get()) is None:
        return usual(*arguments, **keywords)
    call = signature.bind(*arguments, **keywords)
    padding, positions = (call.arguments.get(name) for name in _READ_BY_MASKS)
    # It uses the positions only to find the documents.
    if (values := copies.find(positions)) is not None:
        call.arguments["position_ids"] = values
    is_done, mask, documents, *rest = usual(*call.args, **call.kwargs)
    if positions is not None and values is not None and documents is not None:
        documents = copies.upload(documents, positions.device)
    if not is_done and mask is not padding and (live := copies.find(padding)) is not None:
        copies.note(mask, live.bool())
    return is_done, mask, documents, *rest


@functools.cache
def _wrap_preprocessing() -> None:
    """Wraps the function that all masks go through. It is private in transformers 5.17 to 5.27."""
    library: Any = sys.modules["transformers.masking_utils"]
    usual = library._preprocess_mask_arguments
    library._preprocess_mask_arguments = functools.partial(
        _preprocess, usual, inspect.signature(usual)
    )


class NotOnHostError(Exception):
    """A tensor has no values that one rank could read alone."""


class OnHost(TorchFunctionMode):
    """Computes with the host's copy of each tensor, and reads those that it has none of."""

    def __init__(self) -> None:
        super().__init__()
        self._read: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def _values_of(self, tensor: torch.Tensor) -> torch.Tensor:
        if _C.is_distributed(tensor) or tensor.is_meta:
            raise NotOnHostError
        if tensor.is_cpu:
            return tensor
        if (values := host_copy_of(tensor)) is not None:
            return values
        if id(tensor) not in self._read:
            self._read[id(tensor)] = tensor, tensor.cpu()
        return self._read[id(tensor)][1]

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        arguments, keywords = tree_map_only(torch.Tensor, self._values_of, (arguments, keywords))
        return function(*arguments, **(keywords or {}))
