"""Running one stage of an unmodified model: its forward pass, without the other stages' pieces.

A gate stands in for each piece's `forward`. One of an earlier stage returns what that stage got, by
the *trail* that it left: the tensors that were sent, and *ghosts* without data for the rest. The
first one of a later stage ends the pass.
"""

from __future__ import annotations

import contextlib
import itertools
import pickle
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn

from shardwright import _C
from shardwright._compat import dynamo
from shardwright._model.calls import InputKey, inputs_of
from shardwright._plan.stages import Port
from shardwright._step.micro_batches import Randomness
from shardwright._tensor.nested import from_outline, outline_of, tensors_in

# A piece's result, or the description of the one tensor that it is.
_Outline: TypeAlias = bytes | tuple[Any, ...]
_Inputs: TypeAlias = Mapping[InputKey, torch.Tensor]

# Enough for auxiliary losses and their statistics. Larger tensors stay in their stage.
_MOST_STORED_ELEMENTS = 4096
_BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")

OTHER_PATH = (
    "The model has taken another path than for the example batch. Give parallelize an example with "
    "the same kinds of arguments, or cut the model elsewhere."
)


class _Footprint(NamedTuple):
    """One call of a piece. A tensor goes by the name of the port where it was first caught."""

    path: str
    inputs: dict[InputKey, Port]
    # None while the piece has not run.
    outline: _Outline | None = None
    key_count: int = 0
    # The outline of what it has stored in attributes.
    stored: bytes | None = None


class _EndOfStageError(Exception):
    """An Exception, because only then do modules run the hooks that must always run."""


def _version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


@dataclass
class Activity:
    """What a rank is doing: an action of some stage, which may be a forward pass."""

    stage: int | None = None
    forward: StagePass | None = None


class Gate:
    """Stands in for a piece's `forward`."""

    def __init__(self, module: nn.Module, path: str, stage: int, activity: Activity) -> None:
        self.__wrapped__ = module.forward
        self.module, self.path, self.stage = module, path, stage
        # Each a module's own dict, and a name in it that the piece stores tensors under.
        self.stores: list[tuple[dict[str, Any], str]] = []
        self.run: Callable[..., Any] = self.__wrapped__
        self._activity = activity

    @dynamo.untraced
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        activity = self._activity
        if activity.forward is not None:
            return activity.forward.call(self, arguments, keywords)
        # Checkpointing calls it again in the backward pass.
        if activity.stage == self.stage:
            return self.run(*arguments, **keywords)
        if activity.stage is not None:
            raise RuntimeError(
                f"{self.path} is checkpointed together with modules of another stage. Turn "
                "checkpointing on before parallelize, or give it cuts between the blocks."
            )
        raise RuntimeError(
            f"{self.path} is part of a pipeline, and runs only in a call of the whole model, or in "
            "forward_backward"
        )


