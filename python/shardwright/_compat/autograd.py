"""What autograd knows about tensors and passes, which is private in torch 2.11 to 2.16."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch.utils import checkpoint

AnyTensor = TypeVar("AnyTensor", bound=torch.Tensor)


def version_of(tensor: torch.Tensor) -> int:
    """Returns how often the tensor has been written to. Inference tensors do not count that."""
    return 0 if tensor.is_inference() else tensor._version


def is_in_function_forward() -> bool:
    """Returns whether the `forward` of an `autograd.Function` is running."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_in_checkpoint() -> bool:
    """Returns whether the backward pass will run the calling code again.

    Reentrant checkpointing runs it in a Function, and the other kind under its own hooks.
    """
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    has_hooks = hooks is not None and getattr(hooks[0], "__module__", "") == checkpoint.__name__
    return has_hooks or is_in_function_forward()


def make_leaf(kind: type[AnyTensor], data: torch.Tensor, requires_grad: bool) -> AnyTensor:
    """Returns a leaf of this class that shares the memory of `data`, without calling `__new__`."""
    leaf: AnyTensor = torch.Tensor._make_subclass(kind, data, requires_grad)
    return leaf


@contextmanager
def keeping_gradient_hooks(tensor: torch.Tensor) -> Iterator[None]:
    """Gives the tensor its hooks back afterwards, because `swap_tensors` takes them away."""
    before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    yield
    if before:
        tensor._backward_hooks = before
    if after:
        tensor._post_accumulate_grad_hooks = after


def clear_gradient_hooks(tensor: torch.Tensor) -> None:
    """Removes the hooks that `register_hook` has put on the tensor."""
    (tensor._backward_hooks or {}).clear()


def has_post_accumulate_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def wrap_passes_with_inputs(wrapper: Callable[..., Any]) -> None:
    """Has `wrapper(run, inputs, accumulates)` carry out each backward pass that is given inputs.

    `run(inputs)` is the usual pass. `torch.autograd.backward` accumulates, and `grad` does not.
    """
    usual = torch.autograd._engine_run_backward

    def run_backward(*arguments: Any, **keywords: Any) -> Any:
        if len(arguments) < 5 or not arguments[4]:
            return usual(*arguments, **keywords)
        return wrapper(
            lambda inputs: usual(*arguments[:4], inputs, *arguments[5:], **keywords),
            arguments[4],
            keywords.get("accumulate_grad", False),
        )

    torch.autograd._engine_run_backward = run_backward


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def swap_contents(first: torch.Tensor, second: torch.Tensor) -> None:
    """Swaps the data and the history of two tensors, even while others refer to them."""
    torch._C._swap_tensor_impl(first, second)


def function_of(node: object) -> type | None:
    """Returns the `autograd.Function` that has made a node of the graph, if any has."""
    return getattr(node, "_forward_cls", None)


def next_node_number() -> int:
    """Returns the number that this thread's next node of the graph is going to have."""
    return torch.autograd._get_sequence_nr()


def nodes_before(results: Iterable[Any], stops: Iterable[Any] = ()) -> Iterator[Any]:
    """Yields each node of the tensors' autograd graph that is reached without passing a stop."""
    waiting: list[Any] = [result.grad_fn for result in results if torch.is_tensor(result)]
    seen = {None, *stops}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            waiting += [following for following, _ in node.next_functions]


def leaves_since(tensor: torch.Tensor, first_node: int) -> list[torch.Tensor] | None:
    """Returns the leaves that a tensor depends on, or None if its graph has an earlier node."""
    leaves = []
    for node in nodes_before([tensor]):
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        elif node._sequence_nr() < first_node:
            return None
    return leaves
