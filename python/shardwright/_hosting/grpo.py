"""What TRL's GRPO and RLOO trainers need, which sample their own batches.

Every rank runs the trainer's own code on all prompts. Only the model's calls are split.
"""

import functools
import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import cycle, islice
from typing import Any, NoReturn

import torch
from torch import nn

from shardwright._compat.modules import override
from shardwright._hosting.first_rank import FirstRank, Function
from shardwright._hosting.generation_sizes import generation_bytes, settle_generation_batch
from shardwright._hosting.trl_trainers import HostedTrlTrainer
from shardwright._model.batch import Batch

_OWN_SCHEDULE = "each rank would schedule the requests by itself"
_CONFLICTS = {
    "use_vllm": "vLLM cannot read split weights. The split model generates by itself",
    "use_transformers_paged": _OWN_SCHEDULE,
    "use_transformers_continuous_batching": _OWN_SCHEDULE,
    "use_liger_kernel": "Liger's kernels and losses take whole weights",
}
# So many of a dataset's prompts are read to find a long one.
_MOST_PROMPTS_READ = 4096


class _ModelCalledError(Exception):
    """Carries the keywords with which the trainer would call its model."""


def _stop_at_call(**keywords: Any) -> NoReturn:
    raise _ModelCalledError(keywords)


def _is_async(function: Function) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def _as_message(result: Any) -> Any:
    """Returns a tool's result as TRL shows it to the model."""
    return result if isinstance(result, list) else str(result)


def _longest_prompts(dataset: Any) -> list[Any]:
    """Returns the prompt with the most characters among some spread over a dataset, if any."""
    import datasets

    if not isinstance(dataset, datasets.Dataset) or "prompt" not in dataset.column_names:
        return []
    stride = len(dataset) // _MOST_PROMPTS_READ + 1
    prompts = dataset.select_columns("prompt").with_format(None)[::stride]["prompt"]
    return sorted(prompts, key=lambda prompt: len(str(prompt)))[-1:]


class HostedSamplingTrainer(HostedTrlTrainer):
    """Comes before `GRPOTrainer` and `RLOOTrainer`."""

    _generation_bytes = 0

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        held = self.model, self.ref_model, *self.reward_funcs
        models = [model for model in held if isinstance(model, nn.Module)]
        self._first_rank = FirstRank(models, self.args.device)

    def job_arguments(self, args: Any) -> Any:
        args = super().job_arguments(args)
        for name, reason in _CONFLICTS.items():
            if getattr(args, name, False):
                raise ValueError(
                    f"remove {name}=True from the {type(args).__name__}, because {reason}."
                )
        settle_generation_batch(args)
        return args

    # The plan

    def plan_options(self, options: dict[str, Any]) -> dict[str, Any]:
        return super().plan_options(options | {"generation_bytes": self._generation_bytes})

    def _example(self, prompts: Sequence[list[int]], images: Any, lengths: Sequence[int]) -> Batch:
        """Returns the call that would score a batch of these prompts, with made-up completions."""
        rows, (prompt_length, completion_length) = self.args.per_device_train_batch_size, lengths
        ids = torch.full((rows, sum(lengths)), self._tokenizer.eos_token_id)
        mask = torch.ones_like(ids)
        for row, prompt in enumerate(islice(cycle(prompts), rows)):
            start = prompt_length - len(prompt)
            ids[row, start:prompt_length], mask[row, :start] = torch.tensor(prompt), 0
        try:
            self._get_per_token_logps_and_entropies(
                _stop_at_call,
                ids.to(self.args.device),
                mask.to(self.args.device),
                completion_length,
                compute_entropy=True,
                compute_aux_loss=self.aux_loss_enabled,
                images=images and list(islice(cycle(images), rows)),
            )
        except _ModelCalledError as called:
            example: Batch = called.args[0]
            return example
        raise RuntimeError("_get_per_token_logps_and_entropies must call the model that it gets")

    def _split_for(self, prompts: list[Any]) -> None:
        """Plans for the longest rows to come, and not for the first call, which generates."""
        prompt_ids, images = self._tokenize_prompts(prompts)
        measured = list(prompt_ids)
        if images is None and getattr(self, "environment_factories", None) is None:
            for prompt in _longest_prompts(self.train_dataset):
                measured += self._tokenize_prompts([prompt])[0]
        prompt_length = max(map(len, measured))
        limit = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        room = limit - prompt_length if limit else prompt_length
        wanted = self.max_completion_length or room
        lengths = prompt_length, max(min(wanted, room) if limit else wanted, 1)
        evaluated = self.args.eval_batch_size if self.eval_dataset is not None else 0
        rows = max(self.args.generation_batch_size, evaluated)
        self._generation_bytes = generation_bytes(self.model, rows, *lengths)
        self._models.split(self.model, self._example(prompt_ids, images, lengths))

    # The script's own functions

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        with ExitStack() as undoing:
            if getattr(self, "rollout_func", None):
                rollout = self._first_rank.wrap(self.rollout_func)
                override(self.__dict__, "rollout_func", rollout, undoing)
            if factories := getattr(self, "environment_factories", None):
                self._share_resets(factories, undoing)
            return super()._generate_and_score_completions(inputs)

    def _share_resets(self, factories: dict[Any, Function], undoing: ExitStack) -> None:
        """Only the first rank's environments are used. Their other methods are tools or rewards."""

        def shared(environment: Any) -> Any:
            override(vars(environment), "reset", self._first_rank.wrap(environment.reset), undoing)
            return environment

        for pool in self._environment_pool.values():
            for environment in pool:
                shared(environment)
        makers = {name: lambda make=make: shared(make()) for name, make in factories.items()}
        override(self.__dict__, "environment_factories", makers, undoing)

    def _generate(self, prompts: list[Any]) -> Any:
        if not self._models.is_split:
            self._split_for(prompts)
        return super()._generate(prompts)

    def _tool_call_loop(self, *arguments: Any, **keywords: Any) -> Any:
        # The trainer makes these tables anew for each batch.
        for tables, wrap in (
            (self._sync_tool_dicts, self._first_rank.wrap),
            (self._async_tool_dicts, self._first_rank.wrap_async),
        ):
            tables[:] = [
                {name: wrap(tool, _as_message) for name, tool in table.items()} for table in tables
            ]
        return super()._tool_call_loop(*arguments, **keywords)

    def _for_all_ranks(self, reward: Any) -> Any:
        if isinstance(reward, nn.Module):
            return reward
        wrap = self._first_rank.wrap_async if _is_async(reward) else self._first_rank.wrap
        return wrap(reward, list)

    def _calculate_rewards(self, *arguments: Any, **keywords: Any) -> torch.Tensor:
        with ExitStack() as undoing:
            functions = list(map(self._for_all_ranks, self.reward_funcs))
            override(self.__dict__, "reward_funcs", functions, undoing)
            own: torch.Tensor = super()._calculate_rewards(*arguments, **keywords)
        # A callback may act on what the functions have logged.
        rewards, self._pending_metrics, self._pending_extra_logs = self._first_rank.run(
            lambda: (own, self._pending_metrics, self._pending_extra_logs)
        )
        return own.copy_(rewards)
