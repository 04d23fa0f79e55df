"""What TRL's trainers need beyond `Trainer`."""

import functools
import hashlib
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from torch import nn

from shardwright._compat.modules import override
from shardwright._hosting.fused_calls import leave_mean_out
from shardwright._hosting.fused_head import score_on_shards
from shardwright._hosting.ranks import wait_for_all_ranks
from shardwright._tensor.tensor import whole

if TYPE_CHECKING:
    from shardwright._hosting.trainer import HostedTrainer as _Base
else:
    _Base = object


def _create_model(usual: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Seeing one process with a GPU, TRL would load a named model with device_map="auto"."""
    return usual(*arguments, **{"device_map": None, **keywords})


def _hash_module(usual: Any, /, model: nn.Module) -> str:
    """Hashes a copy of one weight at a time, so that the model's own stay in their files."""
    hashes = (
        usual(nn.ParameterList([nn.Parameter(whole(tensor.clone()), False)]))
        for _, tensor in sorted(model.state_dict().items())
    )
    return hashlib.sha256("".join(hashes).encode()).hexdigest()


# By name, what takes the place of TRL's functions while a trainer is built.
_IN_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "create_model_from_path": _create_model,
    "hash_module": _hash_module,
}


class HostedTrlTrainer(_Base):
    """Comes before any of TRL's trainers."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        with ExitStack() as undoing:
            files = {kind.__module__ for kind in type(self).__mro__}
            for names in (vars(sys.modules[file]) for file in files if file.startswith("trl.")):
                for name in _IN_CONSTRUCTORS.keys() & names.keys():
                    wrapped = functools.partial(_IN_CONSTRUCTORS[name], names[name])
                    override(names, name, wrapped, undoing)
            super().__init__(*arguments, **keywords)

    def plan_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """TRL's own head holds no logits, which is all that `loss_chunk` asks for."""
        return super().plan_options(options | {"loss_chunk": None})

    def before_split(self, model: nn.Module) -> None:
        score_on_shards(model)
        leave_mean_out(model)


class HostedPreferenceTrainer(HostedTrlTrainer):
    """Comes before the trainers that can score their data with the reference in advance."""

    def _prepare_dataset(self, dataset: Any, processor: Any, args: Any, *others: Any) -> Any:
        # KTO pairs its samples within batches of this size.
        return super()._prepare_dataset(dataset, processor, self.job_arguments(args), *others)

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        """Each rank keeps the scores in its own cache, since one in memory is not shared."""
        with self.at_work(batch_size), self.accelerator.all_as_main():
            dataset = super()._precompute_ref_logps(dataset, name, batch_size)
        wait_for_all_ranks("the reference's scores")
        return dataset
