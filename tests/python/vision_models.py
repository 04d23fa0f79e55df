"""Shrunk vision-language models, and batches whose rows have images of unequal number and size."""

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

IMAGE, VIDEO, VOCABULARY = 5, 6, 64
# The height and the width of each row's images, in tokens. Families with one size ignore them.
PICTURES = ([(2, 3)], [(1, 2), (2, 2)], [], [(1, 1), (3, 2), (2, 2)])

_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
_SIZES |= {"initializer_range": 0.1}
_TEXT = _SIZES | {"num_hidden_layers": 2, "num_key_value_heads": 2, "head_dim": 8}
_TEXT |= {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_ROPE = {"rope_type": "default", "rope_theta": 10.0, "mrope_section": [2, 1, 1]}
_SQUARES = _SIZES | {"num_hidden_layers": 2, "image_size": 8, "patch_size": 2}
_SIGLIP = _SQUARES | {"model_type": "siglip_vision_model", "vision_use_head": False}
_CLIP = _SQUARES | {"model_type": "clip_vision_model"}
_LLAMA = _TEXT | {"model_type": "llama"}
_PATCHES = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 4}
_PATCHES |= {"patch_size": 2, "temporal_patch_size": 1, "out_hidden_size": 32}
_PATCHES |= {"initializer_range": 0.1}
_QWEN3 = {
    "text_config": _TEXT | {"rope_parameters": _ROPE},
    "vision_config": _PATCHES | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
    "video_token_id": VIDEO,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_IDEFICS = {"text_config": _LLAMA, "vision_config": _SQUARES, "scale_factor": 2, "pad_token_id": 0}
_CONFIGS = {
    "qwen3_vl": _QWEN3,
    "qwen3_vl_moe": _QWEN3 | {"text_config": _QWEN3["text_config"] | _EXPERTS},
    "qwen2_5_vl": {
        "text_config": _QWEN3["text_config"],
        "vision_config": _PATCHES | {"window_size": 8, "fullatt_block_indexes": [1]},
        "video_token_id": VIDEO,
    },
    "gemma3": {
        "text_config": _TEXT
        | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
        "vision_config": _SIGLIP,
        "mm_tokens_per_image": 4,
    },
    "llava": {"text_config": _LLAMA, "vision_config": _CLIP | {"num_hidden_layers": 3}},
    "paligemma": {
        "text_config": _TEXT | {"model_type": "gemma"},
        "vision_config": _SIGLIP | {"projection_dim": 32},
        "projection_dim": 32,
        "hidden_size": 32,
    },
    "llava_next": {
        "text_config": _LLAMA,
        "vision_config": _CLIP | {"num_hidden_layers": 3},
        "image_grid_pinpoints": [[8, 8], [8, 16], [16, 8], [16, 16]],
    },
    "mistral3": {
        "text_config": _TEXT | {"model_type": "mistral"},
        "vision_config": _SQUARES | {"model_type": "pixtral", "image_size": 12, "head_dim": 8},
    },
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
}
FAMILIES = tuple(_CONFIGS)
_TOKENS_OF_AN_IMAGE = {"gemma3": 4, "llava": 16, "paligemma": 16, "idefics3": 4, "smolvlm": 4}
_BY_TOKEN = ("input_ids", "labels", "attention_mask", "token_type_ids", "mm_token_type_ids")


def build_vision_model(family, **changes):
    """`changes` are laid over the config, as in `vision_config={"depth": 4}`."""
    settings = _CONFIGS[family] | {"image_token_id": IMAGE}
    settings = {
        name: value | changes.get(name, {}) if isinstance(value, dict) else value
        for name, value in settings.items()
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    # Gemma 3's projector begins as zeros, which would hide the images.
    for weight in model.parameters():
        if weight.dim() > 1 and not (weight.is_meta or weight.any()):
            torch.nn.init.normal_(weight, std=0.1)
    return model


def _sample(family, pictures, words, generator):
    """Returns what a processor gives for one text. A picture with three sizes is a video."""

    def text(count):
        return torch.randint(8, VOCABULARY, (count,), generator=generator)

    def pixels(*shape):
        return torch.randn(shape, generator=generator)

    parts = [text(2)]
    for *frames, height, width in pictures:
        count = _TOKENS_OF_AN_IMAGE.get(family, height * width)
        if family == "llava_next":
            count = 16 + 4 * min(height, 2) * (4 * min(width, 2) + 1)
        # Qwen3-VL writes a time before each frame, and Mistral 3 a break after each line.
        runs = [width] * height if family == "mistral3" else [count] * (frames or [1])[0]
        for run in [sum(runs)] if family == "qwen2_5_vl" else runs:
            parts += [torch.full((run,), VIDEO if frames else IMAGE), text(1)]
    ids = torch.cat([*parts, text(words)])
    kinds = (ids == IMAGE) + 2 * (ids == VIDEO)
    sample = {"input_ids": ids, "labels": ids.masked_fill(kinds > 0, -100)}
    sample["attention_mask"] = torch.ones_like(ids)
    if family == "gemma3":
        sample["token_type_ids"] = kinds
    elif family == "paligemma":
        sample["token_type_ids"] = (torch.arange(len(ids)) >= len(ids) - words).long()
        sample["labels"] = ids.masked_fill(sample["token_type_ids"] == 0, -100)
    if family in ("llava_next", "mistral3"):
        sizes, is_tiled = torch.tensor(pictures), family == "llava_next"
        images = {
            "pixel_values": pixels(len(sizes), *((5, 3, 8, 8) if is_tiled else (3, 12, 12))),
            "image_sizes": 8 * sizes.clamp(max=2) if is_tiled else 4 * sizes,
        }
        return sample | (images if pictures else {})
    if family in _TOKENS_OF_AN_IMAGE:
        return sample | ({"pixel_values": pixels(len(pictures), 3, 8, 8)} if pictures else {})
    sample["mm_token_type_ids"] = kinds
    for size, values, grid in ((2, "", "image"), (3, "_videos", "video")):
        if own := [(1, *picture)[-3:] for picture in pictures if len(picture) == size]:
            sample[f"{grid}_grid_thw"] = sizes = torch.tensor(own) * torch.tensor([1, 2, 2])
            sample[f"pixel_values{values}"] = pixels(int(sizes.prod(1).sum()), 12)
    if family == "qwen2_5_vl" and "video_grid_thw" in sample:
        sample["second_per_grid_ts"] = 1 + 3 * pixels(len(sample["video_grid_thw"])).abs()
    return sample


def vision_samples(family, pictures=PICTURES, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [_sample(family, own, 4 + row % 3, generator) for row, own in enumerate(pictures)]


def vision_batch(family, pictures=PICTURES, seed=0):
    """Returns what a processor gives for several texts."""
    samples, batch = vision_samples(family, pictures, seed), {}
    for name in dict.fromkeys(name for sample in samples for name in sample):
        if name in _BY_TOKEN:
            rows = [sample[name] for sample in samples]
            batch[name] = pad_sequence(rows, True, -100 if name == "labels" else 0)
        elif family in ("idefics3", "smolvlm"):
            none = torch.zeros(0, 3, 8, 8)
            batch[name] = pad_sequence([sample.get(name, none) for sample in samples], True)
        else:
            batch[name] = torch.cat([sample[name] for sample in samples if name in sample])
    return batch


def vision_case(family):
    """Returns a model of one of `FAMILIES`, and a batch of four rows for it."""
    return build_vision_model(family), vision_batch(family)
