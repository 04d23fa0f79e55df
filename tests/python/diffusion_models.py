"""Shrunk models of `diffusers`, each with a batch and the loss of denoising it."""

import torch

from shrinking import BLOCKS, HEAD_SIZE, HEADS, WIDTH, with_varied_weights

_ROWS, _CHANNELS, _WORDS, _TEXT_WIDTH = 4, 4, 6, 32
_IMAGE = (_ROWS, _CHANNELS, 8, 8)
_TEXT = {"encoder_hidden_states": (_ROWS, _WORDS, _TEXT_WIDTH)}
_POOLED = {"pooled_projections": (_ROWS, _TEXT_WIDTH)}
_IMAGES = {"in_channels": _CHANNELS, "out_channels": _CHANNELS}
_UNET = _IMAGES | {"block_out_channels": (32, WIDTH), "layers_per_block": 1, "norm_num_groups": 8}
_TRANSFORMER = _IMAGES | {"num_attention_heads": HEADS, "attention_head_dim": HEAD_SIZE}
_TRANSFORMER |= {"num_layers": BLOCKS}
_PATCHES = _TRANSFORMER | {"sample_size": 8, "patch_size": 2}
_JOINT = {"joint_attention_dim": _TEXT_WIDTH, "pooled_projection_dim": _TEXT_WIDTH}
# By class, its config and the shapes of its inputs. The first input is what it denoises.
FAMILIES = {
    "AutoencoderKL": (
        _UNET
        | {"down_block_types": ("DownEncoderBlock2D",) * 2}
        | {"up_block_types": ("UpDecoderBlock2D",) * 2},
        {"sample": _IMAGE},
    ),
    "DiTTransformer2DModel": (_PATCHES | {"num_embeds_ada_norm": 10}, {"hidden_states": _IMAGE}),
    "FluxTransformer2DModel": (
        _TRANSFORMER
        | _JOINT
        | {"num_layers": 2, "num_single_layers": 2, "axes_dims_rope": (4, 6, 6)},
        {"hidden_states": (_ROWS, 16, _CHANNELS)} | _TEXT | _POOLED,
    ),
    "PixArtTransformer2DModel": (
        _PATCHES | {"cross_attention_dim": WIDTH, "caption_channels": _TEXT_WIDTH},
        {"hidden_states": _IMAGE} | _TEXT,
    ),
    "SD3Transformer2DModel": (
        _PATCHES | _JOINT | {"caption_projection_dim": WIDTH, "pos_embed_max_size": 8},
        {"hidden_states": _IMAGE} | _TEXT | _POOLED,
    ),
    "UNet2DConditionModel": (
        _UNET
        | {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D")}
        | {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D")}
        | {"cross_attention_dim": _TEXT_WIDTH, "attention_head_dim": HEADS},
        {"sample": _IMAGE} | _TEXT,
    ),
    "UNet2DModel": (
        _UNET
        | {"down_block_types": ("DownBlock2D", "AttnDownBlock2D")}
        | {"up_block_types": ("AttnUpBlock2D", "UpBlock2D")},
        {"sample": _IMAGE},
    ),
    "WanTransformer3DModel": (
        _TRANSFORMER | {"text_dim": _TEXT_WIDTH, "freq_dim": 32, "ffn_dim": 192},
        {"hidden_states": (_ROWS, _CHANNELS, 2, 4, 8)} | _TEXT,
    ),
}


def denoising_loss(output, batch):
    noisy = batch["sample" if "sample" in batch else "hidden_states"]
    return torch.nn.functional.mse_loss(output.sample, noisy.sin())


def diffusion_model(name):
    import diffusers

    settings, shapes = FAMILIES[name]
    torch.manual_seed(0)
    model = with_varied_weights(getattr(diffusers, name)(**settings))
    batch = {argument: torch.randn(shape) for argument, shape in shapes.items()}
    if name != "AutoencoderKL":
        batch["timestep"] = torch.tensor([1, 7, 3, 5])
    if name == "DiTTransformer2DModel":
        batch["class_labels"] = torch.tensor([2, 0, 9, 4])
        # In training it drops labels at random.
        model.eval()
    if name == "FluxTransformer2DModel":
        batch["timestep"] = batch["timestep"] / 1000
        batch |= {"img_ids": torch.randint(4, (16, 3)).float(), "txt_ids": torch.zeros(_WORDS, 3)}
    return model, batch, denoising_loss
