"""The facts about a call with images: those of its text, if the images keep to their rows."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwright._model.batch import Batch
from shardwright._model.info import CapturedModel
from shardwright._model.media import Media
from shardwright._model.row_facts import RowFacts


class MediaReader(NamedTuple):
    """What a library knows about its models' images."""

    find: Callable[[nn.Module, Batch], Media | None]
    keeps_apart: Callable[[nn.Module, Batch, Media, torch.device, bool], bool]
    """Its last argument says whether to try the model in training mode."""


def _shapes(captured: CapturedModel, values: Iterable[int]) -> list[Sequence[int] | None]:
    return [captured.graph.shape_of(value) if value >= 0 else None for value in values]


def _after_blocks(captured: CapturedModel) -> list[Any]:
    """Describes the operators from the last block to the loss."""
    start = max((call.nodes.stop for call in captured.calls if call.is_block), default=0)
    return [(node.name, _shapes(captured, node.operands)) for node in captured.graph.nodes[start:]]


def _only_adds_results(captured: CapturedModel, text: CapturedModel, path: str) -> bool:
    """Returns whether the images only add further tensors to the end of a module's result."""
    with_media, without = (
        next((_shapes(own, call.outputs) for call in own.calls if call.path == path), [])
        for own in (captured, text)
    )
    return with_media[: len(without)] == without


def _weights_used(captured: CapturedModel) -> frozenset[str]:
    uses = captured.graph.uses_of_parameters()
    return frozenset(itertools.compress(captured.parameter_names, uses))


def _weights_before_experts(text: CapturedModel) -> frozenset[str]:
    nodes = text.graph.nodes
    first = min(text.graph.uses_of_parameters()[own][0] for own in text.graph.expert_parameters())
    sources = {nodes[first].operands[0]}
    for node in reversed(nodes[:first]):
        if not sources.isdisjoint(node.results):
            sources.update(node.operands)
    return frozenset(name for value, name in enumerate(text.parameter_names) if value in sources)


def facts_with_media(captured: CapturedModel, text: CapturedModel, media: Media) -> RowFacts | None:
    """Returns the facts of a call's text, or None if its graph shows that they do not hold."""
    facts = text.info.rows
    # An image's random numbers would go by its place among those of a micro-batch.
    draws = len(captured.graph.random_nodes()) != len(text.graph.random_nodes())
    # A replica without images would not serve an encoder's experts.
    routes = captured.graph.expert_parameters() != text.graph.expert_parameters()
    if facts.mixes_samples or draws or routes or _after_blocks(captured) != _after_blocks(text):
        return None
    body = tuple(replace(call, may_return_more=True) for call in facts.body or ())
    is_kept = body and all(_only_adds_results(captured, text, call.path) for call in body)
    if text.graph.expert_parameters():
        facts = replace(
            facts,
            encoder_weights=_weights_used(captured) - _weights_used(text),
            weights_before_experts=_weights_before_experts(text),
        )
    return replace(
        facts,
        body=body if is_kept else None,
        stores_rows=True,
        media_inputs=media.names,
        media_kinds=media.kinds,
    )


def media_flops(captured: CapturedModel, text: CapturedModel, pixels: Batch) -> dict[str, float]:
    """Shares the operations that the images add among the entries of their first dimensions."""
    with_media, without = (
        sum(own.graph.row_flops([call.to_handle() for call in own.calls]))
        for own in (captured, text)
    )
    rows = text.graph.shape_of(text.main_value)[0]
    for_each_number = (with_media - without) * rows / sum(own.numel() for own in pixels.values())
    return {name: max(for_each_number, 0) * own[0].numel() for name, own in pixels.items()}


def first_block_after_encoders(captured: CapturedModel, text: CapturedModel) -> str | None:
    """Returns the block that follows all those which only images need, if there are any."""
    for_text, blocks = (
        {call.path for call in text.calls},
        [own for own in captured.calls if own.is_block],
    )
    last = max((at for at, call in enumerate(blocks) if call.path not in for_text), default=None)
    return None if last is None or last + 1 == len(blocks) else blocks[last + 1].path
