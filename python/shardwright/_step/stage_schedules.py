"""Running stages that the user has cut, with the classes of torch.distributed.pipelining."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from shardwright import _C
from shardwright._compat.pytree import tree_map
from shardwright._job.agreement import agree
from shardwright._job.job import current_job
from shardwright._parallel.pipeline.stage import PipelineStage, Ties
from shardwright._plan.schedules import PipelineSchedule, transport_named
from shardwright._step.stage_shares import Shares
from shardwright._tensor.mesh import DeviceMesh
from shardwright._tensor.nested import from_outline, outline_of


def _dims_of(value: Any, spec: Any) -> Any:
    """Returns for each leaf the dimension that counts samples, or None."""
    if spec is not None:
        return tree_map(lambda leaf: getattr(leaf, "split_dim", None), spec)
    return tree_map(
        lambda leaf: 0 if isinstance(leaf, torch.Tensor) and leaf.dim() else None, value
    )


def _chunks(value: Any, spec: Any, count: int) -> list[Any]:
    def chunk(index: int) -> Any:
        def take(leaf: Any, dim: int | None) -> Any:
            if dim is None:
                return leaf
            if leaf.size(dim) < count:
                raise ValueError(f"{leaf.size(dim)} rows do not make {count} micro-batches")
            return leaf.tensor_split(count, dim)[index]

        return tree_map(take, value, _dims_of(value, spec))

    return [chunk(index) for index in range(count)]


def _checked_list(name: str, given: Any, kind: type, default: Any, count: int) -> list[Any]:
    """Returns the micro-batches that the user has cut."""
    if given is None:
        return [default] * count
    if not isinstance(given, list) or not all(isinstance(entry, kind) for entry in given):
        raise TypeError(f"{name} must be a list with one {kind.__name__} for each micro-batch")
    if len(given) != count:
        raise ValueError(f"{name} has {len(given)} entries for {count} micro-batches")
    return given


def _merged(outputs: Sequence[Any], spec: Any) -> Any:
    def merge(dim: int | None, *leaves: Any) -> Any:
        return leaves[0] if dim is None else torch.cat(leaves, dim)

    return tree_map(
        lambda first, dim, *rest: merge(dim, first, *rest),
        outputs[0],
        _dims_of(outputs[0], spec),
        *outputs[1:],
    )


@dataclass
class _Forward:
    """Runs the forward passes of one step for the executor."""

    stages: Mapping[int, PipelineStage]
    arguments: Sequence[Any]
    keywords: Sequence[Any]
    loss_of: Callable[[Any, int], torch.Tensor] | None
    # Without them, the losses just add up.
    shares: Shares | None
    keeps_outputs: bool
    outputs: dict[int, Any] = field(default_factory=dict)
    losses: dict[int, torch.Tensor] = field(default_factory=dict)
    # Bad arguments that only some ranks can see must stop the others too.
    error: Exception | None = None

    def __call__(
        self, action: _C.Action, tensors: list[torch.Tensor], note: bytes
    ) -> tuple[list[torch.Tensor], bytes, None]:
        if self.error is not None:
            raise self.error
        stage, index = self.stages[action.stage], action.micro_batch
        inputs = (
            self.arguments[index] if stage.is_first else from_outline(note, tensors.__getitem__)
        )
        output = stage.submod(*inputs, **self.keywords[index])
        if not stage.is_last:
            sent: list[torch.Tensor] = []

            def describe(tensor: torch.Tensor) -> int:
                sent.append(tensor)
                return len(sent) - 1

            outputs = output if isinstance(output, tuple | list) else (output,)
            return sent, outline_of(outputs, describe), None
        if self.keeps_outputs:
            self.outputs[index] = tree_map(
                lambda leaf: leaf.detach() if torch.is_tensor(leaf) else leaf, output
            )
        if self.loss_of is None:
            return [], b"", None
        loss_of = functools.partial(self.loss_of, output, index)
        loss, share = self.shares.loss_and_share(loss_of, index) if self.shares else (loss_of(), 1)
        self.losses[index] = loss.detach()
        return [loss * share], b"", None


class ScheduleCustom:
    """Runs this rank's stages by any `PipelineSchedule`.

    All ranks of the pipeline must construct it. The other schedules have its methods too.

    Args:
        stages: This rank's `PipelineStage`, or a list of them.
        schedule: The order of each rank's passes, which also gives the number of micro-batches.
        loss_fn: A function of one micro-batch's output and its target.
        args_chunk_spec, kwargs_chunk_spec: Along which dimension each input is cut, as in PyTorch.
            The default is the first.
        output_merge_spec: Along which dimension the outputs are joined, likewise.
        scale_grads: If True, a loss that is a mean over the target's labels or rows counts in
            proportion to those, which gives the whole batch's gradient. Any other loss counts alike
            in each micro-batch, as in PyTorch. If False, the losses are summed.
        transport: "plain", "batched" or "edges". The last needs every rank of the job to construct
            a schedule.

    Example: docs/reference/hand-written.md#pipeline-stages
    """

    def __init__(
        self,
        stages: PipelineStage | Sequence[PipelineStage],
        schedule: PipelineSchedule,
        loss_fn: Callable[..., torch.Tensor] | None = None,
        args_chunk_spec: Any = None,
        kwargs_chunk_spec: Any = None,
        output_merge_spec: Any = None,
        scale_grads: bool = True,
        *,
        transport: str = "batched",
    ) -> None:
        listed = _listed(stages)
        first, handle = listed[0], schedule._handle
        job, ranks = current_job(first.device.type), first._ranks
        if job.rank not in ranks:
            raise ValueError(f"rank {job.rank} is not in its own pipeline {ranks}")
        if (len(ranks), first.num_stages) != (len(schedule.rows), len(handle.rank_of_stage)):
            raise ValueError(
                f"the schedule has {len(handle.rank_of_stage)} stages on {len(schedule.rows)} "
                f"ranks, but the pipeline {first.num_stages} on {len(ranks)}"
            )
        place = ranks.index(job.rank)
        wanted = [stage for stage, own in enumerate(handle.rank_of_stage) if own == place]
        if (given := sorted(stage.stage_index for stage in listed)) != wanted:
            raise ValueError(f"the schedule has stages {wanted} on rank {job.rank}, not {given}")
        self._stages = {stage.stage_index: stage for stage in listed}
        self._count, self._loss_fn = handle.micro_batch_count, loss_fn
        self._shares = Shares() if scale_grads else None
        self._specs = args_chunk_spec, kwargs_chunk_spec, output_merge_spec
        costs = [_C.StageCost(1, 1, 1, 0, 1, 1)] * first.num_stages
        self._training = _C.RankOrder(handle, costs, place)
        self._evaluation = _C.RankOrder(handle.without_backward(), costs, place)
        own_mesh = DeviceMesh(first.device.type, [job.rank])._handle
        self._executor = _C.Executor(
            own_mesh, ranks, handle.rank_of_stage, transport_named(transport), ranks
        )
        # Beside other pipelines, a stage may be in collectives that we know nothing of.
        self._lockstep = [job.rank] if len(ranks) == job.rank_count else None
        self._ties = Ties(listed)
        # Only the last stage needs the loss, so only its rank may have been given one.
        has_loss = loss_fn is not None and any(stage.is_last for stage in listed)
        self._trains = agree(job.communicator, ranks, "a schedule", flags=[has_loss]).flags[0]

    def step(self, *arguments: Any, **keywords: Any) -> Any:
        """Adds the batch's gradients to `.grad`, and returns its output on the last stage's rank.

        Gradients are always reduced, whatever `finalize_gradients` says.

        Args:
            *arguments: The inputs, which the first stage's rank passes.
            **keywords: The last stage's rank passes `target`, and a list as `losses` to get the
                micro-batches' losses. `return_outputs=False` keeps no outputs, and `loss_kwargs` go
                to `loss_fn`. A batch that is cut already comes as the lists `arg_mbs`, `kwarg_mbs`,
                `target_mbs` and `loss_kwarg_mbs`. Other keywords go to every stage of the rank.
        """
        if not self._trains or not torch.is_grad_enabled():
            return self.eval(*arguments, **keywords)
        with self._ties.setting_gradients_aside():
            return self._run(self._training, *arguments, **keywords)

    @torch.no_grad()
    def eval(self, *arguments: Any, **keywords: Any) -> Any:
        """Runs only the forward passes of `step`.

        Args:
            *arguments, **keywords: As for `step`.
        """
        return self._run(self._evaluation, *arguments, **keywords)

    def _run(
        self,
        order: _C.RankOrder,
        /,
        *arguments: Any,
        target: Any = None,
        losses: list[torch.Tensor] | None = None,
        return_outputs: bool = True,
        loss_kwargs: Mapping[str, Any] | None = None,
        arg_mbs: list[tuple[Any, ...]] | None = None,
        kwarg_mbs: list[dict[str, Any]] | None = None,
        target_mbs: list[Any] | None = None,
        loss_kwarg_mbs: list[dict[str, Any]] | None = None,
        finalize_gradients: bool = True,
        **keywords: Any,
    ) -> Any:
        forward = _Forward(self._stages, [], [], None, None, return_outputs)
        count, has_target = self._count, target is not None or target_mbs is not None
        try:
            if all(given is None for given in (arg_mbs, kwarg_mbs, target_mbs, loss_kwarg_mbs)):
                forward.arguments = _chunks(arguments, self._specs[0] if arguments else None, count)
                forward.keywords = _chunks(keywords, self._specs[1] if keywords else None, count)
                targets = _chunks(target, None, count)
            elif arguments or keywords or target is not None:
                raise ValueError(
                    "pass either the whole batch, or all of it cut into arg_mbs, kwarg_mbs and "
                    "target_mbs"
                )
            else:
                forward.arguments = _checked_list("arg_mbs", arg_mbs, tuple, (), count)
                forward.keywords = _checked_list("kwarg_mbs", kwarg_mbs, dict, {}, count)
                targets = _checked_list("target_mbs", target_mbs, object, None, count)
            own_keywords = _checked_list("loss_kwarg_mbs", loss_kwarg_mbs, dict, {}, count)
            if self._shares and order is self._training:
                forward.shares = self._shares
                self._shares.begin_step(targets)
            if (loss_fn := self._loss_fn) and (has_target or order is self._training):
                forward.loss_of = lambda output, index: loss_fn(
                    output, targets[index], **loss_kwargs or {}, **own_keywords[index]
                )
        except (ValueError, TypeError, IndexError) as error:
            forward.error = error
        ties = self._ties.callbacks() if order is self._training else {}
        self._executor.run(order, forward, self._lockstep, **ties)
        if losses is not None and forward.losses:
            losses[:] = [loss for _, loss in sorted(forward.losses.items())]
        outputs = [forward.outputs[index] for index in sorted(forward.outputs)]
        return _merged(outputs, self._specs[2]) if outputs else None


def _listed(stages: PipelineStage | Sequence[PipelineStage]) -> list[PipelineStage]:
    listed = list(stages) if isinstance(stages, Sequence) else [stages]
    if not listed or not all(isinstance(stage, PipelineStage) for stage in listed):
        raise TypeError(f"expected one or more of Shardwright's PipelineStage, not {stages!r}")
    return listed


class _Named(ScheduleCustom):
    _name: ClassVar[str]

    def __init__(
        self,
        stages: PipelineStage | Sequence[PipelineStage],
        n_microbatches: int,
        *arguments: Any,
        **keywords: Any,
    ) -> None:
        first = _listed(stages)[0]
        schedule = PipelineSchedule.named(
            self._name, len(first._ranks), n_microbatches, first.num_stages
        )
        super().__init__(stages, schedule, *arguments, **keywords)


class _OneStage(_Named):
    def __init__(
        self, stage: PipelineStage, n_microbatches: int, *arguments: Any, **keywords: Any
    ) -> None:
        """Every rank of the pipeline must construct it.

        Args:
            stage: This rank's `PipelineStage`.
            n_microbatches: The number of micro-batches in a step.
            *arguments, **keywords: Those of `ScheduleCustom`, from `loss_fn` on.
        """
        super().__init__(stage, n_microbatches, *arguments, **keywords)


class _SeveralStages(_Named):
    def __init__(
        self,
        stages: Sequence[PipelineStage],
        n_microbatches: int,
        loss_fn: Callable[..., torch.Tensor] | None = None,
        args_chunk_spec: Any = None,
        kwargs_chunk_spec: Any = None,
        output_merge_spec: Any = None,
        scale_grads: bool = True,
        backward_requires_autograd: bool = True,
        defer_pp_recv: bool = False,
        max_active_stages: int = 3,
        unshard_lookahead: Any = "full",
        *,
        defer_reduce_grad_wait: bool = False,
        max_outstanding_sends: int | None = None,
        transport: str = "batched",
    ) -> None:
        """Every rank of the pipeline must construct it.

        Args:
            stages: This rank's `PipelineStage`s.
            n_microbatches: The number of micro-batches in a step.
            loss_fn, args_chunk_spec, kwargs_chunk_spec, output_merge_spec, scale_grads, transport:
                As for `ScheduleCustom`.
            backward_requires_autograd: It must be True.
            defer_pp_recv, max_active_stages, unshard_lookahead, defer_reduce_grad_wait,
                max_outstanding_sends: They tune PyTorch's own runtime, and change nothing.
        """
        if not backward_requires_autograd:
            raise NotImplementedError(
                "a stage's backward pass is always autograd's; leave backward_requires_autograd out"
            )
        specs = args_chunk_spec, kwargs_chunk_spec, output_merge_spec
        super().__init__(stages, n_microbatches, loss_fn, *specs, scale_grads, transport=transport)


class ScheduleGPipe(_OneStage):
    """Runs all forward passes, and then all backward passes, with one stage on each rank.

    Example: docs/reference/hand-written.md#pipeline-stages
    """

    _name = "gpipe"


class Schedule1F1B(_OneStage):
    """Alternates forward and backward passes, which bounds the activations that a rank holds.

    Example: docs/reference/hand-written.md#pipeline-stages
    """

    _name = "1f1b"


class ScheduleInterleaved1F1B(_SeveralStages):
    """Runs 1F1B with several stages on each rank: rank r of p has the stages r, r + p and so on.

    Example: docs/reference/hand-written.md#pipeline-stages
    """

    _name = "interleaved"


class ScheduleInterleavedZeroBubble(_SeveralStages):
    """Runs interleaved 1F1B, and puts off the weights' gradients to fill the bubbles.

    Example: docs/reference/hand-written.md#pipeline-stages
    """

    _name = "interleaved-zb"


class ScheduleZBVZeroBubble(_SeveralStages):
    """Runs the zero-bubble schedule in which rank r of p has the stages r and 2p - 1 - r.

    Example: docs/reference/hand-written.md#pipeline-stages
    """

    _name = "zb-v"


class ScheduleDualPipeV(_SeveralStages):
    """Runs DeepSeek's DualPipeV, in which rank r of p has the stages r and 2p - 1 - r.

    The forward and the backward pass that it pairs run one after the other.

    Example: docs/reference/hand-written.md#pipeline-stages
    """

    _name = "dualpipe-v"


class ScheduleLoopedBFS(_SeveralStages):
    """Runs all micro-batches of each stage in turn. Rank r of p has the stages r, r + p and so on.

    Example: docs/reference/hand-written.md#pipeline-stages
    """

    _name = "looped-bfs"

    def __init__(
        self,
        stages: Sequence[PipelineStage],
        n_microbatches: int,
        loss_fn: Callable[..., torch.Tensor] | None = None,
        output_merge_spec: Any = None,
        *arguments: Any,
        **keywords: Any,
    ) -> None:
        """Every rank of the pipeline must construct it. As in PyTorch, it takes no chunk specs.

        Args:
            stages: This rank's `PipelineStage`s.
            n_microbatches: The number of micro-batches in a step.
            loss_fn, output_merge_spec: As for `ScheduleCustom`.
            *arguments, **keywords: Those of `ScheduleInterleaved1F1B`, from `scale_grads` on.
        """
        super().__init__(
            stages, n_microbatches, loss_fn, None, None, output_merge_spec, *arguments, **keywords
        )
