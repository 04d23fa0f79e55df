"""Small Hugging Face models, and batches for them."""

import torch
from transformers import (
    AutoModelForCausalLM,
    DeepseekV3Config,
    GPT2Config,
    GptOssConfig,
    LlamaConfig,
    LlamaForCausalLM,  # noqa: F401  # loaded here once, instead of in every rank
    MistralConfig,
    MixtralConfig,
    Phi3Config,
    Qwen2MoeConfig,
    Qwen3Config,
    Qwen3MoeConfig,
)

VOCABULARY = 101
_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
_DECODER = {
    **_TOKENS,
    "hidden_size": 32,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
_GPT2 = {**_TOKENS, **_NO_DROPOUT, "n_embd": 32, "n_head": 4, "n_layer": 2, "n_positions": 32}
_ODD = {"hidden_size": 36, "num_attention_heads": 9, "num_key_value_heads": 3}
# Sizes that any kind of config takes.
SMALL = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 24, "pad_token_id": 0}
SMALL |= {"num_hidden_layers": 2, "num_attention_heads": 2}

CONFIGS = {
    "gpt2": (GPT2Config, _GPT2),
    "gpt2-3-heads": (GPT2Config, {**_GPT2, "n_embd": 24, "n_head": 3}),
    "llama": (LlamaConfig, _DECODER),
    "llama-9-heads": (LlamaConfig, {**_DECODER, **_ODD, "tie_word_embeddings": True}),
    "llama-1-kv-head": (LlamaConfig, {**_DECODER, "num_key_value_heads": 1}),
    "qwen3": (Qwen3Config, {**_DECODER, "head_dim": 16}),
    "phi3": (Phi3Config, _DECODER),
}
_ROUTED = {**_DECODER, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
_QWEN_MOE = {**_ROUTED, "num_experts": 8, "moe_intermediate_size": 24}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8}
# These are not among the models that every kind of test runs on.
FURTHER_CONFIGS = {
    "mistral": (MistralConfig, {**_DECODER, "sliding_window": 5}),
    "mixtral": (MixtralConfig, {**_ROUTED, "num_local_experts": 4}),
    "qwen3-moe": (Qwen3MoeConfig, {**_QWEN_MOE, "norm_topk_prob": True}),
    "qwen2-moe": (Qwen2MoeConfig, {**_QWEN_MOE, "shared_expert_intermediate_size": 20}),
    "gpt-oss": (
        GptOssConfig,
        {**_ROUTED, "num_local_experts": 4, "head_dim": 8, "sliding_window": 4},
    ),
    "deepseek": (
        DeepseekV3Config,
        {
            **_DECODER,
            **_LATENT,
            "num_key_value_heads": 4,
            "v_head_dim": 8,
            "n_routed_experts": 8,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 24,
            "n_group": 2,
            "topk_group": 1,
            "first_k_dense_replace": 1,
        },
    ),
}


def build(name, attention="sdpa", **changes):
    config_class, settings = (CONFIGS | FURTHER_CONFIGS)[name]
    torch.manual_seed(0)
    config = config_class(**{**settings, **changes})
    model = AutoModelForCausalLM.from_config(
        config, attn_implementation=attention, experts_implementation="eager"
    )
    # Zero biases and unit norms would hide a bias that is added twice.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model


def make_batch(rows=4, length=10, seed=0, style="plain"):
    """Rows have different numbers of live labels."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(VOCABULARY, (rows, length), generator=generator)
    labels = ids.clone()
    for row in range(rows):
        labels[row, : 2 * row % (length - 1)] = -100
    batch = {"input_ids": ids, "labels": labels}
    positions = torch.arange(length).repeat(rows, 1)
    if style == "packed":
        batch |= {"position_ids": positions % (torch.arange(rows)[:, None] + 3), "use_cache": False}
    if style == "padded":
        batch["attention_mask"] = (positions < length - torch.arange(rows)[:, None]).long()
    return batch
