"""A script's `TrainingArguments`, as those of one process that has the whole job's batch."""

import copy
import functools
from typing import Any, ClassVar

from shardwright._hosting.ranks import is_first_rank

_SPLITS_THE_MODEL = "Shardwright splits the model itself, as `parallel` says"
_CONFLICTS = {
    "fsdp": _SPLITS_THE_MODEL,
    "deepspeed": _SPLITS_THE_MODEL,
    "parallelism_config": _SPLITS_THE_MODEL,
    "auto_find_batch_size": "ranks cannot all start again when one has run out of memory",
    "bf16_full_eval": "sharded weights keep their dtype. bf16=True evaluates under autocast",
    "fp16_full_eval": "sharded weights keep their dtype. fp16=True evaluates under autocast",
}
# These keep their state in blocks of raw memory, or step during a backward pass of their own.
_UNSPLIT_OPTIMIZERS = ("8bit", "4bit", "bnb", "paged", "lomo", "apex")


def refuse_conflicts(args: Any) -> None:
    for name, reason in _CONFLICTS.items():
        if value := getattr(args, name, None):
            raise ValueError(
                f"remove {name}={value!r} from the {type(args).__name__}, because {reason}."
            )
    optimizer = getattr(args.optim, "value", args.optim)
    if any(word in optimizer for word in _UNSPLIT_OPTIMIZERS):
        raise ValueError(
            f"remove optim='{optimizer}' from the {type(args).__name__}, because it cannot update "
            "split weights. Under fsdp, each rank holds only its share of the optimizer's state."
        )


class _Rows:
    """A number of rows that the script gives for one device, and that counts for all."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, args: Any, owner: type) -> Any:
        if args is None:
            return self
        rows = vars(args)[self._name]
        if self._name == "per_device_train_batch_size" and args.global_batch_size is not None:
            return args.global_batch_size
        return rows * args.device_count

    def __set__(self, args: Any, rows: int) -> None:
        vars(args)[self._name] = rows


class JobArguments:
    """A view that shares its attributes with the script's arguments, so that both see a change."""

    __slots__ = ()
    scripts_class: ClassVar[type]
    device_count: ClassVar[int]
    global_batch_size: ClassVar[int | None]

    per_device_train_batch_size = _Rows()
    per_device_eval_batch_size = _Rows()

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        """`dataclasses.replace` passes on sizes that are the job's already."""
        args: Any = object.__new__(kind := _view_class(cls.scripts_class, 1, None))
        if kind is not cls:
            args.__init__(*arguments, **keywords)
        return args

    @property
    def should_save(self) -> bool:
        return is_first_rank()

    should_log = should_save

    def to_dict(self) -> Any:
        """Has the script's own sizes, from which it may build the arguments of another trainer."""
        return _with_attributes(self.scripts_class, vars(self)).to_dict()

    def __copy__(self) -> Any:
        return _with_attributes(type(self), dict(vars(self)))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _with_attributes(type(self), copy.deepcopy(vars(self), memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Is stored as the script's own, so that `training_args.bin` opens without Shardwright."""
        return copy.copy, (_with_attributes(self.scripts_class, vars(self)),)


@functools.cache
def _view_class(kind: type, device_count: int, global_batch: int | None) -> type:
    known = {"scripts_class": kind, "device_count": device_count, "global_batch_size": global_batch}
    return type(kind.__name__, (JobArguments, kind), known | {"__module__": kind.__module__})


def _with_attributes(kind: type, attributes: dict[str, Any]) -> Any:
    args: Any = object.__new__(kind)
    args.__dict__ = attributes
    return args


def view_of(args: Any, device_count: int, global_batch: int | None) -> Any:
    kind: type = type(args)
    return _with_attributes(_view_class(kind, device_count, global_batch), vars(args))


def for_whole_job(args: Any, device_count: int, global_batch: int | None) -> Any:
    if isinstance(args, JobArguments):
        return args
    # They may have been made while accelerate still saw the ranks.
    vars(args).pop("_setup_devices", None)
    _ = args.device
    return view_of(args, device_count, global_batch)
