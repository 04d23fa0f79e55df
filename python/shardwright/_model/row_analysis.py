"""Working out a model's `RowFacts` from runs on several numbers of rows."""

from collections.abc import Iterator
from dataclasses import replace

from torch import nn

from shardwright._model.batch import Batch, Samples
from shardwright._model.entries import find_entries
from shardwright._model.kernel_search import FoundKernels
from shardwright._model.row_comparison import Differences, differences_from, do_the_same
from shardwright._model.row_cut import Cut
from shardwright._model.row_facts import OwnLoss, RowFacts
from shardwright._model.row_graph import RowGraph
from shardwright._model.row_log import MASK, RowRun
from shardwright._model.row_runs import run_rows
from shardwright._model.tracing import Tracing
from shardwright._tensor.nested import tensors_in

# A run on this many rows shows branches on thresholds, if its inputs have few enough elements.
_MANY_ROWS, _MOST_ELEMENTS = 66, 1 << 14
# Each check of the batch's values costs a run, to see that it is no more than a check.
_MOST_CHECKS = 8
_READING = "reading the batch's values"
_NEEDS_ITS_ROWS = "code that runs only on the rows that it was given"


class _Study:
    """Runs a model as often as it takes to know how it treats rows.

    All runs repeat the first row, so that branches on its values go the same way in each.
    """

    def __init__(self, tracing: Tracing, arguments: Batch, samples: Samples) -> None:
        self._tracing, self._arguments, self.samples = tracing, arguments, samples
        entries = [
            entry for _, entry in find_entries(arguments, lambda name, _: name in samples.names)
        ]
        row_size = sum(tensor.numel() for tensor in tensors_in(entries)) // samples.rows
        is_cheap = row_size * _MANY_ROWS <= _MOST_ELEMENTS and not (
            tracing.with_weights or tracing.kernels
        )
        self._other_counts = 1, max(samples.rows + 1, _MANY_ROWS * is_cheap)

    def run(self, rows: int | None = None, denied: int | None = None) -> RowRun:
        rows = rows or self.samples.rows
        return run_rows(self._tracing, self._arguments, self.samples, rows, denied)

    def other_runs(self, main_input: str | None) -> list[RowRun]:
        """Runs the model on fewer rows and on more.

        An input only happens to be as long as the batch if the model gets further when it stays so.
        """
        runs = list(map(self.run, self._other_counts))
        for name in sorted(self.samples.names):
            if name == main_input or all(run.error is None for run in runs):
                continue
            before = self.samples
            self.samples = replace(before, names=before.names - {name})
            trials = list(map(self.run, self._other_counts))
            gains = [
                len(trial.events) - len(run.events) for run, trial in zip(runs, trials, strict=True)
            ]
            if min(gains) >= 0 < max(gains):
                runs = trials
            else:
                self.samples = before
        return runs

    def _is_only_a_check(self, run: RowRun, index: int) -> bool:
        """Returns whether the other answer makes the model refuse the batch, or changes nothing."""
        other = self.run(denied=index)
        return (
            do_the_same(run, other) if other.error is None else other.error is not other.torch_error
        )

    def _place_of(self, run: RowRun, node: int) -> tuple[type[nn.Module], int]:
        """Returns what a node shares with its twins in repeated layers."""
        call = next((call for call in reversed(run.calls) if node in call.nodes), run.calls[0])
        return type(self._tracing.model.get_submodule(call.path)), node - call.nodes.start

    def turns(self, graph: RowGraph, may_be_checks: bool) -> Iterator[tuple[int, str]]:
        """Yields where a mask is made of crossed rows, and where Python reads rows."""
        run = graph.run
        checks: set[tuple[type[nn.Module], int]] = set()
        for event in run.events:
            start = event.nodes.start
            if event.name == MASK and (reason := graph.crossed.first(event.operands, start)):
                yield start, reason
        for index, event in graph.host_reads():
            if not graph.depends_on_rows(graph.values_read_by(event), event.nodes.stop):
                continue
            if (place := self._place_of(run, event.nodes.start)) in checks:
                continue
            may_be_checks &= event.answer is not None and len(checks) < _MOST_CHECKS
            if may_be_checks := may_be_checks and self._is_only_a_check(run, index):
                checks.add(place)
            else:
                yield event.nodes.start, f"{_READING} in {event.name}"


def find_row_facts(
    tracing: Tracing, arguments: Batch, samples: Samples, main_input: str | None
) -> RowFacts:
    """Returns the facts for arguments of several rows, on which `tracing` is known to work.

    Their `shared_inputs` are only those among `samples`.
    """
    kernels = FoundKernels(set(tracing.kernels.functions), set(tracing.kernels.modules))
    tracing = replace(tracing, kernels=kernels)
    study = _Study(tracing, arguments, samples)
    if can_repeat := (run := study.run()).error is None:
        others = study.other_runs(main_input)
        run = run if study.samples == samples else study.run()
        differences = differences_from(run, others)
    else:
        # Its rows may have to fit other inputs, as the tokens of images fit their patches.
        run = run_rows(tracing, arguments, samples, None)
        differences = Differences(partings={0: _NEEDS_ITS_ROWS})
    if run.error is not None:
        return RowFacts(_NEEDS_ITS_ROWS)
    graph = RowGraph(run, differences)
    facts = Cut(graph, differences.partings | dict(study.turns(graph, can_repeat))).facts()
    only_reads = (facts.mixes_samples or "").startswith(_READING)
    shared = samples.names - study.samples.names
    return replace(facts, shared_inputs=shared, only_reads_values=only_reads)


def estimate_row_facts(run: RowRun) -> RowFacts | None:
    """Returns the facts that an ordinary capture suggests, if they are those of most models.

    It misses what depends on the number of rows, so they may serve a forecast and never a step.
    """
    facts = Cut(RowGraph(run, Differences()), {}).facts()
    return None if facts.mixes_samples or facts.own_loss is OwnLoss.OTHER else facts
