"""Small models with scans, convolutions, sinks or soft caps, and a substitute kernel library."""

import contextlib
import itertools
import sys
from unittest import mock

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from models import VOCABULARY

_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "pad_token_id": 0}
_ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 48}
_LINEAR = _ATTENTION | {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_WINDOWS = _ATTENTION | {"head_dim": 8, "sliding_window": 4}
FIELDS = {
    "qwen3_5_text": _LINEAR,
    "qwen3_next": _LINEAR | {"mlp_only_layers": [0, 1], "linear_num_key_heads": 4},
    "nemotron_h": _ATTENTION
    | {"hybrid_override_pattern": "M*-", "num_hidden_layers": 3, "head_dim": 8, "chunk_size": 8}
    | {"mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 4, "ssm_state_size": 6},
    "mamba2": {"num_heads": 8, "head_dim": 8, "n_groups": 1, "state_size": 6, "chunk_size": 8},
    "mamba": {"state_size": 4},
    "jamba": _ATTENTION
    | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 4},
    "lfm2": _ATTENTION | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "gpt_oss": _WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma2": _WINDOWS | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 1},
}
# The names and the first operands' shapes of the substitute kernels that have run.
launches = []


def build_hybrid(name, **changes):
    config = AutoConfig.for_model(name, **_SIZES | FIELDS[name] | changes)
    attention = "eager" if "sliding_window" in FIELDS[name] else None
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        config, attn_implementation=attention, experts_implementation="eager"
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
            # A state that fades within a few tokens would hide what ranks hand each other.
            if name.endswith("A_log"):
                parameter.uniform_(-3, -1)
    return model


class _Kernel(torch.autograd.Function):
    """It computes with PyTorch, but needs its operands' memory as a real kernel does."""

    @staticmethod
    def forward(context, compute, *operands):
        for operand in operands:
            operand.data_ptr()
        context.compute = compute
        context.save_for_backward(*operands)
        return compute(*operands)

    @staticmethod
    def backward(context, gradient):
        gradient.data_ptr()
        operands = [operand.detach().requires_grad_() for operand in context.saved_tensors]
        with torch.enable_grad():
            return None, *torch.autograd.grad(context.compute(*operands), operands, gradient)


def _as_library(name, function, token_dim, documents_keyword):
    def run(*arguments, **keywords):
        given = dict(enumerate(arguments)) | keywords
        names = [key for key, own in given.items() if torch.is_tensor(own) and own.requires_grad]
        names = names or [0]
        documents = given.pop(documents_keyword, None)
        given.pop("seq_idx", None)
        rows, length = len(given[0]), given[0].shape[token_dim]
        launches.append((name, tuple(given[0].shape), documents is not None))

        def on_span(values, row, begin, end):
            values = {
                key: own[row : row + 1].narrow(token_dim, begin, end - begin)
                if torch.is_tensor(own) and own.dim() > 2
                else own
                for key, own in values.items()
            }
            output = function(*[values.pop(key) for key in range(len(arguments))], **values)
            return output[0] if isinstance(output, tuple) else output

        def bounds_in(row):
            if documents is None:
                return [0, length]
            assert documents.dtype == torch.int32
            if documents_keyword == "cu_seqlens":
                assert rows == 1
                return documents.tolist()
            return [0, *documents[row].unique_consecutive(return_counts=True)[1].cumsum(0).tolist()]

        def compute(*operands):
            values = given | dict(zip(names, operands, strict=True))
            spans = [itertools.pairwise(bounds_in(row)) for row in range(rows)]
            return torch.cat(
                [
                    torch.cat([on_span(values, row, *span) for span in own], token_dim)
                    for row, own in enumerate(spans)
                ]
            )

        result = _Kernel.apply(compute, *(given[key] for key in names))
        return (result, None) if documents_keyword == "cu_seqlens" else result

    return run


@contextlib.contextmanager
def kernel_library(model):
    """Gives the model's file kernels that take only plain tensors, and that know of documents."""
    functions = vars(sys.modules[type(model).__module__])
    kernels = {
        "causal_conv1d_fn": (2, "seq_idx"),
        "mamba2_chunk_scan": (1, "seq_idx"),
        "torch_chunk_gated_delta_rule": (1, "cu_seqlens"),
    }
    substitutes = {
        name: _as_library(name, functions[name], *kernels[name])
        for name in kernels.keys() & functions.keys()
    }
    launches.clear()
    with mock.patch.dict(functions, substitutes):
        yield
