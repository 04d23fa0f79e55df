"""The scans and convolutions of state-space and linear-attention layers, in Hugging Face models.

All such models call the same few functions, which go on to a kernel library or to plain PyTorch.
Each is described here by its operands' dimensions. That is enough to run it on a rank's shards
under tp and cp, and to restart it at each packed document.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from shardwright import _C
from shardwright._compat import dynamo
from shardwright._hf.interface import wrap_functions
from shardwright._hf.scan_work import work_of_scan
from shardwright._hf.sequence_calls import DOCUMENTS, Interface, SequenceCall
from shardwright._model.kernels import launches_kernel, mesh_among
from shardwright._model.recording import Recording, current_recording
from shardwright._model.row_runs import unwatched
from shardwright._model.signatures import Term, signature_of
from shardwright._tensor.layout import Layout
from shardwright._tensor.tensor import layout_of

dynamo.trace_when_called(__file__)

_DELTA_RULE = Interface(
    {"query": "btgk", "key": "btgk", "value": "bthv", "g": "bth", "beta": "bth"},
    {"initial_state": "bh", "cu_seqlens": ""},
    result_like="value",
    state=("output_final_state", "bhkv"),
    always_returns_pair=True,
    restarts_by="cu_seqlens",
)
_INTERFACES = {
    "causal_conv1d_fn": Interface(
        {"hidden_states": "bht", "weight": "hw", "bias": "h"}, {}, restarts_by=DOCUMENTS
    ),
    "torch_chunk_gated_delta_rule": _DELTA_RULE,
    "chunk_kimi_delta_attention": _DELTA_RULE,
    "mamba2_chunk_scan": Interface(
        {"hidden_states": "bthp", "dt": "bth", "A": "h", "B": "btgn", "C": "btgn"},
        {"D": "h", "z": "bth", "dt_bias": "h", "initial_states": "bh"},
        state=("return_final_states", "bhpn"),
        restarts_by=DOCUMENTS,
    ),
    "mamba_selective_scan": Interface(
        {"hidden_states": "bht", "dt": "bht", "A": "hn", "B": "bnt", "C": "bnt"},
        {"D": "h", "z": "bht", "delta_bias": "h"},
        state=("return_last_state", "bhn"),
    ),
}
# Each runs most of a layer in one kernel. If it returns None, the layer calls the others.
_FUSED = ("mamba2_split_conv1d_scan_combined", "mamba_inner_fn")
# The compiler cannot see how a tensor is split, and cannot record a library's kernel.
_hides_from_compiler = False
_is_from_library: dict[tuple[Callable[..., Any], str], bool] = {}


def _signature(call: SequenceCall, tokens_may_split: bool) -> _C.Signature:
    extents = call.extents
    splittable = {"b": extents["b"], "g": call.groups, "h": extents["h"] // call.groups}
    splittable |= {"t": extents["t"]} if tokens_may_split else {}

    def term_of(letters: str, shape: Sequence[int]) -> Term:
        return [
            ["g", "h"] if letter == "h" else [letter if letter in splittable else extent]
            for letter, extent in zip(letters.ljust(len(shape)), shape, strict=True)
        ]

    operands = [
        # Each rank looks up the documents of its own tokens, and of those before them.
        term_of("b" if name == DOCUMENTS else call.letters[name], tensor.shape)
        for name, tensor in call.tensors.items()
    ]
    results = [term_of(own, [extents[letter] for letter in own]) for own in call.result_letters]
    return signature_of(splittable, operands, results)


def _run_without_elements(
    call: SequenceCall, shapes: Sequence[Sequence[int]]
) -> list[torch.Tensor]:
    """Runs one made-up head on a rank that has none, since kernels take no empty tensors.

    That shows the results' types, and lets the rank reach the collectives of the backward pass.
    """
    single = {
        name: tensor.sum([dim for dim, own in enumerate(letters) if own in "bgh"], keepdim=True) * 0
        for name, tensor in call.tensors.items()
        if (letters := call.letters[name]) and name != DOCUMENTS
    }
    results = call.without(DOCUMENTS, "cu_seqlens").replaced(single).run()
    return [result.sum().expand(*shape) for result, shape in zip(results, shapes, strict=True)]


def _run_on_shards(
    call: SequenceCall,
    mesh: _C.Mesh,
    run: Callable[[SequenceCall], list[torch.Tensor]] = SequenceCall.run,
    tokens_may_split: bool = False,
) -> list[torch.Tensor]:
    def kernel(shards: list[torch.Tensor], shapes: list[list[int]]) -> list[torch.Tensor]:
        local = call.replaced(dict(zip(call.tensors, shards, strict=True)))
        return _run_without_elements(local, shapes) if 0 in shapes[0] else run(local)

    signature, operands = _signature(call, tokens_may_split), list(call.tensors.values())
    return _C.run_foreign_kernel(call.name, signature, operands, mesh, kernel)


def _with_state_features_whole(call: SequenceCall) -> SequenceCall:
    """Gathers B and C in one collective, where tp has cut them for want of several groups."""
    names = [name for name in call.tensors if {"n", "t"} <= set(call.letters[name])]
    if not names or not _C.is_distributed(first := call.tensors[names[0]]):
        return call
    dim = call.letters[names[0]].index("n")
    if not any(factor.axes for factor in layout_of(first).dims[dim]):
        return call
    stacked: Any = torch.stack([call.tensors[name] for name in names])
    dims: list[Any] = list(layout_of(stacked).dims)
    dims[1 + dim] = None
    gathered = stacked.redistribute(placements=Layout(*dims))
    return call.replaced(dict(zip(names, gathered.unbind(), strict=True)))


def _headed(tensor: torch.Tensor, letters: str) -> _C.HeadedTensor:
    return _C.HeadedTensor(tensor, letters.index("t"), max(map(letters.find, "gh")))


def _scan_by_heads(
    call: SequenceCall, run: Callable[[SequenceCall], list[torch.Tensor]]
) -> list[torch.Tensor]:
    first = call.interface.result_like
    names = [
        first,
        *(
            name
            for name in call.tensors
            if name not in (first, DOCUMENTS) and call.has_tokens(name)
        ),
    ]
    operands = [_headed(call.tensors[name], call.letters[name]) for name in names]
    dealt = dict(zip(names, _C.deal_out_heads(operands, call.groups), strict=True))
    weights = {
        name: _C.shared_by_heads(tensor)
        for name, tensor in call.tensors.items()
        if call.letters[name].startswith("h")
    }
    result, *state = run(call.replaced(dealt | weights))
    return [_C.collect_heads(_headed(result, call.letters[first]), call.groups), *state]


def _convolve_own_tokens(call: SequenceCall, mesh: _C.Mesh, reach: int) -> list[torch.Tensor]:
    length = call.extents["t"]

    def convolve(local: SequenceCall) -> list[torch.Tensor]:
        own = local.leading
        longer, first = _C.with_earlier_tokens(own.permute(2, 0, 1), mesh, length, reach)
        changes = {"hidden_states": longer.permute(1, 2, 0)}
        if DOCUMENTS in local.tensors:
            changes[DOCUMENTS] = local.tensors[DOCUMENTS].narrow(1, first, len(longer))
        (result,) = local.replaced(changes).run()
        return [result[..., -own.shape[2] :]]

    split = call.replaced({"hidden_states": _C.split_over_context(call.leading, 2)})
    return _run_on_shards(split, mesh, convolve, tokens_may_split=True)


def _reach_of(call: SequenceCall) -> int | None:
    """Returns how many earlier tokens a convolution reads, or None for a scan."""
    if "w" not in call.extents:
        return None
    return int((call.extents["w"] - 1) * call.values.get("dilation", 1))


def _calls_library(call: SequenceCall, mesh: _C.Mesh) -> bool:
    global _hides_from_compiler
    if (key := (call.function, mesh.device.type)) not in _is_from_library:
        shapes = [
            [
                2 if letter == "t" else extent
                for letter, extent in itertools.zip_longest(call.letters[name], tensor.shape)
            ]
            for name, tensor in call.tensors.items()
        ]

        def run(operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            return call.replaced(dict(zip(call.tensors, operands, strict=True))).run()

        dtypes = [tensor.dtype for tensor in call.tensors.values()]
        _is_from_library[key] = launches_kernel(run, shapes, dtypes, mesh)
    _hides_from_compiler |= _is_from_library[key]
    return _is_from_library[key]


def _record(recording: Recording, call: SequenceCall) -> list[torch.Tensor]:
    """Records a scan or a library's convolution as one node, and otherwise its operators."""
    mesh, operands = recording.mesh, list(call.tensors.values())
    with unwatched():
        is_from_library, is_scan = _calls_library(call, mesh), _reach_of(call) is None
        if is_from_library or is_scan:
            if any(map(_C.is_shape_only, operands)):
                results = _results_as_shapes(call, mesh)
            else:
                results = _run_on_shards(call, mesh)
            signature = _signature(call, tokens_may_split=False)
            work = work_of_scan(call, mesh, is_from_library) if is_scan else None
            recording.capture.add_kernel(call.name, signature, operands, results, False, work)
            return results
    return call.run()


