"""What the trainer can be asked for. Each field has the name and the meaning of a flag."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

from shardwright._data.corpus import CorpusOptions
from shardwright._job.paths import Address

# Receives what the user should be told, on every rank.
Notify: TypeAlias = Callable[[object], None]
Precision: TypeAlias = Literal["fp32", "bf16"]
# A run's options, by their keys in an option file.
StoredOptions: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class ParallelOptions:
    """What decides the plan. The planner searches over what is None."""

    parallel: str
    cluster: str | None
    micro_batch: int | None
    zero_stage: int | None
    recompute: str | None
    schedule: str | None
    sequence_parallel: bool | None
    cp_method: str | None
    memory_limit: float | None
    """In GiB."""
    offload: Sequence[str]
    loss_chunk: int | None
    float8: bool | None
    compile: bool | None


@dataclass(frozen=True)
class LoraOptions:
    lora_rank: int | None = None
    """Without one, all weights train."""
    lora_alpha: float | None = None
    lora_targets: Sequence[str] | None = None
    quantize: Literal["nf4"] | None = None


@dataclass(frozen=True)
class TrainerOptions:
    """What decides the steps, which train and verify share."""

    model: str | None
    tokenizer: str | None
    attn_implementation: str | None
    lora: LoraOptions
    data: Sequence[Path | Address] | None
    data_weights: Sequence[float] | None
    eval_data: Sequence[Path | Address] | None
    packing: bool | None
    corpus: CorpusOptions
    locality: Literal["global", "host"]
    nproc: int | None
    device: str | None
    plan: ParallelOptions
    steps: int | None
    epochs: float | None
    seq_len: int | None
    default_seq_len: int
    """It applies without `seq_len`, unless the model has fewer positions."""
    global_batch: int
    optimizer: Literal["adamw", "muon"]
    lr: float | None
    lr_schedule: str | None
    min_lr: float | None
    warmup_steps: int | None
    weight_decay: float
    max_grad_norm: float
    expert_bias_rate: float
    seed: int
    dtype: Precision | None
    deterministic: bool | None


@dataclass(frozen=True)
class RunOptions:
    """What a training run measures and writes, and where it goes on from."""

    out: Path
    """If `store` is given, it is the local copy of that."""
    store: Address | None
    overwrite: bool
    resume: Path | None
    new_data: bool
    save_every: int | None
    keep: int | None
    check_every: int | None
    eval_every: int | None
    export_dtype: Literal["fp32", "bf16", "fp16"] | None
    merge: bool | None
    report_to: Sequence[str]
    peak_flops: float | None
    stored: StoredOptions
    """All that a later --resume needs to know. It is no flag, and neither is the next."""
    changed: frozenset[str] | None
    """The keys that differ from the resumed checkpoint's, or None if that holds no options."""
