"""Applying hand-written plans to modules."""

import copy
import warnings
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from shardwright import _C
from shardwright._tensor.mesh import DeviceMesh, mesh_or_current
from shardwright._tensor.parameters import distribute_parameter, swappable_parameters
from shardwright._tensor.styles import ParallelStyle
from shardwright._tensor.tensor import distribute_tensor


def _matching_modules(module: nn.Module, path: str) -> list[nn.Module]:
    matches = [module]
    for pattern in path.split(".") if path else []:
        matches = [
            child
            for parent in matches
            for name, child in parent.named_children()
            if fnmatchcase(name, pattern)
        ]
    return matches


def parallelize_module(
    module: nn.Module,
    device_mesh: DeviceMesh | None = None,
    parallelize_plan: ParallelStyle | Mapping[str, ParallelStyle] | None = None,
    *,
    src_data_rank: int | None = 0,
) -> nn.Module:
    """Splits a module in place by a hand-written plan for tensor parallel, and returns it.

    Args:
        module: The module, or a whole model.
        device_mesh: A mesh of one axis. The default is that of the enclosing `with mesh:`.
        parallelize_plan: One `ParallelStyle`, or a dict from paths such as "layers.*.mlp.up" to
            styles.
        src_data_rank: The index in the mesh of the rank whose weights count. With None, each rank
            slices its own.

    Example: docs/reference/hand-written.md#tensor-parallel-styles
    """
    mesh = mesh_or_current(device_mesh)
    if mesh.ndim != 1:
        raise ValueError(
            f'tensor parallel takes a mesh of one axis, such as mesh["tp"], not {mesh}'
        )
    if parallelize_plan is None:
        warnings.warn("parallelize_module was given no plan, and changes nothing", stacklevel=2)
        return module
    plan = parallelize_plan if isinstance(parallelize_plan, Mapping) else {"": parallelize_plan}
    for path, style in plan.items():
        if not isinstance(style, ParallelStyle):
            raise TypeError(f"the plan for '{path}' is {style!r}, not one of Shardwright's styles")
    for path, style in plan.items():
        matches = _matching_modules(module, path)
        if not matches:
            warnings.warn(f"the plan names '{path}', which matches no module", stacklevel=2)
        applied = copy.copy(style)
        applied.src_data_rank = src_data_rank
        for match in matches:
            with swappable_parameters(match):
                applied._apply(match, mesh)
    return module


def distribute_module(
    module: nn.Module,
    device_mesh: DeviceMesh | None = None,
    partition_fn: Callable[[str, nn.Module, DeviceMesh], None] | None = None,
    input_fn: Callable[[nn.Module, Any, DeviceMesh], Any] | None = None,
    output_fn: Callable[[nn.Module, Any, DeviceMesh], Any] | None = None,
) -> nn.Module:
    """Makes all of a module's parameters distributed tensors, in place, and returns the module.

    Args:
        module: The module, or a whole model.
        device_mesh: The mesh. The default is that of the enclosing `with mesh:`.
        partition_fn: It is called with the name of each submodule, the submodule and the mesh, and
            may split that one's parameters. All others are replicated.
        input_fn: It is called with the module, its inputs and the mesh, and returns the inputs to
            use.
        output_fn: The same for the module's outputs.

    Example:
        layer = sw.distribute_module(torch.nn.Linear(4, 4), mesh["tp"])
        assert layer.weight.placements == (sw.Replicate(),)
    """
    mesh = mesh_or_current(device_mesh)
    with swappable_parameters(module):
        if partition_fn is not None:
            for name, submodule in module.named_modules():
                partition_fn(name, submodule, mesh)
        for name, parameter in module.named_parameters():
            if not _C.is_distributed(parameter):
                distribute_parameter(name, parameter, mesh, None, 0)
    for submodule in module.modules():
        for name, buffer in submodule.named_buffers(recurse=False):
            if not _C.is_distributed(buffer):
                setattr(submodule, name, distribute_tensor(buffer, mesh))
    if input_fn is not None:
        module.register_forward_pre_hook(lambda called, inputs: input_fn(called, inputs, mesh))
    if output_fn is not None:
        module.register_forward_hook(lambda called, _, output: output_fn(called, output, mesh))
    return module
