"""Turning parsed arguments into the options that the trainer and the readers take."""

import dataclasses
from argparse import Namespace
from typing import Any, TypeVar

from shardwright._data.corpus import CorpusOptions
from shardwright._data.readers.documents import Fields
from shardwright._train.offline_planning import JobDescription
from shardwright._train.options import (
    LoraOptions,
    ParallelOptions,
    RunOptions,
    StoredOptions,
    TrainerOptions,
)

Options = TypeVar("Options")


def _filled(kind: type[Options], arguments: Namespace, **given: Any) -> Options:
    """Makes a dataclass whose other fields come from the arguments of the same names."""
    values = vars(arguments) | given
    fields = dataclasses.fields(kind)  # type: ignore[arg-type]
    return kind(**{field.name: values[field.name] for field in fields})


def corpus_options(arguments: Namespace) -> CorpusOptions:
    fields = Fields(arguments.text_field, arguments.prompt_field, arguments.completion_field)
    return _filled(CorpusOptions, arguments, fields=fields)


def trainer_options(arguments: Namespace) -> TrainerOptions:
    plan, lora = _filled(ParallelOptions, arguments), _filled(LoraOptions, arguments)
    return _filled(
        TrainerOptions, arguments, corpus=corpus_options(arguments), plan=plan, lora=lora
    )


def run_options(
    arguments: Namespace, stored: StoredOptions, changed: frozenset[str] | None
) -> RunOptions:
    report_to = [name for name in arguments.report_to or () if name != "none"]
    report_to += ["tensorboard"] * arguments.tensorboard
    return _filled(RunOptions, arguments, stored=stored, changed=changed, report_to=report_to)


def job_description(arguments: Namespace) -> JobDescription:
    plan, lora = _filled(ParallelOptions, arguments), _filled(LoraOptions, arguments)
    return _filled(JobDescription, arguments, plan=plan, lora=lora)
