"""Which class of ours goes before each of TRL's trainers."""

from shardwright._hosting.grpo import HostedSamplingTrainer
from shardwright._hosting.trl_trainers import HostedPreferenceTrainer, HostedTrlTrainer

_BY_NAME: dict[str, type] = {
    "DPOTrainer": HostedPreferenceTrainer,
    "KTOTrainer": HostedPreferenceTrainer,
    "GRPOTrainer": HostedSamplingTrainer,
    "RLOOTrainer": HostedSamplingTrainer,
}


def additions_for(kind: type) -> tuple[type, ...]:
    """Returns the class that goes before a trainer's, if that is or derives from one of TRL's."""
    names = [base.__name__ for base in kind.__mro__ if base.__module__.startswith("trl.")]
    if "AsyncGRPOTrainer" in names:
        raise ValueError(
            "AsyncGRPOTrainer sends its weights to vLLM, which cannot read split ones. Use "
            "GRPOTrainer, under which the split model generates by itself."
        )
    known = (_BY_NAME[name] for name in names if name in _BY_NAME)
    return (next(known, HostedTrlTrainer),) if names else ()
