"""What parallelize decided, as a value that can be read, stored and used again."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

import torch
from torch import nn

from shardwright import _C
from shardwright._job.file_limits import read_limited
from shardwright._job.paths import local_path
from shardwright._model.boundaries import AXES
from shardwright._model.loss_facts import LossFacts
from shardwright._plan.loss_cases import describe_loss, why_share_stays_whole
from shardwright._plan.plan_fields import (
    DEGREES,
    ORDER,
    PlanFields,
    check_plan,
    shard_count,
    tp_grid,
)
from shardwright._plan.plan_file import decode_plan, encode_plan
from shardwright._tensor.layout import to_shaped


def describe_context(cp: int, head_ways: int) -> str:
    if head_ways in (1, cp):
        return "ring" if head_ways == 1 else "Ulysses"
    return f"Ulysses {head_ways} x ring {cp // head_ways}"


def describe_poor_splits(found: Sequence[tuple[str, str]]) -> tuple[str, ...]:
    """Returns a sentence for each module and reason, with repeated blocks once."""
    lines = (f"Under tp, {path or 'the model'} splits badly: it {why}." for path, why in found)
    return tuple(dict.fromkeys(re.sub(r"\.\d+\b", ".*", line) for line in lines))


def unusual_order(order: Sequence[str], degrees: Mapping[str, int]) -> list[str]:
    """Returns the degrees above 1, outermost first, or nothing if they lie as usual."""
    names = [degree for name in order for degree in (("fsdp", "cp") if name == "fsdp" else (name,))]
    used = [name for name in names if degrees[name] > 1]
    return [] if used == sorted(used, key=DEGREES.index) else used


@dataclass(frozen=True)
class Plan(PlanFields):
    """What `parallelize` has decided: the degrees of parallelism, and each parameter's layout.

    Get one from `plan_of` or `Plan.load`, print it to read it, and pass it to `parallelize` to use
    it again. Only the attributes and methods below are public.

    Attributes:
        parallel: The degrees in the form that `parallelize` takes, such as "dp=2,tp=2".
        degrees: The same, as a dict from names such as "tp" to numbers.
        layouts: By the name of each parameter, the `Layout` that its module computes with.
        micro_batch: The number of rows that a replica runs at a time, or None for its whole share.

    Example:
        plan = sw.plan_of(sw.parallelize(model, batch, "dp=2,tp=2"))
        assert sw.Plan.from_json(plan.to_json()).degrees["tp"] == 2
    """

    # `loss` says how the loss that was seen last depends on the batch's rows. `accumulates` says
    # that the user has asked for micro-batches, which then stand even where they change the result.
    # `poor_splits` names the modules that split badly over tp, and says why. These three and
    # `updates_buffers` are only printed, and neither compared nor stored.
    loss: LossFacts = field(default_factory=LossFacts, compare=False)
    updates_buffers: bool = field(default=False, compare=False)
    accumulates: bool = field(default=False, compare=False)
    poor_splits: tuple[str, ...] = field(default=(), compare=False)

    def to_json(self) -> str:
        """Returns the plan as JSON that a person can read."""
        return encode_plan(self)

    @staticmethod
    def from_json(text: str | bytes) -> Plan:
        """Makes a plan from JSON.

        Args:
            text: What `to_json` has returned.
        """
        return Plan(**vars(decode_plan(text)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the plan as JSON.

        Args:
            path: The file to write.
        """
        local_path(path).write_text(self.to_json(), encoding="utf-8")

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Plan:
        """Reads a plan.

        Args:
            path: A file from `Plan.save` or `shardwright plan --save`, or a run's plan.json.
        """
        text = read_limited(local_path(path), "a plan")
        try:
            return Plan.from_json(text)
        except ValueError as error:
            raise ValueError(f"{path} is {error}") from error

    def __str__(self) -> str:
        total = sum(map(math.prod, self.shapes.values()))
        degrees, shards = self.degrees, shard_count(self) if self.gathered_by else 1
        count = self.rank_count // degrees["pp"]
        grid = _C.Grid([count // degrees["tp"], degrees["tp"]], range(count), AXES)
        ways = shards if self.zero_stage == 3 else 1
        kept = sum(
            layout.largest_local_count
            / ways
            * math.gcd(ways, degrees["ep"] if name in self.experts else 1)
            for name, layout in layouts_on(self, grid).items()
        )
        lines = [
            f"Plan {self.parallel}: a rank holds {'about' if shards > 1 else 'at most'} "
            f"{math.ceil(kept):,} of {total:,} parameters."
        ]
        if self.stages:
            lines = [
                f"Plan {self.parallel} for {total:,} parameters.",
                *self.stages.describe(self.recomputed),
            ]
        lines += [*self._notes(), *self.poor_splits, *micro_batch_notes(self), _loss_note(self)]
        rows = layout_rows(self) if self.degrees["tp"] > 1 else []
        width = max((len(name) for name, _ in rows), default=0)
        return "\n".join(lines + [f"  {name:<{width}}  {layout}" for name, layout in rows])

    def _notes(self) -> list[str]:
        degrees, units = self.degrees, sum(map(bool, self.gathered_by.values()))
        used = unusual_order(self.order, degrees)
        counts = sorted({self.shapes[name][0] for name in self.experts})
        kind = "selectively" if self.recomputes_selectively else "in full"
        kernels = dict.fromkeys(
            re.sub(r"\.\d+\b", ".*", name)
            for name in (*self.kernel_functions, *self.kernel_modules)
        )
        notes = [
            (used, f"Ranks are ordered {', '.join(used)}."),
            (
                degrees["cp"] > 1,
                f"Each row's tokens are split over {degrees['cp']} ranks, which attend by "
                f"{describe_context(degrees['cp'], self.head_ways)}.",
            ),
            (
                counts,
                f"Each layer's {' or '.join(map(str, counts))} experts are dealt out over "
                f"{degrees['ep']} ranks.",
            ),
            (kernels, f"The model's own kernels run on whole tensors: {', '.join(kernels)}."),
            (
                self.offload,
                f"Nothing else fits, so {' and '.join(self.offload)} wait in the host's memory.",
            ),
            (self.recomputed, f"It recomputes {len(self.recomputed)} of its modules {kind}."),
            (
                shard_count(self) > 1 and self.gathered_by,
                f"ZeRO stage {self.zero_stage}; {units} modules gather their parameters.",
            ),
            (
                self.mixes_samples and degrees["dp"] * degrees["fsdp"] > 1,
                f"Replicas run as one program: {self.mixes_samples} may mix samples.",
            ),
        ]
        return [text for applies, text in notes if applies]


def micro_batch_notes(plan: Plan) -> list[str]:
    """Says how a step cuts its batch, and whether that changes the result."""
    reason = why_share_stays_whole(plan.mixes_samples, plan.updates_buffers, plan.loss)
    if reason and not plan.accumulates:
        return [f"Each replica's share runs as one micro-batch, since {reason}."]
    notes = [
        (
            plan.micro_batch,
            f"Micro-batches have {plan.micro_batch} row{'s' * (plan.micro_batch != 1)}.",
        ),
        (reason, f"The result is that of accumulating the given micro-batches, since {reason}."),
    ]
    return [text for applies, text in notes if applies]


def _loss_note(plan: Plan) -> str:
    reason = why_share_stays_whole(plan.mixes_samples, plan.updates_buffers, plan.loss)
    is_cut = plan.accumulates or (not reason and bool(plan.stages or plan.micro_batch))
    return describe_loss(plan.loss, is_cut, plan.degrees["dp"] * plan.degrees["fsdp"] > 1)


def layout_rows(plan: Plan) -> list[tuple[str, str]]:
    """Returns each parameter and moved activation with its layout, and repeated blocks once."""
    grid = tp_grid(plan.degrees["tp"])
    entries = [
        (name, to_shaped(plan.layouts[name], grid, shape).describe(grid))
        for name, shape in plan.shapes.items()
    ]
    entries += [
        (f"{path}.<{'result' if is_output else 'argument'} {position}>", repr(layout))
        for path, is_output, position, layout in plan.activations
    ]
    names: dict[tuple[str, str], list[str]] = {}
    for name, layout in entries:
        names.setdefault((re.sub(r"\.\d+\.", ".*.", name), layout), []).append(name)
    return [(found[0] if len(found) == 1 else key[0], key[1]) for key, found in names.items()]


def ranks_of(plan: Plan) -> torch.Tensor:
    """Returns the job's ranks, indexed by place in the pipeline, by replica and by place on tp."""
    sizes = {**plan.degrees, "fsdp": shard_count(plan)}
    ranks = torch.arange(plan.rank_count, device="cpu").view([sizes[name] for name in plan.order])
    return ranks.permute([plan.order.index(name) for name in ORDER]).reshape(
        sizes["pp"], -1, sizes["tp"]
    )


def ranks_by_degree(plan: Plan) -> dict[str, torch.Tensor]:
    """Returns for each degree but ep a table of all ranks, whose rows are its groups."""
    names = DEGREES[:-1]
    grid = ranks_of(plan).reshape([plan.degrees[name] for name in names])
    return {
        name: grid.movedim(axis, -1).reshape(-1, plan.degrees[name])
        for axis, name in enumerate(names)
    }


def layouts_on(plan: Plan, grid: _C.Grid) -> dict[str, _C.ShapedLayout]:
    layouts = {
        name: to_shaped(plan.layouts[name], grid, shape) for name, shape in plan.shapes.items()
    }
    degrees = dict(plan.degrees)
    return layouts | {name: _C.deal_out_experts(layouts[name], degrees) for name in plan.experts}


def check_plan_fits(plan: Plan, model: nn.Module, rank_count: int) -> None:
    if plan.rank_count != rank_count:
        raise ValueError(
            f"the plan {plan.parallel} needs {plan.rank_count} ranks; the job has {rank_count}"
        )
    check_plan(plan)
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    for name in [*shapes, *plan.shapes]:
        if shapes.get(name) != plan.shapes.get(name):
            raise ValueError(
                f"the plan is for another model: {name} is {plan.shapes.get(name, 'absent')} in "
                f"the plan and {shapes.get(name, 'absent')} in the model"
            )
    modules = dict(model.named_modules())
    paths = [
        *plan.gathered_by,
        *plan.recomputed,
        *(boundary.module for boundary in plan.activations),
    ]
    paths += plan.kernel_modules
    paths += chain(*plan.stages.modules) if plan.stages else ()
    if unknown := [path for path in paths if path not in modules]:
        raise ValueError(f"the plan is for another model: this one has no module {unknown[0]}")
