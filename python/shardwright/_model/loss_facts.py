"""How a loss depends on the rows of a batch, which decides how a step computes its gradient."""

from dataclasses import dataclass
from enum import Enum


class LossKind(Enum):
    ROW_TERMS = "row_terms"
    """A weighted sum of terms for each row. It takes one pass."""
    JOINT = "joint"
    """Any other loss that could be followed. Two passes keep only what crosses rows."""
    OPAQUE = "opaque"
    """A `loss_fn` that could not be followed. Two passes keep all the model's outputs."""
    WHOLE = "whole"
    """It can only run on the whole batch at once, as one program and in one micro-batch."""
    UNKNOWN = "unknown"
    """No loss has been followed. A step finds out when it has several micro-batches or replicas."""


@dataclass(frozen=True)
class LossFacts:
    kind: LossKind = LossKind.ROW_TERMS
    reason: str = ""
    """Why it is not a sum of terms for each row, such as "aten::mm joins rows"."""
    bytes_per_row: int = 0
    """What is kept between the two passes, whole on each rank that computes the loss."""
