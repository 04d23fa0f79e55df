"""Any architecture of `transformers`, shrunk to about four small blocks by editing its config."""

import copy
import dataclasses
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

from models import VOCABULARY, make_batch

BLOCKS = 4
WIDTH = 64
HEADS = 4
HEAD_SIZE = WIDTH // HEADS

_DEPTH = r"(num_hidden_|num_|n_|decoder_|encoder_|num_decoder_|num_encoder_)layers?|num_blocks"
# The first pattern that matches a whole-number field gives its value. Proportions stay near those
# of real models, since they decide the share of the weights that can be split.
_SIZES = {
    _DEPTH + "|num_layers_per_stack": BLOCKS,
    r"(decoder_|unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"hidden_size|d_model|n_embd|emb_dim|(input_|output_)?embedding_(size|dim)": WIDTH,
    r"word_embed_proj_dim|lru_width|attention_hidden_size|ple_embed_dim": WIDTH,
    r"(moe|shared_experts?|moe_shared_expert)_intermediate_size|expert_ffn_hidden_size": 48,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_inner|d_?ff|dim_ff|feed_forward_size": 192,
    r"linear_num_key_heads|n_groups|o_groups|n_group|num_expert_group": 2,
    r"mamba_(n|num)_heads": 2 * HEADS,
    r"index(er)?_(n|num)_heads": 2,
    r".*attention_heads|n_heads?|num_heads|linear_num_(value_)?heads|n_mamba_heads": HEADS,
    r"qk_rope_head_dim|rotary_dim": HEAD_SIZE // 2,
    r"qk_head_dim": 3 * HEAD_SIZE // 2,
    r".*head_dim|d_head|d_kv|dim_head|kv_channels|attention_head_size|mamba_d_head": HEAD_SIZE,
    r"query_pre_attn_scalar": HEAD_SIZE,
    r"mamba_d_ssm": 2 * WIDTH,
    r".*state_size|mamba_d_state|.*_rank|hc_lowrank|hidden_size_per_layer_input": 8,
    r"router_hidden_size|d_rel|prompt_(length|mid_dim)|(shape|pronunciation)_embed_dim": 8,
    r"(num|num_local|n_routed|moe_num)_experts": 8,
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts|zero_expert_num": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers|n_(in|out)put_layers": 1,
    r"num_kv_shared_layers|n_recurrent_layers|n_layers_per_attn_res_block": 2,
    r"(attn|expert)_layer_period|layer_group_size|hc_sinkhorn_iters": 2,
    r"(attn|expert)_layer_offset|loop_layer_index_start": 1,
    r"loop_layer_index_end|moe_layer_end_index": BLOCKS - 1,
    r"(mamba_)?chunk_size|sliding_window(_size)?|(attention_)?window_size|local_attention": 8,
    r"max_(position_embeddings|seq_len|target_positions)|n_positions|n_ctx|context_length": 64,
    r"original_max_position_embeddings|rel_extent|block_multiple_of": 64,
    r"ngram_vocab_size_base|encoder_hash_byte_group_vocab|(shape|pronunciation)_vocab_size": 128,
    r"split_ngram_parts|heads_per_ngram": 2,
}
_KEY_VALUE_HEADS = r"(swa_)?num_(global_)?(key_value|kv)_heads|kv_n_heads|num_query_groups"
_RANDOM = r".*(dropout|pdrop|layerdrop|jitter|drop_path).*"
_TOKEN = r".*token_(id|index)"

_WINDOWS = ["sliding_attention", "full_attention"] * 2
_ROTARY = {"rope_type": "default", "rope_theta": 1e4}
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": HEAD_SIZE, "budget": 8, "compress_ratio": 2}
# What the patterns cannot know, such as the indices of layers and sizes that must add up.
_FIELDS = {
    "aria_text": {"intermediate_size": 48},
    "bamba": {"attn_layer_indices": [1, 3]},
    "blenderbot": {"encoder_layers": BLOCKS, "decoder_layers": BLOCKS},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots3_note_text": {"swa_num_attention_heads": HEADS, "swa_num_key_value_heads": HEADS}
    | {"swa_q_lora_rank": 8, "swa_kv_lora_rank": 8, "swa_head_dim": 3 * HEAD_SIZE // 2}
    | {"swa_qk_nope_head_dim": HEAD_SIZE, "swa_v_head_dim": HEAD_SIZE},
    "dots1": {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "falcon_h1": {"mamba_d_head": HEAD_SIZE},
    "gemma3n_text": {"intermediate_size": 192, "layer_types": _WINDOWS},
    "gemma4_text": {"layer_types": _WINDOWS, "global_head_dim": 2 * HEAD_SIZE},
    "hunyuan_v1_dense": {"head_dim": HEAD_SIZE},
    "hunyuan_v1_moe": {"head_dim": HEAD_SIZE},
    "inkling2_loop_text": {"loop_layer_index_start": 2, "loop_layer_index_end": 4},
    "longcat_flash": {"head_dim": HEAD_SIZE // 2},
    "ministral": {"head_dim": HEAD_SIZE},
    "nemotron": {"num_key_value_heads": 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * BLOCKS},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROTARY}},
    "kolibri1_1": {"index_layers": [1], "kv_source_layers": [0, 1, 2, 1]},
    "qwen4_exp_text": {f"indexer_{name}": size for name, size in _INDEXER.items()},
    "zamba2": {"n_mamba_heads": 2 * HEADS},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "full_attn_idxs": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 2 * HEADS},
    "phi3": {"num_key_value_heads": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "xlstm": {"hidden_size": 2 * WIDTH, "embedding_dim": 2 * WIDTH, "use_cache": False},
    "xmod": {"default_language": "en_XX"},
}


def _kept_layers(fields, depth):
    """The first layer of each kind, and then others, since hybrids have few of some kinds."""
    lists = [own for own in fields.values() if isinstance(own, list) and len(own) == depth]
    kinds = [
        str([own[layer] for own in lists if isinstance(own[0], str)]) for layer in range(depth)
    ]
    firsts = sorted({kinds.index(kind) for kind in kinds})[:BLOCKS]
    return (firsts * BLOCKS)[:BLOCKS]


def _shrunk_field(name, value, fields):
    if isinstance(value, transformers.PreTrainedConfig):
        return shrunk_config(value)
    if re.fullmatch(_RANDOM, name) and isinstance(value, float):
        return 0.0
    if re.fullmatch(_TOKEN, name) and value is not None:
        return (
            value
            if isinstance(value, int) and value < 3
            else 0
            if "pad" in name
            else VOCABULARY - 1
        )
    if type(value) is not int or value < 1:
        return value
    if re.fullmatch(_KEY_VALUE_HEADS, name):
        return HEADS if value == fields.get("num_attention_heads") else min(value, 2)
    sizes = (size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name))
    return min(value, next(sizes, value))


