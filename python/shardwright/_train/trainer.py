"""One rank's part in a training run, shared by train and verify."""

import math
from typing import Any

import numpy as np
import torch

import shardwright as sw
from shardwright._data.corpus import Corpus
from shardwright._hf.packing_facts import packing_facts
from shardwright._job.agreement import expect_same
from shardwright._job.devices import local_device
from shardwright._job.errors import RunError, UsageError
from shardwright._job.next_plan import failed_plan_count
from shardwright._parallel.expert_loads import selection_biases
from shardwright._parallel.parallelize import parallelize_and_fill
from shardwright._parallel.state import state_of
from shardwright._plan.options import Options
from shardwright._train import adapters
from shardwright._train.batches import (
    Batches,
    TrainingBatches,
    can_move_documents,
    count_live_tokens,
)
from shardwright._train.inputs import Inputs
from shardwright._train.model_source import example_for
from shardwright._train.muon import parameter_groups
from shardwright._train.options import Notify, TrainerOptions
from shardwright._train.parallel_options import (
    gathers_in_compute_dtype,
    given_plan,
    parallelize_arguments,
)
from shardwright._train.schedules import USUAL_FINAL_FRACTION, lr_fraction


def _optimizer_for(model: Any, options: TrainerOptions, lr: float) -> torch.optim.Optimizer:
    groups: list[dict[str, Any]] = [
        {
            **group,
            "params": [weight for weight in group["params"] if (weight.dim() >= 2) == decays],
            "weight_decay": options.weight_decay if decays else 0,
        }
        for group in parameter_groups(model)
        for decays in (True, False)
    ]
    groups = [group for group in groups if group["params"]]
    if options.optimizer == "muon":
        # This adjustment lets Muon share AdamW's learning rate.
        return sw.Muon(groups, lr, adjust_lr_fn="match_rms_adamw")
    return torch.optim.AdamW(groups, lr=lr, fused=True)


def _example_with_pictures(corpus: Corpus, rows: int, length: int) -> dict[str, Any]:
    """Returns full rows that all have the pictures of one sample."""
    example: dict[str, Any] = {"use_cache": False}
    for name, value in corpus.first_with_pictures().items():
        if torch.is_tensor(value):
            example[name] = torch.cat([value] * rows)
        else:
            row = np.pad(value, (0, length - len(value)), "edge")
            example[name] = torch.from_numpy(row).repeat(rows, 1)
    return example | {"attention_mask": torch.ones_like(example["input_ids"])}


def _example(options: TrainerOptions, inputs: Inputs) -> dict[str, Any]:
    for corpus in inputs.all_corpora:
        if len(corpus.pictured):
            return _example_with_pictures(corpus, options.global_batch, inputs.seq_len)
    example = example_for(options.global_batch, inputs.seq_len)
    if inputs.source.takes_positions():
        example["position_ids"] = torch.arange(inputs.seq_len).expand_as(example["input_ids"])
    return example


def _load_in_shards(options: TrainerOptions, inputs: Inputs, notify: Notify) -> Any:
    model, fill = inputs.source.unsplit(options.lora, notify)
    in_bf16 = inputs.dtype == "bf16"
    gathers = gathers_in_compute_dtype(options.plan, inputs.rank_count) and in_bf16
    given = parallelize_arguments(options.plan, gathers)
    chosen = Options(inputs.device_type, **given, failed_plan_count=failed_plan_count())
    if options.lora.lora_rank:
        notify(adapters.describe_lora(model))
        chosen = adapters.with_frozen_weights(chosen, model, in_bf16)
    parallelize_and_fill(model, _example(options, inputs), given_plan(options.plan), chosen, fill)
    return model


