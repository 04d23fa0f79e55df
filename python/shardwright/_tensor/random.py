"""The random numbers of distributed tensors: their seed, and their kernel for CUDA."""

import functools
from collections.abc import Callable

import torch

from shardwright._compat.operators import jit_cuda_kernel
from shardwright._tensor.mesh import DeviceMesh


def manual_seed(seed: int, device_mesh: DeviceMesh | None = None) -> None:
    """Seeds random operators on distributed and on plain tensors, as `torch.manual_seed` does.

    Args:
        seed: The seed. A mesh follows that of its lowest rank, whatever its other ranks were given.
        device_mesh: It changes nothing, because there is no state for each mesh.

    Example: docs/reference/tensors.md#random-numbers
    """
    torch.manual_seed(seed)


def generators_of(device: torch.device) -> list[torch.Generator]:
    """Returns the default generators that a computation on the device draws from."""
    if device.type == "cpu":
        return [torch.default_generator]
    module = torch.get_device_module(device)
    return [torch.default_generator, module.default_generators[device.index]]


# The same bits as `counter_uniform` gives on the CPU, in the integers that hold its doubles.
_CUDA_UNIFORM = """
template <typename T> T counter_uniform(T outer, T inner) {
  unsigned long long bits = (unsigned long long)outer + (unsigned long long)inner;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL;
  bits = (bits ^ (bits >> 31)) >> 12;
  return __double_as_longlong(((double)bits + 0.5) / 4503599627370496.0);
}
"""


@functools.cache
def _cuda_uniform() -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    return jit_cuda_kernel(_CUDA_UNIFORM)


_kernels = torch.library.Library("shardwright", "IMPL")
_kernels.impl(
    "counter_uniform",
    lambda outer, inner: _cuda_uniform()(outer, inner).view(torch.float64),
    "CUDA",
)