def _results_as_shapes(call: SequenceCall, mesh: _C.Mesh) -> list[torch.Tensor]:
    """Kernels keep their states in fp32."""
    likes = [
        torch.empty([call.extents[letter] for letter in letters], device="meta")
        for letters in call.result_letters
    ]
    return [
        _C.make_shape_only(mesh, like.shape, like.stride(), dtype)
        for like, dtype in zip(likes, (call.leading.dtype, torch.float32), strict=False)
    ]


def _record_with_marks(recording: Recording, call: SequenceCall) -> list[torch.Tensor]:
    """Records it between the marks of its exchanges under cp."""
    if (reach := _reach_of(call)) is None:
        return _scan_by_heads(call, functools.partial(_record, recording))
    fetched = call.replaced({"hidden_states": _C.mark_fetched_edge(call.leading, 2, reach)})
    return [_C.mark_dropped_edge(_record(recording, fetched)[0], 2, reach)]


def _results_of(call: SequenceCall) -> list[torch.Tensor]:
    tensors = list(call.tensors.values())
    if (recording := current_recording()) is not None:
        # Documents change no shape.
        record = _record_with_marks if recording.splits_tokens else _record
        return record(recording, call.without(DOCUMENTS))
    if (mesh := mesh_among([call.leading, *tensors])) is None:
        return call.run()
    if any(map(_C.is_shape_only, tensors)):
        return _results_as_shapes(call, mesh)
    call = _with_state_features_whole(call)
    if not _C.has_split_tokens(call.leading, call.letters[call.interface.result_like].index("t")):
        return _run_on_shards(call, mesh)
    if (reach := _reach_of(call)) is not None:
        return _convolve_own_tokens(call, mesh, reach)
    return _scan_by_heads(call, functools.partial(_run_on_shards, mesh=mesh))


def _call_kernel(name: str, usual: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    has_documents = keywords.get(DOCUMENTS) is not None
    if torch.compiler.is_compiling():
        if has_documents or (_hides_from_compiler and dynamo.takes_distributed_tensors):
            return dynamo.eagerly(_call_kernel, name, usual, *arguments, **keywords)
    elif has_documents or mesh_among(list(filter(torch.is_tensor, arguments))) is not None:
        if name in _FUSED:
            return None
        if call := SequenceCall.of(name, _INTERFACES[name], usual, arguments, keywords):
            return call.as_returned(_results_of(call))
    return usual(*arguments, **keywords)


def adapt_sequence_kernels(model: nn.Module, splits_tokens: bool = False) -> bool:
    """Lets the model's scans and convolutions take split tensors and `seq_idx` from now on.

    Nothing changes for any other call. Returns whether the model's code has any.
    """
    global _hides_from_compiler
    _hides_from_compiler |= splits_tokens
    names = [*_INTERFACES, *_FUSED]
    return wrap_functions(model, {name: functools.partial(_call_kernel, name) for name in names})
