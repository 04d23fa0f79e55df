"""Which class of ours goes before each of TRL's trainers."""

from shardwright._hosting.grpo import HostedSamplingTrainer
from shardwright._hosting.trl_trainers import HostedPreferenceTrainer, HostedTrlTrainer

_BY_NAME: dict[str, type] = {
    "DPOTrainer": HostedPreferenceTrainer,
    "KTOTrainer": HostedPreferenceTrainer,
    "GRPOTrainer": HostedSamplingTrainer,
    "RLOOTrainer": HostedSamplingTrainer,
}
_REFUSED = {
    "AsyncGRPOTrainer": "it sends whole weights to vLLM. Use GRPOTrainer instead",
    "DistillationTrainer": (
        "it runs the models' parts outside their forward. Subclass Trainer instead, and call the "
        "teacher in compute_loss"
    ),
}


def additions_for(kind: type) -> tuple[type, ...]:
    """Returns the class that goes before a trainer's, if that is or derives from one of TRL's."""
    names = [base.__name__ for base in kind.__mro__ if base.__module__.startswith("trl.")]
    if refused := _REFUSED.keys() & names:
        raise ValueError(f"{min(refused)} cannot train a split model: {_REFUSED[min(refused)]}.")
    known = (_BY_NAME[name] for name in names if name in _BY_NAME)
    return (next(known, HostedTrlTrainer),) if names else ()
