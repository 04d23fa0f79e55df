"""sw.load"""

import collections
import functools
import os
from collections.abc import Callable, Mapping, MutableMapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from shardwright import _C
from shardwright._checkpoint import objects, sources
from shardwright._checkpoint.objects import join
from shardwright._checkpoint.ranks import checkpoint_ranks, run_on_all, run_on_first
from shardwright._checkpoint.save import wait_for_background_save
from shardwright._checkpoint.values import Reference, Unreadable
from shardwright._hf.model_files import is_tokenizer
from shardwright._job.paths import local_path

State = TypeVar("State", bound=MutableMapping[str, Any])

# These say how an optimizer runs here, and not what it has learnt.
_OWN_OPTIONS = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")
_COUNTERS = ("step", "eta", "mu", "mu_product")


class _Matching:
    """Pairs a state with what is stored, and changes nothing until it is applied."""

    def __init__(self, source: sources.Source, state: Mapping[str, Any], strict: bool) -> None:
        contents = self._contents = source.contents
        self._source, self._strict, self.path = source, strict, contents.path
        self._modules = dict(objects.modules_in(state))
        # By the stored tensor's name, those to fill from it: the models' own, and the others.
        self.weights: dict[str, list[torch.Tensor]] = {}
        self.targets: dict[str, list[torch.Tensor]] = {}
        self._source_of: dict[int, str] = {}
        self.afterwards: list[Callable[[], object]] = []
        # Stored weights that this rank's models have no place for.
        self.unused: list[str] = []
        self.match(state, contents.state, "")

    def _refuse(self, path: str, problem: str) -> ValueError:
        return ValueError(f"{path} {problem} in {self.path}")

    def fill(
        self, target: torch.Tensor, stored: Any, path: str, is_weight: bool = False
    ) -> torch.Tensor:
        if not isinstance(stored, Reference):
            raise self._refuse(path, "is a tensor here, but not")
        own = self._contents.tensors[stored.name]
        objects.expect_own_memory(target, path)
        _C.expect_fillable(target, path, own.dtype, own.shape, str(self.path))
        if id(target) not in self._source_of:
            self._source_of[id(target)] = stored.name
            (self.weights if is_weight else self.targets).setdefault(stored.name, []).append(target)
        elif (first := self._source_of[id(target)]) != stored.name:
            # PyTorch's format stores a tied weight under each of its names.
            values = (sources.read_whole(self._source, name) for name in (first, stored.name))
            if not torch.equal(*values):
                raise self._refuse(path, f"is tied to {first} here, but has values of its own")
        return target

    def _new_tensor(self, stored: Reference, like: Any, path: str) -> Any:
        own = self._contents.tensors[stored.name]
        if isinstance(like, torch.Tensor) and like.shape == own.shape:
            tensor = torch.empty_like(like, dtype=own.dtype, requires_grad=False)
        elif _C.is_distributed(like):
            tensor = _C.unset_tensor(
                _C.ShapedLayout.replicated(own.shape), _C.mesh_of(like), own.dtype, like.device
            )
        else:
            device = like.device if isinstance(like, torch.Tensor) else "cpu"
            tensor = torch.empty(own.shape, dtype=own.dtype, device=device)
        self.fill(tensor, stored, path)
        return tensor.numpy() if stored.is_array else tensor

    def _rebuild(self, stored: Any, current: Any, path: str) -> Any:
        """Rebuilds a stored value, with new tensors that lie as those in `current` do."""
        if isinstance(stored, Reference):
            return self._new_tensor(stored, current, path)
        if isinstance(stored, Unreadable):
            raise self._refuse(path, "is a pickled object, which is not run,")
        if type(stored) is dict:
            known = current if isinstance(current, Mapping) else {}
            # PyTorch's format makes strings of all keys.
            by_text = {str(key): key for key in known}
            keys = [key if key in known else by_text.get(key, key) for key in stored]
            rebuilt = {
                key: self._rebuild(item, known.get(key), join(path, key))
                for key, item in zip(keys, stored.values(), strict=True)
            }
            if isinstance(current, collections.Counter):
                return collections.Counter(
                    {
                        int(str(key)) if str(key).isdigit() else key: count
                        for key, count in rebuilt.items()
                    }
                )
            return rebuilt
        if isinstance(stored, list | tuple):
            known = dict(enumerate(current)) if isinstance(current, list | tuple) else {}
            return type(stored)(
                self._rebuild(item, known.get(index), join(path, index))
                for index, item in enumerate(stored)
            )
        return stored

    def _is_loaded_in_place(self, value: Any) -> bool:
        if isinstance(value, Mapping | list | tuple):
            return any(
                map(
                    self._is_loaded_in_place,
                    value.values() if isinstance(value, Mapping) else value,
                )
            )
        is_known = isinstance(value, torch.Tensor | torch.Generator) or is_tokenizer(value)
        return is_known or objects.is_stateful(value)

    def match(self, value: Any, stored: Any, path: str) -> None:
        if isinstance(value, torch.Tensor):
            self.fill(value, stored, path)
        elif isinstance(value, torch.Generator):
            state = self.fill(value.get_state(), stored, path)
            self.afterwards.append(functools.partial(value.set_state, state))
        elif isinstance(value, nn.Module):
            self._match_module(objects.unwrapped(value), self._expect_dict(stored, path), path)
        elif isinstance(value, torch.optim.Optimizer):
            self._match_optimizer(value, self._expect_dict(stored, path), path)
        elif objects.is_stateful(value):
            state = self._rebuild(stored, value.state_dict(), path)
            self.afterwards.append(functools.partial(value.load_state_dict, state))
        elif isinstance(value, Mapping):
            self._match_items(value, dict(value), self._expect_dict(stored, path), path)
        elif isinstance(value, list | tuple):
            if not isinstance(stored, list | tuple) or len(stored) != len(value):
                raise self._refuse(path, f"has {len(value)} entries here, but not")
            self._match_items(value, dict(enumerate(value)), dict(enumerate(stored)), path)

    def _expect_dict(self, stored: Any, path: str) -> dict[Any, Any]:
        if not isinstance(stored, dict):
            raise self._refuse(path, "has entries here, but not")
        return stored

    def _has(self, stored: Mapping[Any, Any], key: Any, path: str) -> bool:
        if key not in stored and self._strict:
            others = f" (there are {list(stored)[:4]}{' and more' * (len(stored) > 4)})"
            raise self._refuse(join(path, key), f"is missing{others}")
        return key in stored

    def _match_items(
        self, container: Any, items: Mapping[Any, Any], stored: Mapping[Any, Any], path: str
    ) -> None:
        for key, item in items.items():
            if is_tokenizer(item) or not self._has(stored, key, path):
                continue
            if self._is_loaded_in_place(item):
                self.match(item, stored[key], join(path, key))
            elif not hasattr(container, "__setitem__"):
                raise ValueError(
                    f"{join(path, key)} cannot be replaced in a {type(container).__name__}"
                )
            else:
                value = self._rebuild(stored[key], None, join(path, key))
                self.afterwards.append(functools.partial(container.__setitem__, key, value))

    def _match_module(self, module: nn.Module, stored: Mapping[str, Any], path: str) -> None:
        current = module.state_dict(keep_vars=True)
        own = set(map(id, [*module.parameters(), *module.buffers()]))
        names = set(map(objects.stored_name, current))
        self.unused += [join(path, key) for key in stored if key not in names]
        if names and stored and names.isdisjoint(stored):
            raise self._refuse(
                path,
                f"has weights such as {min(names)} here, but only such as {next(iter(stored))}",
            )
        # Extra state, and what a hook has made, goes back through the module's own hooks.
        others = {}
        for own_key, value in current.items():
            key = objects.stored_name(own_key)
            if not self._has(stored, key, path):
                continue
            if id(value) in own:
                self.fill(value, stored[key], join(path, key), is_weight=True)
            else:
                others[own_key] = self._rebuild(stored[key], value, join(path, key))
        if others:
            self.afterwards.append(functools.partial(module.load_state_dict, others, strict=False))

    def _match_optimizer(
        self, optimizer: torch.optim.Optimizer, stored: Mapping[str, Any], path: str
    ) -> None:
        kind = type(optimizer).__name__
        if (other := self._contents.about.get(path, {}).get("class", kind)) != kind:
            raise self._refuse(path, f"is {kind} here, but {other}")
        groups = stored.get("param_groups", ())
        if len(groups) != len(optimizer.param_groups):
            raise self._refuse(
                path, f"has {len(optimizer.param_groups)} groups here, but {len(groups)}"
            )
        stored_names = [str(name) for group in groups for name in group["params"]]
        names = objects.parameter_names(optimizer, self._modules)
        if len(names) == len(stored_names) and any(
            all(map(str.isdigit, side)) for side in (names, stored_names)
        ):
            names = stored_names
        states = {str(name): state for name, state in stored.get("state", {}).items()}
        loaded: dict[str, Any] = {"state": {}, "param_groups": []}
        index = 0
        for number, (group, stored_group) in enumerate(
            zip(optimizer.param_groups, groups, strict=True)
        ):
            options = self._rebuild({**stored_group, "params": None}, group, path)
            options |= {key: group[key] for key in _OWN_OPTIONS if key in group}
            loaded["param_groups"].append(
                {**options, "params": range(index, index + len(group["params"]))}
            )
            members = set(map(str, stored_group["params"]))
            for parameter in group["params"]:
                if names[index] not in members and self._strict:
                    raise self._refuse(path, f"has {names[index]} in group {number} here, but not")
                if names[index] in states:
                    current, where = (
                        optimizer.state.get(parameter, {}),
                        f"{path}/state/{names[index]}",
                    )
                    loaded["state"][index] = {
                        key: self._state_for(
                            parameter, key, item, current.get(key), join(where, key)
                        )
                        for key, item in states[names[index]].items()
                    }
                index += 1
        self.afterwards.append(functools.partial(optimizer.load_state_dict, loaded))

    def _state_for(
        self, parameter: torch.Tensor, key: str, stored: Any, current: Any, path: str
    ) -> Any:
        """Returns one entry of a parameter's state. A new tensor lies as the parameter does."""
        if not isinstance(stored, Reference):
            return self._rebuild(stored, current, path)
        if isinstance(current, torch.Tensor):
            return self.fill(current, stored, path)
        shape = self._contents.tensors[stored.name].shape
        if shape == () and (parameter.dim() > 0 or key in _COUNTERS):
            return self._new_tensor(stored, None, path)
        # Adafactor keeps one row and one column.
        if len(shape) == parameter.dim() and any(
            extent not in (1, own) for extent, own in zip(shape, parameter.shape, strict=True)
        ):
            raise self._refuse(
                path, f"is for a parameter of shape {list(parameter.shape)} here, but {list(shape)}"
            )
        return self._new_tensor(stored, parameter.detach(), path)

    def match_random_state(self, rank: int) -> None:
        stored = self._source.random_state(rank)
        for name, generator in objects.generators().items():
            if name not in stored:
                continue
            if (size := len(generator.get_state())) != len(stored[name]):
                problem = f"has {size} bytes here, but {len(stored[name])}"
                raise self._refuse(f"the random state of {name}", problem)
            self.afterwards.append(functools.partial(generator.set_state, stored[name]))


