"""PyTorch's tensor-parallel styles. Outputs stay distributed unless `use_local_output` is set."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import nn

from shardwright import _C
from shardwright._C import Placement, Replicate, Shard
from shardwright._tensor.mesh import DeviceMesh
from shardwright._tensor.overlap import scatter_while_multiplying
from shardwright._tensor.parameters import distribute_parameter
from shardwright._tensor.tensor import DTensor

_OneOrMore: TypeAlias = Placement | Sequence[Placement | None] | None


class ParallelStyle(ABC):
    """The base class of the styles, which tell `parallelize_module` how to split one module.

    Example:
        style: sw.ParallelStyle = sw.ColwiseParallel()
        sw.parallelize_module(torch.nn.Linear(4, 8), mesh["tp"], style)
    """

    src_data_rank: int | None = 0

    @abstractmethod
    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module: ...

    def _distribute(
        self, module: nn.Module, mesh: DeviceMesh, placements: Mapping[str, Placement]
    ) -> None:
        for name, parameter in module.named_parameters():
            placement = placements.get(name, Replicate())
            distribute_parameter(name, parameter, mesh, [placement], self.src_data_rank)


def _convert(
    value: Any,
    mesh: DeviceMesh,
    given: Placement | None,
    desired: Placement | None,
    to_local: bool = False,
) -> Any:
    """Moves a tensor to `desired`. `given` says how a plain one is split already."""
    if given is None:
        return value
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"a layout was given for a {type(value).__name__}, which is not a tensor")
    if not _C.is_distributed(value):
        value = DTensor.from_local(value, mesh, [given])
    if desired is not None:
        value = _C.redistribute(value, mesh._handle, [desired], is_beside_product=True)
    return _C.local_of(value, False, None) if to_local else value


def _convert_first_input(
    module: nn.Module, mesh: DeviceMesh, given: Placement, desired: Placement
) -> None:
    module.register_forward_pre_hook(
        lambda _, inputs: inputs and (_convert(inputs[0], mesh, given, desired), *inputs[1:])
    )


def _convert_output(module: nn.Module, mesh: DeviceMesh, desired: Placement, local: bool) -> None:
    module.register_forward_hook(
        lambda _, inputs, output: _convert(output, mesh, Replicate(), desired, local)
    )


def _is_linear(style: ParallelStyle, module: nn.Module) -> bool:
    if not isinstance(module, nn.Linear | nn.Embedding):
        raise NotImplementedError(
            f"{type(style).__name__} splits nn.Linear and nn.Embedding, not "
            f"{type(module).__name__}. shardwright.parallelize splits any model."
        )
    return isinstance(module, nn.Linear)


class ColwiseParallel(ParallelStyle):
    """Splits an `nn.Linear` or an `nn.Embedding` by its output features.

    Args:
        input_layouts: How a plain input lies. The default is replicated.
        output_layouts: How the output should lie. The default is split by its last dimension.
        use_local_output: Whether the module returns this rank's plain shard.

    Example: docs/reference/hand-written.md#tensor-parallel-styles
    """

    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = False,
    ) -> None:
        self._input_layout = input_layouts or Replicate()
        self._output_layout = output_layouts or Shard(-1)
        self.use_local_output = use_local_output

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        weight = Shard(0) if _is_linear(self, module) else Shard(1)
        self._distribute(module, device_mesh, {"weight": weight, "bias": Shard(0)})
        _convert_first_input(module, device_mesh, self._input_layout, Replicate())
        _convert_output(module, device_mesh, self._output_layout, self.use_local_output)
        return module


class RowwiseParallel(ParallelStyle):
    """Splits an `nn.Linear` by its input features, or an `nn.Embedding` by its rows.

    Args:
        input_layouts: How a plain input lies. For an `nn.Linear`, the default is split by its last
            dimension.
        output_layouts: How the output should lie. The default is replicated.
        use_local_output: Whether the module returns this rank's plain shard.

    Example: docs/reference/hand-written.md#tensor-parallel-styles
    """

    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = False,
    ) -> None:
        self._input_layout = input_layouts
        self._output_layout = output_layouts or Replicate()
        self.use_local_output = use_local_output

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        is_linear = _is_linear(self, module)
        self._distribute(module, device_mesh, {"weight": Shard(1) if is_linear else Shard(0)})
        desired = Shard(-1) if is_linear else Replicate()
        _convert_first_input(module, device_mesh, self._input_layout or desired, desired)
        _convert_output(module, device_mesh, self._output_layout, self.use_local_output)
        if isinstance(module, nn.Linear) and isinstance(self._output_layout, Shard):
            scatter_while_multiplying(module, device_mesh._handle, self._output_layout)
        return module


class SequenceParallel(ParallelStyle):
    """Runs a norm or dropout, with replicated parameters, on input that is split by its tokens.

    Args:
        sequence_dim: The dimension that has the tokens.
        use_local_output: Whether the module returns this rank's plain shard.

    Example: docs/reference/hand-written.md#tensor-parallel-styles
    """

    def __init__(self, *, sequence_dim: int = 1, use_local_output: bool = False) -> None:
        self._split = Shard(sequence_dim)
        self.use_local_output = use_local_output

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        self._distribute(module, device_mesh, {})
        _convert_first_input(module, device_mesh, self._split, self._split)
        if self.use_local_output:
            _convert_output(module, device_mesh, self._split, True)
        return module


def _paired(given: _OneOrMore, desired: _OneOrMore) -> list[tuple[Any, Any]]:
    def listed(layouts: _OneOrMore) -> Sequence[Placement | None]:
        return [layouts] if isinstance(layouts, Placement) else layouts or []

    if len(listed(given)) != len(listed(desired)):
        raise ValueError(f"the layouts {given} and the desired layouts {desired} differ in number")
    return list(zip(listed(given), listed(desired), strict=True))


def _convert_each(
    values: Sequence[Any], mesh: DeviceMesh, pairs: list[tuple[Any, Any]], to_local: bool
) -> tuple[Any, ...]:
    if len(values) != len(pairs):
        raise ValueError(f"{len(pairs)} layouts were given for {len(values)} values")
    return tuple(
        _convert(value, mesh, *pair, to_local) for value, pair in zip(values, pairs, strict=True)
    )


class PrepareModuleInput(ParallelStyle):
    """Moves a module's inputs into the layouts that it needs, before it runs.

    Args:
        input_layouts: How each positional input lies if it is plain. None leaves an input alone.
        desired_input_layouts: How each should lie.
        input_kwarg_layouts, desired_input_kwarg_layouts: The same for keyword arguments, by name.
        use_local_output: Whether the module is given plain shards.

    Example:
        gather = sw.PrepareModuleInput(
            input_layouts=sw.Shard(0), desired_input_layouts=sw.Replicate()
        )
        layer = sw.parallelize_module(torch.nn.ReLU(), mesh["tp"], gather)
        assert layer(torch.ones(3, 4)).shape == (6, 4)  # the rows of both ranks
    """

    def __init__(
        self,
        *,
        input_layouts: _OneOrMore = None,
        desired_input_layouts: _OneOrMore = None,
        input_kwarg_layouts: Mapping[str, Placement] | None = None,
        desired_input_kwarg_layouts: Mapping[str, Placement] | None = None,
        use_local_output: bool = False,
    ) -> None:
        self._positional = _paired(input_layouts, desired_input_layouts)
        self._given = input_kwarg_layouts or {}
        self._desired = desired_input_kwarg_layouts or {}
        self.use_local_output = use_local_output
        if self._given.keys() != self._desired.keys():
            raise ValueError("the given and the desired keyword layouts must have the same names")

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        local = self.use_local_output

        def prepare(_: nn.Module, inputs: Any, keywords: dict[str, Any]) -> tuple[Any, Any]:
            if self._positional:
                inputs = _convert_each(inputs, device_mesh, self._positional, local)
            return inputs, {
                name: _convert(
                    value, device_mesh, self._given.get(name), self._desired.get(name), local
                )
                for name, value in keywords.items()
            }

        module.register_forward_pre_hook(prepare, with_kwargs=True)
        return module


class PrepareModuleOutput(ParallelStyle):
    """Moves a module's outputs into other layouts, after it has run.

    Args:
        output_layouts: How each output lies if it is plain. None leaves an output alone.
        desired_output_layouts: How each should lie.
        use_local_output: Whether the module returns plain shards.

    Example:
        split = sw.PrepareModuleOutput(
            output_layouts=sw.Replicate(), desired_output_layouts=sw.Shard(0)
        )
        layer = sw.parallelize_module(torch.nn.ReLU(), mesh["tp"], split)
        assert layer(torch.ones(6, 4)).to_local().shape == (3, 4)
    """

    def __init__(
        self,
        *,
        output_layouts: _OneOrMore,
        desired_output_layouts: _OneOrMore,
        use_local_output: bool = False,
    ) -> None:
        self._pairs = _paired(output_layouts, desired_output_layouts)
        self.use_local_output = use_local_output

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        def prepare(_: nn.Module, inputs: Any, output: Any) -> Any:
            outputs = output if isinstance(output, tuple) else (output,)
            converted = _convert_each(outputs, device_mesh, self._pairs, self.use_local_output)
            return converted if isinstance(output, tuple) else converted[0]

        module.register_forward_hook(prepare)
        return module


class PrepareModuleInputOutput(ParallelStyle):
    """Does the work of `PrepareModuleInput` and of `PrepareModuleOutput` on one module.

    Args:
        input_layouts, desired_input_layouts, input_kwarg_layouts, desired_input_kwarg_layouts: As
            for `PrepareModuleInput`.
        use_local_input: Whether the module is given plain shards.
        output_layouts, desired_output_layouts, use_local_output: As for `PrepareModuleOutput`.

    Example:
        gather_and_split = sw.PrepareModuleInputOutput(
            input_layouts=sw.Shard(0),
            desired_input_layouts=sw.Replicate(),
            output_layouts=sw.Replicate(),
            desired_output_layouts=sw.Shard(0),
        )
        layer = sw.parallelize_module(torch.nn.ReLU(), mesh["tp"], gather_and_split)
        assert layer(torch.ones(3, 4)).shape == (3, 4)
    """

    def __init__(
        self,
        *,
        input_layouts: _OneOrMore = None,
        desired_input_layouts: _OneOrMore = None,
        input_kwarg_layouts: Mapping[str, Placement] | None = None,
        desired_input_kwarg_layouts: Mapping[str, Placement] | None = None,
        use_local_input: bool = False,
        output_layouts: _OneOrMore,
        desired_output_layouts: _OneOrMore,
        use_local_output: bool = True,
    ) -> None:
        self.prepare_module_input = PrepareModuleInput(
            input_layouts=input_layouts,
            desired_input_layouts=desired_input_layouts,
            input_kwarg_layouts=input_kwarg_layouts,
            desired_input_kwarg_layouts=desired_input_kwarg_layouts,
            use_local_output=use_local_input,
        )
        self.prepare_module_output = PrepareModuleOutput(
            output_layouts=output_layouts,
            desired_output_layouts=desired_output_layouts,
            use_local_output=use_local_output,
        )

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        self.prepare_module_input._apply(module, device_mesh)
        return self.prepare_module_output._apply(module, device_mesh)
