"""How many completions a TRL trainer samples at a time, and the memory that this takes."""

import functools
from collections.abc import Callable
from typing import Any

from transformers import TrainingArguments

from shardwright._hosting.arguments import JobArguments, view_of
from shardwright._hosting.ranks import rank_count

_CONFIGS = ("GRPOConfig", "RLOOConfig")
_GIVEN = "_given_generation_batch_size"
# Sampling with top_p holds the scores, their sorted copy with its indices, and their sums.
_BYTES_FOR_EACH_SCORE = 24


def size_configs_for_job(global_batch: Callable[[], int | None]) -> None:
    """Has TRL's configs derive and check their sizes for the job's batch, not for one device's."""

    @functools.cache
    def adapt(kind: Any) -> None:
        usual = kind.__post_init__

        def finish(args: Any) -> None:
            vars(args)[_GIVEN] = args.generation_batch_size
            is_view = isinstance(args, JobArguments)
            usual(args if is_view else view_of(args, rank_count(), global_batch()))

        kind.__post_init__ = finish

    # A script may import TRL later, or never.
    def new(kind: Any, *_: Any, **__: Any) -> Any:
        for base in kind.__mro__:
            is_known = base.__name__ in _CONFIGS and base.__module__.startswith("trl.")
            if is_known and not issubclass(base, JobArguments):
                adapt(base)
        return object.__new__(kind)

    TrainingArguments.__new__ = new  # type: ignore[assignment,method-assign]


def settle_generation_batch(args: Any) -> None:
    """Derives the sizes again, since only a trainer knows the `global_batch` of its class."""
    rows, name = args.per_device_train_batch_size, type(args).__name__
    if args.generation_batch_size == rows * args.steps_per_generation:
        return
    if _GIVEN not in vars(args) and args.steps_per_generation != args.gradient_accumulation_steps:
        raise ValueError(
            f"this {name} has sized its generation batch without knowing that a batch has {rows} "
            "rows. Call sw.trainer before you build it."
        )
    size = vars(args).get(_GIVEN) or rows * args.steps_per_generation
    if size % rows or size % args.num_generations:
        raise ValueError(
            f"{size} completions are sampled at a time, which must be whole batches of {rows} rows "
            f"and whole groups of num_generations={args.num_generations}. Change global_batch, or "
            f"generation_batch_size in the {name}."
        )
    args.generation_batch_size, args.steps_per_generation = size, size // rows


def generation_bytes(model: Any, rows: int, prompt_length: int, completion_length: int) -> int:
    """Estimates what a rank needs to sample so many rows, besides the weights."""
    config = model.config.get_text_config()
    width, heads = config.hidden_size, getattr(config, "num_attention_heads", None) or 1
    key_width = (getattr(config, "num_key_value_heads", None) or heads) * (
        getattr(config, "head_dim", None) or width // heads
    )
    inner_width = getattr(config, "intermediate_size", None)
    inner_width = inner_width if isinstance(inner_width, int) else 4 * width
    # A layer's cache is copied in order to grow.
    cache = 2 * (config.num_hidden_layers + 1) * key_width * (prompt_length + completion_length)
    one_block = (4 * width + 3 * inner_width) * prompt_length
    shared = rows * (cache + one_block) * model.dtype.itemsize
    # Every rank draws the tokens of all rows.
    return int(shared / rank_count() + rows * config.vocab_size * _BYTES_FOR_EACH_SCORE)
