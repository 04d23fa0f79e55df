"""A Hugging Face model's images and videos: which rows they belong to, and whether they stay there.

Such a model loops over its rows and images in Python, so no graph shows that it keeps them apart.
It is run on made-up weights instead.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shardwright._hf.experts import find_experts
from shardwright._hf.interface import hugging_face_model_behind
from shardwright._hf.packing_facts import on_made_up_weights, pattern
from shardwright._model.batch import Batch, map_tensors, take_rows
from shardwright._model.entries import is_array, is_list
from shardwright._model.media import Media, locate_items
from shardwright._tensor.nested import tensors_in
from shardwright._tensor.tensor import whole

# The words by which processors name a modality's inputs. The first that fits counts.
_WORDS = {"video": ("video", "second_per_grid"), "image": ("pixel", "image")}
# Rows are tried up to their last placeholder, but with at least so many tokens.
_LEAST_LENGTH = 256


def _is_by_token(value: Any, ids: torch.Tensor) -> bool:
    is_tensor = isinstance(value, torch.Tensor)
    return is_tensor and value.shape[:2] == ids.shape and value.dim() <= 3


def _modality_of(name: str) -> str | None:
    return next((own for own, words in _WORDS.items() if any(map(name.count, words))), None)


def media_names(arguments: Batch) -> set[str]:
    """Names the tensors that hold a call's images and videos back to back, or say their sizes."""
    if "input_ids" not in arguments or not any("pixel" in name for name in arguments):
        return set()
    return {name for name, own in arguments.items() if torch.is_tensor(own) and _modality_of(name)}


def find_media(model: nn.Module, arguments: Batch) -> Media | None:
    """Returns None if the call has no images, or if any input's rows cannot be told.

    It gathers distributed ids, so all ranks that have them call it.
    """
    ids = arguments.get("input_ids")
    if not any("pixel" in name for name in arguments) or not isinstance(ids, torch.Tensor):
        return None
    if ids.dim() != 2 or (owner := hugging_face_model_behind(model)) is None:
        return None
    named = inspect.signature(owner.forward).parameters.keys() - {"labels"}
    entries: dict[str, dict[str, torch.Tensor]] = {}
    for name, value in sorted(arguments.items()):
        if not (is_array(value) or is_list(value)) or _is_by_token(value, ids):
            continue
        if (modality := _modality_of(name)) and isinstance(value, torch.Tensor):
            entries.setdefault(modality, {})[name] = value
        elif name in named:
            return None
    ids, found = whole(ids).cpu(), []
    for modality, own in entries.items():
        token = getattr(owner.config, f"{modality}_token_id", None)
        if not isinstance(token, int) or (located := locate_items(own, ids == token)) is None:
            return None
        found.append(located)
    return Media(found) if found else None


@contextmanager
def _rounding_little(device: torch.device) -> Iterator[None]:
    products = torch.backends.cuda.matmul
    before, products.fp32_precision = products.fp32_precision, "ieee"
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        products.fp32_precision = before


class _WithoutDropout(TorchFunctionMode):
    """Lets a trial run in training mode, in which alone a model may mix its images."""

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords, name = keywords or {}, getattr(function, "__name__", "")
        if "dropout" in name and arguments:
            return arguments[0]
        if name == "scaled_dot_product_attention" and "dropout_p" in keywords:
            keywords = {**keywords, "dropout_p": 0.0}
        return function(*arguments, **keywords)


def _prepare_for_trial(model: nn.Module, trains: bool) -> None:
    """Changes a model that is on made-up weights."""
    # Both treat each token on its own. Experts round by what else they are given.
    head = hugging_face_model_behind(model).get_output_embeddings()
    for module in [*find_experts(model).values(), *[head] * (type(head) is nn.Linear)]:
        vars(module)["forward"] = lambda hidden_states, *_, **__: hidden_states
    for module in model.modules():
        module.training = trains
        config = vars(module).get("config")
        if getattr(config, "_attn_implementation", None) not in (None, "eager", "sdpa"):
            config._attn_implementation = "sdpa"  # type: ignore[union-attr]
        # Norms with small weights would let the images fade.
        if isinstance(scale := getattr(module, "weight", None), nn.Parameter) and scale.dim() == 1:
            scale.data = scale + 1


class _Trial:
    """Runs short rows of each kind and of two sizes, and one of those with images once more."""

    def __init__(
        self, model: nn.Module, arguments: Batch, media: Media, like: torch.Tensor
    ) -> None:
        self._model, self._media, self._like = model, media, like
        self._rows = rows = media.smallest_rows()
        rows.append(next(filter(media.kind_of, rows)))
        length = max(_LEAST_LENGTH, *(own.length + 1 for own in media.modalities))
        self._inputs = {
            name: value[:, :length] if _is_by_token(value, arguments["input_ids"]) else value
            for name, value in arguments.items()
            if name != "labels"
        }

    def _run(self, variants: Mapping[int, int]) -> torch.Tensor:
        """Runs the rows at these places together, each with a variant of its pixels."""
        media, like, rows = self._media, self._like, [self._rows[place] for place in variants]
        batch = take_rows(self._inputs, rows, media)
        batch = map_tensors(batch, lambda tensor: tensor.to(like.device, copy=True))
        for name, offsets in (item for own in media.modalities for item in own.offsets.items()):
            if name in batch and name in media.pixels_in(self._inputs):
                parts = batch[name].split([offsets[row + 1] - offsets[row] for row in rows])
                varied = map(self._varied, parts, variants.values())
                batch[name] = torch.cat(list(varied)).to(like.dtype)
        return next(iter(tensors_in(self._model(**batch))))

    @staticmethod
    def _varied(pixels: torch.Tensor, variant: int) -> torch.Tensor:
        # Padding stays zeros.
        return (pixels != 0) * (pattern(pixels.shape, pixels) * (1 + variant)).sin()

    def keeps_rows_apart(self) -> bool:
        usual = {place: place for place in range(len(self._rows))}
        together, tolerance = self._run(usual), torch.finfo(self._like.dtype).eps ** 0.5
        if len(together) != len(usual):
            return False
        for place, row in enumerate(self._rows):
            # Other shapes round differently.
            error = (self._run({place: place})[0] - together[place]).abs().max()
            if not error <= tolerance * together[place].abs().max():
                return False
            if self._media.kind_of(row):
                changed = self._run(usual | {place: len(usual)})
                if [own for own in usual if not changed[own].equal(together[own])] != [place]:
                    return False
        return True


def keeps_media_apart(
    model: nn.Module, arguments: Batch, media: Media, device: torch.device, trains: bool
) -> bool:
    """Returns whether a row's images change no bit of another row, and a row gives the same alone.

    It runs on this rank alone, and leaves no trace.
    """
    # Many kernels take only half precision.
    for dtype in (torch.float32, torch.bfloat16):
        with (
            suppress(Exception),
            on_made_up_weights(model, device, dtype),
            _rounding_little(device),
            _WithoutDropout(),
        ):
            _prepare_for_trial(model, trains)
            like = torch.empty(0, dtype=dtype, device=device)
            return _Trial(model, arguments, media, like).keeps_rows_apart()
    return False
