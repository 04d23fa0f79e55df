"""Everything that can be checked before a rank starts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from shardwright._data.chats.template import set_chat_template
from shardwright._data.corpus import Corpus, TokenProgress
from shardwright._hf.attention_choice import choose_attention
from shardwright._hf.causal_lm import PICTURE_MODEL_CLASS, position_limit
from shardwright._job.devices import computes_in_bf16
from shardwright._job.errors import UsageError
from shardwright._job.launcher import is_first_rank, is_in_job
from shardwright._job.paths import Address
from shardwright._train.adapters import check_lora
from shardwright._train.model_source import ModelSource, find_model
from shardwright._train.options import Precision, RunOptions, TrainerOptions
from shardwright._train.parallel_options import check_parallel
from shardwright._train.rank_options import check_ranks
from shardwright._train.run_files import MODEL
from shardwright._train.run_folder import check_folders, starting_points
from shardwright._train.trackers import check_trackers


@dataclass(frozen=True)
class Inputs:
    rank_count: int
    device_type: str
    dtype: Precision
    source: ModelSource
    seq_len: int
    peak_lr: float
    corpora: Sequence[Corpus]
    """One for each of --data-weights, or else one for all the data."""
    eval_corpus: Corpus | None

    @property
    def all_corpora(self) -> list[Corpus]:
        return [*self.corpora, *([] if self.eval_corpus is None else [self.eval_corpus])]

    @property
    def has_pictures(self) -> bool:
        return any(len(corpus.pictured) for corpus in self.all_corpora)


def _seq_len(options: TrainerOptions, source: ModelSource) -> int:
    limit = position_limit(source.config)
    if options.seq_len is None:
        return min(options.default_seq_len, limit or options.default_seq_len)
    if limit and options.seq_len > limit:
        raise UsageError(f"--seq-len is {options.seq_len}, but the model has {limit} positions.")
    return options.seq_len


def _check_run(run: RunOptions, options: TrainerOptions) -> None:
    if is_first_rank():
        check_folders(run, options.steps or math.inf)
    if run.eval_every and not options.eval_data:
        raise UsageError("--eval-every needs --eval-data.")
    check_trackers(run.report_to)
    base = Path(options.model or "").resolve()
    if (
        options.lora.lora_rank
        and options.model
        and (run.out / MODEL).resolve() in (base, *base.parents)
    ):
        raise UsageError(
            f"the run would replace {options.model}, which its adapters need. Choose another --out."
        )


def _check_weights(options: TrainerOptions) -> None:
    if not (weights := options.data_weights):
        return
    if len(weights) != (count := len(options.data or ())):
        raise UsageError(
            f"--data-weights has {len(weights)} numbers, but --data has {count} names. Put a "
            "pattern in quotes, so that it counts as one."
        )
    if not any(weights):
        raise UsageError("all of --data-weights are 0.")
    if options.epochs:
        raise UsageError(
            "--epochs sees each sample once in a pass, and --data-weights sees some more often "
            "than others. Give --steps instead."
        )


def _check_lora_applies(options: TrainerOptions, source: ModelSource) -> None:
    if source.weights is None:
        raise UsageError("--lora-rank needs a --model with trained weights, which it freezes.")
    if options.expert_bias_rate:
        raise UsageError("--expert-bias-rate moves the routers' bias, which --lora-rank freezes.")


def check_fields(options: TrainerOptions) -> None:
    fields = options.corpus.fields
    if fields.text and (fields.prompt or fields.completion):
        raise UsageError("give --text-field, or --prompt-field and --completion-field, not both.")


def check_inputs(
    options: TrainerOptions, run: RunOptions | None, progress: TokenProgress
) -> Inputs:
    """Finds the model and tokenises the data. A UsageError names whatever is wrong."""
    rank_count, device_type = check_ranks(options.nproc, options.device)
    dtype = options.dtype or ("bf16" if computes_in_bf16(device_type) else "fp32")
    check_parallel(options.plan, rank_count, is_in_job() or options.nproc is not None)
    check_lora(options.lora, options.plan.float8, bool(run and run.merge))
    _check_weights(options)
    if run is not None:
        _check_run(run, options)
    check_fields(options)
    checkpoints = [] if run is None else starting_points(run.resume, run.out)
    source = find_model(options.model, options.tokenizer, checkpoints)
    if options.lora.lora_rank:
        _check_lora_applies(options, source)
    try:
        choose_attention(source.config, options.attn_implementation, device_type)
    except ValueError as error:
        raise UsageError(str(error)) from error
    if options.corpus.chat_template is not None:
        # The tokenizer takes it into the checkpoints and the export.
        set_chat_template(source.tokenizer, options.corpus.chat_template)
    seq_len = _seq_len(options, source)
    default_lr = 1e-3 if source.weights is None else 2e-4 if options.lora.lora_rank else 5e-5
    peak_lr = default_lr if options.lr is None else options.lr
    if (options.min_lr or 0) > peak_lr:
        raise UsageError(f"--min-lr is {options.min_lr:g}, which is above --lr, {peak_lr:g}.")
    vocabulary_size = source.config.get_text_config().vocab_size
    pictures = source.picture_encoder(options.model)

    def corpus_of(paths: Sequence[Path | Address] | None, is_held_out: bool = False) -> Corpus:
        arguments = options.corpus, source.tokenizer, vocabulary_size, seq_len, progress
        return Corpus(paths, *arguments, pictures, is_held_out)

    # It is the smaller one, so a mistake in it shows before the long wait for the other.
    eval_corpus = corpus_of(options.eval_data, True) if options.eval_data else None
    groups = [[name] for name in options.data or ()] if options.data_weights else [options.data]
    corpora = list(map(corpus_of, groups))
    inputs = Inputs(rank_count, device_type, dtype, source, seq_len, peak_lr, corpora, eval_corpus)
    if not inputs.has_pictures:
        return inputs
    # A model needs these of every row, also of one without pictures.
    fields = {name for corpus in inputs.all_corpora for name in corpus.token_fields}
    for corpus in inputs.all_corpora:
        corpus.token_fields = sorted(fields)
    return replace(inputs, source=replace(source, model_class=PICTURE_MODEL_CLASS))
