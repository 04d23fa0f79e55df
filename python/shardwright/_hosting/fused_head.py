"""TRL's fused head, which scores tokens without holding their logits, on each rank's own tokens.

Its kernel takes plain tensors and the whole vocabulary. So the head's weight is gathered, and all
ranks that would repeat the work deal out the tokens instead.
"""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from shardwright import _C
from shardwright._hf.interface import hugging_face_models_in
from shardwright._model.boundaries import AXES, constrained
from shardwright._model.kernels import mesh_among
from shardwright._model.recording import current_recording
from shardwright._model.row_runs import unwatched
from shardwright._model.signatures import Term, signature_of
from shardwright._tensor.layout import Layout

_NODE_NAME = "shardwright::token_scores"
_WEIGHTS = ("weight", "bias")
_Scores = tuple[torch.Tensor | None, ...]


def _signature(operands: dict[str, torch.Tensor], results: Sequence[torch.Tensor]) -> _C.Signature:
    def term_of(tensor: torch.Tensor, has_tokens: bool) -> Term:
        term: list[list[str | int]] = [[extent] for extent in tensor.shape]
        return [["tokens"], *term[1:]] if has_tokens else term

    return signature_of(
        {"tokens": len(results[0])},
        [term_of(tensor, name not in _WEIGHTS) for name, tensor in operands.items()],
        [term_of(result, True) for result in results],
    )


def _dealt_out(hidden: torch.Tensor, mesh: _C.Mesh) -> torch.Tensor:
    """Splits the tokens over tp too. Their split over the other axis stays."""
    has_tp = len(mesh.grid.shape) == len(AXES) and mesh.grid.shape[-1] > 1
    return constrained(hidden, Layout("tp", None), mesh) if has_tp else hidden


class _FusedHead:
    """Takes the place of TRL's `autograd.Function`."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._names = list(inspect.signature(function.forward).parameters)[1:]

    def apply(self, *arguments: Any) -> _Scores:
        given = dict(zip(self._names, arguments, strict=False))
        for head in _heads:
            if head.weight is given["weight"]:
                others = {name: given[name] for name in given if name not in ("hidden", *_WEIGHTS)}
                scores: _Scores = head(given["hidden"], fused=self, **others)
                return scores
        return self.score(given)

    def _run(self, given: dict[str, Any]) -> _Scores:
        scores: _Scores = self._function.apply(*(given[name] for name in self._names[: len(given)]))
        return scores

    def _like_scores(self, given: dict[str, Any]) -> list[torch.Tensor | None]:
        """Returns tensors on meta. The kernel shows their shapes and types for no tokens."""
        count = len(given["hidden"])

        def emptied(value: Any) -> Any:
            is_tensor = isinstance(value, torch.Tensor)
            return torch.zeros(0, *value.shape[1:], dtype=value.dtype) if is_tensor else value

        with torch.no_grad():
            scores = self._run({name: emptied(value) for name, value in given.items()})
        return [
            None if own is None else own.new_empty(count, *own.shape[1:], device="meta")
            for own in scores
        ]

    def _on_shards(self, given: dict[str, Any], mesh: _C.Mesh) -> list[torch.Tensor | None]:
        operands = {name: value for name, value in given.items() if torch.is_tensor(value)}
        operands["hidden"] = _dealt_out(operands["hidden"], mesh)
        local: list[torch.Tensor | None] = []

        def score(shards: Sequence[torch.Tensor], _: Any) -> list[Any]:
            local.extend(self._run(given | dict(zip(operands, shards, strict=True))))
            return local[:1]

        def like(shape: Sequence[int]) -> list[torch.Tensor]:
            return [torch.empty(len(given["hidden"]), *shape, device="meta")]

        signature = _signature(operands, like(()))
        (first,) = _C.run_foreign_kernel(_NODE_NAME, signature, [*operands.values()], mesh, score)

        def split_as_first(own: torch.Tensor) -> torch.Tensor:
            signature = _signature({"first": first}, like(own.shape[1:]))
            return _C.run_foreign_kernel(_NODE_NAME, signature, [first], mesh, lambda *_: [own])[0]

        return [first, *(None if own is None else split_as_first(own) for own in local[1:])]

    def score(self, given: dict[str, Any]) -> _Scores:
        operands = {name: value for name, value in given.items() if torch.is_tensor(value)}
        if (mesh := mesh_among(list(operands.values()))) is None:
            return self._run(given)
        with unwatched():
            if any(map(_C.is_shape_only, operands.values())):
                scores = [
                    None
                    if own is None
                    else _C.make_shape_only(mesh, own.shape, own.stride(), own.dtype)
                    for own in self._like_scores(given)
                ]
            else:
                scores = self._on_shards(given, mesh)
            if recording := current_recording():
                results = [own for own in scores if own is not None]
                signature = _signature(operands, results)
                recording.capture.add_kernel(
                    _NODE_NAME, signature, list(operands.values()), results, False
                )
        return tuple(scores)


class _ScoringLinear(nn.Linear):
    """A head that runs the kernel as a call of its own.

    Its weight is then gathered and staged as any module's, and a step can cut the batch up to it.
    """

    # What a trainer has put in place of its `forward`, as GRPO does to compute in fp32.
    own_forward: Callable[[torch.Tensor], torch.Tensor] | None

    def forward(self, input: torch.Tensor, fused: _FusedHead | None = None, **others: Any) -> Any:
        if fused is None:
            return (self.own_forward or super().forward)(input)
        return fused.score({"hidden": input, "weight": self.weight, "bias": self.bias, **others})


_heads: weakref.WeakSet[_ScoringLinear] = weakref.WeakSet()


@functools.cache
def _replace_function(library: Any) -> None:
    library._ChunkedLogProbFunction = _FusedHead(library._ChunkedLogProbFunction)
    # On a GPU it would first pick the tokens with labels, whose number no capture can know.
    library._use_triton = lambda _: False


def score_on_shards(model: nn.Module) -> None:
    """Prepares a model that is about to be split, if TRL has given it its fused head."""
    library = sys.modules.get("trl.trainer.utils")
    if not hasattr(library, "_ChunkedLogProbFunction"):
        return
    _replace_function(library)
    for owner in hugging_face_models_in(model)[:1]:
        head = owner.get_output_embeddings()
        # An adapter library keeps a trained copy within a wrapper.
        for module in head.modules() if head is not None else ():
            if type(module) is nn.Linear:
                module.__class__ = _ScoringLinear
                vars(module)["own_forward"] = vars(module).pop("forward", None)
            if isinstance(module, _ScoringLinear):
                _heads.add(module)
