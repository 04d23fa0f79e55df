"""BalancedLoader: any source of samples, as steps that take every replica equally long."""

import functools
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass
from typing import Any

from torch import nn

from shardwright import _C
from shardwright._data import locality as localities
from shardwright._data.assembly import assemble
from shardwright._data.balance import cost_from, media_costs_from
from shardwright._data.dealing import Dealer, Dealt
from shardwright._data.feeds import DatasetFeed, Held, Listed, LoaderFeed, feed_for
from shardwright._data.model_check import ModelCheck
from shardwright._data.model_needs import needs_of
from shardwright._data.named_fields import NamedFields
from shardwright._data.packing import Packed, pack
from shardwright._data.samples import IDS, MASK, POSITIONS, SAMPLES, Sample
from shardwright._data.step_agreement import AgreedStep, Prepared, agree_on_step, pack_step, prepare
from shardwright._data.targets import Findings
from shardwright._parallel.bins import Bins
from shardwright._tensor.mesh import DeviceMesh

STATE_VERSION = 1
_UNLIMITED = 2**62
_CHECKSUMS = 2**32


@dataclass(frozen=True)
class BalanceReport:
    """The steps that a loader has given. An imbalance is the cost of their slowest replicas over
    that of their average ones, so 1 is perfect."""

    steps: int = 0
    imbalance_before: float = 1.0
    imbalance_after: float = 1.0
    moved_bytes: int = 0
    """Over all ranks."""
    waited_seconds: float = 0.0
    """On this rank."""


def _shut_down(worker: ThreadPoolExecutor, channels: localities.Channels | None) -> None:
    # It queues behind the step that is being prepared, which other ranks may be waiting for.
    if channels:
        try:
            worker.submit(channels.close)
        except RuntimeError:  # The interpreter is ending, and has joined the thread.
            channels.close()
    worker.shutdown(wait=False)


