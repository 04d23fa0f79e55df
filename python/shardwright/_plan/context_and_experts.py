"""What a captured model offers to cp and to ep."""

import functools
import warnings
from collections.abc import Sequence

from torch import nn

from shardwright._hf.experts import whole_layers_among
from shardwright._model.info import CapturedModel
from shardwright._plan.modes import Degrees

# With fewer on a rank, the exchanges of attention cost more than any other split's.
_FEWEST_TOKENS = 256


class ContextAndExperts:
    """Says how large cp and ep may be for a model, and refuses degrees that it cannot use."""

    def __init__(self, model: nn.Module, captured: CapturedModel) -> None:
        graph, names = captured.graph, captured.parameter_names
        self.experts = whole_layers_among(
            model, {names[value] for value in graph.expert_parameters()}
        )
        self.most_ep = min((len(model.get_parameter(name)) for name in self.experts), default=1)
        self._captured = captured
        shape = graph.shape_of(captured.main_value) if captured.main_value >= 0 else []
        self._length = shape[1] if len(shape) > 1 else 0

    @functools.cached_property
    def most_cp(self) -> int:
        """The largest cp that "auto" may choose."""
        most = self._length // _FEWEST_TOKENS
        return most if most > 1 and self._hindrance() is None else 1

    def _hindrance(self) -> str | None:
        attends, mixing = self._captured.graph.follow_tokens(self._captured.main_value)
        if mixing:
            return f"{mixing} needs the tokens of other ranks, and gathers them"
        return None if attends else "no scaled_dot_product_attention takes its tokens"

    def expect_usable(self, candidates: Sequence[Degrees]) -> None:
        if all(degrees["ep"] > 1 for degrees in candidates) and not self.experts:
            raise ValueError(
                "ep has no effect: the example reaches no layer of experts that it can deal out. "
                "Those are transformers' own, with a tensor for all experts' weights that nothing "
                "else reads."
            )
        if any(degrees["cp"] == 1 for degrees in candidates):
            return
        if not self._length:
            raise ValueError(
                "cp splits the second dimension of the model's main input, and the example has none"
            )
        if hindrance := self._hindrance():
            warnings.warn(
                f"cp gives this model the right result, but less speed and memory than planned: "
                f"{hindrance}. It suits attention through sdpa, without dropout and with "
                "use_cache=False.",
                stacklevel=2,
            )
