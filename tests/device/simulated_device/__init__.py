"""A simulated accelerator, "sim", that is strict where CUDA and NCCL are. It is only for tests."""

import datetime


def _create_backend(store, rank, size, timeout):
    import _simulator
    import torch.distributed as dist

    # The simulated backend keeps the time-out itself.
    wire = dist.ProcessGroupGloo(store, rank, size, datetime.timedelta(hours=1))
    return _simulator.make_backend(wire, timeout)


def install():
    """torch calls this when it is imported."""
    import _simulator
    import torch
    import torch.distributed as dist

    from simulated_device import cuda_operators, device_module

    torch.utils.rename_privateuse1_backend("sim")
    _simulator.install()
    torch._register_device_module("sim", device_module)
    dist.Backend.register_backend("simccl", _create_backend, devices=["sim"])
    cuda_operators.register()
