"""Everything that can be checked before a rank starts."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from shardwright._data.chats.template import set_chat_template
from shardwright._data.corpus import Corpus, TokenProgress
from shardwright._hf.attention_choice import choose_attention
from shardwright._hf.causal_lm import position_limit
from shardwright._job.devices import computes_in_bf16
from shardwright._job.errors import UsageError
from shardwright._job.launcher import is_first_rank, is_in_job
from shardwright._train.model_source import ModelSource, find_model
from shardwright._train.options import Precision, RunOptions, TrainerOptions
from shardwright._train.parallel_options import check_parallel
from shardwright._train.rank_options import check_ranks
from shardwright._train.run_folder import check_folders, starting_points


@dataclass(frozen=True)
class Inputs:
    rank_count: int
    device_type: str
    dtype: Precision
    source: ModelSource
    seq_len: int
    peak_lr: float
    corpus: Corpus
    eval_corpus: Corpus | None


def _seq_len(options: TrainerOptions, source: ModelSource) -> int:
    limit = position_limit(source.config)
    if options.seq_len is None:
        return min(options.default_seq_len, limit or options.default_seq_len)
    if limit and options.seq_len > limit:
        raise UsageError(f"--seq-len is {options.seq_len}, but the model has {limit} positions.")
    return options.seq_len


def _check_run(run: RunOptions, options: TrainerOptions) -> None:
    if is_first_rank():
        check_folders(run, options.steps)
    if run.eval_every and not options.eval_data:
        raise UsageError("--eval-every needs --eval-data.")
    if run.tensorboard and find_spec("tensorboard") is None:
        raise UsageError("--tensorboard needs that package: pip install 'shardwright[train]'")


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
    if run is not None:
        _check_run(run, options)
    check_fields(options)
    checkpoints = [] if run is None else starting_points(run.resume, run.out)
    source = find_model(options.model, options.tokenizer, checkpoints)
    try:
        choose_attention(source.config, options.attn_implementation, device_type)
    except ValueError as error:
        raise UsageError(str(error)) from error
    if options.corpus.chat_template is not None:
        # The tokenizer takes it into the checkpoints and the export.
        set_chat_template(source.tokenizer, options.corpus.chat_template)
    seq_len = _seq_len(options, source)
    default_lr = 1e-3 if source.weights is None else 5e-5
    peak_lr = default_lr if options.lr is None else options.lr
    vocabulary_size = source.config.get_text_config().vocab_size

    def corpus_of(paths: Sequence[Path] | None) -> Corpus:
        return Corpus(paths, options.corpus, source.tokenizer, vocabulary_size, seq_len, progress)

    # It is the smaller one, so a mistake in it shows before the long wait for the other.
    eval_corpus = corpus_of(options.eval_data) if options.eval_data else None
    corpus = corpus_of(options.data)
    return Inputs(rank_count, device_type, dtype, source, seq_len, peak_lr, corpus, eval_corpus)
