"""The operators that only CUDA has, by their definitions, and as choosy as CUDA's kernels are."""

import contextlib
import math

import torch
from torch.nn.attention import SDPBackend

_HALVES = (torch.float16, torch.bfloat16)
_library = None
_recordings = []


@contextlib.contextmanager
def recording_calls():
    """Yields a list that gains (operator, arguments, keywords, results)."""
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def _expect(condition, text):
    if not condition:
        raise RuntimeError(f"simulated device: {text}")


def _expect_aligned(*tensors):
    for tensor in tensors:
        counts = [tensor.storage_offset(), *tensor.stride()[:-1]]
        is_aligned = tensor.stride(-1) == 1 and not any(count % 8 for count in counts)
        _expect(is_aligned, f"a fused kernel got the strides {tensor.stride()}")
        _expect(tensor.dtype == tensors[0].dtype, "a fused kernel got several dtypes")


def _by_head(tensor, heads):
    """From (rows, tokens, heads, features), or the same without rows."""
    tensor = tensor.float().reshape(-1, *tensor.shape[-3:]).transpose(1, 2)
    return tensor.repeat_interleave(heads // tensor.shape[1], 1)


def _like_input(gradient, tensor):
    shared = gradient.unflatten(1, (tensor.shape[-2], -1)).sum(2)
    return shared.transpose(1, 2).reshape(tensor.shape).to(tensor.dtype).contiguous()


class _Attention:
    def __init__(self, query, key, value, scale, is_causal, offsets, window, bias=None):
        _expect_aligned(query, key, value, *[bias] * (bias is not None))
        _expect(query.numel() > 0 and query.shape[-1] % 8 == 0, "a width must be a multiple of 8")
        self.inputs = query, key, value
        self.query, self.key, self.value = (
            _by_head(tensor, query.shape[-2]) for tensor in self.inputs
        )
        self.scale = query.shape[-1] ** -0.5 if scale is None else scale
        queries = torch.arange(self.query.shape[2], device=query.device)[:, None]
        keys = torch.arange(self.key.shape[2], device=query.device)
        sees = (queries >= keys if is_causal else keys >= 0) & (queries - keys < (window or 2**31))
        if offsets is not None:
            _expect(offsets.dtype == torch.int32, "offsets are 32-bit integers")
            documents = (keys[:, None] >= offsets).sum(1)
            sees = sees & (documents[:, None] == documents)
        scores = self.query @ self.key.mT * self.scale + (0 if bias is None else bias)
        self.scores = scores.masked_fill(~sees, -math.inf)
        self.kept = 1

    def drop(self, share, seed, offset):
        """Score i, counted row-major, gets number `offset + i` of the seed's sequence."""
        bits = torch.arange(self.scores.numel()).view(self.scores.shape) + offset
        for factor in (0x2545F4914F6CDD1D, 0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9):
            bits = (bits ^ (bits >> 29) ^ seed) * factor
        kept = ((bits >> 20) % 2**20 >= share * 2**20) / (1 - share)
        self.kept = kept.to(self.scores.device, non_blocking=True)

    def forward(self):
        log_sum = self.scores.logsumexp(-1).nan_to_num(neginf=0)
        result = ((self.scores - log_sum[..., None]).exp() * self.kept) @ self.value
        return _like_input(result, self.inputs[0]), log_sum

    def backward(self, outer, result, log_sum):
        outer, result = (_by_head(tensor, tensor.shape[-2]) for tensor in (outer, result))
        weights = (self.scores - log_sum[..., None]).exp()
        of_weights = outer @ self.value.mT * self.kept
        of_scores = weights * (of_weights - (outer * result).sum(-1, keepdim=True))
        gradients = (
            of_scores @ self.key * self.scale,
            of_scores.mT @ self.query * self.scale,
            (weights * self.kept).mT @ outer,
        )
        return (*map(_like_input, gradients, self.inputs), of_scores)


def _flash(query, key, value, offsets, dropout, is_causal, options):
    _expect(query.dtype in _HALVES and not dropout, "flash attention takes half precision")
    _expect(not is_causal or query.shape[-3] == key.shape[-3], "its causal mask is bottom right")
    left = options.get("window_size_left")
    window = None if left is None else left + 1
    return _Attention(query, key, value, options.get("scale"), is_causal, offsets, window)


def _flash_attention_forward(query, key, value, offsets, *rest, **options):
    _, _, _, dropout, is_causal, _ = rest
    result, log_sum = _flash(query, key, value, offsets, dropout, is_causal, options).forward()
    state = [query.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ())]
    return result, log_sum if offsets is None else log_sum[0], *state, query.new_empty(0)


