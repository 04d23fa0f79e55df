"""Substitutes for kernels that work on raw memory, and small models that call them."""

import ctypes

import numpy as np
import torch
from torch import nn
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoModelForCausalLM,
    Gemma2Config,
    masking_utils,
)
from transformers.modeling_outputs import CausalLMOutput

from models import VOCABULARY, build

# The shapes that kernels have been launched on, with their names.
launches = []


def memory(tensor):
    """What a kernel sees of a contiguous fp32 tensor. No operator is dispatched."""
    assert tensor.is_contiguous()
    assert tensor.dtype == torch.float32
    address = ctypes.cast(tensor.data_ptr(), ctypes.POINTER(ctypes.c_float))
    return np.ctypeslib.as_array(address, tuple(tensor.shape))


def launch(name, compute, *operands, shape=None):
    operands = [operand.contiguous() for operand in operands]
    result = operands[0].new_empty(operands[0].shape if shape is None else shape)
    memory(result)[...] = compute(*map(memory, operands))
    launches.append((name, tuple(operands[0].shape)))
    return result


def _sum_from_end(values, axis):
    return np.flip(np.flip(values, axis).cumsum(axis), axis)


class Scan(torch.autograd.Function):
    """A weighted running sum along `axis`, and a result that has no gradient."""

    @staticmethod
    def forward(context, values, weight, axis):
        result = launch("scan", lambda x, w: (x * w).cumsum(axis), values, weight)
        signs = launch("signs", np.sign, result)
        context.save_for_backward(values, weight)
        context.mark_non_differentiable(signs)
        context.axis = axis
        return result, signs

    @staticmethod
    def backward(context, gradient, _):
        values, weight = context.saved_tensors
        summed = launch("scan back", lambda g: _sum_from_end(g, context.axis), gradient)
        return summed * weight, (summed * values).sum((0, 1)), None


# Kernel libraries store it like this.
scan = Scan.apply


class Square(torch.autograd.Function):
    """It has a `setup_context`."""

    @staticmethod
    def forward(values):
        return launch("square", np.square, values)

    @staticmethod
    def setup_context(context, inputs, output):
        context.save_for_backward(*inputs)

    @staticmethod
    def backward(context, gradient):
        return launch("square back", lambda g, x: 2 * g * x, gradient, *context.saved_tensors)


class HalveInPlace(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        memory(values)[...] *= 0.5
        context.mark_dirty(values)
        return values

    @staticmethod
    def backward(context, gradient):
        return launch("halve back", lambda g: 0.5 * g, gradient)


class Gate(nn.Module):
    """It launches a kernel with no autograd.Function around it."""

    def __init__(self, width, axes):
        super().__init__()
        self.linear, self.axes = nn.Linear(width, width), axes

    def forward(self, hidden):
        def scale(x):
            return 1 / (1 + np.abs(x).max(self.axes, keepdims=True))

        return self.linear(hidden) * launch("gate", scale, hidden.detach())


class Layer(nn.Module):
    def __init__(self, width, scan_axis, gate_axes):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.decay = nn.Parameter(torch.rand(width))
        self.gate, self.scan_axis = Gate(width, gate_axes), scan_axis

    def reset_parameters(self):
        nn.init.uniform_(self.decay)

    def forward(self, hidden):
        scanned, signs = scan(self.gate(hidden), self.decay, self.scan_axis)
        assert not signs.requires_grad
        inner = self.up(scanned.tanh())
        HalveInPlace.apply(inner)
        return hidden + self.down(Square.apply(inner.flatten(0, 1)).view(inner.shape))


class ScanModel(nn.Module):
    """By default its kernels keep rows apart. It also launches some outside its layers."""

    def __init__(self, scan_axis=1, gate_axes=(2,), width=16):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.layers = nn.ModuleList(Layer(width, scan_axis, gate_axes) for _ in range(2))
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, input_ids, labels):
        hidden = Square.apply(self.embedding(input_ids))
        for layer in self.layers:
            hidden = layer(hidden)
        logits = self.head(hidden)
        targets = nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
        return CausalLMOutput(nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()))


def _attend(query, key, value, allowed, scaling, softcap, sinks):
    for tensor in (query, key, value, allowed, *[sinks] * (sinks is not None)):
        tensor.data_ptr()
    launches.append(("attention", tuple(query.shape)))
    key, value = (
        heads.repeat_interleave(query.shape[1] // key.shape[1], 1) for heads in (key, value)
    )
    scores = query @ key.mT * scaling
    scores = scores if softcap is None else softcap * (scores / softcap).tanh()
    scores = scores.masked_fill(~allowed, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    total = total if sinks is None else total.logaddexp(sinks.view(-1, 1, 1))
    return ((scores - total).exp() @ value).transpose(1, 2).contiguous(), None


def _block_attention(module, query, key, value, mask, scaling, softcap=None, s_aux=None, **_):
    """It reads a BlockMask as flex_attention does, which has no backward pass on CPUs."""
    rows, _, length, _ = query.shape
    assert mask.shape == (rows, 1, length, length)
    row, token = torch.arange(rows).view(-1, 1, 1, 1), torch.arange(length)
    allowed = mask.mask_mod(row, torch.tensor(0), token[:, None], token)
    return _attend(query, key, value, allowed, scaling, softcap, s_aux)


def _varlen_attention(module, query, key, value, padding, scaling, position_ids=None, **given):
    """Like Hugging Face's flash attention, it finds documents only in a batch of one row."""
    token = torch.arange(query.shape[2])
    distance = token[:, None] - token
    allowed = (distance >= 0) & (distance < (given.get("sliding_window") or len(token)))
    if padding is not None:
        allowed = allowed & padding[:, None, None]
    elif len(query) == 1:
        allowed = allowed & (distance <= position_ids[0, :, None])
    return _attend(query, key, value, allowed, scaling, given.get("softcap"), given.get("s_aux"))


def use_attention(model, name):
    """Gives a Hugging Face model the substitute "blocks" or "varlen"."""
    if name not in AttentionInterface():
        attend, make_mask = {
            "blocks": (_block_attention, masking_utils.flex_attention_mask),
            "varlen": (_varlen_attention, masking_utils.flash_attention_mask),
        }[name]
        AttentionInterface.register(name, attend)
        AttentionMaskInterface.register(name, make_mask)
    model.config._attn_implementation = name
    return model


def with_eager_attention(name, head_dim=8, **changes):
    """Returns a small model. Gemma 2's soft cap is low enough to matter."""
    if name != "gemma2":
        return build(name, "eager", head_dim=head_dim, **changes)
    sizes = {"hidden_size": 32, "intermediate_size": 56, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": head_dim}
    scores = {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 1, "sliding_window": 4}
    config = Gemma2Config(
        vocab_size=VOCABULARY, initializer_range=0.1, **sizes | heads | scores | changes
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager")
