"""Registering a user's rule for how an operator may be split."""

from collections.abc import Callable
from typing import Any

import torch

from shardwright import _C
from shardwright._compat.operators import OpOverload, OpOverloadPacket, overload_of


def _name_of(operator: Any) -> str:
    if isinstance(operator, torch.library.CustomOpDef):
        operator = overload_of(operator)
    if isinstance(operator, OpOverloadPacket):
        if len(overloads := operator.overloads()) != 1:
            raise ValueError(f"{operator} has several overloads; name one of {overloads}")
        operator = getattr(operator, overloads[0])
    if isinstance(operator, OpOverload):
        return str(operator.name())
    if not isinstance(operator, str):
        raise TypeError(
            "a rule is for an operator such as torch.ops.aten.mm.default, a "
            f"torch.library.custom_op or a name, not {operator!r}. For a Python function, use "
            "local_map."
        )
    return operator


def register_rule(
    operator: Any, rule: str | Callable[..., str | None], *, reduce: str = "sum"
) -> None:
    """Says how an operator may be split, in place of any rule that it had. Call it on every rank.

    Args:
        operator: One of `torch.ops`, a `torch.library.custom_op`, or an operator's name.
        rule: A term for each tensor argument and each result, as in "mk,kn->mn". A small letter may
            be split, and a capital must be whole. "..." is any number of dimensions that may be
            split, "*" any number that must be whole, and "?" one that must be. It may also be a
            function of the operator's arguments, with shapes in place of tensors, which returns
            such a string, or None for a call that must run whole.
        reduce: The reduction that is pending in a result that lacks a split letter.

    Example: docs/operators.md#your-own-rules
    """
    if isinstance(rule, str):
        _C.register_notation(_name_of(operator), rule, reduce)
    elif callable(rule):
        _C.register_function(_name_of(operator), rule, reduce)
    else:
        raise TypeError(f"a rule is a string or a function that returns one, not {rule!r}")
