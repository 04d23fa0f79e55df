"""`generate` on a parallelized Hugging Face model.

Every rank runs the library's own loop on plain tensors, from the same random state, and so draws
the tokens that one process would. Only the model's calls are split: a replica computes its own
rows and keeps their keys and values, and the ranks gather the scores for the next token.
"""

import functools
import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NoReturn

import torch
from torch import nn

from shardwright import _C
from shardwright._compat.modules import override
from shardwright._hf.generation_call import GenerationCall, encoding_in_each_call
from shardwright._hf.interface import hugging_face_model_behind, hugging_face_models_in
from shardwright._job.agreement import from_first
from shardwright._job.job import current_job
from shardwright._model.distributed_modules import intercepting
from shardwright._model.entries import map_nested_tensors
from shardwright._model.isolation import generator_states, restoring_generators
from shardwright._parallel.fsdp.sites import Site, site_of, sites_below
from shardwright._parallel.state import ParallelState, state_in_step, state_of
from shardwright._plan.clusters import cluster_at_hand
from shardwright._tensor.random import generators_of
from shardwright._tensor.tensor import whole

Precision = Callable[[], AbstractContextManager[Any]]

# The rest of a rank's spare memory is left to the keys and values.
_SHARE_FOR_WEIGHTS = 0.5
# A shard, its gradient and Adam's two moments.
_TENSORS_FOR_EACH_WEIGHT = 4


def _local_bytes(tensor: torch.Tensor) -> int:
    return _C.local_of(tensor.detach(), False, None).nbytes


def _spare_bytes(model: nn.Module, state: ParallelState) -> float:
    if state.explanation:
        return state.explanation._spare_bytes
    device_type = state.job_mesh.device.type
    cluster = cluster_at_hand(device_type, current_job(device_type).ranks_per_host)
    shards = sum(map(_local_bytes, filter(_C.is_distributed, model.parameters())))
    return float(cluster.device["memory_bytes"]) - _TENSORS_FOR_EACH_WEIGHT * shards


def _count_that_fit(sites: Sequence[Site], room: float) -> int:
    """Returns how many of the first sites can stay gathered in so many bytes."""
    for count, site in enumerate(sites):
        # Under the earlier stages of ZeRO they are there anyway.
        units = [unit for unit in site.units if unit.policy.zero_stage == 3]
        room -= sum(_local_bytes(leaf) for unit in units for leaf in unit.leaves.values())
        if units and room < 0:
            return count
    return len(sites)


@contextmanager
def _weights_gathered(model: nn.Module, state: ParallelState) -> Iterator[None]:
    """Gathers as many weights as fit only once, and not again for each token."""
    # A pipeline's program makes its own gathers.
    sites = [] if state.pipeline else [site for site in sites_below(model) if not site.is_held]
    job = state.job_mesh
    with ExitStack() as releasing:
        if sites:
            count = from_first(
                job.communicator,
                job.grid.ranks,
                "the weights for generating",
                lambda: _count_that_fit(sites, _SHARE_FOR_WEIGHTS * _spare_bytes(model, state)),
            )
            # The root's weights are there throughout each call, and an encoder runs outside those.
            for site in sites[: max(count, sites[0] is site_of(model))]:
                site.hold(True)
                releasing.callback(site.hold, False)
        yield


@contextmanager
def _drawing_as_first_rank(job: _C.Mesh) -> Iterator[None]:
    """Gives all ranks the first one's random state. One that was seeded apart gets its own back."""
    own = [bytes(state.numpy()) for _, state in generator_states(job.device)]
    first = from_first(job.communicator, job.grid.ranks, "the random state", lambda: own)
    with nullcontext() if own == first else restoring_generators(job.device, False):
        for generator, state in zip(generators_of(job.device), first, strict=True):
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        yield


