"""What PyTorch can do on this processor, which is private in torch 2.11 to 2.16."""

import platform

import torch


def types_without_fast_products() -> list[torch.dtype]:
    """Returns the 16-bit types whose products PyTorch leaves to a plain loop."""
    if platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available():
        return []
    is_fast = {
        torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported(),
        torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported(),
    }
    return [dtype for dtype in is_fast if not is_fast[dtype]]
