"""Making a sharded module one of PyTorch's `FSDPModule`s, whose methods control our engine."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, cast

import torch
from torch import nn

from shardwright._compat.fsdp import forward_state_methods
from shardwright._compat.modules import prepend_load_pre_hook
from shardwright._parallel.fsdp import custom_collectives
from shardwright._parallel.fsdp.sites import Site, site_of, sites_below

# With these a script tunes PyTorch's speed or memory. The engine chooses all that itself, always
# sums before it divides, and lets ranks use different parameters.
_HINTS = (
    "_set_unshard_async_op",
    "set_allocate_memory_from_process_group_for_comm",
    "set_force_sum_reduction_for_comms",
    "set_is_last_backward",
    "set_modules_to_backward_prefetch",
    "set_modules_to_forward_prefetch",
    "set_post_optim_event",
    "set_reduce_scatter_max_input_buffers",
    "set_reduce_scatter_unused_params",
    "set_reshard_after_backward",
    "set_separate_reduce_scatter_group",
    "set_symm_mem_for_comm",
    "set_unshard_in_backward",
    "set_unshard_in_current_stream",
)
_WHOLE_BATCH = (
    "gives the whole batch's gradient on any number of ranks, so a gradient divide factor has no "
    "meaning there. Leave the factor alone, and scale the loss instead."
)


def _site_of(module: object) -> Site:
    site = site_of(cast(nn.Module, module))
    assert site is not None
    return site


def _sites_of(module: object, recurse: bool) -> Iterable[Site]:
    return sites_below(cast(nn.Module, module)) if recurse else [_site_of(module)]


class _Controls:
    """The methods of FSDPModule that change what the engine does."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        # A container makes a slice of itself by calling its class, and the slice is not sharded.
        return cls.__bases__[-1](*arguments, **keywords)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank_module, type(self).__bases__[-1:], self.__getstate__()

    def set_requires_gradient_sync(
        self, requires_gradient_sync: bool, *, recurse: bool = True
    ) -> None:
        """Turns gradient reduction on or off.

        While it is off, whole gradients add up on each rank, and `.grad` does not change.
        """
        for site in _sites_of(self, recurse):
            site.set_reductions(requires_gradient_sync, requires_gradient_sync)

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        """Does the same for parameters that are replicated over a second axis."""
        for site in _sites_of(self, recurse):
            site.set_reductions(site.reduces_shards, requires_all_reduce)

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        if not isinstance(reshard_after_forward, bool):
            raise ValueError(f"reshard_after_forward is a bool, not {reshard_after_forward!r}")
        for site in _sites_of(self, recurse):
            site.handle.reshards_after_forward = reshard_after_forward

    def set_gradient_divide_factor(self, factor: float) -> None:
        """Sets what the ranks' summed gradients are divided by, for this module's parameters."""
        if not factor > 0:
            raise ValueError(f"gradients cannot be divided by {factor}")
        units = _site_of(self).units
        if any(unit.runs_whole_batch for unit in units):
            raise ValueError(f"a model that parallelize has planned {_WHOLE_BATCH}")
        for unit in units:
            unit.handle.divisor = factor

    set_reduce_scatter_divide_factor = set_gradient_divide_factor

    def set_all_reduce_hook(
        self, hook: Callable[[torch.Tensor], None], *, stream: Any = None
    ) -> None:
        """Has `hook` see, and change, this rank's flat shard of the module's reduced gradients.

        It is called for each dtype once the backward pass has ended, on the current stream.
        """
        for unit in _site_of(self).units:
            unit.handle.on_reduced = hook

    def set_custom_all_gather(self, comm: Any) -> None:
        for unit in _site_of(self).units:
            unit.handle.custom_gather = functools.partial(custom_collectives.all_gather, comm)

    def set_custom_reduce_scatter(self, comm: Any) -> None:
        run = functools.partial(custom_collectives.reduce_scatter, comm)
        for unit in _site_of(self).units:
            unit.handle.custom_scatter_sum = run

    def set_custom_all_reduce(self, comm: Any) -> None:
        """Has `comm` sum the gradients over the replicas. None brings our own sum back."""
        site = _site_of(self)
        if site.units and len(site.group.data_axes) == 1 and not site.has_replicas:
            raise ValueError("set_custom_all_reduce needs replicas; shard over a mesh of two axes")
        run = None if comm is None else functools.partial(custom_collectives.all_reduce, comm)
        for unit in site.units:
            unit.handle.custom_sum = run

    def set_reduce_scatter_input_fn(self, fn: Any, /, *, recurse: bool = True) -> None:
        if fn is not None:
            raise NotImplementedError(
                "gradients go straight into the buffer that is reduced, so there is no copy for "
                "set_reduce_scatter_input_fn to replace. Remove the call."
            )

    def set_keep_unsharded_storage(self, keep: bool, *, recurse: bool = True) -> None:
        """Keeps the gathered parameters' memory, and so their addresses, between gathers."""
        for site in _sites_of(self, recurse):
            for unit in site.units:
                unit.handle.keeps_memory = keep

    def get_all_gather_copy_in_stream(self) -> Any:
        """Returns the current stream, which waits for each copy before the weights are used."""
        return torch.get_device_module(_site_of(self).group.mesh.device).current_stream()

    def set_manual_backward_finalization(self, enabled: bool) -> None:
        """Allows `finalize_backward`. What a pass may reduce, it still reduces by itself."""
        site = _site_of(self)
        if enabled and site.group.accumulation_steps > 1:
            raise ValueError("grad_accumulation_step already says when gradients are reduced")
        site.is_finalized_manually = enabled

    def finalize_backward(self, *, async_op: bool = False) -> Any:
        """Reduces what earlier passes have held back, if reduction is now on. All ranks call it."""
        site = _site_of(self)
        if not site.is_finalized_manually:
            raise RuntimeError("call set_manual_backward_finalization(True) on this module first")
        site.engine.finish_plain_backward()
        # Its `wait` does nothing, and the gradients are there already.
        return torch.distributed.fsdp.GradientReductionHandle() if async_op else None

    def reset_iter_state(self) -> None:
        """Recovers from a pass that has raised on all ranks, and drops unreduced gradients."""
        for site in (sites := list(_sites_of(self, True))):
            site.engine.forget_iteration([unit.handle for unit in site.units])
        for site in sites:
            site.stop_holding()

    def unshard(self, async_op: bool = False) -> Any:
        """Gathers this module's own parameters into it, until `reshard`. All ranks call it."""
        from torch.distributed.fsdp import UnshardHandle

        _site_of(self).hold(True)
        # Its `wait` does nothing, and the parameters are there already.
        return UnshardHandle() if async_op else None

    def reshard(self) -> None:
        _site_of(self).hold(False)


