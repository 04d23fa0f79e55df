"""Asking the core's planner, and turning its answer into a Plan. Nothing here communicates."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import nn

from shardwright import _C
from shardwright._hf.capture import capture
from shardwright._hf.experts import find_experts
from shardwright._model.batch import Batch
from shardwright._model.blocks import find_sites, with_stray_uses
from shardwright._model.boundaries import Boundary
from shardwright._model.float8_layers import float8_layers
from shardwright._model.info import CapturedModel, ModelInfo
from shardwright._model.loss_facts import LossFacts
from shardwright._model.row_facts import OwnLoss
from shardwright._plan import modes
from shardwright._plan.context_and_experts import ContextAndExperts
from shardwright._plan.explanation import Explanation
from shardwright._plan.forecast import Forecast, in_bytes
from shardwright._plan.limits import Limits
from shardwright._plan.loss_cases import may_take_two_passes
from shardwright._plan.modes import Degrees
from shardwright._plan.pins import Annotated, pins_for
from shardwright._plan.plan import Plan, describe_poor_splits
from shardwright._plan.plan_fields import OFFLOADS, Stages, tp_grid
from shardwright._plan.requests import RequestMaker
from shardwright._plan.stages import Split, describe_split, is_within
from shardwright._plan.task import Task, with_facts
from shardwright._tensor.layout import from_shaped

# After a plan has run out of memory, the next one's tensors take this share of its own. If none
# does, the leanest is taken, provided that it is below the second share.
_NEXT_PLANS_SHARE, _LEAST_GAIN = 0.8, 0.98
# Servers have at least about twice their devices' memory, so both together hold this multiple.
_MOST_WITH_HOST = 3


@dataclass(frozen=True)
class Planned:
    """What rank 0 has decided and learned, which it tells every rank."""

    plan: Plan
    info: ModelInfo
    explanation: Explanation | None = None
    split: Split | None = None


class _Found(NamedTuple):
    request: _C.JobRequest
    answer: _C.Answer
    offload: tuple[str, ...] = ()
    without_offload: Forecast | None = None


def _why_it_offloads(offload: Sequence[str], plain: Forecast) -> str:
    parts = {"parameters": ("weights", "gradients", "optimizer"), "activations": ("activations",)}
    moved = sum(plain.peak_memory[part] for kind in offload for part in parts[kind])
    return (
        f"It offloads {' and '.join(offload)}, since a rank would otherwise need "
        f"{in_bytes(plain.peak_bytes)}. Its host must hold {in_bytes(moved)} or more for it."
    )


def capture_for(model: nn.Module, example: Batch, task: Task) -> CapturedModel:
    """Captures the model as the task will have it compute."""
    precision = task.options.mp_policy
    dtype = precision.param_dtype if precision else None
    splits_tokens, loss_fn = modes.names(task.parallel, "cp"), task.options.loss_fn
    captured = capture(
        model, example, task.device_type, dtype, splits_tokens, False, task.only_estimates, loss_fn
    )
    info, is_given = captured.info, task.accumulates or task.options.mixes_samples is False
    if loss_fn is None and info.rows.own_loss is OwnLoss.OTHER and is_given and find_experts(model):
        # A step then takes the auxiliary loss for one of each micro-batch.
        mixing = info.mixes_samples or "the auxiliary loss"
        return replace(captured, info=replace(info, mixes_samples=mixing, loss=LossFacts()))
    return captured


class Planning:
    """Captures a model once, and then answers any number of searches for it."""

    def __init__(self, model: nn.Module, batch: Batch, task: Task) -> None:
        self.model, self.task, self.options = model, task, task.options
        stored, options, settings = task.stored, task.options, task.settings
        self.captured = capture_for(model, batch, task)
        self.info = self.captured.info
        if options.float8:
            weights = {layer.weight for layer in float8_layers(model)}
            for value, parameter in enumerate(model.parameters()):
                if parameter in weights:
                    self.captured.graph.mark_float8(value)
        self._started = time.perf_counter()
        self.extra_degrees = ContextAndExperts(model, self.captured)
        self.annotated = Annotated(model, self.captured.uses)
        self.annotated.check_shapes(self.captured)
        if settings["sharding_propagation"] and not self.annotated and not stored:
            raise ValueError(
                "sharding_propagation needs at least one sw.shard annotation to spread"
            )
        self.searches = task.always_searches or (
            not stored
            and (
                modes.asks_for_search(task.parallel, options.memory_limit)
                or bool(self.annotated)
                or settings.is_set("auto_parallel_search_mode")
            )
        )
        self._requests = RequestMaker(model, self.captured, task, self.searches)
        self.why_whole = self._requests.why_whole
        self._models: dict[tuple[int, ...], _C.PlannedModel] = {}

    def _open_degrees(self) -> tuple[int, int]:
        if not self.searches:
            return 1, 1
        return self.extra_degrees.most_cp, self.extra_degrees.most_ep

    def candidates(self, parallel: str, rank_count: int) -> list[Degrees]:
        task = self.task
        if task.stored and parallel == task.parallel:
            return [task.stored.degrees]
        found = modes.degrees_for(
            parallel, task.settings, rank_count, self.options, self.model, *self._open_degrees()
        )
        self.extra_degrees.expect_usable(found)
        # Stages run micro-batches, and give a call no graph and no cache.
        if self.why_whole or task.is_example_guessed:
            found = [degrees for degrees in found if degrees["pp"] == 1] or found
        # Neither helps with one new token: stages keep no cache, and cp repeats the work.
        if self.options.generation_bytes:
            found = [degrees for degrees in found if degrees["pp"] == 1] or found
            found = [degrees for degrees in found if degrees["cp"] == 1] or found
        return self.annotated.allowed(found, task.is_semi_automatic)

    def _model_for(self, candidates: Sequence[Degrees]) -> _C.PlannedModel:
        stored, annotated = self.task.stored, self.annotated
        widths = (
            tuple(sorted({degrees["tp"] for degrees in candidates})) if stored or annotated else ()
        )
        if widths not in self._models:
            pins = {
                tp: pins_for(self.captured, tp, stored.layouts, stored.activations)
                if stored
                else pins_for(self.captured, tp, annotated.layouts(tp), annotated.boundaries(tp))
                for tp in widths
            }
            calls = [call.to_handle() for call in self.captured.calls]
            software = self._requests.cluster().software
            self._models[widths] = _C.PlannedModel(self.captured.graph, calls, pins, software)
        return self._models[widths]

    def request(self, offload: tuple[str, ...] = (), limit: float | None = None) -> _C.JobRequest:
        """Returns the request for the core's search, still without its degrees."""
        task = replace(self.task, options=self.options.offloading(offload))
        request = replace(self._requests, task=task).request()
        request.memory_limit = limit or request.memory_limit
        return request

    def search(self, request: _C.JobRequest, candidates: Sequence[Degrees]) -> _C.Answer:
        request.set_degrees(list(map(dict, candidates)))
        answer = self._model_for(candidates).search(request)
        # Gathering the weights for each token is slow, and so is the last resort.
        if request.keeps_weights_gathered and answer.summaries()[0]["excess_bytes"] > 0:
            request.keeps_weights_gathered = False
            return self.search(request, candidates)
        return answer

    def _best(self, answer: _C.Answer) -> Forecast:
        return Forecast(**answer.summaries()[0])

    def _offloads_to_try(self) -> list[tuple[str, ...]]:
        """Offload is slow, and so is left for when nothing else fits."""
        if not (self.searches and self.task.cluster.is_accelerator) or self.task.stored:
            return []
        kinds = [("activations",), ("parameters",), OFFLOADS]
        return [own for own in kinds if self.options.offloading(own) != self.options]

    def _leanest(self, request: _C.JobRequest) -> Forecast | None:
        return self._limits(request).leanest(self.task.rank_count)

    def _fitting(self, limit: float | None) -> _Found:
        """Returns the best answer within a limit. Quick searches tell which full ones may fit."""
        task, offloads, request = self.task, self._offloads_to_try(), self.request(limit=limit)
        candidates = self.candidates(task.parallel, task.rank_count)
        plain, answer = self._leanest(request) if offloads else None, None
        if plain is None or plain.excess_bytes == 0:
            plain = self._best(answer := self.search(request, candidates))
        # The hosts' memory is not known, so a job that needs far more is not sent there.
        is_modest = plain.peak_bytes <= _MOST_WITH_HOST * task.cluster.device["memory_bytes"]
        for offload in offloads if plain.excess_bytes > 0 and is_modest else ():
            offloading = self.request(offload, limit)
            if (lean := self._leanest(offloading)) and lean.excess_bytes > 0:
                continue
            if self._best(own := self.search(offloading, candidates)).excess_bytes == 0:
                return _Found(offloading, own, offload, plain)
        return _Found(request, answer or self.search(request, candidates))

    def _answer(self) -> _Found:
        """Searches, and passes over the plans that earlier attempts have found too large."""
        found = self._fitting(None)
        reserved = self.task.cluster.software["reserved_bytes"]
        for _ in range(self.options.failed_plan_count):
            failed = self._best(found.answer)
            size = failed.peak_bytes - reserved
            found = self._fitting(reserved + _NEXT_PLANS_SHARE * size)
            if (lean := self._best(found.answer)).excess_bytes == 0:
                continue
            if lean.peak_bytes - reserved > _LEAST_GAIN * size:
                raise ValueError(
                    f"{failed.parallel} has run out of memory, and no plan needs clearly less than "
                    f"its {in_bytes(failed.peak_bytes)}. Use more ranks, or shorter rows"
                )
            found.request.memory_limit = lean.peak_bytes
        return found._replace(offload=self.task.stored.offload) if self.task.stored else found

    def _limits(self, request: _C.JobRequest) -> Limits:
        freed = _C.JobRequest(request)
        freed.zero_stage, freed.keeps_weights_gathered = 3, False
        freed.context_method, freed.is_context_open = "", False
        freed.may_recompute = not self.info.updates_buffers
        freed.cuts, freed.stage_modules = None, set()
        freed.own_schedule, freed.schedules = None, ["1f1b"]
        freed.set_order(Plan.order)
        if freed.splitter in (_C.Splitter.dynamic_programming, _C.Splitter.recursive_programming):
            freed.splitter = _C.Splitter.megatron
            freed.sequence_parallel = self.options.sequence_parallel is not False

        def allowed(count: int, stretch: int) -> list[Degrees]:
            most_cp, most_ep = self._open_degrees()
            found = [
                degrees
                for degrees in _C.degrees_matching(
                    "auto,dp=1", count, most_cp * stretch if most_cp > 1 else 1, most_ep
                )
                if degrees["pp"] == 1 or not (self.why_whole or self.options.generation_bytes)
            ]
            with suppress(ValueError):
                return self.annotated.allowed(found, False)
            return []

        return Limits(freed, allowed, self.search, min(self.task.cluster.network[0].ranks, 8))

    def limits(self) -> Limits:
        """Returns what finds the job's limits, with the precision and offloads that were given."""
        return self._limits(self.request())

    def _what_would_fit(self, request: _C.JobRequest) -> str:
        limits, count = self._limits(request), self.task.rank_count
        fewest = None if self.task.stored else limits.fewest_ranks(count)
        if fewest and (found := limits.leanest(fewest)):
            where = "with nothing fixed" if fewest == count else f"on {fewest:,} ranks"
            return f"It fits {where}, as {found.parallel} in micro-batches of {found.micro_batch}."
        reserved = self.task.cluster.software["reserved_bytes"]
        if reserved >= request.memory_limit:
            return f"The process alone takes {in_bytes(reserved)}."
        precision = "" if self.options.mp_policy else "bf16, "
        return f"More ranks would not do; try {precision}loss_chunk, offload or shorter samples."

    def _with_offload(self, limit: float) -> str:
        lean = self._leanest(self.request(OFFLOADS, limit)) if self._offloads_to_try() else None
        if lean is None or lean.excess_bytes > 0:
            return ""
        return (
            " With its parameters and activations offloaded it can also fit as it is, if the hosts "
            "have room for that excess."
        )

    def _advice(self, found: _Found, best: Forecast) -> str:
        request = found.request
        if best.excess_bytes == 0:
            plain = found.without_offload
            return _why_it_offloads(found.offload, plain) if plain else ""
        accumulation = (
            f" A replica's share is not cut, since {self.why_whole}. micro_batch= would cut it, "
            "but means gradient accumulation, whose result is not the whole batch's."
        )
        return (
            f"Nothing fits in {in_bytes(request.memory_limit)}: even under {best.parallel}, "
            f"a rank needs about "
            f"{math.ceil(best.peak_bytes)} bytes ({in_bytes(best.peak_bytes)}), "
            f"{in_bytes(best.excess_bytes)} too many. "
            f"{self._what_would_fit(request)}{self._with_offload(request.memory_limit)}"
            f"{accumulation * request.keeps_share_whole}"
        )

    def _chosen_micro_batch(self, best: Forecast) -> int | None:
        """Returns the size to fix in the plan, or None if each batch may be cut as suits it."""
        if not self.searches or self.task.stored or self.task.accumulates or self.why_whole:
            return None
        # Left to itself, a pipeline would cut the share, and so take two passes.
        spares_pass = best.degrees["pp"] > 1 and may_take_two_passes(self.info.loss)
        matters = best.micro_batch_count > 1 or self.options.memory_limit is not None
        return best.micro_batch if matters or spares_pass else None

    def _plan_from(
        self, answer: _C.Answer, best: Forecast, stages: Sequence[_C.ModelStage], asked: set[str]
    ) -> Plan:
        grid, calls, names = (
            tp_grid(best.degrees["tp"]),
            self.captured.calls,
            self.captured.parameter_names,
        )
        found = [
            Boundary(
                calls[edge.call].path, edge.is_output, edge.index, from_shaped(edge.layout, grid)
            )
            for edge in answer.constraints()
            if edge.call >= 0
        ]
        stored = self.task.stored
        # The user's own suit any shape, and include plain tensors.
        own = stored.activations if stored else self.annotated.boundaries(best.degrees["tp"])
        boundaries = {boundary[:3]: boundary for boundary in (*found, *own)}
        stage_modules = (
            [path for stage in stages for path in stage.modules] if len(stages) > 1 else []
        )
        # A module that is cut is recomputed one stage module at a time.
        recomputed = {
            path
            for path in asked
            if not any(inner.startswith(f"{path}.") for inner in stage_modules)
        }
        recomputed |= {path for path in stage_modules if is_within(path, asked - recomputed)}
        recomputed |= {path for stage in stages for path in stage.recomputed}
        schedule = self.task.schedule
        derives_split = (
            best.degrees["tp"] > 1 and self._requests.splitter() != _C.Splitter.annotations
        )
        return Plan(
            best.degrees,
            {name: tuple(parameter.shape) for name, parameter in self.model.named_parameters()},
            stored.layouts
            if stored
            else {
                name: from_shaped(layout, grid)
                for name, layout in zip(names, answer.layouts(), strict=True)
            },
            zero_stage=best.zero_stage,
            stages=Stages(
                best.schedule if schedule == "auto" else schedule,
                tuple(tuple(dict.fromkeys(stage.modules)) for stage in stages),
            )
            if stage_modules
            else None,
            order=tuple(best.order),
            recomputed=tuple(path for path, _ in self.model.named_modules() if path in recomputed),
            recomputes_selectively=best.is_selective and bool(recomputed),
            activations=tuple(boundaries.values()) if best.degrees["tp"] > 1 else (),
            operators=tuple(answer.operators()),
            head_ways=best.head_ways,
            experts=stored.experts
            if stored
            else self.extra_degrees.experts * (best.degrees["ep"] > 1),
            kernel_functions=self.info.kernel_functions,
            kernel_modules=self.info.kernel_modules,
            poor_splits=describe_poor_splits(answer.poor_splits()) if derives_split else (),
        )

    def run(self) -> tuple[Planned, _C.Answer]:
        request, answer, offload, _ = found = self._answer()
        task = replace(self.task, options=self.options.offloading(offload))
        captured = self.captured
        forecasts = [Forecast(**summary) for summary in answer.summaries()]
        if forecasts[0].peak_bytes <= request.memory_limit:
            # The limit has been lifted to the leanest plan.
            forecasts[0] = replace(forecasts[0], excess_bytes=0)
        best, stages, split = forecasts[0], answer.stages(), None
        plan = self._plan_from(answer, best, stages, request.recomputed)
        plan = with_facts(plan, self.info, task)
        micro_batch = plan.micro_batch or self._chosen_micro_batch(best)
        plan = replace(plan, micro_batch=micro_batch, offload=offload)
        if (
            task.stored
            and task.stored.stages
            and plan.stages
            and plan.stages.modules != task.stored.stages.modules
        ):
            raise ValueError(
                "the plan is for another model: this one calls its modules in another order"
            )
        is_sharded = task.options.is_sharded(best.degrees)
        if plan.stages:
            limit = self.options.memory_limit or math.inf
            split, sites = describe_split(
                self.model, plan, captured, stages, best, is_sharded, limit
            )
        elif task.stored and task.stored.gathered_by:
            sites = {path: list(names) for path, names in task.stored.gathered_by.items()}
        else:
            uses = dict(
                zip(captured.parameter_names, captured.graph.uses_of_parameters(), strict=True)
            )
            sites = (
                with_stray_uses(find_sites(self.model), captured.ranges, uses) if is_sharded else {}
            )
        plan = replace(plan, gathered_by=sites) if is_sharded else replace(plan, zero_stage=3)
        seconds = time.perf_counter() - self._started
        explanation = Explanation(
            plan,
            forecasts,
            task.cluster,
            request.row_count,
            request.memory_limit,
            answer.candidate_count,
            self._advice(found, best),
            seconds,
            self.options.generation_bytes,
        )
        return Planned(plan, self.info, explanation, split), answer
