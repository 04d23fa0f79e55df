"""Where a step's time goes, and how much of the devices' arithmetic it uses."""

import time
from collections import defaultdict

import torch

from shardwright import _C
from shardwright._parallel.state import state_of
from shardwright._plan.data_sheets import peak_flops_of
from shardwright._plan.machine_rates import Stopwatch, product_rate
from shardwright._train.trainer import Trainer

PARTS = ("compute", "communication", "bubbles", "data")


def data_sheet_flops(device: torch.device, in_bf16: bool) -> float | None:
    return peak_flops_of(
        torch.cuda.get_device_name(device) if device.type == "cuda" else "", in_bf16
    )


def _peak_flops(job: _C.Mesh, in_bf16: bool) -> float:
    """Returns one rank's peak rate. For an unknown device it measures a large product."""
    if known := data_sheet_flops(job.device, in_bf16):
        return known
    with torch.random.fork_rng(devices=[]):
        return product_rate(Stopwatch(job), torch.bfloat16 if in_bf16 else torch.float32)


class TimeUse:
    """Splits each step's time into parts. Every rank must make one, and make the same calls."""

    def __init__(self, trainer: Trainer, peak_flops: float | None) -> None:
        state = state_of(trainer.model)
        self._job, flops = state.job_mesh, state.info and state.info.flops
        self._flops_per_token = flops.in_row_of(trainer.inputs.seq_len) if flops else 0
        peak_flops = peak_flops or _peak_flops(self._job, trainer.inputs.dtype == "bf16")
        self._peak = peak_flops * len(self._job.grid.ranks)
        self._totals: dict[str, float] = defaultdict(float)

    def record(
        self, started: float, data: float, ledger: _C.WaitLedger, tokens: int
    ) -> dict[str, float]:
        """Returns the times of a step that ends now: the ranks' means, which sum to `seconds`."""
        waits, seconds = ledger.seconds(), time.perf_counter() - started
        shares = torch.tensor([*waits, data], dtype=torch.float64) / seconds
        others = (self._job.all_gather(shares).mean(0) * seconds).tolist()
        parts = dict(zip(PARTS, [seconds - sum(others), *others], strict=True))
        busy = tokens * self._flops_per_token / self._peak
        for name, value in (*parts.items(), ("busy", busy), ("all", seconds)):
            self._totals[name] += value
        named = {f"{name}_seconds": value for name, value in parts.items()}
        return {"seconds": seconds, **named, "mfu": busy / seconds}

    def summary(self) -> str:
        total = self._totals["all"]
        parts = ", ".join(f"{self._totals[name] / total:.0%} {name}" for name in PARTS)
        peak = self._peak / len(self._job.grid.ranks) / 1e12
        return (
            f"Time: {parts}. MFU: {self._totals['busy'] / total:.1%} of {peak:.3g} TFLOP/s a rank."
        )
