"""A pipeline's buffers. Every rank has them all, and after a step gets those of other stages."""

import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn

from shardwright import _C
from shardwright._compat.modules import buffer_table, is_stored_buffer
from shardwright._job.agreement import agree
from shardwright._tensor.tensor import whole

# The flags of a buffer: it has other values, and it has another shape or dtype too.
_CHANGED, _RESHAPED = 1, 2
_Kind: TypeAlias = tuple[tuple[int, ...], torch.dtype] | None


class _Buffer(NamedTuple):
    table: dict[str, torch.Tensor | None]
    name: str
    place: int
    """The place in the pipeline whose value counts."""
    is_stored: bool
    is_between_modules: bool

    @property
    def tensor(self) -> torch.Tensor | None:
        return self.table.get(self.name)


def _kind_of(tensor: torch.Tensor | None) -> _Kind:
    return None if tensor is None else (tuple(tensor.shape), tensor.dtype)


class StageBuffers:
    def __init__(
        self,
        model: nn.Module,
        place_of_module: Mapping[str, int],
        last_place: int,
        place: int,
        job: _C.Mesh,
    ) -> None:
        self._place, self._job = place, job
        owners = {
            module: owner
            for path, owner in place_of_module.items()
            for module in model.get_submodule(path).modules()
        }
        # The last stage runs all code between the stage modules, so the other buffers are its own.
        self._buffers = [
            _Buffer(
                buffer_table(module),
                name,
                owners.get(module, last_place),
                is_stored_buffer(module, name),
                module not in owners,
            )
            for module in model.modules()
            for name in buffer_table(module)
        ]
        self._before: list[torch.Tensor | None] = []
        self._kinds: list[_Kind] = []
        self._of_stage: dict[int, list[torch.Tensor | None]] = {}

    def __len__(self) -> int:
        return len(self._buffers)

    @contextmanager
    def of_earlier_stage(self, stage: int) -> Iterator[None]:
        """Gives a stage its own copies of the buffers between modules, for the length of a step.

        Each stage repeats the code that writes them, and a rank may have several stages.
        """
        between = [
            (buffer, before)
            for buffer, before in zip(self._buffers, self._before, strict=True)
            if buffer.is_between_modules and buffer.is_stored
        ]
        originals = [buffer.tensor for buffer, _ in between]
        if stage not in self._of_stage:
            self._of_stage[stage] = [None if old is None else old.clone() for _, old in between]
        for (buffer, _), own in zip(between, self._of_stage[stage], strict=True):
            buffer.table[buffer.name] = own
        try:
            yield
        finally:
            self._of_stage[stage] = [buffer.tensor for buffer, _ in between]
            for (buffer, _), original in zip(between, originals, strict=True):
                buffer.table[buffer.name] = original

    def watch(self) -> Callable[[], list[int]]:
        """Begins a step, and returns the function that gives each buffer's flags at its end."""
        self._before, self._of_stage = [buffer.tensor for buffer in self._buffers], {}
        self._kinds = list(map(_kind_of, self._before))
        own = {
            index: tensor
            for index, tensor in enumerate(self._before)
            if tensor is not None and self._buffers[index].place == self._place
        }
        # Batch norm's kernel counts no write, so stored buffers are compared with a copy too.
        copies = {index: own[index].clone() for index in own if self._buffers[index].is_stored}
        watches = _C.WriteWatches(list(own.values()))

        def flags() -> list[int]:
            with watches:
                written = dict(zip(own, watches.written(), strict=True))
            differences = {
                index: (own[index] != copy).any().to(self._job.device)
                for index, copy in copies.items()
                if not written[index]
            }
            if differences:
                found = torch.stack(list(differences.values())).tolist()
                written.update(zip(differences, found, strict=True))
            return [self._flags_of(index, written.get(index, False)) for index in range(len(self))]

        return flags

    def _flags_of(self, index: int, is_written: bool) -> int:
        buffer = self._buffers[index]
        if buffer.place != self._place:
            if _C.is_distributed(buffer.tensor):
                buffer.table[buffer.name] = self._before[index]
            return 0
        if (tensor := buffer.tensor) is not None and _C.is_distributed(tensor):
            # It has been computed from activations, and would stay on this stage's mesh.
            buffer.table[buffer.name] = whole(tensor.detach())
        if _kind_of(buffer.tensor) != self._kinds[index]:
            return _CHANGED | _RESHAPED
        return _CHANGED if is_written or buffer.tensor is not self._before[index] else 0

    def share(
        self, flags: Sequence[int], from_place: Callable[[torch.Tensor, int], torch.Tensor]
    ) -> None:
        """Sends the buffers that have changed to all ranks, given the ranks' joined flags."""
        kinds = dict(enumerate(self._kinds)) | self._new_kinds(flags)
        for index, buffer in enumerate(self._buffers):
            if not flags[index]:
                continue
            if (kind := kinds[index]) is None:
                buffer.table[buffer.name] = None
                continue
            tensor = buffer.tensor
            if tensor is None or _kind_of(tensor) != kind:
                tensor = torch.empty(kind[0], dtype=kind[1], device=self._job.device)
            value = from_place(tensor.detach(), buffer.place)
            # What the model has assigned may share its memory with something else.
            if tensor is self._before[index]:
                tensor.copy_(value)
            else:
                buffer.table[buffer.name] = value
        self._before, self._of_stage = [], {}

    def _new_kinds(self, flags: Sequence[int]) -> dict[int, Any]:
        kinds = {}
        for index, buffer in enumerate(self._buffers):
            if flags[index] & _RESHAPED:
                own = pickle.dumps(_kind_of(buffer.tensor)) if buffer.place == self._place else b""
                outcome = agree(self._job.communicator, self._job.grid, "a buffer", text=own)
                kinds[index] = pickle.loads(outcome.text)
        return kinds
