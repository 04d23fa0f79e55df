"""What the settings and the `parallel` argument ask of parallelize together."""

from collections.abc import Mapping, Sequence

from torch import nn

from shardwright import _C
from shardwright._job.job import place_in_job
from shardwright._model.parameters import shared_parameters
from shardwright._plan.options import PIPELINE_OPTIONS, Options
from shardwright._plan.schedules import PipelineSchedule

OWN_BATCH_MODES = ("data_parallel", "hybrid_parallel")
PLANNED_MODES = ("auto_parallel", "semi_auto_parallel")

_FUSION = ("all_reduce_fusion_config", "all_reduce_fusion_split_sizes", "enable_all_reduce_fusion")
_REDUCTION = (
    *_FUSION,
    "gradient_fp32_sync",
    "grad_accumulation_step",
    "enable_parallel_optimizer",
    "optimizer_weight_shard_size",
    "optimizer_weight_shard_aggregated_save",
    "communi_parallel_mode",
)
_DATASET = ("dataset_strategy", "full_batch")
_OWN_BATCHES = ("gradients_mean", "parameter_broadcast", "group_ckpt_save_file", *_DATASET)
_PLANNED = (
    *_REDUCTION,
    *_DATASET,
    "strategy_ckpt_save_file",
    "strategy_ckpt_load_file",
    "group_ckpt_save_file",
    "pipeline_stages",
    "loss_repeated_mean",
    "enable_alltoall",
    "device_num",
    "global_rank",
)
_SEARCH = ("auto_parallel_search_mode", "sharding_propagation")
_APPLIES = {
    "auto_parallel": (*_PLANNED, *_SEARCH),
    "semi_auto_parallel": _PLANNED,
    "data_parallel": (*_REDUCTION, *_OWN_BATCHES),
    "hybrid_parallel": (*_REDUCTION, *_OWN_BATCHES),
    "stand_alone": (),
}
Degrees = Mapping[str, int]


def check_settings_apply(settings: _C.Settings) -> None:
    """Raises if a setting has been given that the parallel mode would ignore."""
    mode, changed = settings["parallel_mode"], settings.changed()
    rank, rank_count = place_in_job()
    as_it_is = {
        "parallel_mode": mode,
        "global_rank": rank,
        "device_num": rank_count,
        "pipeline_stages": 1,
        "enable_parallel_optimizer": False,
    }
    for name in changed:
        if name in _APPLIES[mode] or as_it_is.get(name) == settings[name]:
            continue
        modes = [other for other, own in _APPLIES.items() if name in own]
        raise ValueError(
            f"{name}={settings[name]!r} has no effect in parallel_mode '{mode}'; "
            f"it applies in {modes}"
        )
    if set(_SEARCH) <= set(changed):
        raise ValueError(
            "auto_parallel_search_mode has no effect with sharding_propagation, "
            "which does not search"
        )
    for name in ("device_num", "global_rank") if rank_count > 1 else ():
        if settings[name] not in (None, as_it_is[name]):
            raise ValueError(
                f"{name} is {settings[name]}, but this is rank {rank} of a job of {rank_count}. "
                "Other values give a dry run, in a process that runs alone."
            )
    if (settings["global_rank"] or 0) >= (settings["device_num"] or rank_count):
        raise ValueError(
            f"global_rank is {settings['global_rank']}, "
            f"but device_num is {settings['device_num'] or rank_count}"
        )
    if mode not in PLANNED_MODES and not isinstance(settings["dataset_strategy"], str):
        raise ValueError(
            f"in parallel_mode '{mode}' each rank passes its own batch, so dataset_strategy cannot "
            "split it"
        )


def names(parallel: str, key: str) -> bool:
    return any(item.split("=")[0] == key for item in parallel.replace(" ", "").split(","))


def is_automatic(parallel: str) -> bool:
    return names(parallel, "auto")


def asks_for_search(parallel: object, memory_limit: float | None) -> bool:
    return memory_limit is not None or (isinstance(parallel, str) and is_automatic(parallel))