def shrunk_config(config):
    fields = {
        field.name: vars(config).get(config.attribute_map.get(field.name, field.name))
        for field in dataclasses.fields(config)
        if field.init
    }
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    depth = getattr(config, "num_hidden_layers", 0) or 0
    kept, changes = _kept_layers(fields, depth), {}
    for name, value in fields.items():
        if isinstance(value, list) and len(value) == depth > 1 and value != list(range(depth)):
            changes[name] = [value[layer] for layer in kept]
        elif value is None or (
            defaults[name] is None and not isinstance(value, transformers.PreTrainedConfig)
        ):
            # The config derives it from the others.
            continue
        else:
            changes[name] = _shrunk_field(name, copy.deepcopy(value), fields)
    if "is_decoder" in changes and not fields.get("is_encoder_decoder"):
        changes["is_decoder"] = True
    return type(config)(**changes | _FIELDS.get(config.model_type, {}))


def with_varied_weights(model):
    """Zero biases and unit norms would hide a bias that is added twice."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model


def causal_language_models():
    return sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def causal_language_model(name):
    """Returns the model, and a batch for it."""
    config = shrunk_config(transformers.CONFIG_MAPPING[name]())
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    return with_varied_weights(model), make_batch(4, 14)


ENCODER_DECODERS = ("bart", "longt5", "m2m_100", "marian", "mbart", "mt5", "pegasus", "t5")
ENCODER_DECODERS += ("t5gemma", "umt5")


def encoder_decoder(name):
    config = shrunk_config(transformers.CONFIG_MAPPING[name]())
    config.decoder_start_token_id = 0
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config, dtype=torch.float32)
    # mBART looks for the last token of the labels that is no padding.
    labels = make_batch(4, 10, seed=1)["input_ids"].clamp(min=3)
    labels[1:3, 6:] = -100
    return with_varied_weights(model), make_batch(4, 14, style="padded") | {"labels": labels}


_WAVES = {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
_WAVES |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 4}
_WAVES |= {"apply_spec_augment": False, "ctc_loss_reduction": "mean"}
_FIELDS |= dict.fromkeys(("wav2vec2", "hubert", "wavlm"), _WAVES)
_FIELDS |= {
    "whisper": {"max_source_positions": 16, "num_mel_bins": 8},
    "speech_to_text": {
        "max_source_positions": 32,
        "input_feat_per_channel": 8,
        "conv_channels": 32,
    },
    "moonshine": {"encoder_num_hidden_layers": BLOCKS, "decoder_num_hidden_layers": BLOCKS}
    | {"partial_rotary_factor": 0.5, "pad_token_id": 0},
}
# By model, its class, its input and the shape of one row of that.
SPEECH = {
    "hubert": ("AutoModelForCTC", "input_values", (400,)),
    "moonshine": ("AutoModelForSpeechSeq2Seq", "input_values", (6000,)),
    "speech_to_text": ("AutoModelForSpeechSeq2Seq", "input_features", (48, 8)),
    "wav2vec2": ("AutoModelForCTC", "input_values", (400,)),
    "wavlm": ("AutoModelForCTC", "input_values", (400,)),
    "whisper": ("AutoModelForSpeechSeq2Seq", "input_features", (8, 32)),
}


def speech_model(name):
    kind, argument, shape = SPEECH[name]
    config = shrunk_config(transformers.CONFIG_MAPPING[name]())
    torch.manual_seed(0)
    model = getattr(transformers, kind).from_config(config, dtype=torch.float32)
    labels = torch.randint(3, 30, (4, 8))
    labels[1:3, 5:] = -100
    return with_varied_weights(model), {argument: torch.randn(4, *shape), "labels": labels}
