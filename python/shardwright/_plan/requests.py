"""Stating a task as a request for the core's search."""

import math
from dataclasses import dataclass, replace

import torch
from torch import nn

from shardwright import _C
from shardwright._model.info import CapturedModel
from shardwright._plan import modes
from shardwright._plan.loss_cases import may_take_two_passes
from shardwright._plan.plan import Plan
from shardwright._plan.recomputation import asked_to_recompute
from shardwright._plan.schedules import PipelineSchedule
from shardwright._plan.task import Task


@dataclass(frozen=True)
class RequestMaker:
    model: nn.Module
    captured: CapturedModel
    task: Task
    searches: bool
    """Otherwise what is not given takes its usual value."""

    @property
    def why_whole(self) -> str | None:
        """Says why the search must not cut a replica's share, if that would change the result."""
        return self.task.why_share_stays_whole(self.captured.info)

    def cluster(self) -> _C.Cluster:
        cluster = self.task.cluster
        if self.task.options.compile:
            cluster = replace(cluster, software={**cluster.software, "fuses_operators": True})
        return cluster.to_handle(self.task.settings["enable_alltoall"])

    def splitter(self) -> _C.Splitter:
        settings = self.task.settings
        if self.task.stored or self.task.is_semi_automatic:
            return _C.Splitter.annotations
        if settings["sharding_propagation"]:
            return _C.Splitter.propagation
        return _C.Splitter.__members__[
            settings["auto_parallel_search_mode"] if self.searches else "megatron"
        ]

    def _add_pipeline(self, request: _C.JobRequest) -> None:
        schedule, cuts = self.task.schedule, self.task.options.cuts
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
        options, stored = self.task.options, self.task.stored
        asked, is_selective = asked_to_recompute(self.model, options.recompute, stored)
        request.recomputed = set(asked)
        request.is_selective = is_selective if asked else None
        request.may_recompute = (
            options.recompute != "none"
            and not self.captured.info.updates_buffers
            and (not stored or options.memory_limit is not None)
        )

    def _add_precision(self, request: _C.JobRequest) -> None:
        options = self.task.options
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
        request.frozen_bytes_per_element = self.task.options.frozen_bytes / max(elements, 1)
        request.frozen_pass_count = self.task.options.frozen_pass_count
        request.generation_bytes = self.task.options.generation_bytes
        request.keeps_weights_gathered = bool(request.generation_bytes) and not request.zero_stage

    def request(self) -> _C.JobRequest:
        """Returns the request for the core's search, still without its degrees."""
        task, options, stored = self.task, self.task.options, self.task.stored
        request = _C.JobRequest()
        request.cluster = self.cluster()
        request.row_count = task.rows or self.captured.example_rows
        request.memory_limit = options.memory_limit or (
            task.cluster.device["memory_bytes"] if self.searches else math.inf
        )
        request.main_value = self.captured.main_value
        request.splitter = self.splitter()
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
        request.micro_batch = task.given_micro_batch(self.captured.info) or 0
        request.takes_usual_micro_batch = not is_open
        request.keeps_share_whole = bool(self.why_whole) and not task.accumulates
        if may_take_two_passes(self.captured.info.loss):
            request.loss_row_bytes = self.captured.info.loss.bytes_per_row
        if not is_open:
            request.set_order(stored.order if stored else Plan.order)
        self._add_pipeline(request)
        self._add_recomputation(request)
        self._add_precision(request)
        self._add_other_work(request)
        return request
