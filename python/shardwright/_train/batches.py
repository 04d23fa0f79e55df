"""The batches that train and verify run, and their position."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

import shardwright as sw
from shardwright._data.corpus import Corpus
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
    """Makes steps of documents in order, each until the next would not fit in its rows' tokens."""

    def __init__(
        self,
        dataset: Corpus | Passes,
        model: nn.Module,
        options: TrainerOptions,
        inputs: Inputs,
        shares_rows: bool,
    ) -> None:
        rows, length = options.global_batch, inputs.seq_len
        self._are_whole = not can_move_documents(model)
        self._takes_positions = inputs.source.takes_positions()
        shares_bins = shares_rows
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
            batch_size=None if shares_rows else rows,
            batch_tokens=rows * length if shares_rows else None,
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
    """Repeats the corpus without end, and keeps a position that checkpoints store."""

    def __init__(
        self, model: nn.Module, options: TrainerOptions, inputs: Inputs, shares_rows: bool
    ) -> None:
        super().__init__(Passes(inputs.corpus, options.seed), model, options, inputs, shares_rows)
        self._corpus = inputs.corpus
        self._source = f"{inputs.corpus.fingerprint}:{options.seed}"
        self.has_other_source = self.has_other_samples = self.has_other_tokens = False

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
        self.has_other_samples = fingerprint != self._corpus.fingerprint
        self.has_other_tokens = not self._corpus.has_tokens_of(fingerprint)
        if not self.has_other_source:
            self.loader.load_state_dict(state["loader"])
