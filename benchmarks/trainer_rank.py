"""One rank of trainer_scripts.py: runs examples/sft.py, a step at a time when it is told to.

Its arguments are the port of the benchmark's store, the rival's name, and the script's own.
"""

import datetime
import json
import re
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import torch.distributed as dist
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from transformers import TrainerCallback
from transformers import trainer as trainer_module

SCRIPT = Path(__file__).parents[1] / "examples" / "sft.py"
port, rival, *words = sys.argv[1:]
store = dist.TCPStore("127.0.0.1", int(port), timeout=datetime.timedelta(hours=1))


class Turns(TrainerCallback):
    """A turn runs from the end of one step to the end of the next, with its data and its log."""

    started = 0.0

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        seconds, step = time.perf_counter() - self.started, state.global_step
        store.set(f"{rival}/{step}/{dist.get_rank()}", str(seconds))
        store.wait([f"{rival}/{step}/go"])
        self.started = time.perf_counter()


def allow_fsdp_on_cpus() -> None:
    """accelerate runs FSDP only on accelerators, and on CPUs takes DDP without a word."""
    usual = AcceleratorState.__init__

    def initialize(state: Any, *arguments: Any, **keywords: Any) -> None:
        usual(state, *arguments, **keywords)
        if (plugin := keywords.get("fsdp_plugin")) is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, plugin

    AcceleratorState.__init__ = initialize
    # Its saving fails on CPUs, and is no part of a step.
    trainer_module.Trainer.save_model = lambda *_, **__: None  # type: ignore[method-assign]


if rival == "FSDP":
    allow_fsdp_on_cpus()
trainer_module.DEFAULT_CALLBACKS.append(Turns)  # type: ignore[arg-type]
sys.argv = [str(SCRIPT), *words]
trainer = runpy.run_path(str(SCRIPT), run_name="__main__")["trainer"]
if wrapper := {"DDP": DistributedDataParallel, "FSDP": FSDPModule}.get(rival):
    assert isinstance(trainer.model_wrapped, wrapper), f"the trainer has not used {rival}"
peak = int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
outcome = {"peak": peak, "loss": trainer.state.log_history[-1]["train_loss"]}
store.set(f"{rival}/end/{dist.get_rank()}", json.dumps(outcome))
