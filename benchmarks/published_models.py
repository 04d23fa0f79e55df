"""The decoders of published runs, with the operators that their frameworks use."""

from typing import Any, NamedTuple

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
    # With experts, `ffn` is the width of one.
    experts: int = 0
    top_k: int = 0
    head_size: int = 0
    # DeepSeek's: the first layers and the width of their MLPs, and the ranks of latent attention.
    dense_layers: int = 0
    dense_ffn: int = 0
    has_shared_expert: bool = False
    latent_ranks: tuple[int, int] | None = None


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


class Attention(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes, has_bias = sizes, not sizes.is_llama
        size = sizes.head_size or sizes.hidden // sizes.heads
        self.qkv = nn.Linear(sizes.hidden, (sizes.heads + 2 * sizes.kv_heads) * size, has_bias)
        self.core = Core(sizes.has_fused_attention)
        self.out = nn.Linear(sizes.heads * size, sizes.hidden, has_bias)

    def forward(self, hidden: torch.Tensor) -> Any:
        group = self.sizes.heads // self.sizes.kv_heads
        packed = self.qkv(hidden).unflatten(-1, (self.sizes.kv_heads, group + 2, -1))
        query, key, value = (
            projection.flatten(2, 3).transpose(1, 2)
            for projection in packed.split([group, 1, 1], 3)
        )
        return self.out(self.core(query, key, value).transpose(1, 2).flatten(2))


class LatentAttention(nn.Module):
    """Its queries and keys are half as wide again as its values, for their rotary part."""

    def __init__(self, sizes: Sizes, ranks: tuple[int, int]) -> None:
        super().__init__()
        self.heads, self.size = heads, size = sizes.heads, sizes.head_size
        self.query_down, self.key_down = (nn.Linear(sizes.hidden, rank, False) for rank in ranks)
        self.query_up = nn.Linear(ranks[0], heads * size * 3 // 2, False)
        self.key_up = nn.Linear(ranks[1], heads * size * 2, False)
        self.core = Core(True)
        self.out = nn.Linear(heads * size, sizes.hidden, False)

    def forward(self, hidden: torch.Tensor) -> Any:
        query, both = (
            up(F.rms_norm(latent, latent.shape[-1:]))
            .unflatten(-1, (self.heads, -1))
            .transpose(1, 2)
            for up, latent in (
                (self.query_up, self.query_down(hidden)),
                (self.key_up, self.key_down(hidden)),
            )
        )
        key, value = both.split(self.size, -1)
        key = torch.cat([key, key[..., : self.size // 2]], -1)
        return self.out(self.core(query, key, value).transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, sizes: Sizes, width: int) -> None:
        super().__init__()
        self.is_gated = sizes.is_llama
        self.up = nn.Linear(sizes.hidden, width * (1 + self.is_gated), not self.is_gated)
        self.down = nn.Linear(width, sizes.hidden, not self.is_gated)

    def forward(self, hidden: torch.Tensor) -> Any:
        if not self.is_gated:
            return self.down(F.gelu(self.up(hidden)))
        gate, wide = self.up(hidden).unflatten(-1, (-1, 2)).unbind(-1)
        return self.down(F.silu(gate) * wide)


class Experts(nn.Module):
    """It has the form of transformers' layers of experts, whose `forward` a capture replaces."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.has_gate = self.is_concatenated = True
        self.has_bias = self.is_transposed = False
        self.gate_up_proj = nn.Parameter(torch.empty(sizes.experts, 2 * sizes.ffn, sizes.hidden))
        self.down_proj = nn.Parameter(torch.empty(sizes.experts, sizes.hidden, sizes.ffn))

    def _apply_gate(self, both: torch.Tensor) -> torch.Tensor:
        gate, wide = both.chunk(2, -1)
        return F.silu(gate) * wide


class Mixture(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.top_k, self.router = sizes.top_k, nn.Linear(sizes.hidden, sizes.experts, False)
        self.experts = Experts(sizes)
        self.shared = MLP(sizes, sizes.ffn) if sizes.has_shared_expert else None

    def forward(self, hidden: torch.Tensor) -> Any:
        tokens = hidden.flatten(0, 1)
        weights, choices = self.router(tokens).softmax(-1).topk(self.top_k)
        routed = self.experts(tokens, choices, weights).view_as(hidden)
        return routed + self.shared(hidden) if self.shared else routed


class Block(nn.Module):
    def __init__(self, sizes: Sizes, index: int) -> None:
        super().__init__()
        norm, ranks = nn.RMSNorm if sizes.is_llama else nn.LayerNorm, sizes.latent_ranks
        self.first_norm, self.second_norm = norm(sizes.hidden), norm(sizes.hidden)
        self.attention = LatentAttention(sizes, ranks) if ranks else Attention(sizes)
        is_routed = sizes.experts and index >= sizes.dense_layers
        self.mlp = Mixture(sizes) if is_routed else MLP(sizes, sizes.dense_ffn or sizes.ffn)
        self.dropout = 0.0 if sizes.has_fused_attention else 0.1

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        hidden = hidden + F.dropout(self.attention(self.first_norm(hidden)), self.dropout)
        return hidden + F.dropout(self.mlp(self.second_norm(hidden)), self.dropout)


class Decoder(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.embedding = nn.Embedding(sizes.vocab, sizes.hidden)
        self.layers = nn.ModuleList(Block(sizes, index) for index in range(sizes.layers))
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
