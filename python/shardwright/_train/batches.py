"""The batches that train and verify run, and their position."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

import shardwright as sw
from shardwright._data.corpus import Corpus
from shardwright._data.mixture import Mixture
from shardwright._data.passes import Passes
from shardwright._data.step_agreement import LoadingError
from shardwright._hf.packing_facts import packing_facts
from shardwright._job.devices import local_device
from shardwright._job.errors import RunError
from shardwright._job.job import place_in_job
from shardwright._model.batch import IGNORED_LABEL, map_tensors
from shardwright._model.loss_facts import LossKind
from shardwright._parallel.state import state_of
from shardwright._tensor.tensor import whole
from shardwright._train.inputs import Inputs
from shardwright._train.options import TrainerOptions

STATE_VERSION = 2


def count_live_tokens(batch: dict[str, torch.Tensor]) -> int:
    return int((batch["labels"] != IGNORED_LABEL).sum())


def can_move_documents(model: nn.Module) -> bool:
    """Returns whether a document's result is the same in any row of the batch.

    Dropout goes by a token's place in the batch, and a model that mixes samples by its neighbours.
    """
    info = state_of(model).info
    is_random = info is None or info.draws_random_numbers
    plan = sw.plan_of(model)
    return plan.mixes_samples is None and plan.loss.kind is LossKind.ROW_TERMS and not is_random


class Batches:
    """Makes steps of samples in order. With packing, each takes those that fit its rows' tokens."""

    def __init__(
        self,
        dataset: Corpus | Passes | Mixture,
        model: nn.Module,
        options: TrainerOptions,
        inputs: Inputs,
        shares_rows: bool,
    ) -> None:
        rows, length = options.global_batch, inputs.seq_len
        self._are_whole = not can_move_documents(model)
        self._takes_positions = inputs.source.takes_positions()
        shares_bins = shares_rows
        # Without packing a step has fewer samples, which may still share bins to spare padding.
        self._rows, packs = rows, shares_rows and options.packing is not False
        self._step_tokens = rows * length if packs else None
        # A loader that is not given the model cannot test it.
        if self._are_whole and self._takes_positions:
            facts = packing_facts(model, local_device(inputs.device_type))
            self._takes_positions = facts.allow_packing
            shares_bins &= self._takes_positions
        # Alone on its mesh, each rank packs the whole step.
        alone = sw.DeviceMesh(inputs.device_type, [place_in_job()[0]])
        self.loader = sw.BalancedLoader(
            dataset,
            None if self._are_whole else model,
            mesh=alone if self._are_whole else None,
            lengths=dataset.lengths,
            batch_size=None if packs else rows,
            batch_tokens=self._step_tokens,
            max_tokens=length,
            locality=options.locality,
            budgets=None if shares_bins else {"samples": 1},
        )

    def __iter__(self) -> Iterator[dict[str, Any]]:
        try:
            for batch in self.loader:
                if not self._takes_positions:
                    batch.pop("position_ids", None)
                yield map_tensors(batch, whole) if self._are_whole else batch
        except LoadingError as error:
            raise RunError(str(error)) from error


class TrainingBatches(Batches):
    """Repeats the data, and keeps a position that checkpoints store."""

    def __init__(
        self, model: nn.Module, options: TrainerOptions, inputs: Inputs, shares_rows: bool
    ) -> None:
        self._corpora, weights = inputs.corpora, options.data_weights
        self._dataset = (
            Mixture(self._corpora, weights, options.seed)
            if weights
            else Passes(self._corpora[0], options.seed, options.epochs)
        )
        super().__init__(self._dataset, model, options, inputs, shares_rows)
        self._fingerprint = "+".join(corpus.fingerprint for corpus in self._corpora)
        shares = [f" {weight / sum(weights or ()):.12g}" for weight in weights or ()]
        self._source = f"{self._fingerprint}:{options.seed}{''.join(shares)}"
        self.has_other_source = self.has_other_samples = self.has_other_tokens = False

    def steps_left(self) -> int:
        """Counts the steps to the end of the last epoch. It is negative beyond that."""
        assert isinstance(self._dataset, Passes)
        position = int(self.loader.state_dict()["position"])
        if (left := len(self._dataset) - position) < 0:
            return -1
        if self._step_tokens is None:
            return -(-left // self._rows)
        return self._dataset.count_steps(position, self._step_tokens)

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "source": self._source,
            "loader": self.loader.state_dict(),
            # Other releases that read this version expect the key.
            "unversioned": None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a position, unless it is one in other documents or in another order."""
        # Such a position counts from one that has no version.
        version = None if state.get("unversioned") else state.get("version")
        if version != STATE_VERSION:
            found = "no version" if version is None else f"version {version}"
            raise ValueError(
                f"its position in the data has {found}, and this Shardwright reads only version "
                f"{STATE_VERSION}. To train on from its weights, pass what `shardwright checkpoint "
                "export` writes as --model"
            )
        self.has_other_source = state["source"] != self._source
        fingerprint = state["source"].rpartition(":")[0]
        self.has_other_samples = fingerprint != self._fingerprint
        parts = fingerprint.split("+")
        self.has_other_tokens = len(parts) != len(self._corpora) or not all(
            map(Corpus.has_tokens_of, self._corpora, parts)
        )
        if not self.has_other_source:
            # The order is the same, however many epochs the run is to have.
            order = {"order": self.loader.state_dict()["order"]}
            self.loader.load_state_dict({**state["loader"], **order})
