"""What crosses a pipeline's cuts in each kind of call, worked out when that kind first comes."""

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from torch import nn

from shardwright._hf.capture import capture_parallelized
from shardwright._hf.output_flags import find_configs, output_flags
from shardwright._model.batch import Batch
from shardwright._model.info import ModelInfo
from shardwright._model.row_facts import call_signature
from shardwright._plan.plan_fields import Stages
from shardwright._plan.stages import Crossings, Split, crossings_of

_REMEDY = (
    "Give parallelize an example with the same arguments, or rule pipelines out with "
    "parallel='auto,pp=1'."
)


class KnownCall(NamedTuple):
    crossings: Crossings
    info: ModelInfo


class KnownCalls:
    """Captures each new kind of call. Every rank does so alone, and comes to the same result."""

    def __init__(
        self,
        model: nn.Module,
        stages: Stages,
        split: Split,
        info: ModelInfo,
        example: Batch,
        device_type: str,
    ) -> None:
        self._stages, self._split, self._device_type = stages, split, device_type
        self._configs = find_configs(model)
        self.example, flags = KnownCall(split.crossings, info), self._flags_of(model)
        self._example_flags = output_flags(example) | flags
        # The example was captured in training mode.
        self._known: dict[Hashable, KnownCall] = {(info.signature, True, flags): self.example}

    def _flags_of(self, model: nn.Module) -> frozenset[str]:
        configs = (getattr(model.get_submodule(path), name) for path, name in self._configs)
        return frozenset(flag for config in configs for flag in output_flags(vars(config)))

    def find(self, model: nn.Module, arguments: Batch) -> KnownCall:
        kind = call_signature(arguments), model.training, self._flags_of(model)
        if kind not in self._known:
            self._known[kind] = self._capture(model, arguments)
        return self._known[kind]

    def _capture(self, model: nn.Module, arguments: Batch) -> KnownCall:
        captured = capture_parallelized(model, arguments, self._device_type)
        if captured is None:
            # A stage raises if it lacks a tensor, but would not miss one that only a hook collects.
            if flags := (output_flags(arguments) | self._flags_of(model)) - self._example_flags:
                raise ValueError(
                    f"{min(flags)} needs tensors from earlier stages, and the model could not be "
                    f"run without its weights to see which. {_REMEDY}"
                )
            return self.example
        try:
            crossings = crossings_of(captured, self._stages.modules)
        except ValueError as error:
            raise ValueError(f"in this call, {error}. {_REMEDY}") from None
        self._expect_held(crossings)
        # Data may choose the path, so a later call of this kind may go the example's way.
        pairs = zip(crossings.ports, self.example.crossings.ports, strict=True)
        ports = [own | usual for own, usual in pairs]
        return KnownCall(replace(crossings, ports=ports), captured.info)

    def _expect_held(self, crossings: Crossings) -> None:
        """Refuses a call in which a stage computes with weights that its ranks do not have."""
        held: dict[int, set[str]] = {}
        for place, names in zip(self._split.rank_of_stage, self._split.parameters, strict=True):
            held.setdefault(place, set()).update(names)
        planned = set[str]().union(*held.values())
        for stage, read in enumerate(crossings.parameters_read):
            if missing := (read & planned) - held[self._split.rank_of_stage[stage]]:
                raise ValueError(
                    f"in this call, stage {stage} computes with {min(missing)}, which it does not "
                    f"hold, because it had no need to for the example. {_REMEDY}"
                )
