"""Runs a model on tracing tensors, to learn its graph and its `ModelInfo`."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import NoReturn

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from shardwright import _C
from shardwright._compat.modules import stored_buffers
from shardwright._job.devices import local_device
from shardwright._job.errors import UsageError
from shardwright._model.batch import (
    Batch,
    choose_main_input,
    count_rows,
    find_samples,
    map_tensors,
    model_arguments,
    take_rows,
)
from shardwright._model.blocks import find_sites
from shardwright._model.calls import Call, follow_calls
from shardwright._model.info import CapturedModel, ModelInfo, TokenFlops, info_without_capture
from shardwright._model.kernel_search import FoundKernels
from shardwright._model.loss_facts import LossFacts, LossKind
from shardwright._model.loss_probe import probe_loss
from shardwright._model.media import Media
from shardwright._model.media_facts import (
    MediaReader,
    facts_with_media,
    first_block_after_encoders,
    media_flops,
)
from shardwright._model.row_analysis import estimate_row_facts, find_row_facts
from shardwright._model.row_facts import RowFacts, call_signature
from shardwright._model.row_log import RowRun
from shardwright._model.selection_biases import find_selection_biases
from shardwright._model.tracing import Adaptation, Tracing
from shardwright._model.tracked_loss import LossFunction
from shardwright._tensor.mesh import lone_mesh
from shardwright._tensor.nested import tensors_in
from shardwright._tensor.tensor import whole

# A larger example is captured on a few of its rows, and its costs are scaled.
_LARGE_EXAMPLE = 1 << 18
_FEW_ROWS = 3
# A module that runs so many operators by itself loops over its tokens.
_LONGEST_LOOP = 10_000


def _example_arguments(model: nn.Module, batch: Batch, has_loss_fn: bool) -> Iterator[Batch]:
    """Yields what a step may give the model, the likeliest first. It may yet bring a `loss_fn`."""
    taken = model_arguments(model, batch, True)
    parameters = inspect.signature(model.forward).parameters
    takes_any = any(own.kind is own.VAR_KEYWORD for own in parameters.values())
    if "labels" in batch and not has_loss_fn and (takes_any or "labels" in parameters):
        yield {name: value for name, value in batch.items() if name in taken or name == "labels"}
    if has_loss_fn or "labels" not in batch or "labels" not in parameters:
        yield taken


def _follow_nodes(module: nn.Module, capture: _C.Capture) -> list[range]:
    """Returns a list that gets the nodes of each call of an `isolated` module, with its hooks."""
    starts: list[int] = []
    calls: list[range] = []
    module.register_forward_pre_hook(lambda *_: starts.append(capture.node_count()), prepend=True)
    module.register_forward_hook(lambda *_: calls.append(range(starts.pop(), capture.node_count())))
    return calls


def _refusing_loops(capture: _C.Capture) -> Callable[[object], None]:
    """Returns a check for the end of each call. Following such loops would take many minutes."""
    counts = [0]

    def check(_: object) -> None:
        counts.append(capture.node_count())
        if (count := counts[-1] - counts[-2]) > _LONGEST_LOOP:
            raise UsageError(
                f"one module of this model runs {count:,} operators, as a loop over its tokens "
                "does, and that is too many to plan for. For an estimate, give rows of 64 tokens, "
                "and as many more of them."
            )

    return check


def _read_only_within(
    calls: Mapping[str, list[range]], names: list[str], graph: _C.Graph
) -> frozenset[str]:
    """Returns the parameters that one node reads in each of their calls, and no other node."""
    return frozenset(
        name
        for name, nodes in zip(names, graph.uses_of_parameters(), strict=True)
        if len(nodes) == len(calls.get(name, ())) > 0
        and all(node in call for node, call in zip(nodes, calls[name], strict=True))
    )


def _inputs_that_meet_weights(
    graph: _C.Graph, inputs: Mapping[str, int], parameter_count: int
) -> set[str]:
    """Returns the inputs that meet a weight before any other input, as ids do and masks do not."""
    sources = {value: frozenset([name]) for name, value in inputs.items()}
    weights = set(range(parameter_count))
    found: set[str] = set()
    for node in graph.nodes:
        names = frozenset().union(*(sources.get(value, ()) for value in node.operands))
        sources.update(dict.fromkeys(node.results, names))
        if not weights.isdisjoint(node.operands):
            if not names:
                weights.update(node.results)
            elif len(names) == 1:
                found.update(names)
    return found


def _blocks_need_dispatch(graph: _C.Graph, calls: list[Call]) -> bool:
    """Returns whether blocks must run on distributed tensors.

    They must if the model draws random numbers, or if no weight comes between them and the loss to
    make that distributed.
    """
    end = max((call.nodes.stop for call in calls if call.is_block), default=0)
    has_head = any(node >= end for nodes in graph.uses_of_parameters() for node in nodes)
    return not has_head or graph.needs_dispatch_before(end)


def _token_flops(graph: _C.Graph, calls: list[Call], main_value: int) -> TokenFlops:
    shape = graph.shape_of(main_value) if main_value >= 0 else []
    length = max(shape[1], 1) if len(shape) > 1 else 1
    with_weights, between_activations = graph.row_flops([call.to_handle() for call in calls])
    return TokenFlops(with_weights / length, between_activations / length**2)


def _refuse_to_unpack(_: None) -> NoReturn:
    raise RuntimeError("the activation has not been kept")


@dataclass(frozen=True)
class _Tracer:
    """Captures a model with one type of floating-point numbers, if it is not to keep its own."""

    model: nn.Module
    mesh: _C.Mesh
    adapted: Adaptation
    dtype: torch.dtype | None
    trains: bool
    only_estimates: bool
    known: ModelInfo
    example_rows: int
    # Says how the loss depends on the rows.
    probe: Callable[[Tracing, RowFacts], LossFacts]
    reader: MediaReader
    casts_buffers: bool = False

    def few_rows_of(self, arguments: Batch) -> Batch:
        """Takes the first rows, but those at least that show how its images and videos vary."""
        rows, media = range(count_rows(arguments)), self.reader.find(self.model, arguments)
        needed = list(media.typical_rows(rows)) if media else []
        kept = list(dict.fromkeys([*needed, *rows]))[: max(_FEW_ROWS, len(needed))]
        return take_rows(arguments, sorted(kept), media)

    def _text_of(
        self, arguments: Batch, media: Media, with_weights: bool, kernels: FoundKernels
    ) -> CapturedModel | None:
        """Captures the call without its images, unless the model cannot do without them."""
        with suppress(Exception):
            tracer = replace(self, probe=lambda *_: LossFacts())
            return tracer._run(media.without(arguments), with_weights, kernels)
        return None

    def _facts_with_media(
        self, captured: CapturedModel, text: CapturedModel, arguments: Batch, media: Media
    ) -> RowFacts | None:
        facts = facts_with_media(captured, text, media)
        if facts is None or self.only_estimates:
            return facts
        trains = self.trains or self.model.training
        is_apart = self.reader.keeps_apart(self.model, arguments, media, self.mesh.device, trains)
        return facts if is_apart else None

    def _run(self, arguments: Batch, with_weights: bool, kernels: FoundKernels) -> CapturedModel:
        model, known = self.model, self.known
        names = [name for name, _ in model.named_parameters()]
        tracing = Tracing(
            model, self.mesh, self.adapted, self.dtype, self.trains, with_weights, kernels
        )
        tracing = replace(tracing, casts_buffers=self.casts_buffers)
        samples = find_samples(arguments, shared=known.shared_inputs)
        media = self.reader.find(model, arguments)
        pixels = media.pixels_in(arguments) if media else {}
        # Pixels count as samples, so that the encoder's work grows with the rows. They come last,
        # because the first such input gives the number of rows.
        with tracing.prepared(
            {name: arguments[name] for name in sorted(arguments, key=pixels.__contains__)},
            replace(samples, names=samples.names | pixels.keys()),
        ) as run:
            recording, capture = run.recording, run.recording.capture
            ranges = {
                path: _follow_nodes(model.get_submodule(path), capture)
                for path in find_sites(model)
            }
            products = {
                f"{path}.weight": _follow_nodes(module, capture)
                for path, module in model.named_modules()
                if type(module) is nn.Linear
            }
            check = _refusing_loops(capture) if self.only_estimates else lambda _: None
            calls = follow_calls(model, capture, lambda: run.kernels.is_apart, check)
            values = {
                name: capture.value_of(tensor)
                for name, tensor in run.inputs.items()
                if _C.is_distributed(tensor)
            }
            kept = [id(tensor) for tensor in (*model.parameters(), *stored_buffers(model))]
            buffer_count = len(stored_buffers(model))
            with _C.WriteWatches([run.state[key] for key in kept]) as watches:
                outcome = run.call(recording.watching())
                are_written = watches.written()
                updates_buffers = any(are_written) or any(
                    id(slot.tensor) in kept for slot in outcome.reassigned
                )
            # A buffer that was None has no slot to reassign.
            updates_buffers |= len(stored_buffers(model)) != buffer_count
            graph = capture.graph()
            state = {
                name: capture.value_of(run.state[id(tensor)])
                for name, tensor in (*model.named_parameters(), *model.named_buffers())
                if id(tensor) in run.state
            }
            log = RowRun(
                samples.rows, state=set(map(capture.value_of, run.state.values())), calls=calls
            )
            log.keep(outcome, lambda nested: list(map(capture.value_of, tensors_in(nested))))
            log.graph = graph

        main_input = choose_main_input(
            model, arguments, lambda: _inputs_that_meet_weights(graph, values, len(names))
        )
        main_value = values[main_input] if main_input else -1
        captured = CapturedModel(
            known,
            graph,
            names,
            calls,
            ranges,
            list(outcome.stored),
            run.uses,
            main_value,
            self.example_rows,
        )
        text = self._text_of(arguments, media, with_weights, kernels) if media else None
        rows = None
        has_effects = updates_buffers or recording.draws_in_python or recording.draws_plain_tensors
        if media and text and not has_effects:
            rows = self._facts_with_media(captured, text, arguments, media)
        rows = rows or (estimate_row_facts(log) if self.only_estimates else None)
        rows = rows or find_row_facts(tracing, arguments, samples, main_input)
        shared = known.shared_inputs | rows.shared_inputs
        info = replace(
            known,
            per_sample_inputs=known.per_sample_inputs - shared,
            rows=replace(rows, shared_inputs=shared),
            main_input=main_input,
            signature=call_signature(arguments),
            mixes_samples=rows.mixes_samples,
            loss=self.probe(tracing, replace(rows, shared_inputs=shared)),
            draws_random_numbers=recording.draws_random_numbers or bool(graph.random_nodes()),
            draws_in_python=recording.draws_in_python,
            updates_buffers=updates_buffers,
            written_parameter=next(itertools.compress(names, are_written), None),
            path_depends_on_data=with_weights
            or recording.draws_in_python
            or recording.draws_plain_tensors
            or recording.reads_on_host(graph),
            blocks_need_dispatch=_blocks_need_dispatch(graph, calls),
            selection_biases=find_selection_biases(graph, calls, state),
            only_multiplied=_read_only_within(products, names, graph),
            flops=text.info.flops if text else _token_flops(graph, calls, main_value),
            media_flops=media_flops(captured, text, pixels) if text else {},
            kernel_functions=tuple(sorted(kernels.functions)),
            kernel_modules=tuple(sorted(kernels.modules)),
        )
        encoder_end = first_block_after_encoders(captured, text) if text else None
        return replace(captured, info=info, encoder_end=encoder_end)

    def _run_finding_kernels(
        self, arguments: Batch, with_weights: bool, kernels: FoundKernels
    ) -> CapturedModel | None:
        """Runs the model again for as long as each failure shows another kernel of its own.

        Kernels really run, so they get few rows. Many take only half precision, which a step may
        get from autocast.
        """
        # An estimate may be of a model that is far too large for that.
        if self.only_estimates:
            return None
        arguments = self.few_rows_of(arguments)
        kernels.blames_values = False
        for casts in (False, True):
            count = -1
            while count < len(kernels) and not kernels.blames_values:
                count = len(kernels)
                with (
                    suppress(Exception),
                    kernels.searching(),
                    torch.autocast(self.mesh.device.type, torch.bfloat16)
                    if casts
                    else nullcontext(),
                ):
                    captured = self._run(arguments, with_weights, kernels)
                    return captured if kernels else None
        return None

    def capture(self, arguments: Batch) -> CapturedModel:
        """Tries with the weights' shapes alone, and then with their values."""
        arguments = map_tensors(arguments, lambda tensor: tensor.to(self.mesh.device))
        kernels = FoundKernels()
        try:
            return self._run(arguments, False, kernels)
        except Exception as error:
            # A buffer may bring fp32 into a product, which a step's autocast allows.
            if self.dtype is not None and isinstance(error, RuntimeError):
                with suppress(Exception):
                    return replace(self, casts_buffers=True)._run(arguments, False, kernels)
            if captured := self._run_finding_kernels(arguments, False, kernels):
                return captured
            if not isinstance(error, RuntimeError):
                raise
            if any(parameter.is_meta for parameter in self.model.parameters()):
                raise RuntimeError(
                    "the model could not be run without its weights. If it branches on values "
                    f"that depend on them, load them before calling parallelize. The cause: {error}"
                ) from error
        # Real activations are worth their memory only to a model that takes gradients itself.
        with suppress(Exception), saved_tensors_hooks(lambda _: None, _refuse_to_unpack):
            return self._run(arguments, True, kernels)
        try:
            return self._run(arguments, True, kernels)
        except Exception:
            if captured := self._run_finding_kernels(arguments, True, kernels):
                return captured
            raise


