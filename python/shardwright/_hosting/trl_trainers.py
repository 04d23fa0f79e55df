"""What TRL's trainers need beyond `Trainer`."""

import functools
import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from torch import nn

from shardwright._compat.modules import override
from shardwright._hosting.fused_calls import leave_mean_out
from shardwright._hosting.fused_head import score_on_shards
from shardwright._hosting.ranks import wait_for_all_ranks

if TYPE_CHECKING:
    from shardwright._hosting.trainer import HostedTrainer as _Base
else:
    _Base = object


class HostedTrlTrainer(_Base):
    """Comes before any of TRL's trainers."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        with ExitStack() as undoing:
            # Seeing one process with a GPU, TRL would load a named model with device_map="auto".
            for kind in type(self).__mro__:
                names = vars(sys.modules.get(kind.__module__, object))
                if kind.__module__.startswith("trl.") and "create_model_from_path" in names:
                    create = functools.partial(names["create_model_from_path"], device_map=None)
                    override(names, "create_model_from_path", create, undoing)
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