class StagePass:
    """One micro-batch's forward pass through one stage."""

    def __init__(
        self,
        stage: int,
        ports: Collection[Port] | None,
        mesh: _C.Mesh,
        randomness: Randomness,
        received: tuple[Sequence[torch.Tensor], bytes],
    ) -> None:
        """`ports` are where later stages need tensors, and None in the last stage."""
        self._stage, self._mesh, self._randomness = stage, mesh, randomness
        self._ports, self._is_last = ports or (), ports is None
        tensors, note = received
        trail, names, entwined = pickle.loads(note) if note else ([], [], [])
        # Results of one call that share memory. Later stages have copies or ghosts, which do not.
        self._entwined: list[Port] = entwined
        self._trail: list[_Footprint] = trail
        self._received: dict[Port, torch.Tensor] = dict(zip(names, tensors, strict=True))
        self._placed: dict[Port, torch.Tensor] = {}
        self._sent: dict[Port, torch.Tensor] = {}
        # The tensor itself is kept, so that no other gets its id.
        self._caught: dict[tuple[int, int], tuple[Port, torch.Tensor]] = {}
        self._counts: Counter[str] = Counter()
        self._undoing = contextlib.ExitStack()
        self._position = 0
        self._first_own_position = len(trail) - 1
        self._is_in_piece = False
        self._has_ended = False
        self._needs_graph = torch.is_grad_enabled()

    def _override(self, attributes: dict[str, Any], name: str, value: Any) -> None:
        """Until the pass ends, because this rank may also have the piece's own stage."""
        if name in attributes:
            self._undoing.callback(attributes.__setitem__, name, attributes[name])
        else:
            self._undoing.callback(attributes.pop, name, None)
        attributes[name] = value

    @contextlib.contextmanager
    def among(self, gates: Sequence[Gate]) -> Iterator[None]:
        """A piece's backward hooks run in its own stage alone."""
        with self._undoing:
            for gate in gates:
                for name in _BACKWARD_HOOKS:
                    if gate.stage != self._stage and vars(gate.module)[name]:
                        self._override(vars(gate.module), name, OrderedDict())
            yield
        for port in self._entwined:
            if port in self._placed and _version_of(self._placed[port]) > 0:
                raise RuntimeError(
                    f"the model writes in place to a tensor of {port[0]} that shares its memory "
                    "with another across a cut. Clone it first, or cut the model elsewhere."
                )

    def run_up_to_next_stage(self, forward: Callable[[], Any]) -> list[torch.Tensor]:
        with contextlib.suppress(_EndOfStageError):
            forward()
        return list(self._sent.values())

    def note(self) -> bytes:
        return pickle.dumps((self._trail, list(self._sent), self._entwined))

    def call(self, gate: Gate, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        if self._is_in_piece:
            return gate.__wrapped__(*arguments, **keywords)
        if self._has_ended:
            raise _EndOfStageError
        position, place = self._position, (gate.path, self._counts[gate.path])
        self._position += 1
        self._counts[gate.path] += 1
        inputs = inputs_of(arguments, keywords)
        footprint = self._footprint_at(position, gate, inputs)
        self._has_ended = gate.stage > self._stage
        self._catch_inputs(place, inputs, footprint)
        if self._has_ended:
            raise _EndOfStageError
        if footprint.outline is not None:
            output = self._replay(footprint.outline, inputs)
            self._randomness.keys.key_count = footprint.key_count
            if footprint.stored is not None:
                self._replay_stores(gate, footprint.stored)
        elif self._is_last:
            output = self._run_piece(gate, inputs, lambda: gate.run(*arguments, **keywords))
        else:
            versions = {id(tensor): (key, _version_of(tensor)) for key, tensor in inputs.items()}
            output = self._run_piece(gate, inputs, lambda: gate.run(*arguments, **keywords))
            count = len(self._sent)
            self._trail[position] = footprint._replace(
                outline=self._record(place, output, versions),
                key_count=self._randomness.keys.key_count,
                stored=self._record_stores(gate, place) if gate.stores else None,
            )
            if len(self._sent) > count:
                self._expect_no_backward_hooks(gate)
        self._randomness.reseed(self._position)
        return output

    def _expect_no_backward_hooks(self, gate: Gate) -> None:
        if self._needs_graph and any(vars(gate.module)[name] for name in _BACKWARD_HOOKS):
            raise RuntimeError(
                f"{gate.path} is next to a cut, where its backward hooks would miss a gradient. "
                "Use register_hook on a tensor, or cut the model elsewhere."
            )

    def _footprint_at(self, position: int, gate: Gate, inputs: _Inputs) -> _Footprint:
        if position == len(self._trail):
            self._trail.append(_Footprint(gate.path, {}))
        footprint = self._trail[position]
        if footprint.path != gate.path or (footprint.outline is None and gate.stage < self._stage):
            raise RuntimeError(
                f"{gate.path} belongs to stage {gate.stage}, but is called out of turn in stage "
                f"{self._stage}. {OTHER_PATH}"
            )
        for key, name in footprint.inputs.items():
            tensor = inputs[key]
            lacks_data = _C.is_shape_only(tensor) or _version_of(tensor) > 0
            if name in self._received and lacks_data and self._placed.get(name) is not tensor:
                if gate.stage == self._stage:
                    self._expect_no_backward_hooks(gate)
                self._fill(tensor, name)
        if position == self._first_own_position:
            # The earlier stages have run the same code, and so have registered the same hooks.
            for tensor in self._placed.values():
                (tensor._backward_hooks or {}).clear()
        return footprint

    def _fill(self, tensor: torch.Tensor, name: Port) -> None:
        """The model's code holds the object, so that is what must change."""
        data = self._placed[name].clone() if name in self._placed else self._received[name]
        torch._C._swap_tensor_impl(tensor, data)
        self._placed[name] = tensor

    def _catch(self, name: Port, tensor: torch.Tensor) -> None:
        # The model may yet write to it.
        self._sent[name] = tensor if self._has_ended else tensor.clone()
        self._caught[id(tensor), _version_of(tensor)] = name, tensor

    def _catch_inputs(self, place: tuple[str, int], inputs: _Inputs, footprint: _Footprint) -> None:
        for key, tensor in inputs.items():
            # What the next piece gets from parameters is sent even if the example did not show it.
            is_next = self._has_ended and (tensor.requires_grad or _C.is_distributed(tensor))
            is_wanted = (*place, key) in self._ports or (is_next and type(tensor) is torch.Tensor)
            if not is_wanted or _C.is_shape_only(tensor):
                continue
            identity = id(tensor), _version_of(tensor)
            if identity not in self._caught:
                self._catch((*place, key), tensor)
            footprint.inputs[key] = self._caught[identity][0]

    def _catch_output(self, name: Port, tensor: torch.Tensor) -> None:
        # A loss function may read what a piece has stored, and the graph does not show that.
        is_wanted = name in self._ports or (
            isinstance(name[2], str)
            and tensor.numel() <= _MOST_STORED_ELEMENTS
            and not self._is_last
        )
        if is_wanted and name not in self._sent and not _C.is_shape_only(tensor):
            self._catch(name, tensor)

    def _run_piece(self, gate: Gate, inputs: _Inputs, run: Callable[[], Any]) -> Any:
        if any(map(_C.is_shape_only, inputs.values())):
            raise RuntimeError(
                f"{gate.path} is given a tensor that stayed in an earlier stage. {OTHER_PATH}"
            )
        # A reentrant checkpoint runs it inside an autograd.Function, and again outside this pass.
        if self._needs_graph and not torch._C._is_fwd_grad_enabled():
            raise RuntimeError(
                "reentrant checkpointing cannot run in a pipeline; pass use_reentrant=False, or "
                "use parallelize's recompute"
            )
        self._is_in_piece = True
        try:
            return run()
        finally:
            self._is_in_piece = False

    def _record(
        self, place: tuple[str, int], output: Any, versions: Mapping[int, tuple[InputKey, int]]
    ) -> Any:
        positions: dict[int, int] = {}
        by_base: dict[int, list[Port]] = {}
        for position, tensor in enumerate(tensors_in(output)):
            if positions.setdefault(id(tensor), position) == position:
                base = tensor if tensor._base is None else tensor._base
                by_base.setdefault(id(base), []).append((*place, position))
        self._entwined += [name for names in by_base.values() if len(names) > 1 for name in names]

        def describe(tensor: torch.Tensor) -> Any:
            key, version = versions.get(id(tensor), (None, None))
            if version == _version_of(tensor):
                return None, key, None
            name = (*place, positions.setdefault(id(tensor), -1 - len(positions)))
            self._catch_output(name, tensor)
            return name, key, (tuple(tensor.shape), tensor.stride(), tensor.dtype)

        # Most pieces return one tensor, and pickling would take longer than the rest.
        return (
            describe(output) if isinstance(output, torch.Tensor) else outline_of(output, describe)
        )

    def _record_stores(self, gate: Gate, place: tuple[str, int]) -> bytes:
        numbers = itertools.count()

        def describe(tensor: torch.Tensor) -> Any:
            name = (*place, f"stored {next(numbers)}")
            # A gathered weight has lost its memory by now.
            if not isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter):
                self._catch_output(name, tensor)
            return name, None, (tuple(tensor.shape), tensor.stride(), tensor.dtype)

        return outline_of([attributes.get(name) for attributes, name in gate.stores], describe)

    def _replay_stores(self, gate: Gate, outline: bytes) -> None:
        for (attributes, name), value in zip(gate.stores, self._replay(outline, {}), strict=True):
            self._override(attributes, name, value)

    def _replay(self, outline: _Outline, inputs: _Inputs) -> Any:
        def make(description: Any) -> torch.Tensor:
            name, key, geometry = description
            if name is None:
                return inputs[key]
            if name not in self._placed:
                if name not in self._received:
                    self._received[name] = _C.make_shape_only(self._mesh, *geometry)
                if key is None:
                    self._placed[name] = self._received[name]
                else:
                    # The piece wrote to its argument, and returned it.
                    self._fill(inputs[key], name)
                self._catch_output(name, self._placed[name])
            return self._placed[name]

        return from_outline(outline, make) if isinstance(outline, bytes) else make(outline)