def load(
    state: State, path: str | os.PathLike[str], *, strict: bool = True, random_state: bool = True
) -> State:
    """Loads a checkpoint into a state, in place, and returns that state. Every rank must call it.

    If the checkpoint is damaged or does not fit, every rank raises `CheckpointError`, and no weight
    changes.

    Args:
        state: A dict like the one that was saved, perhaps with fewer keys. Its objects and tensors
            are filled, and its other values are replaced.
        path: A checkpoint from any layout and any number of ranks, or from
            `torch.distributed.checkpoint`.
        strict: If False, what the checkpoint lacks stays as it is, and a model need not take all of
            its stored weights.
        random_state: Whether to restore PyTorch's random state too.

    Example: docs/guides/resuming.md#in-your-own-loop
    """
    wait_for_background_save()
    folder = Path(path)
    ranks = checkpoint_ranks(f"load {folder}")
    # One rank reads it, so that all see the same one.
    text = run_on_first(
        ranks, "a checkpoint's manifest", lambda: sources.manifest_text(local_path(folder))
    )

    def check() -> tuple[_Matching, Callable[[], None], Callable[[], None]]:
        objects.expect_dict(state, MutableMapping)
        source = sources.open_source(folder, text, ranks.rank, ranks.count)
        matching = _Matching(source, state, strict)
        if random_state:
            matching.match_random_state(ranks.rank)
        return matching, source.verify(matching.targets)[0], source.verify(matching.weights)[0]

    matching, read_others, read_weights = run_on_all(ranks, "whether a checkpoint fits", check)
    ranks.expect_weights_used(matching.unused if strict else [], str(matching.path))
    # The weights come last, because an object may still refuse its state.
    use = "the loading of a checkpoint"
    run_on_all(ranks, use, functools.partial(_call_all, [read_others, *matching.afterwards]))
    run_on_all(ranks, use, read_weights)
    return state


def _call_all(functions: list[Callable[[], object]]) -> None:
    for function in functions:
        function()
