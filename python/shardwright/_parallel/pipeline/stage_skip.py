"""Running one stage of an unmodified model: its forward pass, without the other stages' modules.

A `StageSkip` replaces the `forward` of each stage module. That of an earlier stage returns what the
stage got, by the record of calls that it sent: the tensors that came with it, and shape-only
tensors for the rest. The first one of a later stage ends the pass.

A module may also hand on tensors without returning them, as a block does whose router's logits a
hook collects. Later stages then run its own code again, and skip the *inner* modules in it.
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
from shardwright._compat.autograd import (
    base_of,
    clear_gradient_hooks,
    is_in_function_forward,
    swap_contents,
    version_of,
)
from shardwright._compat.modules import BACKWARD_HOOK_TABLES, has_backward_hooks, override
from shardwright._model.calls import InputKey, inputs_of
from shardwright._model.isolation import (
    PythonStates,
    python_generator_states,
    set_python_generator_states,
    without_wrappers,
)
from shardwright._parallel.randomness import MicroBatchSeed
from shardwright._plan.stages import Port
from shardwright._tensor.nested import from_outline, outline_of, tensors_in

# A module's result, or the description of the one tensor that it is.
_Outline: TypeAlias = bytes | tuple[Any, ...]
_Inputs: TypeAlias = Mapping[InputKey, torch.Tensor]

# Enough for auxiliary losses and their statistics. Larger tensors stay in their stage.
_MOST_STORED_ELEMENTS = 4096

OTHER_PATH = (
    "The model has taken another path than for the example batch. Give parallelize an example with "
    "the same kinds of arguments, or cut the model elsewhere."
)


class _CallRecord(NamedTuple):
    """One call of a module. A tensor goes by the name of the port where it was first caught."""

    path: str
    inputs: dict[InputKey, Port]
    # None while the module has not run.
    outline: _Outline | None = None
    key_count: int = 0
    # Those of Python's and NumPy's generators after it, if the model draws from them.
    python_states: PythonStates | None = None
    # The outline of what it has stored in attributes.
    stored: bytes | None = None
    # The calls of its inner modules.
    inner: tuple[_CallRecord, ...] = ()


class _EndOfStageError(Exception):
    """Ends a stage's pass. Only for an Exception do modules run the hooks that must always run."""


@dataclass
class Activity:
    """Says which forward pass a rank of a pipeline is in, if any."""

    mesh: _C.Mesh
    forward: StagePass | None = None


