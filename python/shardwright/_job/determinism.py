"""Making a run give the same bits each time, on the same devices and layout."""

import os

import torch


def make_deterministic() -> None:
    """Must be called before an accelerator or its communicator is first used."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # Sums within a switch, and NCCL's choice among its algorithms, may change their order.
    os.environ.setdefault("NCCL_ALGO", "Ring")
    os.environ.setdefault("FLASH_ATTENTION_DETERMINISTIC", "1")
    torch.backends.cudnn.benchmark = False
    torch.use_deterministic_algorithms(True)
    # Nothing here reads what it has not written, and filling would cost a pass over every tensor.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
