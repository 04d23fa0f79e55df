"""fully_shard, with the arguments of PyTorch's."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

from torch import nn

from shardwright import _C
from shardwright._hf.model_methods import adapt_methods
from shardwright._hf.parameter_adapters import run_parameter_adapters
from shardwright._job.devices import default_device_type
from shardwright._job.job import current_job
from shardwright._parallel.fsdp.controls import add_controls
from shardwright._parallel.fsdp.sites import Site, site_of
from shardwright._parallel.fsdp.units import (
    ShardGroup,
    ShardRequest,
    Unit,
    engine_for,
    make_units,
    register_slots,
)
from shardwright._plan.policies import MixedPrecisionPolicy, OffloadPolicy, ShardingPolicy
from shardwright._tensor.derived_meshes import joined
from shardwright._tensor.mesh import DeviceMesh, init_device_mesh, mesh_or_current
from shardwright._tensor.parameters import swappable_parameters
from shardwright._tensor.state_dicts import keep_tensors_on_load

Modules = TypeVar("Modules", bound=nn.Module | Sequence[nn.Module])


def _own_parameters(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Parameter]]:
    """Yields the parameters that no sharded module below this one gathers."""
    yield from module.named_parameters(prefix, recurse=False)
    for name, child in module.named_children():
        if site_of(child) is None:
            yield from _own_parameters(child, f"{prefix}.{name}" if prefix else name)


def _request(name: str, parameter: nn.Parameter, mesh: _C.Mesh) -> ShardRequest:
    if not _C.is_distributed(parameter) or Unit.owning(parameter):
        return ShardRequest(name, parameter, mesh, _C.ShapedLayout.replicated(parameter.shape))
    own, layout = _C.mesh_of(parameter), _C.layout_of(parameter)
    if (joint := joined(mesh, own)) is None:
        raise ValueError(
            f"{name} is on {DeviceMesh._of(own)}, and cannot also be sharded over "
            f"{DeviceMesh._of(mesh)}. "
            'Take both from one mesh, as mesh["tp"] and mesh["dp"].'
        )
    first = len(mesh.root_axes)
    return ShardRequest(
        name,
        parameter,
        joint,
        layout.on_axes(range(first, first + len(own.root_axes))),
        own,
        layout,
    )


def _default_mesh() -> DeviceMesh:
    device_type = default_device_type()
    return init_device_mesh(device_type, (current_job(device_type).rank_count,))


def _check_modules(modules: Sequence[nn.Module]) -> None:
    for module in modules:
        if not isinstance(module, nn.Module):
            raise TypeError(
                f"fully_shard takes a module or a list of them, not a {type(module).__name__}"
            )
        if type(module).forward is nn.Module.forward and "forward" not in vars(module):
            raise ValueError(
                f"a {type(module).__name__} is never called, so shard the modules in it, or one "
                "around it"
            )
        if site_of(module) is not None:
            raise ValueError(f"this {type(module).__name__} is already sharded")


def fully_shard(
    module: Modules,
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: Callable[[nn.Parameter], Any] | None = None,
    mp_policy: MixedPrecisionPolicy = MixedPrecisionPolicy(),  # noqa: B008  # it is frozen
    offload_policy: OffloadPolicy = OffloadPolicy(),  # noqa: B008
    ignored_params: Collection[nn.Parameter] | None = None,
    dp_mesh_dims: None = None,
    zero_stage: int = 3,
) -> Modules:
    """Shards a module's parameters in place, as PyTorch's FSDP2 does, and returns the module.

    Apply it to each block, and then to the whole model. Each rank then runs its own batch on plain
    tensors, and gradients are averaged. The weights are those of the mesh's first rank.

    Args:
        module: A module, or a list of modules that are gathered together.
        mesh: The ranks to shard over, by default all. A mesh of two axes replicates over the first,
            and shards over the second.
        reshard_after_forward: Whether gathered weights are freed between the forward and the
            backward pass. An int means True.
        shard_placement_fn: It changes nothing, because parameters always lie in one flat buffer.
        mp_policy: A `MixedPrecisionPolicy`.
        offload_policy: A `CPUOffloadPolicy` keeps the shards in host memory.
        ignored_params: Parameters to leave as they are.
        dp_mesh_dims: It must be None.
        zero_stage: What is sharded, as in ZeRO: 1 for the optimizer's state, 2 for the gradients
            too, and 3 for the weights too.

    Example: docs/reference/hand-written.md#fully_shard
    """
    modules = [module] if isinstance(module, nn.Module) else list(module)
    _check_modules(modules)
    mesh = _default_mesh() if mesh is None else mesh_or_current(mesh)
    if mesh.ndim > 2 or dp_mesh_dims is not None:
        raise ValueError(
            "fully_shard takes no dp_mesh_dims, and a mesh of one or two data axes alone, such as "
            f"mesh['dp']; got {mesh}"
        )
    mesh._expect_member()
    policy = ShardingPolicy(mp_policy, offload_policy, zero_stage, divisor=mesh.size())
    group = ShardGroup(mesh._handle, mesh.shape[-1], tuple(range(mesh.ndim)))
    engine = engine_for(group)
    ignored = set(map(id, ignored_params or ()))
    named = {
        id(parameter): (name, parameter)
        for target in modules
        for name, parameter in _own_parameters(target)
    }
    requests = [_request(*pair, mesh._handle) for key, pair in named.items() if key not in ignored]
    with swappable_parameters(nn.ModuleList(modules)):
        units = make_units(engine, group, requests, policy)
    for target in modules:
        register_slots(target)
        for buffer in target.buffers():
            if not buffer.is_meta and not _C.is_distributed(buffer):
                buffer.data = buffer.to(mesh._handle.device)
        reshards = None if reshard_after_forward is None else bool(reshard_after_forward)
        Site(target, engine, group, units, mp_policy, reshards)
        add_controls(target)
        adapt_methods(target)
        run_parameter_adapters(target, {})
        keep_tensors_on_load(target)
    return module
