"""Seeding the random numbers of distributed tensors."""

import torch

from shardwright._mesh import DeviceMesh


def manual_seed(seed: int, device_mesh: DeviceMesh | None = None) -> None:
    """Seeds random operators on distributed and on plain tensors, as torch.manual_seed does.

    A mesh follows the seed of its lowest rank, whatever its other ranks were given. There is no
    state for each mesh, so `device_mesh` changes nothing.
    """
    torch.manual_seed(seed)


def generators_of(device: torch.device) -> list[torch.Generator]:
    """The default ones that a computation on the device draws from."""
    if device.type == "cpu":
        return [torch.default_generator]
    module = torch.get_device_module(device)
    return [torch.default_generator, module.default_generators[device.index]]
