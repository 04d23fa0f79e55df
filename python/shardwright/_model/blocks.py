"""Where a model is cut into the modules that are gathered, or recomputed, one at a time."""

from collections.abc import Iterator, Mapping, Sequence

from torch import nn

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def _is_stack(module: nn.Module) -> bool:
    if isinstance(module, nn.Sequential):
        return len(module) > 1 and all(next(child.children(), None) is not None for child in module)
    return isinstance(module, nn.ModuleList) and len(module) > 0


def _children(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    return ((f"{path}.{name}" if path else name, child) for name, child in module.named_children())


def find_blocks(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yields the repeated layers, which are the members of the outermost lists of modules."""
    for name, child in _children(module, path):
        if _is_stack(module) and not isinstance(child, _CONTAINERS):
            yield name, child
        else:
            yield from find_blocks(child, name)


def find_sites(model: nn.Module) -> dict[str, list[str]]:
    """Returns the names of the parameters that each module gathers under fsdp.

    The modules are the blocks, and the largest modules that hold no block.
    """
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    blocks = {id(block) for _, block in find_blocks(model)}
    sites: dict[str, list[str]] = {}
    seen: set[int] = set()

    def visit(module: nn.Module, path: str, caller: str) -> None:
        if id(module) in seen:
            return
        seen.add(id(module))
        is_container = isinstance(module, _CONTAINERS)
        is_whole = id(module) in blocks or not (
            module is model
            or is_container
            or any(id(inner) in blocks for inner in module.modules())
        )
        site = caller if is_container else path
        for name, child in () if is_whole else _children(module, path):
            visit(child, name, site)
        for parameter in module.parameters(recurse=is_whole):
            sites.setdefault(site, []).append(names[id(parameter)])

    visit(model, "", "")
    # The model comes last, so that a parameter which it shares belongs to the smaller module.
    sites[""] = sites.pop("", [])
    return sites


def with_stray_uses(
    sites: Mapping[str, list[str]],
    calls: Mapping[str, Sequence[range]],
    uses: Mapping[str, Sequence[int]],
) -> dict[str, list[str]]:
    """Has the whole model gather any parameter that is read outside the calls of its modules.

    `calls` and `uses` count the operators of one forward pass.
    """
    covered: dict[str, list[range]] = {}
    for site, names in sites.items():
        for name in names:
            covered.setdefault(name, []).extend(calls.get(site, ()))
    stray = [
        name
        for name, nodes in uses.items()
        if name not in sites[""]
        and not all(any(node in call for call in covered[name]) for node in nodes)
    ]
    return {**sites, "": sites[""] + stray}
