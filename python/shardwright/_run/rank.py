"""What one rank of `shardwright run` does around the script."""

import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from shardwright._hf.unread_models import FROM_PRETRAINED, LOADER, load_unread, without_device_map
from shardwright._job.job import current_job
from shardwright._job.next_plan import FirstSteps
from shardwright._run.ending import exit_status, leave, report_failure
from shardwright._run.patches import after_import, wrap
from shardwright._run.peers import Peers
from shardwright._run.randomness import seed_alike
from shardwright._run.script import Script, caller_behind, is_users
from shardwright._run.silence import silence_rank
from shardwright._run.single_writer import SingleWriter
from shardwright._run.writes import write_once

# The first of them that the script imports may import the others.
_TRAINERS_LIBRARIES = ("transformers", "accelerate", "trl", "peft")


class _Hosting:
    """Has the script's trainers train under Shardwright, and its models wait for them unread."""

    def __init__(
        self, options: Mapping[str, Any], first_steps: FirstSteps | None, undoing: ExitStack
    ) -> None:
        self._options, self._first_steps, self._undoing = options, first_steps, undoing
        self.has_trainer = False

    def install(self) -> None:
        from shardwright._hosting.install import host_all_trainers

        self._undoing.enter_context(host_all_trainers(**self._options))
        wrap("transformers.trainer:Trainer.__init__", self._build_trainer, self._undoing)
        if self._first_steps:
            wrap("transformers.trainer:Trainer.train", self._train, self._undoing)
            wrap(
                "transformers.trainer_callback:CallbackHandler.on_step_end",
                self._end_step,
                self._undoing,
            )
        wrap(FROM_PRETRAINED, self._load_model, self._undoing)
        wrap(LOADER, load_unread, self._undoing)

    def _build_trainer(self, usual: Any, /, *arguments: Any, **keywords: Any) -> None:
        self.has_trainer = True
        usual(*arguments, **keywords)

    def _train(self, usual: Any, trainer: Any, /, *arguments: Any, **keywords: Any) -> Any:
        from shardwright._parallel.state import find_state

        assert self._first_steps is not None
        with self._first_steps.watching(lambda: find_state(trainer.model) is not None):
            return usual(trainer, *arguments, **keywords)

    def _end_step(self, usual: Any, /, *arguments: Any, **keywords: Any) -> Any:
        assert self._first_steps is not None
        self._first_steps.note_step()
        return usual(*arguments, **keywords)

    def _load_model(self, usual: Any, /, *arguments: Any, **keywords: Any) -> Any:
        # Above this frame is that of `wrap`.
        is_users_call = is_users(caller_behind(sys._getframe(2), ("transformers", "peft")))
        # A model that the script loads after its trainer is for something else.
        if not (is_users_call and self.has_trainer):
            keywords = without_device_map(keywords, may_drop=not is_users_call)
        return usual(*arguments, **keywords)


def _join_peers(device_type: str) -> Peers:
    job = current_job(device_type)
    return Peers(job.store_for("script"), job.rank, job.rank_count)


def run_script(
    script: Script,
    device_type: str,
    options: Mapping[str, Any],
    has_next_plan: bool,
    warn: Callable[[str], None],
) -> int:
    """Runs the script as this rank, and returns the exit status.

    `options` are those of `host_all_trainers`.
    """
    peers, terminal, status = _join_peers(device_type), sys.stderr, 0
    first_steps = FirstSteps(device_type) if has_next_plan else None
    with ExitStack() as undoing:
        if peers.rank > 0:
            silence_rank(undoing)
        hosting, writer = _Hosting(options, first_steps, undoing), SingleWriter(script, peers)
        after_import(_TRAINERS_LIBRARIES, hosting.install, undoing)
        if peers.count > 1:
            seed_alike(script, peers, undoing)
            write_once(writer, undoing)
        try:
            script.run()
        except BaseException as error:
            # Files that close from here on have no other rank to wait for.
            writer.stop()
            if exit_status(error):
                status = report_failure(error, peers, terminal)
    is_helping = not {"-h", "--help"}.isdisjoint(script.arguments)
    if peers.rank == 0 and not (hosting.has_trainer or status or is_helping):
        warn(
            f"{script.name} has built no transformers.Trainer, so each rank has done all of its "
            "work. A training loop of your own needs sw.parallelize and torchrun."
        )
    leave(peers, status != 0)
    return status
