"""`sw.trainer`, and hosting every trainer that a script builds.

Nothing here imports transformers until it is called.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from shardwright._hosting.ranks import rank_count
from shardwright._hosting.request import Request
from shardwright._job.devices import default_device_type
from shardwright._job.job import current_job
from shardwright._plan.plan import Plan

Kind = TypeVar("Kind", bound=type)

# That of `shardwright run`, while it runs a script.
_commands: list[Request] = []


def _hosted_class(kind: type, request: Request) -> type:
    from transformers import Trainer

    from shardwright._hosting.trainer import HostedTrainer

    bases = (kind,) if issubclass(kind, HostedTrainer) else (kind, HostedTrainer)
    return _derived(kind, (HostedTrainer,) if kind is Trainer else bases, _request=request)


def _derived(kind: type, bases: tuple[type, ...], **names: Any) -> type:
    """Keeps the class's name, which goes into logs and model cards."""
    return type(kind.__name__, bases, {"__module__": kind.__module__, **names})


def _new_trainer(kind: Any, *_: Any, **__: Any) -> Any:
    """Replaces `Trainer.__new__`, and puts our classes around the one that the script has built."""
    from shardwright._hosting.additions import additions_for
    from shardwright._hosting.trainer import Outermost

    if issubclass(kind, Outermost):
        return object.__new__(kind)
    request: Request | None = getattr(kind, "_request", None)
    if _commands:
        kind = _hosted_class(kind, request.under(_commands[-1]) if request else _commands[-1])
    elif request is None and rank_count() > 1:
        raise RuntimeError(
            f"this {kind.__name__} would train alone on each rank, since the job's trainers are "
            f"Shardwright's. Build it from sw.trainer({kind.__name__})."
        )
    elif request is None:
        return object.__new__(kind)
    return object.__new__(_derived(kind, (Outermost, *additions_for(kind), kind)))


@functools.cache
def _install() -> None:
    from transformers import Trainer

    from shardwright._hosting.generation_sizes import size_configs_for_job
    from shardwright._hosting.one_process import see_one_process

    see_one_process()
    size_configs_for_job(lambda: _commands[-1].global_batch if _commands else None)
    Trainer.__new__ = _new_trainer  # type: ignore[assignment,method-assign]


def trainer(
    trainer_class: Kind,
    parallel: str | Plan = "auto",
    *,
    global_batch: int | None = None,
    **options: Any,
) -> Kind:
    """Returns a subclass of a `transformers.Trainer` class that trains on any layout.

    The result of training is that of one process with the whole job's batch. A script that
    `shardwright run` starts does not need this.

    Args:
        trainer_class: `transformers.Trainer` or a subclass of it, such as one of TRL's.
        parallel: As for `parallelize`.
        global_batch: The rows of a training batch, over all ranks. The default is
            `per_device_train_batch_size` times the number of ranks.
        **options: Further keywords of `parallelize`.

    Example: docs/guides/trainer.md#ask-for-it-from-within-the-script
    """
    from transformers import Trainer

    if not (isinstance(trainer_class, type) and issubclass(trainer_class, Trainer)):
        raise TypeError(
            f"sw.trainer takes transformers.Trainer or a subclass, not {trainer_class!r}"
        )
    request = Request(parallel, global_batch, options)
    _install()
    hosted: Any = _hosted_class(trainer_class, request)
    return hosted  # type: ignore[no-any-return]


@contextmanager
def host_all_trainers(
    parallel: str | Plan = "auto", global_batch: int | None = None, **options: Any
) -> Iterator[None]:
    """Joins the job, and has every trainer that is built within it train under Shardwright."""
    request = Request(parallel, global_batch, options)
    current_job(options.get("device_type") or default_device_type())
    _install()
    _commands.append(request)
    try:
        yield
    finally:
        _commands.pop()
