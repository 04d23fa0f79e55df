"""What the settings and the `parallel` argument ask of parallelize together."""

from collections.abc import Mapping, Sequence

from shardwright import _C
from shardwright._job import place_in_job

OWN_BATCH_MODES = ("data_parallel", "hybrid_parallel")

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
_OWN_BATCHES = ("gradients_mean", "parameter_broadcast", "dataset_strategy", "full_batch")
_PLAN_FILES = ("strategy_ckpt_save_file", "strategy_ckpt_load_file")
_APPLIES = {
    "auto_parallel": (*_REDUCTION, *_PLAN_FILES, "pipeline_stages"),
    "data_parallel": (*_REDUCTION, *_OWN_BATCHES),
    "hybrid_parallel": (*_REDUCTION, *_OWN_BATCHES),
    "stand_alone": (),
}


def check_settings_apply(settings: _C.Settings) -> None:
    """A setting that would be ignored is an error."""
    mode = settings["parallel_mode"]
    if mode not in _APPLIES:
        raise ValueError(
            f"this version of Shardwright has no parallel_mode '{mode}'; it has {list(_APPLIES)}"
        )
    rank, rank_count = place_in_job()
    as_it_is = {
        "parallel_mode": mode,
        "global_rank": rank,
        "device_num": rank_count,
        "pipeline_stages": 1,
        "enable_parallel_optimizer": False,
    }
    for name in settings.changed():
        if name in _APPLIES[mode] or as_it_is.get(name) == settings[name]:
            continue
        modes = [other for other, names in _APPLIES.items() if name in names]
        where = f"it applies in {modes}" if modes else "this version of Shardwright cannot apply it"
        raise ValueError(
            f"{name}={settings[name]!r} has no effect in parallel_mode '{mode}'; {where}"
        )
    if not isinstance(settings["dataset_strategy"], str):
        raise ValueError(
            f"in parallel_mode '{mode}' each rank passes its own batch, so dataset_strategy cannot "
            "split it"
        )


def names_pipeline(parallel: str) -> bool:
    return "pp=" in parallel.replace(" ", "")


def degrees_for(parallel: str, settings: _C.Settings, rank_count: int) -> dict[str, int]:
    mode = settings["parallel_mode"]
    stages = settings["pipeline_stages"]
    if stages is not None and not names_pipeline(parallel):
        parallel = f"{parallel},pp={stages}"
    try:
        degrees = _C.parse_degrees(parallel, 1 if mode == "stand_alone" else rank_count)
    except ValueError as error:
        if mode != "stand_alone":
            raise
        raise ValueError(
            f"parallel='{parallel}' conflicts with parallel_mode 'stand_alone'"
        ) from error
    if stages not in (None, degrees["pp"]):
        raise ValueError(f"parallel='{parallel}' conflicts with pipeline_stages={stages}")
    if mode in OWN_BATCH_MODES and degrees["tp"] * degrees["pp"] > 1:
        raise ValueError(
            f"parallel='{parallel}' conflicts with parallel_mode '{mode}', in which every rank is "
            "a replica"
        )
    shards, size = settings["enable_parallel_optimizer"], settings["optimizer_weight_shard_size"]
    replicas = degrees["dp"] * degrees["fsdp"]
    if "fsdp" in parallel:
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


def check_buckets_apply(
    settings: _C.Settings,
    degrees: Mapping[str, int],
    is_sharded: bool,
    gradient_bytes: Sequence[int],
) -> None:
    for name in set(_FUSION) & set(settings.changed()):
        if is_sharded:
            raise ValueError(
                f"{name} has no effect on sharded parameters, whose gradients are reduced module "
                "by module"
            )
        for axis in settings[name] if isinstance(settings[name], dict) else ():
            if axis not in ("dp", "tp") or degrees[axis] == 1:
                raise ValueError(
                    f"{name} names the axis '{axis}', over which "
                    f"{_C.describe_degrees(dict(degrees))} reduces nothing"
                )
    _C.check_fusion(settings, "tp" if degrees["dp"] == 1 < degrees["tp"] else "dp", gradient_bytes)