def _flash_attention_backward(outer, query, key, value, result, log_sum, *rest, **options):
    offsets, _, _, _, dropout, is_causal, _, _ = rest
    attention = _flash(query, key, value, offsets, dropout, is_causal, options)
    return attention.backward(outer, result, log_sum)[:3]


def _efficient(query, key, value, bias, offsets, mask_type, options):
    _expect(query.shape[2] == key.shape[2], "efficient attention shares no KV heads")
    _expect(offsets is None or len(query) == 1, "documents lie in one row")
    shape = (len(query), query.shape[2], query.shape[1], key.shape[1])
    _expect(bias is None or bias.shape == shape, "a bias has the shape of the scores")
    scale, window = options.get("scale"), options.get("window_size")
    return _Attention(query, key, value, scale, mask_type == 1, offsets, window, bias)


def _efficient_attention_forward(query, key, value, bias, offsets, *rest, **options):
    _, _, _, dropout, mask_type, *_ = rest
    attention = _efficient(query, key, value, bias, offsets, mask_type, options)
    generator = torch.sim.default_generators[query.device.index]
    seed, offset = generator.initial_seed() % 2**63, generator.get_offset()
    if dropout:
        attention.drop(dropout, seed, offset)
        generator.set_offset(offset + 4 * attention.scores.numel())
    result, log_sum = attention.forward()
    padded = torch.nn.functional.pad(log_sum, (0, -query.shape[1] % 32), value=math.inf)
    return result, padded, torch.tensor(seed), torch.tensor(offset), query.shape[1], key.shape[1]


def _efficient_attention_backward(outer, query, key, value, bias, result, *rest, **options):
    offsets, _, _, _, log_sum, dropout, seed, offset, mask_type, bias_wants_gradient = rest
    _expect(log_sum.shape[2] % 32 == 0, "log-sums come in blocks of 32")
    attention = _efficient(query, key, value, bias, offsets, mask_type, options)
    if dropout:
        attention.drop(dropout, int(seed), int(offset))
    *gradients, of_bias = attention.backward(outer, result, log_sum[..., : query.shape[1]])
    return *gradients, of_bias.to(query.dtype) if bias_wants_gradient else None


def _fused_sdp_choice(query, *_, **options):
    if (
        query.dtype in _HALVES
        and query.shape[-1] <= 256
        and torch.backends.cuda.flash_sdp_enabled()
    ):
        return SDPBackend.FLASH_ATTENTION.value
    suits = query.dtype != torch.float64 and torch.backends.cuda.mem_efficient_sdp_enabled()
    return (SDPBackend.EFFICIENT_ATTENTION if suits else SDPBackend.MATH).value


def _grouped_mm(first, second, ends, *_):
    """The groups lie along whichever dimension of an operand has no third one to hold them."""
    length = first.shape[1] if first.dim() == second.dim() else len(first)
    groups = (torch.arange(length, device=first.device)[:, None] >= ends).sum(1)
    masks = [(groups == group)[:, None] for group in range(len(ends))]
    if second.dim() == 2:
        return torch.stack([first @ (second * mask) for mask in masks])
    return sum((first * mask) @ matrix for mask, matrix in zip(masks, second, strict=True))


def _as_kernel(function):
    def kernel(*arguments, **keywords):
        with torch.autocast("sim", enabled=False):
            results = function(*arguments, **keywords)
        for calls in _recordings if function is not _fused_sdp_choice else ():
            calls.append((getattr(torch.ops.aten, function.__name__), arguments, keywords, results))
        return results

    return kernel


def register():
    from torch._decomp import decomposition_table

    global _library
    _library = torch.library.Library("aten", "IMPL")
    for function in (
        _flash_attention_forward,
        _flash_attention_backward,
        _efficient_attention_forward,
        _efficient_attention_backward,
        _fused_sdp_choice,
        _grouped_mm,
    ):
        _library.impl(function.__name__, _as_kernel(function), "PrivateUse1")
    # CUDA keeps its statistics in fp32, which the CPU's kernel refuses beside bf16 weights.
    backward = torch.ops.aten.native_layer_norm_backward.default
    _library.impl(backward, decomposition_table[backward], "PrivateUse1")