def _leave_out_cache(call: GenerationCall) -> None:
    """A pipeline's stages keep no keys and values, and raise if the call insists on them."""
    if "use_cache" not in call.keywords and call.setting("use_cache") is not False:
        warnings.warn(
            "a pipelined model generates without a cache, and so runs the whole row again for each "
            "token. A layout without pp generates much faster.",
            stacklevel=3,
        )
        call.change("use_cache", False)


def _keep_time_on_first_rank(call: GenerationCall, job: _C.Mesh) -> None:
    """By their own clocks, the ranks would reach `max_time` after different tokens."""
    if (seconds := call.setting("max_time")) is None:
        return
    end, voters = time.monotonic() + seconds, (job.communicator, job.grid.ranks, "max_time")
    call.change("max_time", math.inf)
    call.stop_also_when(lambda *_, **__: from_first(*voters, lambda: time.monotonic() > end))


def _refuse_continuous_batching(*_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        "a parallelized model cannot generate with continuous batching or a paged cache, since "
        "each rank would schedule the requests by itself. Call generate with its usual cache."
    )


class _InnerCall:
    """Takes the place of a wrapper's `forward`, so that the wrapper's hooks run around `call`."""

    def __init__(self, forward: Callable[..., Any], call: Callable[..., Any]) -> None:
        self.__wrapped__, self._call = forward, call

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._call(*arguments, **keywords)


class _Generate:
    """Replaces the `generate` of `owner`, which is the parallelized model or lies within it."""

    def __init__(self, model: nn.Module, owner: Any) -> None:
        self.__wrapped__ = owner.generate
        self._model, self._owner = model, owner
        self._is_wrapped = owner is not model and owner is hugging_face_model_behind(model)
        self.returns_plain = False
        self.precision: Precision = nullcontext

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if state_in_step() is not None:
            return self.__wrapped__(*arguments, **keywords)
        state = state_of(self._model)
        job = state.job_mesh
        call = GenerationCall(self._owner, *map_nested_tensors((arguments, keywords), whole))
        _keep_time_on_first_rank(call, job)
        if state.pipeline:
            _leave_out_cache(call)
        has_staged_encoder = state.pipeline and self._owner.config.is_encoder_decoder
        with (
            self.precision(),
            _weights_gathered(self._model, state),
            _drawing_as_first_rank(job),
            intercepting([self._owner], functools.partial(self._next_scores, state)),
            encoding_in_each_call(self._owner) if has_staged_encoder else nullcontext(),
        ):
            result = call.run(self.__wrapped__)
        if self.returns_plain:
            return map_nested_tensors(result, whole)
        return map_nested_tensors(
            result, lambda own: own if _C.is_distributed(own) else _C.replicated_alias(own, job)
        )

    def _next_scores(
        self, state: ParallelState, _: nn.Module, call: Any, arguments: Any, keywords: Any
    ) -> Any:
        with ExitStack() as undoing:
            # A pipeline's call draws a seed, which would shift the numbers that choose the tokens.
            if state.pipeline:
                undoing.enter_context(restoring_generators(state.job_mesh.device, False))
            # An adapter library's wrapper generates without being called, but has our hooks.
            if self._is_wrapped:
                inner = _InnerCall(self._model.forward, call)
                override(vars(self._model), "forward", inner, undoing)
                call = self._model
            output = call(*arguments, **keywords)
        if getattr(output, "logits", None) is not None:
            output.logits = map_nested_tensors(output.logits, whole)
        return output


def adapt_generation(model: nn.Module) -> None:
    for owner in hugging_face_models_in(model):
        if owner.can_generate():
            owner.generate = _Generate(model, owner)
            owner.init_continuous_batching = _refuse_continuous_batching


def generate_plain_tensors(model: nn.Module, precision: Precision = nullcontext) -> None:
    """Has `generate` return what it does in one process, and no distributed tensors.

    `precision` is an autocast that the weights need. One around the model's `forward` would miss an
    encoder, and the model within an adapter library's wrapper.
    """
    for owner in hugging_face_models_in(model):
        if isinstance(generate := vars(owner).get("generate"), _Generate):
            generate.returns_plain, generate.precision = True, precision