class Trainer:
    def __init__(self, options: TrainerOptions, inputs: Inputs, notify: Notify) -> None:
        self.options = options
        self.inputs = inputs
        self.notify = notify
        if inputs.source.weights is None:
            self.notify("Starting from random weights.")
        sw.manual_seed(options.seed)
        try:
            self.model = _load_in_shards(options, inputs, notify)
        except torch.distributed.DistError:
            raise
        except Exception as error:
            name = f" {options.model}" if options.model else ""
            raise UsageError(f"cannot load and run the model{name}: {error}") from error
        self.device = local_device(inputs.device_type)
        if options.expert_bias_rate:
            try:
                selection_biases(self.model)
            except ValueError as error:
                raise UsageError(f"--expert-bias-rate does not apply: {error}") from error

        self.optimizer = _optimizer_for(self.model, options, inputs.peak_lr)
        self._decays = [group["weight_decay"] for group in self.optimizer.param_groups]
        self._expect_same_inputs()
        self.data, self._evaluation = self._open_data()
        self.steps = options.steps or self.data.steps_left()

    def _expect_same_inputs(self) -> None:
        """Refuses hosts that have found other data or options under the same names."""
        options, inputs = self.options, self.inputs
        numbers: dict[str, object] = {
            name: value
            for name, value in vars(options).items()
            if isinstance(value, int | float) and name != "nproc"
        }
        corpora = inputs.all_corpora
        numbers |= {
            "lora": options.lora,
            "weights": options.data_weights,
            "schedule": options.lr_schedule,
        }
        own = f"the data {[corpus.fingerprint for corpus in corpora]} and the options {numbers}"
        job = state_of(self.model).job_mesh

        def complain(first: str) -> str:
            return f"rank {job.rank} has {own}, but the first has {first}. Give all the same files."

        try:
            expect_same(job.communicator, job.grid, "the run's inputs", own, complain)
        except ValueError as error:
            raise UsageError(str(error)) from error

    def _open_data(self) -> tuple[TrainingBatches, Batches | None]:
        model, options, inputs = self.model, self.options, self.inputs
        if can_move_documents(model):
            sw.attend_by_document(model)
        elif inputs.rank_count > 1:
            self.notify("This model has dropout or mixes samples, so its rows are dealt in order.")
        facts = packing_facts(model, self.device)
        if not facts.is_causal:
            raise UsageError(f"{options.model} is not causal: its tokens see later ones.")
        shares_rows = facts.keeps_samples_apart or (
            facts.packs_with_document_numbers and can_move_documents(model)
        )
        if inputs.has_pictures:
            shares_rows = False
            self.notify("The data has pictures, so each row holds one document.")
        elif not shares_rows:
            self.notify(
                "This model cannot keep packed documents apart, so each row holds one document."
            )
        weights = options.data_weights or ()
        shares = [f" for {weight / sum(weights):.1%} of the tokens" for weight in weights] or [""]
        for corpus, share in zip(inputs.corpora, shares, strict=True):
            self.notify(f"Data{share}: {corpus.describe()}")
        evaluation = None
        if inputs.eval_corpus is not None:
            self.notify(f"Evaluation: {inputs.eval_corpus.describe()}")
            evaluation = Batches(inputs.eval_corpus, model, options, inputs, shares_rows)
        return TrainingBatches(model, options, inputs, shares_rows), evaluation

    def next_batch(self) -> dict[str, Any]:
        return next(iter(self.data))

    def learning_rate(self, step: int) -> float:
        """Steps count from 1."""
        options, peak = self.options, self.inputs.peak_lr
        warmup = self.steps // 10 if options.warmup_steps is None else options.warmup_steps
        final = USUAL_FINAL_FRACTION if options.min_lr is None else options.min_lr / (peak or 1)
        shape = options.lr_schedule or "cosine"
        return peak * lr_fraction(step - 1, self.steps, warmup, shape, final)

    def precision(self) -> torch.autocast:
        enabled = self.inputs.dtype == "bf16"
        return torch.autocast(self.inputs.device_type, torch.bfloat16, enabled=enabled)

    def compute_gradients(self, batch: dict[str, Any]) -> float:
        self.optimizer.zero_grad()
        return self._loss_on(batch)

    def evaluate(self) -> float:
        """Returns the mean loss of all live tokens. Training goes on as if this had not run."""
        total, tokens = 0.0, 0
        self.model.eval()
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            for batch in self._evaluation or ():
                tokens += (count := count_live_tokens(batch))
                total += count * self._loss_on(batch)
        self.model.train()
        return total / tokens

    def _loss_on(self, batch: dict[str, Any]) -> float:
        with self.precision():
            size = self.options.plan.micro_batch
            return float(sw.forward_backward(self.model, batch, micro_batch=size))

    def update(self, step: int, loss: float) -> float:
        """Clips the gradients and steps the optimizer. Returns the norm before clipping."""
        weights = [weight for weight in self.model.parameters() if weight.grad is not None]
        total = torch.nn.utils.get_total_norm([weight.grad for weight in weights])
        norm = float(total)
        if not (math.isfinite(loss) and math.isfinite(norm)):
            raise RunError(
                f"step {step} gave the loss {loss} and the gradient norm {norm}. Try a lower --lr."
            )
        if norm > (limit := self.options.max_grad_norm or math.inf):
            torch.nn.utils.clip_grads_with_norm_(weights, limit, total)
        # The command line wins over what a checkpoint has brought.
        for group, decay in zip(self.optimizer.param_groups, self._decays, strict=True):
            group.update(lr=self.learning_rate(step), weight_decay=decay)
        self.optimizer.step()
        if rate := self.options.expert_bias_rate:
            sw.balance_experts(self.model, rate)
        return norm