def _with_settings(degrees: Degrees, parallel: str, settings: _C.Settings) -> Degrees:
    mode, stages = settings["parallel_mode"], settings["pipeline_stages"]
    if stages not in (None, degrees["pp"]):
        raise ValueError(f"parallel='{parallel}' conflicts with pipeline_stages={stages}")
    if mode in OWN_BATCH_MODES and any(degrees[key] > 1 for key in ("tp", "pp", "cp", "ep")):
        raise ValueError(
            f"parallel='{parallel}' conflicts with parallel_mode '{mode}', in which every rank is "
            "a replica"
        )
    shards, size = settings["enable_parallel_optimizer"], settings["optimizer_weight_shard_size"]
    replicas = degrees["dp"] * degrees["fsdp"]
    if names(parallel, "fsdp") or degrees["fsdp"] > 1:
        if shards == (degrees["fsdp"] == 1 < replicas) or size not in (-1, degrees["fsdp"]):
            raise ValueError(
                f"parallel='{parallel}' conflicts with enable_parallel_optimizer={shards} and "
                f"optimizer_weight_shard_size={size}"
            )
        return degrees
    if size != -1 and not shards:
        raise ValueError(
            "optimizer_weight_shard_size has no effect without enable_parallel_optimizer=True"
        )
    if size != -1 and replicas % size != 0:
        raise ValueError(
            f"optimizer_weight_shard_size is {size}, which does not divide the {replicas} replicas"
        )
    fsdp = 1 if not shards else replicas if size == -1 else size
    return {**degrees, "dp": replicas // fsdp, "fsdp": fsdp}


def _check_options(degrees: Degrees, options: Options) -> None:
    parallel, schedule = _C.describe_degrees(dict(degrees)), options.schedule
    for name in PIPELINE_OPTIONS if degrees["pp"] == 1 else ():
        if getattr(options, name) is not None:
            raise ValueError(f"{name} has no effect without a pp degree")
    if isinstance(schedule, PipelineSchedule) and len(schedule.rows) != degrees["pp"]:
        raise ValueError(f"the schedule has {len(schedule.rows)} ranks, but pp is {degrees['pp']}")
    copies = degrees["dp"] * (1 if options.is_always_sharded else degrees["cp"])
    if options.zero_stage is not None and degrees["fsdp"] == 1 < copies:
        raise ValueError(f"zero_stage has no effect under {parallel}; give an fsdp degree")
    if options.cp_method and degrees["cp"] == 1:
        raise ValueError(f"cp_method has no effect under {parallel}; give a cp degree")
    if options.cp_method == "hybrid" and all(
        degrees["cp"] % ways for ways in range(2, degrees["cp"])
    ):
        raise ValueError(
            f"cp_method 'hybrid' needs a cp that is a product, such as 4 or 6, not {degrees['cp']}"
        )
    if options.sequence_parallel and degrees["tp"] == 1:
        raise ValueError(f"sequence_parallel has no effect under {parallel}; give a tp degree")


def _matching(
    parallel: str, settings: _C.Settings, rank_count: int, most: Degrees
) -> list[dict[str, int]]:
    mode, stages = settings["parallel_mode"], settings["pipeline_stages"]
    text = (
        f"{parallel},pp={stages}" if stages is not None and not names(parallel, "pp") else parallel
    )
    try:
        found = _C.degrees_matching(
            text, 1 if mode == "stand_alone" else rank_count, most["cp"], most["ep"]
        )
    except ValueError as error:
        if mode != "stand_alone":
            raise
        raise ValueError(
            f"parallel='{parallel}' conflicts with parallel_mode 'stand_alone'"
        ) from error
    if mode not in PLANNED_MODES:
        return found[:1]
    # Where the settings say how replicas shard, they make fsdp out of dp.
    is_searched = mode == "auto_parallel"
    shards_are_open = is_searched and not any(
        map(settings.is_set, ("enable_parallel_optimizer", "optimizer_weight_shard_size"))
    )
    closed = [
        key
        for key, is_open in {
            "fsdp": shards_are_open,
            **dict.fromkeys(("pp", "ep"), is_searched),
        }.items()
        if not is_open and not names(text, key)
    ]
    return [degrees for degrees in found if all(degrees[key] == 1 for key in closed)] or found[:1]


def degrees_for(
    parallel: str,
    settings: _C.Settings,
    rank_count: int,
    options: Options,
    model: nn.Module,
    most_cp: int = 1,
    most_ep: int = 1,
) -> list[Degrees]:
    """Returns all degrees under which every setting and option has its effect, or raises.

    `most_cp` and `most_ep` say how far "auto" may go with those degrees.
    """
    is_searched = settings["parallel_mode"] == "auto_parallel"
    most = {"cp": rank_count if options.cp_method else most_cp if is_searched else 1, "ep": most_ep}
    trained = [
        weight.nbytes for weight in shared_parameters(model).values() if weight.requires_grad
    ]
    allowed, errors = [], []
    for found in _matching(parallel, settings, rank_count, most):
        try:
            degrees = _with_settings(found, parallel, settings)
            _check_options(degrees, options)
            _check_buckets_apply(settings, degrees, options.is_sharded(degrees), trained)
            allowed.append(degrees)
        except ValueError as error:
            errors.append(error)
    if not allowed:
        raise errors[0]
    if not settings["loss_repeated_mean"] and len({degrees["tp"] for degrees in allowed}) > 1:
        raise ValueError(
            "loss_repeated_mean=False multiplies the gradients by the degree of tp, which the "
            "search would choose. Give that degree, as in parallel='auto,tp=2'."
        )
    sharding = ("enable_parallel_optimizer", "optimizer_weight_shard_aggregated_save")
    if options.zero_stage is not None or any(settings[name] for name in sharding):
        return [degrees for degrees in allowed if degrees["fsdp"] > 1] or allowed
    return allowed


def _check_buckets_apply(
    settings: _C.Settings,
    degrees: Mapping[str, int],
    is_sharded: bool,
    gradient_bytes: Sequence[int],
) -> None:
    if not (changed := sorted(set(_FUSION) & set(settings.changed()))):
        return
    if "all_reduce_fusion_config" in changed and degrees["pp"] > 1:
        raise ValueError(
            "all_reduce_fusion_config counts the whole model's gradients, of which a stage has "
            "only some. Under pp, use all_reduce_fusion_split_sizes."
        )
    sizes = {"dp": degrees["dp"] * degrees["cp"], "tp": degrees["tp"]}
    for name in changed:
        if is_sharded:
            raise ValueError(
                f"{name} has no effect on sharded parameters, whose gradients are reduced module "
                "by module"
            )
        for axis in settings[name] if isinstance(settings[name], dict) else ():
            if sizes.get(axis, 1) == 1:
                raise ValueError(
                    f"{name} names the axis '{axis}', over which "
                    f"{_C.describe_degrees(dict(degrees))} reduces nothing"
                )
    _C.check_fusion(settings, "tp" if sizes["dp"] == 1 < sizes["tp"] else "dp", gradient_bytes)
