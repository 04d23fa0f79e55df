"""Everything that can be checked before a rank starts."""

from argparse import Namespace
from dataclasses import dataclass
from importlib.util import find_spec

import torch

from shardwright._data.corpus import Corpus
from shardwright._hf.attention_choice import choose_attention
from shardwright._job.devices import SHARING_VARIABLE, computes_in_bf16, may_share_devices
from shardwright._job.errors import UsageError
from shardwright._job.launcher import is_in_job, launched_number
from shardwright._job.local_ranks import is_first_rank
from shardwright._job.slurm import is_one_of_several_tasks
from shardwright._train.model_source import ModelSource, find_model
from shardwright._train.parallel_options import check_parallel
from shardwright._train.run_folder import check_folders


@dataclass(frozen=True)
class Inputs:
    rank_count: int
    device_type: str
    source: ModelSource
    seq_len: int
    corpus: Corpus
    eval_corpus: Corpus | None


def _rank_count(options: Namespace) -> int:
    count = launched_number("WORLD_SIZE", 1) if is_in_job() else options.nproc or 1
    on_host = launched_number("LOCAL_WORLD_SIZE", count)
    if options.nproc not in (None, count, on_host):
        raise UsageError(
            f"--nproc is {options.nproc}, but the launcher has started {on_host} ranks."
        )
    return count


def _device_type(options: Namespace, rank_count: int) -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    available = ["cpu"] if accelerator is None else ["cpu", accelerator.type]
    chosen: str = options.device or available[-1]
    if chosen not in available:
        raise UsageError(f"this machine has no '{chosen}' device; --device can be {available}.")
    if chosen == "cpu" or may_share_devices():
        return chosen
    on_host = launched_number("LOCAL_WORLD_SIZE", 1) if is_in_job() else rank_count
    count = torch.accelerator.device_count()
    # Slurm may show each task only its own GPU.
    if on_host > count and not (count == 1 and is_one_of_several_tasks()):
        raise UsageError(
            f"{on_host} ranks need as many {chosen} devices, but this machine has {count}. Start "
            f"fewer, pass --device cpu, or let them share with {SHARING_VARIABLE}=1."
        )
    return chosen


def _seq_len(options: Namespace, source: ModelSource) -> int:
    limit = getattr(source.config.get_text_config(), "max_position_embeddings", None)
    if options.seq_len is None:
        return int(min(options.default_seq_len, limit or options.default_seq_len))
    if limit and options.seq_len > limit:
        raise UsageError(f"--seq-len is {options.seq_len}, but the model has {limit} positions.")
    return int(options.seq_len)


def check_ranks(options: Namespace) -> tuple[int, str]:
    """How many there are, and the type of their devices."""
    rank_count = _rank_count(options)
    return rank_count, _device_type(options, rank_count)


def check_inputs(options: Namespace) -> Inputs:
    rank_count, device_type = check_ranks(options)
    options.dtype = options.dtype or ("bf16" if computes_in_bf16(device_type) else "fp32")
    check_parallel(options, rank_count)
    if options.command == "train" and is_first_rank():
        check_folders(options)
    if options.text_field and (options.prompt_field or options.completion_field):
        raise UsageError("give --text-field, or --prompt-field and --completion-field, not both.")
    if options.eval_every and not options.eval_data:
        raise UsageError("--eval-every needs --eval-data.")
    if getattr(options, "tensorboard", False) and find_spec("tensorboard") is None:
        raise UsageError("--tensorboard needs that package: pip install 'shardwright[train]'")
    source = find_model(options.model)
    try:
        choose_attention(source.config, options.attn_implementation, device_type)
    except ValueError as error:
        raise UsageError(str(error)) from error
    seq_len = _seq_len(options, source)
    # It is the smaller one, so a mistake in it shows before the long wait for the other.
    eval_corpus = options.eval_data and Corpus(options.eval_data, options, source, seq_len)
    corpus = Corpus(options.data, options, source, seq_len)
    return Inputs(rank_count, device_type, source, seq_len, corpus, eval_corpus)
