"""Muon (Jordan et al., 2024) for matrices, and AdamW for the other parameters."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim.adamw import adamw

from shardwright import _C

# What multiplies the learning rate for a matrix of that many rows and columns.
_ADJUSTMENTS: dict[str | None, Callable[[int, int], float]] = {
    None: lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}


def parameter_groups(model: nn.Module) -> list[dict[str, Any]]:
    """Separates the embeddings and the head from the rest, because they do better under AdamW."""
    tables: list[Any] = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    tables += filter(None, [getattr(model, "get_output_embeddings", lambda: None)()])
    in_tables = {id(parameter) for table in tables for parameter in table.parameters()}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [
        {
            "params": [weight for weight in trained if (id(weight) not in in_tables) == uses_muon],
            "use_muon": uses_muon,
        }
        for uses_muon in (True, False)
    ]


class Muon(torch.optim.Optimizer):
    """The Muon optimizer, with each matrix orthogonalised by one rank of its mesh.

    Its update is that of `torch.optim.Muon`. Parameters that are not matrices get AdamW instead,
    and so do those of a group with `use_muon=False`.

    Args:
        params: Parameters, groups of them, or a model. The embeddings and the head of a model get
            AdamW.
        lr: The learning rate.
        weight_decay: The decoupled weight decay.
        momentum: The factor of the momentum.
        nesterov: Whether to use Nesterov's momentum.
        ns_coefficients: The coefficients of the Newton-Schulz iteration that orthogonalises.
        eps: Keeps that iteration from dividing by zero.
        ns_steps: The number of its steps.
        adjust_lr_fn: How the rate follows a matrix's shape: "original" or "match_rms_adamw".
        adamw_lr: The learning rate of the parameters that get AdamW. The default is `lr`.
        adamw_betas, adamw_eps: The other options of AdamW.

    Example: docs/guides/own-loop.md#use-the-muon-optimizer
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        adamw_lr: float | None = None,
        adamw_betas: tuple[float, float] = (0.9, 0.999),
        adamw_eps: float = 1e-8,
    ) -> None:
        if adjust_lr_fn not in _ADJUSTMENTS:
            raise ValueError(f"adjust_lr_fn is one of {list(_ADJUSTMENTS)}, not {adjust_lr_fn!r}")
        if min(lr, weight_decay, eps, ns_steps, adamw_lr or 0, adamw_eps) < 0 or not all(
            0 <= rate < 1 for rate in (momentum, *adamw_betas)
        ):
            raise ValueError(
                "momentum and adamw_betas must be in [0, 1), and no other number negative"
            )
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "adamw_lr": adamw_lr,
            "adamw_betas": adamw_betas,
            "adamw_eps": adamw_eps,
            "use_muon": True,
        }
        super().__init__(
            parameter_groups(params) if isinstance(params, nn.Module) else params, defaults
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds one group for each algorithm, so that a scheduler scales both learning rates."""
        listed = param_group["params"]
        entries = [listed] if isinstance(listed, torch.Tensor) else list(listed)

        def takes_muon(entry: Any) -> bool:
            parameter = entry[1] if isinstance(entry, tuple) else entry
            return bool(
                param_group.get("use_muon", True) and parameter.dim() == 2 and parameter.numel() > 0
            )

        for uses_muon in (True, False):
            group = {
                **param_group,
                "params": [entry for entry in entries if takes_muon(entry) == uses_muon],
                "use_muon": uses_muon,
            }
            if not uses_muon and self.defaults["adamw_lr"] is not None:
                group.setdefault("lr", self.defaults["adamw_lr"])
            if not param_group.get("use_muon", True):
                # A group that is AdamW's alone may use AdamW's names.
                group |= {
                    f"adamw_{name}": group[name] for name in ("betas", "eps") if name in group
                }
            if group["params"]:
                super().add_param_group(group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            (self._step_muon if group["use_muon"] else self._step_adamw)(parameters, group)
        return loss

    def _state(self, parameter: torch.Tensor, name: str) -> torch.Tensor:
        state = self.state[parameter]
        if name not in state:
            state[name] = (
                torch.zeros((), device="cpu") if name == "step" else torch.zeros_like(parameter)
            )
        value: torch.Tensor = state[name]
        return value

    def _step_muon(self, matrices: list[Any], group: dict[str, Any]) -> None:
        lr, momentum = float(group["lr"]), group["momentum"]

        def direction(index: int) -> torch.Tensor:
            gradient: torch.Tensor = matrices[index].grad
            average = self._state(matrices[index], "momentum_buffer").lerp_(gradient, 1 - momentum)
            return gradient.lerp(average, momentum) if group["nesterov"] else average

        def apply(index: int, update: torch.Tensor) -> None:
            rate = lr * _ADJUSTMENTS[group["adjust_lr_fn"]](*update.shape)
            matrices[index].mul_(1 - lr * group["weight_decay"]).add_(update, alpha=-rate)

        _C.orthogonalise_each(
            matrices, group["ns_coefficients"], group["ns_steps"], group["eps"], direction, apply
        )

    def _step_adamw(self, parameters: list[Any], group: dict[str, Any]) -> None:
        averages, squares, steps = (
            [self._state(parameter, name) for parameter in parameters]
            for name in ("exp_avg", "exp_avg_sq", "step")
        )
        first, second = group["adamw_betas"]
        adamw(
            parameters,
            [parameter.grad for parameter in parameters],
            averages,
            squares,
            [],
            steps,
            amsgrad=False,
            beta1=first,
            beta2=second,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["adamw_eps"],
            maximize=False,
        )
