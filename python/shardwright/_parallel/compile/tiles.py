"""Compiling what the fused loss does to each tile of logits."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from shardwright._compat import dynamo
from shardwright._parallel.compile.runners import Recording, runner_for
from shardwright._parallel.compile.tracer import Tracer

_Tensors: TypeAlias = Sequence[torch.Tensor]
# Such a function has no sizes written into it, so one recording serves all.
_runners: dict[object, Callable[..., _Tensors]] = {}
_first_numbers: dict[str, str] = {}


def run_compiled(
    compiler: dynamo.Compiler, name: str, function: Callable[[_Tensors], _Tensors], given: _Tensors
) -> Any:
    """Runs a function of plain tensors, without gradients. Those of one name do the same."""
    kinds, _, numbers = name.partition("|")
    # A temperature that changes from step to step would be compiled in each.
    if _first_numbers.setdefault(kinds, numbers) != numbers:
        return function(given)
    key = name, *((tensor.dtype, tensor.device) for tensor in given)
    with torch.no_grad(), torch.autocast(given[0].device.type, enabled=False):
        if key not in _runners:
            with Tracer(given) as tracer:
                results = function(given)
            tracer.forward.graph.output(tuple(map(tracer.node_of, results)))
            _runners[key] = runner_for(Recording([tracer.forward.graph], (), [()] * len(given)))
        return _runners[key](compiler.run, *given)
