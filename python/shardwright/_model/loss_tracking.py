"""Has `_C.LossTracker` follow a loss's operators, and watches for what Python does beside them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shardwright import _C
from shardwright._compat import dynamo
from shardwright._job.devices import is_out_of_memory
from shardwright._tensor.methods import ShardsInLossError

# The methods that reach a tensor's memory or its history without an operator.
_UNSEEN_USES = frozenset(
    {"tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "__repr__"}
    | {"__format__", "__reduce_ex__", "__deepcopy__", "__set__", "register_hook", "retain_grad"}
)
# The attributes that only the local tensor has right.
_OF_THE_GRAPH = frozenset({"requires_grad", "grad_fn", "is_leaf"})
_TAKE_GRADIENTS = torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward


class NotFollowedError(Exception):
    """The loss has done something that needs the values of the whole batch."""

    def __init__(self, reason: str, needs_whole_pass: bool = False) -> None:
        super().__init__(
            f"the loss cannot be computed for one micro-batch at a time, because {reason}. The "
            "ranks that share a micro-batch must all do the same in it."
        )
        self.reason = reason
        self.needs_whole_pass = needs_whole_pass
        """Whether the model's outputs would not be enough for it."""


class _CallWatcher(TorchFunctionMode):
    """Tells a call of torch that has failed on tracked tensors from an error of the user's own."""

    def __init__(self, tracker: _C.LossTracker) -> None:
        super().__init__()
        self._tracker = tracker
        self.failure: tuple[str, bool] | None = None

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        name, local_of = getattr(function, "__name__", ""), self._tracker.local_of
        if name == "__get__":
            is_of_graph = getattr(function.__self__, "__name__", "") in _OF_THE_GRAPH
            if is_of_graph and (local := local_of(arguments[0])) is not None:
                return function(local)
        takes_gradients = function in _TAKE_GRADIENTS
        if takes_gradients or (name in _UNSEEN_USES and local_of(arguments[0]) is not None):
            self.failure = self.failure or (f"it calls {name}", takes_gradients)
            raise NotFollowedError(*self.failure)
        try:
            return function(*arguments, **(keywords or {}))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            cause = str(error).partition("\n")[0].partition(". ")[0]
            self.failure = self.failure or (f"{name} fails on a micro-batch ({cause})", False)
            raise


@contextmanager
def tracking(tracker: _C.LossTracker) -> Iterator[None]:
    """Raises a NotFollowedError in place of whatever the tracker has made the code in it raise."""
    watcher = _CallWatcher(tracker)

    def expect_followed() -> None:
        if (reason := tracker.refusal()) is not None:
            raise NotFollowedError(reason, tracker.needs_whole_pass()) from None
        if watcher.failure:
            raise NotFollowedError(*watcher.failure) from None

    try:
        with dynamo.without_compiling(), watcher, _C.Tracking(tracker):
            yield
    except ShardsInLossError:
        raise NotFollowedError("it takes shards") from None
    except Exception:
        expect_followed()
        raise
    # The loss may have caught the error itself.
    expect_followed()
