"""A causal language model's loss, without ever holding all of its logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from shardwright import _C
from shardwright._hf.interface import hugging_face_models_in
from shardwright._model.batch import IGNORED_LABEL


class UnchunkableLossError(ValueError):
    """Running the model has shown that its loss is not the usual one of its head's logits."""


def _has_causal_loss(owner: Any) -> bool:
    from transformers.loss.loss_utils import ForCausalLMLoss

    return owner.loss_function is ForCausalLMLoss


def _last_position(hidden: torch.Tensor) -> torch.Tensor:
    if not _C.is_distributed(hidden) or _C.mesh_of(hidden).context_size == 1:
        return hidden[..., -1:, :]
    # A slice would gather all tokens first.
    others = torch.arange(1 - hidden.shape[-2], 1, device=hidden.device)[:, None] < 0
    return hidden.masked_fill(others, 0).sum(-2, keepdim=True).to(hidden.dtype)


class ChunkedLoss:
    """Works out the loss inside the model's head, and hands it to the model as its loss function.

    The model still adds its auxiliary losses. It gets logits for the last position only.
    """

    def __init__(self, model: nn.Module, chunk: int) -> None:
        # An adapter library wraps the model that has the head.
        owners = hugging_face_models_in(model)
        head = owners[0].get_output_embeddings() if owners else None
        if type(head) is not nn.Linear or not _has_causal_loss(owners[0]):
            raise ValueError(
                "loss_chunk needs a Hugging Face causal language model whose head is an nn.Linear"
            )
        self._owner, self._head, self._chunk = owners[0], head, chunk
        self._usual_loss = self._owner.loss_function
        self._keywords: dict[str, Any] = {}
        self._result: tuple[torch.Tensor, torch.Tensor] | None = None

    def install(self, model: nn.Module) -> None:
        self._head.forward = self._run_head  # type: ignore[method-assign,assignment]
        self._owner.loss_function = self._take_loss
        model.register_forward_pre_hook(self._begin, with_kwargs=True)
        model.register_forward_hook(self._end, always_call=True)

    def _begin(self, model: nn.Module, arguments: Any, keywords: dict[str, Any]) -> None:
        self._keywords = keywords

    def _end(self, model: nn.Module, arguments: Any, output: Any) -> None:
        unused, self._keywords, self._result = self._result, {}, None
        if unused is not None and output is not None:
            raise UnchunkableLossError(
                "this model computes its loss in a way of its own, so loss_chunk cannot be used"
            )

    def _run_head(self, hidden: torch.Tensor) -> torch.Tensor:
        weight, bias, given = self._head.weight, self._head.bias, self._keywords
        if given.get("labels") is None:
            return F.linear(hidden, weight, bias)
        ignored = given.get("ignore_index", IGNORED_LABEL)
        targets = given.get("shift_labels")
        if targets is None:
            targets = F.pad(given["labels"][..., 1:], (0, 1), value=ignored)
        divisor = given.get("num_items_in_batch")
        if divisor is not None:
            divisor = torch.as_tensor(divisor).to(hidden.device)
        loss = _C.chunked_cross_entropy(
            hidden.flatten(0, -2),
            weight,
            bias,
            targets.flatten().to(hidden.device),
            ignored,
            divisor,
            self._chunk,
        )
        self._result = loss, F.linear(_last_position(hidden), weight, bias)
        return self._result[1]

    def _take_loss(self, logits: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        if self._result is None:
            return self._usual_loss(logits, *arguments, **keywords)
        (loss, own_logits), self._result = self._result, None
        if logits is not own_logits and not torch.equal(
            logits.nan_to_num(), own_logits.nan_to_num().to(logits.dtype)
        ):
            raise UnchunkableLossError(
                "this model changes its logits after its head, so loss_chunk cannot be used"
            )
        return loss
