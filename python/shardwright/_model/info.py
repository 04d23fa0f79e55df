"""What one capture has shown about a model."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from shardwright import _C
from shardwright._compat.modules import stored_buffers
from shardwright._model import batch as batches
from shardwright._model.annotations import Use
from shardwright._model.blocks import find_blocks
from shardwright._model.calls import Call
from shardwright._model.loss_facts import LossFacts
from shardwright._model.parameters import find_ties
from shardwright._model.row_facts import RowFacts


class TokenFlops(NamedTuple):
    """The operations of the products that one token takes in both passes, without recomputation.

    Tokens are the second dimension of the main input. The model's own kernels are not counted.
    """

    with_weights: float
    for_each_key: float
    """Those of attention, for each token of the row, whatever the mask hides."""

    def in_row_of(self, length: int) -> float:
        return self.with_weights + self.for_each_key * length


@dataclass(frozen=True)
class ModelInfo:
    """The facts about a model and its own loss, in training mode. Every rank has the same.

    The defaults are the safe assumptions about a model that could not be captured.
    """

    blocks: tuple[str, ...]
    """The paths of the repeated layers."""
    ties: tuple[tuple[str, ...], ...]
    """All the names of each parameter that has several."""
    per_sample_inputs: frozenset[str]
    """The example's entries that have a row for each sample, at any depth."""
    rows: RowFacts
    """How it treats the example's rows."""
    main_input: str | None
    """The input that is split. Operators slice the others to fit what it leads to."""
    signature: Hashable = None
    """The `call_signature` of what the model was given, or None if it was not captured."""
    mixes_samples: str | None = None
    """The first operator through which samples affect each other. A Plan may override it."""
    draws_random_numbers: bool = True
    """Whether it draws any, in an operator, in a kernel or in Python."""
    draws_in_python: bool = True
    """Whether it uses the global generator of `random` or of NumPy."""
    updates_buffers: bool = True
    """Whether running it changes its parameters or stored buffers, as batch norm does."""
    written_parameter: str | None = None
    """The first parameter that it writes to while it runs, as Gemma 3n does to clamp one."""
    path_depends_on_data: bool = True
    """Whether another batch may call other modules, or the same in another order. It may if the
    model reads tensors on the host other than to build Hugging Face's masks, needs its weights'
    values, or draws from Python's, NumPy's or a plain tensor's generator."""
    blocks_need_dispatch: bool = True
    """Whether blocks must compute on distributed tensors even where nothing is split."""
    only_multiplied: frozenset[str] = frozenset()
    """The weights that nothing reads but their own nn.Linear."""
    selection_biases: tuple[tuple[str, str], ...] = ()
    """The name of each bias by which a router chooses, with the path of its layer of experts."""
    flops: TokenFlops | None = None
    media_flops: Mapping[str, float] = field(default_factory=dict)
    """For each input with pixels, what one entry of its first dimension adds to `flops`."""
    kernel_functions: tuple[str, ...] = ()
    kernel_modules: tuple[str, ...] = ()
    """What launches the model's own kernels, as in a Plan."""
    loss: LossFacts = field(default_factory=LossFacts)
    """About the `loss_fn` that parallelize was given, or else the model's own loss."""

    @property
    def shared_inputs(self) -> frozenset[str]:
        """The example's entries that never have a row for each sample, such as a square mask.

        One of a single row is neither among these nor among `per_sample_inputs`.
        """
        return self.rows.shared_inputs


def info_without_capture(model: nn.Module, example: batches.Batch) -> ModelInfo:
    """Returns what the model's structure and the example's shapes show."""
    return ModelInfo(
        tuple(path for path, _ in find_blocks(model)),
        find_ties(model),
        frozenset(batches.per_sample_inputs(example)),
        RowFacts(shared_inputs=frozenset(batches.shared_inputs(example))),
        batches.choose_main_input(model, example),
        updates_buffers=bool(stored_buffers(model)),
    )


@dataclass(frozen=True)
class CapturedModel:
    """The facts, with the graph that the planner needs. It stays on the rank that captured."""

    info: ModelInfo
    graph: _C.Graph
    """It numbers parameters in the order of `parameter_names`."""
    parameter_names: list[str]
    calls: list[Call]
    ranges: dict[str, list[range]]
    """For each module that may gather parameters, the nodes of its calls, with its hooks."""
    stored: list[tuple[str, str]]
    """The modules' attributes that the model has put tensors in."""
    uses: list[Use]
    main_value: int
    """The graph's value for the main input, or -1."""
    example_rows: int
    encoder_end: str | None = None
    """The first block after those that only images or videos need."""
