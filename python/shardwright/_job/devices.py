"""Which device a rank computes on."""

import os

import torch
import torch.distributed as dist

from shardwright._job.launcher import launched_number

# NCCL's own switch for several ranks on one GPU.
SHARING_VARIABLE = "NCCL_MULTI_RANK_GPU_ENABLE"


def default_device_type() -> str:
    """Names the accelerator, unless there is none, or the program's job is for CPUs alone."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    is_for_cpus = dist.is_initialized() and dist.get_backend() in ("gloo", "cpu:gloo", "mpi")
    return "cpu" if accelerator is None or is_for_cpus else accelerator.type


def chosen_index(device_type: str) -> int:
    """Gives the current device's index, which is 0 also if the program has chosen none."""
    if torch.device(device_type).index is not None:
        raise ValueError(f"a mesh takes a device type such as 'cuda', not '{device_type}'")
    if device_type == "cpu":
        return 0
    module = torch.get_device_module(device_type)
    if not module.is_available():
        raise ValueError(f"this machine has no '{device_type}' device")
    # Asking would create a context on the first GPU, in every rank.
    return int(module.current_device()) if module.is_initialized() else 0


def select_device(device_type: str, index: int | None) -> torch.device:
    """Makes a device the current one, by default the local rank's."""
    if device_type == "cpu":
        return torch.device("cpu")
    module = torch.get_device_module(device_type)
    if index is None:
        index = launched_number("LOCAL_RANK", 0) % module.device_count()
    module.set_device(index)
    return torch.device(device_type, index)


def local_device(device_type: str) -> torch.device:
    """Selects the device that the program chose, or else the job's, or else the local rank's."""
    index: int | None = chosen_index(device_type) or None
    bound = dist.group.WORLD.bound_device_id if dist.group.WORLD else None
    if index is None and bound is not None and bound.type == device_type:
        index = bound.index
    return select_device(device_type, index)


def device_name_and_memory(device_type: str) -> tuple[str, float]:
    module = torch.get_device_module(device_type)
    properties = module.get_device_properties(local_device(device_type))
    return str(properties.name), float(properties.total_memory)


def may_share_devices() -> bool:
    return os.environ.get(SHARING_VARIABLE) == "1"


def ranks_per_device(device_type: str, ranks_per_host: int) -> int:
    if device_type == "cpu" or not may_share_devices():
        return 1
    return -(-ranks_per_host // int(torch.get_device_module(device_type).device_count()))


def allow_shared_devices(device_type: str, rank: int) -> None:
    """Makes each rank look like a host, since an older NCCL refuses two of a host on one GPU."""
    if ranks_per_device(device_type, launched_number("LOCAL_WORLD_SIZE", 1)) > 1:
        os.environ["NCCL_HOSTID"] = f"shardwright-rank-{rank}"


def computes_in_bf16(device_type: str) -> bool:
    """Says whether the device has bf16 arithmetic of its own."""
    if device_type != "cuda":
        return device_type != "cpu"
    index = launched_number("LOCAL_RANK", 0) % torch.cuda.device_count()
    return torch.cuda.get_device_capability(index)[0] >= 8


def is_out_of_memory(error: BaseException | None) -> bool:
    """PyTorch has a class of errors for accelerators, but only a text for the CPU's allocator."""
    if error is None:
        return False
    return (
        isinstance(error, torch.OutOfMemoryError | MemoryError)
        or (isinstance(error, RuntimeError) and str(error).startswith("[enforce fail at alloc_cpu"))
        or is_out_of_memory(error.__cause__)
    )
