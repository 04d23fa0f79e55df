"""The decoders of published runs, with the operators that their frameworks use."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn


class Sizes(NamedTuple):
    is_llama: bool
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    vocab: int
    is_tied: bool
    # Before FlashAttention, Megatron kept the scores, and used dropout.
    has_fused_attention: bool
    # A loss that works in place on fp32 logits takes about what one on 16-bit logits does.
    has_loss_in_place: bool


class Core(nn.Module):
    """What Megatron's selective recomputation runs again."""

    def __init__(self, is_fused: bool) -> None:
        super().__init__()
        self.is_fused = is_fused

    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        if self.is_fused:
            return F.scaled_dot_product_attention(
                query, key, value, is_causal=True, enable_gqa=True
            )
        key, value = (
            tensor.repeat_interleave(query.shape[1] // tensor.shape[1], 1)
            if tensor.shape != query.shape
            else tensor
            for tensor in (key, value)
        )
        return F.dropout((query @ key.transpose(-1, -2)).softmax(-1), 0.1) @ value


class Block(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes, hidden, has_bias = sizes, sizes.hidden, not sizes.is_llama
        norm = nn.RMSNorm if sizes.is_llama else nn.LayerNorm
        self.first_norm, self.second_norm = norm(hidden), norm(hidden)
        self.group = sizes.heads // sizes.kv_heads
        self.qkv = nn.Linear(
            hidden, (sizes.heads + 2 * sizes.kv_heads) * (hidden // sizes.heads), has_bias
        )
        self.core = Core(sizes.has_fused_attention)
        self.out = nn.Linear(sizes.heads * (hidden // sizes.heads), hidden, has_bias)
        self.up = nn.Linear(hidden, sizes.ffn * (2 if sizes.is_llama else 1), has_bias)
        self.down = nn.Linear(sizes.ffn, hidden, has_bias)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        sizes, dropout = self.sizes, 0.0 if self.sizes.has_fused_attention else 0.1
        packed = self.qkv(self.first_norm(hidden)).unflatten(
            -1, (sizes.kv_heads, self.group + 2, -1)
        )
        query, key, value = (
            projection.flatten(2, 3).transpose(1, 2)
            for projection in packed.split([self.group, 1, 1], 3)
        )
        mixed = self.core(query, key, value).transpose(1, 2).flatten(2)
        hidden = hidden + F.dropout(self.out(mixed), dropout)
        wide = self.up(self.second_norm(hidden))
        if sizes.is_llama:
            gate, wide = wide.unflatten(-1, (-1, 2)).unbind(-1)
            return hidden + F.dropout(self.down(F.silu(gate) * wide), dropout)
        return hidden + F.dropout(self.down(F.gelu(wide)), dropout)


class Decoder(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.embedding = nn.Embedding(sizes.vocab, sizes.hidden)
        self.layers = nn.ModuleList(Block(sizes) for _ in range(sizes.layers))
        self.norm = nn.LayerNorm(sizes.hidden)
        self.head = nn.Linear(sizes.hidden, sizes.vocab, bias=False)
        self.has_loss_in_place = sizes.has_loss_in_place
        if sizes.is_tied:
            self.head.weight = self.embedding.weight

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        hidden = self.embedding(input_ids)
        for layer in self.layers:
            hidden = layer(hidden)
        logits = self.head(self.norm(hidden)).flatten(0, 1)
        return F.cross_entropy(
            logits if self.has_loss_in_place else logits.float(), input_ids.flatten()
        )