class BalancedLoader:
    """Packs each step's samples into one batch, in which every replica has the same work.

    Iterate over it as over a `DataLoader`. All ranks of the mesh must make the loader, and take the
    same steps from it. A sample is a sequence of tokens, or a dict that has them as "input_ids".
    Each row of the batch is a bin that holds one or more samples.

    Args:
        source: With `batch_size` or `batch_tokens`, a dataset or a stream of samples that is the
            same on every rank. With neither, this replica's own batches, as from a `DataLoader`
            with a `DistributedSampler`.
        model: The model that will take the batches. A parallelized one gives the mesh and the cost,
            and is made to attend by document.
        batch_size: The number of samples in a step, over all ranks.
        batch_tokens: The number of tokens in a step, in place of `batch_size`. It needs `lengths`.
        lengths: The tokens of each sample of a dataset. With them, no sample need be sent.
        shuffle: Whether each pass over a dataset takes a new order.
        seed: The seed of that order.
        max_tokens: The most tokens in a bin. By default each replica has one bin.
        budgets: By the name of a field, the most entries of it in a bin. "samples" limits the
            number of samples.
        padding: By the name of a field, the value that fills its rows.
        cost: A config, or the pair (linear, quadratic) by which a sample's work grows with its
            tokens. The default is the model's.
        tolerance, min_gain: As for `balance`.
        mesh: The mesh of the replicas, if there is no parallelized model.
        dp_dim_names: The axes of `mesh` along which the replicas lie.
        locality: With "host", samples stay on their host.
        balance_group_size: Samples stay among this many consecutive replicas.
        backend: The backend over which samples travel.

    Attributes:
        report: Has `steps`, `imbalance_before`, `imbalance_after`, `moved_bytes` and
            `waited_seconds`.

    Example: docs/guides/uneven-documents.md
    """

    def __init__(
        self,
        source: Any,
        model: nn.Module | None = None,
        *,
        batch_size: int | None = None,
        batch_tokens: int | None = None,
        lengths: Any = None,
        shuffle: bool = False,
        seed: int = 0,
        max_tokens: int | None = None,
        budgets: Mapping[str, int] | None = None,
        padding: Mapping[str, float] | None = None,
        cost: Any = None,
        tolerance: float = 0.01,
        min_gain: float = 0.01,
        mesh: DeviceMesh | None = None,
        dp_dim_names: str | Sequence[str] | None = None,
        locality: str = "global",
        balance_group_size: int | None = None,
        backend: str = "gloo",
    ) -> None:
        if not isinstance(model, nn.Module | None):
            raise TypeError(f"model is a module, not a {type(model).__name__}; a mesh is mesh=")
        counts = {
            "batch_size": batch_size,
            "batch_tokens": batch_tokens,
            "max_tokens": max_tokens,
            "balance_group_size": balance_group_size,
            **{f"budgets[{name!r}]": limit for name, limit in (budgets or {}).items()},
        }
        for name, count in counts.items():
            if count is not None and (type(count) is not int or count < 1):
                raise ValueError(f"{name} is a positive whole number, not {count!r}")
        if IDS in (budgets or {}):
            raise ValueError(f"the budget for '{IDS}' is max_tokens")
        self._padding = dict(padding or {})
        for name, value in self._padding.items():
            if name in (MASK, POSITIONS) or not isinstance(value, int | float):
                raise ValueError(
                    f"padding takes a number for any field but '{MASK}' and '{POSITIONS}', not "
                    f"{value!r} for {name!r}"
                )
        _C.balance_samples([], 1, [], [], tolerance, min_gain)
        self._places = places = localities.find_places(model, mesh, dp_dim_names)
        localities.check_locality(places, locality, balance_group_size)
        localities.check_backend(places, backend)
        self._limits = limits = {IDS: max_tokens or _UNLIMITED, **(budgets or {})}
        self._is_plain = mesh is None and places.mesh.size() == 1
        self._is_plain &= not localities.is_parallel(model)
        sample_cost, media_costs = cost_from(cost, model), media_costs_from(cost, model)
        self._feed = feed = feed_for(
            source,
            places,
            limits,
            batch_size,
            batch_tokens,
            lengths,
            seed if shuffle else None,
            media_costs,
        )
        costs = sample_cost, media_costs, tolerance, min_gain
        settings = [feed.order(), feed.moves_samples, counts, *costs]
        localities.expect_same_settings(places, repr([*settings, locality, backend, padding]))
        self._needs = needs_of(model, places.mesh._handle.device, limits.get(SAMPLES) != 1)
        self._model_check = ModelCheck(places.mesh._handle.device) if model is None else None
        self._findings = Findings()
        options = {"budgets": budgets or {}, "padding": self._padding}
        self._named_fields = NamedFields(options, self._needs.inputs)
        group = localities.balancing_group(places, locality, balance_group_size, feed.moves_samples)
        has_peers = len(group) * len(places.replicas[0]) > 1
        channels = (
            localities.Channels(places, group, backend)
            if feed.moves_samples and has_peers
            else None
        )
        self._dealer = Dealer(
            places, group, channels, sample_cost, tolerance, min_gain, media_costs
        )
        self._worker = ThreadPoolExecutor(1, "shardwright-loader")
        weakref.finalize(self, _shut_down, self._worker, channels)
        self._steps: Iterator[Listed | Held] = iter(())
        self._pending: Future[Prepared] | None = None
        self._epoch = self._position = self._checksum = 0
        self._saved_replicas = len(places.replicas)
        self._has_seen_pass_begin = False
        self._costs = [0.0, 0.0, 0.0]
        self.report = BalanceReport()

    def __len__(self) -> int:
        """Returns the number of steps in a pass, where every rank can know it."""
        feed = self._feed
        if not isinstance(feed, DatasetFeed) or feed.batch_tokens or not feed.batch_size:
            raise TypeError("only a dataset in steps of batch_size has a known number of steps")
        return -(-len(feed.source) // feed.batch_size)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Yields the rest of the current pass, or the next pass if nothing of that is left."""
        had_begun = self._position > 0
        batch = self._next_batch()
        if batch is None and had_begun:
            batch = self._next_batch()
        while batch is not None:
            yield batch
            batch = self._next_batch()

    @property
    def _pack(self) -> Callable[[list[Sample]], Packed]:
        return functools.partial(
            pack, budgets=self._limits, needs=self._needs, known=self._findings
        )

    def _start_next(self) -> Future[Prepared]:
        return self._worker.submit(prepare, self._dealer, self._steps, self._pack)

    def _next_step(self) -> tuple[Prepared, AgreedStep]:
        is_first = self._pending is None
        if is_first:
            self._steps = self._feed.steps(self._epoch, self._position)
            self._has_seen_pass_begin = self._position == 0
        pending, self._pending = self._pending or self._start_next(), None
        prepared = pending.result()
        step = agree_on_step(self._places, prepared)
        if is_first and not isinstance(self._feed, DatasetFeed):
            self._check_skipped(step)
        self._feed.check_step(step.has_ended)
        known, self._findings = self._findings, self._findings.joined(step.findings)
        if self._findings.flags() != known.flags():
            dealt = Dealt(prepared.samples, prepared.reading)
            prepared = pack_step(self._dealer, dealt, self._pack)
            step = agree_on_step(self._places, prepared)
        fields = set(step.shape.token_fields).union(*step.shape.other_fields.values())
        self._named_fields.note(fields, step.samples, step.has_ended and self._has_seen_pass_begin)
        return prepared, step

    def _next_batch(self) -> Bins | None:
        started = time.perf_counter()
        prepared, step = self._next_step()
        # A step may have no token before the end, as when a filter has dropped its samples.
        while not step.shape.bins:
            if step.has_ended:
                self._epoch, self._position, self._checksum = self._epoch + 1, 0, 0
                return None
            self._move_past(step)
            prepared, step = self._next_step()
        batch = self._batch_of(prepared.packed, step)
        self._move_past(step)
        self._add_to_report(step, time.perf_counter() - started)
        return batch

    def _batch_of(self, packed: Packed, step: AgreedStep) -> Bins:
        shape, needs = step.shape, self._findings.applied_to(self._needs)
        is_padded = step.tokens < sum(shape.rows) * shape.width
        if is_padded and needs.sees_padding and IDS not in self._padding:
            raise ValueError(
                "this step's samples differ in length, and padding changes what the model computes "
                f"for them. Make its forward take an '{MASK}', or give the samples one length. If "
                "it knows its padding token, or is meant to see it, name that token with "
                f"padding={{'{IDS}': ...}}."
            )
        padding = self._findings.padding | self._padding
        batch = assemble(packed, shape, padding, needs, self._places, self._is_plain)
        if check := self._model_check:
            others = batch.keys() - shape.token_fields.keys() - needs.constants.keys()
            batch.expect_fit = functools.partial(check.expect_fit, needs.shares_bins, others)
        return batch

    def _move_past(self, step: AgreedStep) -> None:
        self._position += 1 if isinstance(self._feed, LoaderFeed) else step.samples
        self._checksum = (self._checksum + step.read_checksum) % _CHECKSUMS
        self._pending = self._start_next()

    def _check_skipped(self, step: AgreedStep) -> None:
        replicas = len(self._places.replicas)
        if step.skipped_checksum % _CHECKSUMS != self._checksum:
            unit = "steps" if isinstance(self._feed, LoaderFeed) else "samples"
            text = f"the source's first {self._position} {unit} are not those that were trained on"
            if self._saved_replicas != replicas:
                raise ValueError(
                    f"cannot resume on {replicas} replicas what {self._saved_replicas} began: "
                    f"{text}. Keep the samples of each step the same, or pass a dataset."
                )
            raise ValueError(
                f"cannot resume, because {text}. A source must give the same pass again from its "
                "start, as a dataset with batch_size and shuffle=True does. To begin a new pass "
                "instead, do not load the loader's state."
            )
        self._saved_replicas = replicas

    def _add_to_report(self, step: AgreedStep, seconds: float) -> None:
        cost = self._dealer.cost
        whole_cost = cost.linear * step.tokens + cost.quadratic * step.squared_lengths
        whole_cost += sum(
            self._dealer.media_costs.get(name, 0) * amount
            for fields in step.shape.other_fields.values()
            for name, (_, amount, *_) in fields.items()
        )
        self._costs[0] += step.largest_cost_before
        self._costs[1] += step.largest_cost_after
        self._costs[2] += whole_cost / len(self._places.replicas)
        self.report = BalanceReport(
            self.report.steps + 1,
            self._costs[0] / self._costs[2],
            self._costs[1] / self._costs[2],
            self.report.moved_bytes + step.moved_bytes,
            self.report.waited_seconds + seconds,
        )

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the last batch that was given, the same on every rank."""
        # They decide how samples are packed, and with that which of dropout's numbers each gets.
        findings = {"findings": asdict(self._findings)} if self._findings != Findings() else {}
        return {
            "version": STATE_VERSION,
            "order": self._feed.order(),
            "epoch": self._epoch,
            "position": self._position,
            "checksum": self._checksum,
            "replicas": self._saved_replicas,
            **findings,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a stored position, on any number of ranks.

        Args:
            state: What `state_dict` has returned.
        """
        if state.get("version") != STATE_VERSION:
            raise ValueError(
                f"this Shardwright reads version {STATE_VERSION} of a loader's state, not "
                f"{state.get('version')!r}"
            )
        if state["order"] != self._feed.order():
            raise ValueError(f"the state is for {state['order']}, not for {self._feed.order()}")
        wait([self._pending] if self._pending else [])
        self._pending = None
        self._findings = Findings(**state.get("findings", {}))
        self._epoch, self._position = state["epoch"], state["position"]
        self._checksum, self._saved_replicas = state["checksum"], state["replicas"]
