"""Asking the core's planner, and turning its answer into a Plan. Nothing here communicates."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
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
from shardwright._plan.recomputation import asked_to_recompute
from shardwright._plan.schedules import PipelineSchedule
from shardwright._plan.stages import Split, describe_split, is_within
from shardwright._plan.task import Task, with_facts
from shardwright._tensor.layout import from_shaped

# After a plan has run out of memory, the next one's tensors take this share of its own. If none
# does, the leanest is taken, provided that it is below the second share.
_NEXT_PLANS_SHARE, _LEAST_GAIN = 0.8, 0.98
# Servers have at least about this many times their devices' memory.
_MOST_OFFLOADED = 2


@dataclass(frozen=True)
class Planned:
    """What rank 0 has decided and learned, which it tells every rank."""

    plan: Plan
    info: ModelInfo
    explanation: Explanation | None = None
    split: Split | None = None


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
        # Its results then depend on how often it runs, and on what, so the search must not choose.
        self.why_whole = task.why_share_stays_whole(self.info)
        self.is_semi_automatic = settings["parallel_mode"] == "semi_auto_parallel"
        if settings["sharding_propagation"] and not self.annotated and not stored:
            raise ValueError(
                "sharding_propagation needs at least one sw.shard annotation to spread"
            )
        self.searches = task.always_searches or (
            not stored
            and (
                modes.is_automatic(task.parallel)
                or options.memory_limit is not None
                or bool(self.annotated)
                or settings.is_set("auto_parallel_search_mode")
            )
        )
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
        return self.annotated.allowed(found, self.is_semi_automatic)

    def _cluster(self) -> _C.Cluster:
        cluster = self.task.cluster
        if self.options.compile:
            cluster = replace(cluster, software={**cluster.software, "fuses_operators": True})
        return cluster.to_handle(self.task.settings["enable_alltoall"])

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
            software = self._cluster().software
            self._models[widths] = _C.PlannedModel(self.captured.graph, calls, pins, software)
        return self._models[widths]

    def _splitter(self) -> _C.Splitter:
        settings = self.task.settings
        if self.task.stored or self.is_semi_automatic:
            return _C.Splitter.annotations
        if settings["sharding_propagation"]:
            return _C.Splitter.propagation
        return _C.Splitter.__members__[
            settings["auto_parallel_search_mode"] if self.searches else "megatron"
        ]

    def _add_pipeline(self, request: _C.JobRequest) -> None:
        schedule, cuts = self.task.schedule, self.options.cuts
        stages = self.task.stored and self.task.stored.stages
        # A single micro-batch gains nothing from more stages.
        encoder_end = None if self.why_whole or stages or cuts else self.captured.encoder_end
        request.encoder_end = encoder_end
        if isinstance(schedule, PipelineSchedule):
            request.own_schedule = schedule._handle
        elif schedule == "auto":
            # Each of the others needs more memory than one of these, and is no faster.
            names = ["1f1b", "zb-h1", "interleaved", "interleaved-zb", "zb-v"]
            request.schedules = names if self.searches else names[: 4 if encoder_end else 2]
        else:
            request.schedules = ["zb-h1" if schedule == "search" else schedule]
        request.takes_usual_stage_count = not self.searches
        if stages:
            cuts = [own[0] for own in stages.modules[1:]]
            request.stage_modules = {path for own in stages.modules for path in own}
        request.cuts = None if cuts is None else list(cuts)

    def _add_recomputation(self, request: _C.JobRequest) -> None:
        options, stored = self.options, self.task.stored
        asked, is_selective = asked_to_recompute(self.model, options.recompute, stored)
        request.recomputed = set(asked)
        request.is_selective = is_selective if asked else None
        request.may_recompute = (
            options.recompute != "none"
            and not self.info.updates_buffers
            and (not stored or options.memory_limit is not None)
        )

    def _add_precision(self, request: _C.JobRequest) -> None:
        options = self.options
        weights = list(self.model.parameters())
        frozen = [weight for weight in weights if not weight.requires_grad]
        parameter = next((own for own in weights if own.requires_grad), torch.empty(0))
        elements = sum(weight.numel() for weight in frozen)
        request.frozen_stored_size = sum(weight.nbytes for weight in frozen) / max(elements, 1)
        policy = options.sharding_policy(self.task.settings)
        request.is_always_sharded = options.is_always_sharded
        request.stored_size = parameter.dtype.itemsize if policy.precision.param_dtype else 0
        request.summed_size = policy.reduce_dtype(
            policy.precision.param_dtype or parameter.dtype
        ).itemsize
        request.offloads_parameters = options.offloads_parameters
        request.offloads_activations = options.offload_activations
        request.loss_chunk = options.loss_chunk or 0

    def _add_other_work(self, request: _C.JobRequest) -> None:
        elements = sum(parameter.numel() for parameter in self.model.parameters())
        request.frozen_bytes_per_element = self.options.frozen_bytes / max(elements, 1)
        request.frozen_pass_count = self.options.frozen_pass_count
        request.generation_bytes = self.options.generation_bytes
        request.keeps_weights_gathered = bool(request.generation_bytes) and not request.zero_stage

    def request(self) -> _C.JobRequest:
        """Returns the request for the core's search, still without its degrees."""
        task, options, stored = self.task, self.options, self.task.stored
        request = _C.JobRequest()
        request.cluster = self._cluster()
        request.row_count = task.rows or self.captured.example_rows
        request.memory_limit = options.memory_limit or (
            task.cluster.device["memory_bytes"] if self.searches else math.inf
        )
        request.main_value = self.captured.main_value
        request.splitter = self._splitter()
        request.sequence_parallel = options.sequence_parallel
        request.context_method = options.cp_method or ""
        request.head_ways = stored.head_ways if stored else 0
        request.is_context_open = not (options.cp_method or modes.names(task.parallel, "cp"))
        is_open = self.searches and not stored
        request.zero_stage = options.zero_stage or (
            stored.zero_stage
            if stored
            else 0
            if is_open and not options.frees_gathered_weights
            else 3
        )
        request.micro_batch = task.given_micro_batch(self.info) or 0
        request.takes_usual_micro_batch = not is_open
        request.keeps_share_whole = bool(self.why_whole) and not task.accumulates
        if may_take_two_passes(self.info.loss):
            request.loss_row_bytes = self.info.loss.bytes_per_row
        if not is_open:
            request.set_order(stored.order if stored else Plan.order)
        self._add_pipeline(request)
        self._add_recomputation(request)
        self._add_precision(request)
        self._add_other_work(request)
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
        """Offload is slow, and so is left for when nothing else fits. The host's memory is not
        known, so a job that needs several times its devices' memory is not sent there."""
        if not (self.searches and self.task.cluster.is_accelerator) or self.task.stored:
            return []
        state = sum(
            own.numel() * (16 if own.requires_grad else 2) for own in self.model.parameters()
        )
        room = _MOST_OFFLOADED * self.task.cluster.device["memory_bytes"] * self.task.rank_count
        kinds = [("activations",), ("parameters",), OFFLOADS][: 3 if state <= room else 1]
        return [own for own in kinds if self.options.offloading(own) != self.options]

    def _fitting(self, limit: float | None) -> tuple[_C.JobRequest, _C.Answer, tuple[str, ...]]:
        """Returns the best answer within a limit, and the offloads that it takes."""
        given, task, answers = self.options, self.task, []
        candidates = self.candidates(task.parallel, task.rank_count)
        for offload in [(), *self._offloads_to_try()]:
            self.options = given.offloading(offload)
            request = self.request()
            self.options = given
            request.memory_limit = limit or request.memory_limit
            # A quick search tells whether a full one is worth its time.
            lean = self._limits(request).leanest(task.rank_count) if offload else None
            if lean and lean.excess_bytes > 0:
                continue
            answers.append((request, self.search(request, candidates), offload))
            if self._best(answers[-1][1]).excess_bytes == 0:
                return answers[-1]
        return answers[0]

    def _answer(self) -> tuple[_C.JobRequest, _C.Answer, tuple[str, ...]]:
        """Searches, and passes over the plans that earlier attempts have found too large."""
        request, answer, offload = self._fitting(None)
        reserved = self.task.cluster.software["reserved_bytes"]
        for _ in range(self.options.failed_plan_count):
            failed = self._best(answer)
            size = failed.peak_bytes - reserved
            request, answer, offload = self._fitting(reserved + _NEXT_PLANS_SHARE * size)
            if (lean := self._best(answer)).excess_bytes == 0:
                continue
            if lean.peak_bytes - reserved > _LEAST_GAIN * size:
                raise ValueError(
                    f"{failed.parallel} has run out of memory, and no plan needs clearly less than "
                    f"its {in_bytes(failed.peak_bytes)}. Use more ranks, or shorter rows"
                )
            request.memory_limit = lean.peak_bytes
        self.options = self.options.offloading(offload)
        self.task = replace(self.task, options=self.options)
        return request, answer, self.task.stored.offload if self.task.stored else offload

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
        """Returns what finds the job's limits, with its precision and offloads as they are."""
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

    def _advice(self, request: _C.JobRequest, best: Forecast) -> str:
        if best.excess_bytes == 0:
            return ""
        accumulation = (
            f" A replica's share is not cut, since {self.why_whole}. micro_batch= would cut it, "
            "but means gradient accumulation, whose result is not the whole batch's."
        )
        return (
            f"Nothing fits in {in_bytes(request.memory_limit)}: even under {best.parallel}, "
            f"a rank needs about "
            f"{math.ceil(best.peak_bytes)} bytes ({in_bytes(best.peak_bytes)}), "
            f"{in_bytes(best.excess_bytes)} too many. "
            f"{self._what_would_fit(request)}{accumulation * request.keeps_share_whole}"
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
        derives_split = best.degrees["tp"] > 1 and self._splitter() != _C.Splitter.annotations
        plan = Plan(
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
        plan = with_facts(plan, self.info, self.task)
        return replace(plan, micro_batch=plan.micro_batch or self._chosen_micro_batch(best))

    def run(self) -> tuple[Planned, _C.Answer]:
        request, answer, offload = self._answer()
        task, captured = self.task, self.captured
        forecasts = [Forecast(**summary) for summary in answer.summaries()]
        if forecasts[0].peak_bytes <= request.memory_limit:
            # The limit has been lifted to the leanest plan.
            forecasts[0] = replace(forecasts[0], excess_bytes=0)
        best, stages, split = forecasts[0], answer.stages(), None
        plan = replace(self._plan_from(answer, best, stages, request.recomputed), offload=offload)
        if (
            task.stored
            and task.stored.stages
            and plan.stages
            and plan.stages.modules != task.stored.stages.modules
        ):
            raise ValueError(
                "the plan is for another model: this one calls its modules in another order"
            )
        is_sharded = self.options.is_sharded(best.degrees)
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
            self._advice(request, best),
            seconds,
            self.options.generation_bytes,
        )
        return Planned(plan, self.info, explanation, split), answer