def _ignore_hint(*arguments: Any, **keywords: Any) -> None:
    """Accepts a hint about speed or memory, which changes no result."""


def _refusal(name: str) -> Callable[..., NoReturn]:
    """Stands for a method that a later torch has added."""

    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise NotImplementedError(
            f"FSDPModule.{name} needs PyTorch's own runtime, and Shardwright has sharded this "
            "module. Remove the call, or shard the model with torch.distributed.fsdp.fully_shard."
        )

    return refuse


@functools.cache
def _sharded_class(original: type) -> type[nn.Module]:
    """Returns the subclass for sharded modules, in which none of FSDPModule's own code runs.

    It has the original's name, by which `transformers` looks a model up and exports it.
    """
    from torch.distributed.fsdp import FSDPModule

    members: dict[str, Any] = {
        name: getattr(original, name, None) or _refusal(name)
        for name, member in vars(FSDPModule).items()
        if callable(member) and name not in vars(_Controls)
    }
    members |= dict.fromkeys(_HINTS, _ignore_hint) | forward_state_methods(_site_of)
    members |= {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(original.__name__, (_Controls, FSDPModule, original), members)


def _blank_module(original: type) -> nn.Module:
    return object.__new__(_sharded_class(original))


def add_controls(module: nn.Module) -> None:
    """Changes the class of a module that has a Site, as PyTorch's fully_shard does."""
    module.__class__ = _sharded_class(cast(type, type(module)))
    reshard = _site_of(module).stop_holding
    module.register_state_dict_pre_hook(reshard)
    prepend_load_pre_hook(module, reshard)


def expect_averaged_gradients(model: nn.Module) -> None:
    """Raises if the user has said how to end a backward pass, which a step would ignore."""
    for site in sites_below(model):
        if site.is_finalized_manually:
            raise ValueError(
                "forward_backward finalizes its own backward passes; call "
                "set_manual_backward_finalization(False)"
            )
        if any(unit.handle.divisor != unit.policy.divisor for unit in site.units):
            raise ValueError(f"forward_backward {_WHOLE_BATCH}")