class StageSkip:
    """Replaces a stage module's `forward`, and runs it only in its own stage."""

    def __init__(
        self, module: nn.Module, path: str, stage: int, activity: Activity, is_inner: bool = False
    ) -> None:
        self.__wrapped__ = module.forward
        self.module, self.path, self.stage, self.is_inner = module, path, stage, is_inner
        # Whether later stages run its own code again.
        self.has_inner = False
        # Each a module, and an attribute that it stores tensors in.
        self.stores: list[tuple[nn.Module, str]] = []
        self.run: Callable[..., Any] = self.__wrapped__
        self._activity = activity

    @dynamo.untraced
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        activity = self._activity
        if activity.forward is not None:
            return activity.forward.call(self, arguments, keywords)
        # Checkpointing calls it again in the backward pass.
        stage = _C.running_stage(activity.mesh)
        if stage == self.stage or (stage is None and self.is_inner):
            return self.run(*arguments, **keywords)
        if stage is not None:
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
        model: Callable[..., Any],
        stage: int,
        ports: Collection[Port] | None,
        mesh: _C.Mesh,
        seed: MicroBatchSeed,
        received: tuple[Sequence[torch.Tensor], bytes],
    ) -> None:
        """`ports` are where later stages need tensors, and None in the last stage."""
        self.model, self._stage, self._mesh, self._seed = model, stage, mesh, seed
        self._draws_in_python = seed.facts.draws_in_python
        self._ports, self.is_last = ports or (), ports is None
        tensors, note = received
        records, names, aliased = pickle.loads(note) if note else ([], [], [])
        # Results of one call that share memory. Later stages have copies, which do not.
        self._aliased: list[Port] = aliased
        self._records: list[_CallRecord] = records
        self._received: dict[Port, torch.Tensor] = dict(zip(names, tensors, strict=True))
        self._placed: dict[Port, torch.Tensor] = {}
        self._sent: dict[Port, torch.Tensor] = {}
        # The tensor itself is kept, so that no other gets its id.
        self._caught: dict[tuple[int, int], tuple[Port, torch.Tensor]] = {}
        self._counts: Counter[str] = Counter()
        self._undoing = contextlib.ExitStack()
        self._position = 0
        self._first_own_position = len(records) - 1
        self._is_in_module = False
        self._is_among_inner = False
        self._has_ended = False
        self._needs_graph = torch.is_grad_enabled()

    @contextlib.contextmanager
    def among(self, skips: Sequence[StageSkip]) -> Iterator[None]:
        """Turns off, during the pass, the backward hooks of the modules of other stages."""
        with self._undoing:
            for skip in skips:
                for name in BACKWARD_HOOK_TABLES:
                    if skip.stage != self._stage and vars(skip.module)[name]:
                        override(vars(skip.module), name, OrderedDict(), self._undoing)
            yield
        for port in self._aliased:
            if port in self._placed and version_of(self._placed[port]) > 0:
                raise RuntimeError(
                    f"the model writes in place to a tensor of {port[0]} that shares its memory "
                    "with another across a cut. Clone it first, or cut the model elsewhere."
                )

    def run_up_to_next_stage(
        self, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[list[torch.Tensor], bytes]:
        """Returns the tensors and the note for the next stage."""
        with contextlib.suppress(_EndOfStageError):
            self.model(*arguments, **keywords)
        note = pickle.dumps((self._records, list(self._sent), self._aliased))
        return list(self._sent.values()), note

    def call(self, skip: StageSkip, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        if self._is_in_module or skip.is_inner != self._is_among_inner:
            return skip.__wrapped__(*arguments, **keywords)
        if self._has_ended:
            raise _EndOfStageError
        position, place = self._position, (skip.path, self._counts[skip.path])
        self._position += 1
        self._counts[skip.path] += 1
        inputs = inputs_of(arguments, keywords)
        record = self._record_at(position, skip, inputs)
        self._has_ended = skip.stage > self._stage
        self._catch_inputs(place, inputs, record)
        if self._has_ended:
            raise _EndOfStageError
        if record.outline is not None:
            if skip.has_inner:
                with self._among_inner(list(record.inner)):
                    without_wrappers(skip)(*arguments, **keywords)
            output = self._replay(record.outline, inputs)
            _C.set_random_key_count(record.key_count)
            if record.python_states:
                set_python_generator_states(record.python_states)
            if record.stored is not None:
                self._replay_stores(skip, record.stored)
        elif self.is_last:
            output = self._run_module(skip, inputs, lambda: skip.run(*arguments, **keywords))
        else:
            versions = {id(tensor): (key, version_of(tensor)) for key, tensor in inputs.items()}
            inner: list[_CallRecord] = []
            with self._among_inner(inner) if skip.has_inner else contextlib.nullcontext():
                output = self._run_module(skip, inputs, lambda: skip.run(*arguments, **keywords))
            count = len(self._sent)
            self._records[position] = record._replace(
                outline=self._describe(place, output, versions),
                key_count=_C.random_key_count(),
                python_states=python_generator_states() if self._draws_in_python else None,
                stored=self._describe_stores(skip, place) if skip.stores else None,
                inner=tuple(inner),
            )
            if len(self._sent) > count:
                self._expect_no_backward_hooks(skip)
        if not skip.is_inner:
            self._seed.reseed(self._position)
        return output

    @contextlib.contextmanager
    def _among_inner(self, records: list[_CallRecord]) -> Iterator[None]:
        """Has `call` take the inner modules of one stage module, with records of their own."""
        outer = self._records, self._position
        self._records, self._position, self._is_among_inner = records, 0, True
        try:
            yield
        finally:
            (self._records, self._position), self._is_among_inner = outer, False

    def _expect_no_backward_hooks(self, skip: StageSkip) -> None:
        if self._needs_graph and has_backward_hooks(skip.module):
            raise RuntimeError(
                f"{skip.path} is next to a cut, where its backward hooks would miss a gradient. "
                "Use register_hook on a tensor, or cut the model elsewhere."
            )

    def _record_at(self, position: int, skip: StageSkip, inputs: _Inputs) -> _CallRecord:
        if position == len(self._records):
            self._records.append(_CallRecord(skip.path, {}))
        record = self._records[position]
        if record.path != skip.path or (record.outline is None and skip.stage < self._stage):
            raise RuntimeError(
                f"{skip.path} belongs to stage {skip.stage}, but is called out of turn in stage "
                f"{self._stage}. {OTHER_PATH}"
            )
        for key, name in record.inputs.items():
            tensor = inputs[key]
            lacks_data = _C.is_shape_only(tensor) or version_of(tensor) > 0
            if name in self._received and lacks_data and self._placed.get(name) is not tensor:
                if skip.stage == self._stage:
                    self._expect_no_backward_hooks(skip)
                self._fill(tensor, name)
        if position == self._first_own_position and not skip.is_inner:
            # The earlier stages have run the same code, and so have registered the same hooks.
            for tensor in self._placed.values():
                clear_gradient_hooks(tensor)
        return record

    def _fill(self, tensor: torch.Tensor, name: Port) -> None:
        """Gives a tensor the data that was sent for it, in place, since the model holds it."""
        data = self._placed[name].clone() if name in self._placed else self._received[name]
        swap_contents(tensor, data)
        self._placed[name] = tensor

    def _catch(self, name: Port, tensor: torch.Tensor) -> None:
        # The model may yet write to it.
        self._sent[name] = tensor if self._has_ended else tensor.clone()
        self._caught[id(tensor), version_of(tensor)] = name, tensor

    def _catch_inputs(self, place: tuple[str, int], inputs: _Inputs, record: _CallRecord) -> None:
        for key, tensor in inputs.items():
            # What the next module gets from parameters is sent even if the example did not show it.
            is_next = self._has_ended and (tensor.requires_grad or _C.is_distributed(tensor))
            is_wanted = (*place, key) in self._ports or (is_next and type(tensor) is torch.Tensor)
            if not is_wanted or _C.is_shape_only(tensor):
                continue
            identity = id(tensor), version_of(tensor)
            if identity not in self._caught:
                self._catch((*place, key), tensor)
            record.inputs[key] = self._caught[identity][0]

    def _catch_output(self, name: Port, tensor: torch.Tensor) -> None:
        # A loss function may read what a module has stored, and the graph does not show that.
        is_wanted = name in self._ports or (
            isinstance(name[2], str)
            and tensor.numel() <= _MOST_STORED_ELEMENTS
            and not self.is_last
        )
        if is_wanted and name not in self._sent and not _C.is_shape_only(tensor):
            self._catch(name, tensor)

    def _run_module(self, skip: StageSkip, inputs: _Inputs, run: Callable[[], Any]) -> Any:
        if any(map(_C.is_shape_only, inputs.values())):
            raise RuntimeError(
                f"{skip.path} is given a tensor that stayed in an earlier stage. {OTHER_PATH}"
            )
        # A reentrant checkpoint runs it inside an autograd.Function, and again outside this pass.
        if self._needs_graph and is_in_function_forward():
            raise RuntimeError(
                "reentrant checkpointing cannot run in a pipeline; pass use_reentrant=False, or "
                "use parallelize's recompute"
            )
        self._is_in_module = not skip.has_inner
        try:
            return run()
        finally:
            self._is_in_module = False

    def _describe(
        self, place: tuple[str, int], output: Any, versions: Mapping[int, tuple[InputKey, int]]
    ) -> Any:
        positions: dict[int, int] = {}
        by_base: dict[int, list[Port]] = {}
        for position, tensor in enumerate(tensors_in(output)):
            if positions.setdefault(id(tensor), position) == position:
                by_base.setdefault(id(base_of(tensor)), []).append((*place, position))
        self._aliased += [name for names in by_base.values() if len(names) > 1 for name in names]

        def describe(tensor: torch.Tensor) -> Any:
            key, version = versions.get(id(tensor), (None, None))
            if version == version_of(tensor):
                return None, key, None
            name = (*place, positions.setdefault(id(tensor), -1 - len(positions)))
            self._catch_output(name, tensor)
            return name, key, (tuple(tensor.shape), tensor.stride(), tensor.dtype)

        # Most modules return one tensor, and pickling would take longer than the rest.
        return (
            describe(output) if isinstance(output, torch.Tensor) else outline_of(output, describe)
        )

    def _describe_stores(self, skip: StageSkip, place: tuple[str, int]) -> bytes:
        numbers = itertools.count()

        def describe(tensor: torch.Tensor) -> Any:
            name = (*place, f"stored {next(numbers)}")
            # A gathered weight has lost its memory by now.
            if not isinstance(base_of(tensor), nn.Parameter):
                self._catch_output(name, tensor)
            return name, None, (tuple(tensor.shape), tensor.stride(), tensor.dtype)

        return outline_of([vars(module).get(name) for module, name in skip.stores], describe)

    def _replay_stores(self, skip: StageSkip, outline: bytes) -> None:
        for (module, name), value in zip(skip.stores, self._replay(outline, {}), strict=True):
            # For this pass alone, since the rank may have the module's stage too.
            override(vars(module), name, value, self._undoing)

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
                    # The module wrote to its argument, and returned it.
                    self._fill(inputs[key], name)
                self._catch_output(name, self._placed[name])
            return self._placed[name]

        return from_outline(outline, make) if isinstance(outline, bytes) else make(outline)