def capture_model(
    model: nn.Module,
    example: Batch,
    device_type: str,
    adapted: Adaptation,
    reader: MediaReader,
    dtype: torch.dtype | None = None,
    is_exact: bool = False,
    only_estimates: bool = False,
    loss_fn: LossFunction | None = None,
) -> CapturedModel:
    """Captures the model's forward pass on the example, and leaves the model as it was.

    `dtype` is the type that the model will compute with, if not its own. With `is_exact` the model
    gets all of the example and keeps its modules' modes. Otherwise it is captured as it will train.
    With `only_estimates` no step will rely on the facts, which then take fewer runs.
    """
    mesh, known = lone_mesh(local_device(device_type)), info_without_capture(model, example)
    example = map_tensors(example, whole)

    def capture(arguments: Batch) -> CapturedModel:
        def probe(tracing: Tracing, facts: RowFacts) -> LossFacts:
            if is_exact:
                return LossFacts(LossKind.UNKNOWN)
            given = example if loss_fn else arguments
            text = {name: given[name] for name in given if name not in facts.media_inputs}
            return probe_loss(tracing, text, facts, loss_fn)

        rows = count_rows(arguments)
        tracer = _Tracer(
            model, mesh, adapted, dtype, not is_exact, only_estimates, known, rows, probe, reader
        )
        return _capture_few_rows(tracer, arguments)

    *likelier, last = [example] if is_exact else _example_arguments(model, example, bool(loss_fn))
    # A model that takes any keyword may pass `labels` on to a module that does not.
    for arguments in likelier:
        with suppress(TypeError):
            return capture(arguments)
    return capture(last)


def _capture_few_rows(tracer: _Tracer, arguments: Batch) -> CapturedModel:
    if (rows := tracer.example_rows) == 1:
        # One sample cannot show whether samples affect each other.
        arguments = take_rows(arguments, [0, 0], tracer.reader.find(tracer.model, arguments))
    # A model may expect its exact batch size, or casts that only a real step makes.
    refusals = RuntimeError, ValueError, IndexError, AssertionError
    size = sum(tensor.numel() for tensor in tensors_in(arguments))
    if rows > _FEW_ROWS and size > _LARGE_EXAMPLE:
        with suppress(*refusals):
            return tracer.capture(tracer.few_rows_of(arguments))
    if tracer.dtype is not None:
        with suppress(*refusals):
            return tracer.capture(arguments)
    return replace(tracer, dtype=None).capture(arguments)
