"""The timelines of a pipeline's last step."""

import torch
from torch import nn

from shardwright import _C
from shardwright._parallel.state import find_state
from shardwright._plan.timeline import Timeline


def timelines_of(model: nn.Module) -> tuple[Timeline, Timeline]:
    """Returns the last step of a pipelined model, as it was predicted and as it was measured.

    Every rank must call it, and gets the timelines of its own pipeline.

    Args:
        model: A model with a degree of pp, after a `forward_backward`.

    Returns:
        Two `Timeline`s, with times in seconds.

    Example: docs/guides/pipelines.md#see-the-bubbles
    """
    state = find_state(model)
    if state is None or state.pipeline is None or state.pipeline.last_step is None:
        raise ValueError("this model has not run forward_backward under a pp degree")
    pipeline, (order, timed) = state.pipeline, state.pipeline.last_step
    schedule = order.schedule
    actions = schedule.actions
    own = torch.zeros(max(map(len, actions)), 2, dtype=torch.float64)
    own[: len(timed)] = torch.tensor([[action.start, action.end] for action in timed])
    times = pipeline.job.all_gather(own).tolist()
    measured = [
        [_C.TimedAction(action, *span) for action, span in zip(row, times[rank], strict=False)]
        for row, rank in zip(actions, pipeline.ranks, strict=True)
    ]
    return Timeline(schedule.simulate(pipeline.split.costs)), Timeline(_C.Timeline(measured))
