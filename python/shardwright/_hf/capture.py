"""Capturing a model that may hold Hugging Face's attention, masks and layers of experts."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FunctionType

import torch
from torch import nn

from shardwright._hf.attention_kernels import localize_attention
from shardwright._hf.eager_attention import adapt_eager_attention
from shardwright._hf.experts import route_experts
from shardwright._hf.interface import files_of
from shardwright._hf.masks import masks_as_shapes
from shardwright._hf.media import find_media, keeps_media_apart
from shardwright._hf.sequence_kernels import adapt_sequence_kernels
from shardwright._job.devices import local_device
from shardwright._model.batch import Batch
from shardwright._model.capture import capture_model
from shardwright._model.info import CapturedModel
from shardwright._model.isolation import isolated, remove_parallelism
from shardwright._model.made_up_weights import make_plain_state
from shardwright._model.media_facts import MediaReader
from shardwright._model.recording import Recording, ignoring_host_reads
from shardwright._model.row_facts import RowFacts
from shardwright._model.row_runs import seed_alike, trusted_mask_maker
from shardwright._model.tracked_loss import LossFunction

# From this length on, a mask is too large to be built for a capture.
_LONG_ROW = 2048
_MOST_MADE_UP = 1 << 28


@contextmanager
def _ignoring_reads_of_masks(model: nn.Module) -> Iterator[None]:
    """Marks the host reads of `create_causal_mask` and its siblings as harmless.

    They only look for padding and documents. Models import them by name, so they are wrapped in
    each file that defines one of the model's classes.
    """
    library = sys.modules.get("transformers.masking_utils")
    makers = {
        function
        for name, function in (vars(library) if library else {}).items()
        if name.startswith("create_") and isinstance(function, FunctionType)
    }
    files = {library, *files_of(model)} if makers else set()
    with ExitStack() as undoing:
        for file in filter(None, files):
            for name, value in list(vars(file).items()):
                if isinstance(value, FunctionType) and value in makers:
                    undoing.callback(setattr, file, name, value)
                    setattr(file, name, trusted_mask_maker(ignoring_host_reads()(value)))
        yield


def capture(
    model: nn.Module,
    example: Batch,
    device_type: str,
    dtype: torch.dtype | None = None,
    splits_tokens: bool = False,
    is_exact: bool = False,
    only_estimates: bool = False,
    loss_fn: LossFunction | None = None,
) -> CapturedModel:
    """Captures any model. With `splits_tokens` no mask is built whole, as none is under cp."""

    @contextmanager
    def adapted(model: nn.Module, recording: Recording) -> Iterator[None]:
        with _ignoring_reads_of_masks(model), ExitStack() as stack:
            recording.splits_tokens = splits_tokens
            if not recording.has_weights:
                least_length = 2 if splits_tokens else _LONG_ROW
                stack.enter_context(masks_as_shapes(recording.mesh, least_length, with_eager))
            route_experts(model)
            yield

    localize_attention(model)
    adapt_sequence_kernels(model)
    with_eager = bool(adapt_eager_attention(model))
    reader = MediaReader(find_media, keeps_media_apart)
    return capture_model(
        model, example, device_type, adapted, reader, dtype, is_exact, only_estimates, loss_fn
    )


def capture_parallelized(
    model: nn.Module, arguments: Batch, device_type: str
) -> CapturedModel | None:
    """Captures a model's call with exactly these arguments, or returns None if it cannot.

    The model may be parallelized in any way, and its modules keep their modes. This rank runs it
    alone and leaves no trace, and any rank with the same arguments gets the same result.
    """
    device = local_device(device_type)
    # A model that needs its weights' values gets made-up ones, if they take little memory.
    is_small = sum(parameter.numel() for parameter in model.parameters()) <= _MOST_MADE_UP
    for with_values in (False, True)[: 1 + is_small]:
        with isolated(model, device), torch.inference_mode(False), suppress(Exception):
            remove_parallelism(model)
            make_plain_state(model, device, with_values)
            seed_alike(device)
            return capture(model, arguments, device_type, is_exact=True)
    return None


def row_facts_for(model: nn.Module, arguments: Batch, device_type: str) -> RowFacts | None:
    """Returns how a parallelized model treats the rows of a call, or None if it cannot tell."""
    captured = capture_parallelized(model, arguments, device_type)
    return None if captured is None else captured.info.rows
