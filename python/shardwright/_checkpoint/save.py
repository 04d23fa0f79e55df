"""sw.save"""

import os
import secrets
import shutil
import warnings
from collections.abc import Mapping
from concurrent import futures
from pathlib import Path
from typing import Any

import torch

from shardwright import _C
from shardwright._checkpoint import folders, manifest, objects
from shardwright._checkpoint.listing import Division, Listing, divide
from shardwright._checkpoint.team import CheckpointError, Team
from shardwright._hf.safetensors import header_for

# Its thread is joined before the interpreter ends.
_background = futures.ThreadPoolExecutor(1, "shardwright-save")
_running: list[futures.Future[None]] = []


def wait_for_background_save() -> None:
    futures.wait(_running)
    _running.clear()


class _Save:
    def __init__(self, folder: Path, keep: int | None) -> None:
        # The program may change its folder during a background save.
        self._folder, self._keep, self._given = folder.absolute(), keep, str(folder)
        self._team = Team(f"save {folder}")
        # On the first rank only.
        self._division: Division | None = None
        self._random_states: list[Any] = []
        self._pieces: list[tuple[str, manifest.Region, torch.Tensor]] = []

    def prepare(self, state: Mapping[str, Any], copies: bool) -> None:
        """All that needs the state, or the groups that training uses."""
        team = self._team
        joins_ragged = _C.Settings()["optimizer_weight_shard_aggregated_save"]
        listings: list[Listing] = []

        def list_state() -> str:
            if self._keep is not None:
                folders.split_number(self._folder)
                if type(self._keep) is not int or self._keep < 1:
                    raise ValueError(
                        f"keep is a positive number of checkpoints, not {self._keep!r}"
                    )
            listings.append(Listing(state, joins_ragged))
            return self._given

        team.agree(list_state, expect_one_folder)
        (listing,) = listings
        states = {name: one.get_state() for name, one in objects.generators().items()}
        own_random = listing.encode(states, f"random_states/{team.rank}")
        described = listing.describe(team.size)
        self._staging, self._mark, jobs = team.agree(lambda: [described, own_random], self._decide)
        wanted: dict[str, list[int]] = {}
        for name, index in jobs:
            wanted.setdefault(name, []).append(index)
        for name, (_, _, regions) in described["tensors"].items():
            data = listing.data_of(name)
            for index in wanted.get(name, ()):
                own = data[index].to("cpu", copy=True) if copies or joins_ragged else data[index]
                self._pieces.append((name, regions[index][0], own))

    def _decide(self, results: list[Any]) -> list[Any]:
        self._division = divide([described for described, _ in results])
        self._random_states = [own for _, own in results]
        if os.path.lexists(own := self._folder / manifest.NAME) and not manifest.is_checkpoint(
            self._folder
        ):
            raise ValueError(f"{own} is not a checkpoint's, and would be overwritten")
        staging, mark = folders.make_staging(self._folder), secrets.token_hex(8)
        return [(str(staging), mark, jobs) for jobs in self._division.jobs]

    def finish(self) -> None:
        try:
            self._team.agree(self._write, self._commit)
        except CheckpointError:
            if self._team.rank == 0:
                shutil.rmtree(self._staging, ignore_errors=True)
            raise
        finally:
            self._pieces.clear()

    def _write(self) -> Any:
        if not self._pieces:
            return None
        # The widest elements first, so that each piece is aligned.
        pieces = sorted(self._pieces, key=lambda piece: -piece[2].element_size())
        tensors = {_key_of(name, region): data for name, region, data in pieces}
        header, offsets = header_for(tensors)
        name = f"shard-{self._mark}-{self._team.rank:05}.safetensors"
        path = os.path.join(self._staging, name)
        file = _C.write_checked_file(path, header, list(tensors.values()), manifest.BLOCK_BYTES)
        digits = "".join(f"{one:08x}" for one in file.checksums)
        places = [
            (name, offset, region)
            for (name, region, _), offset in zip(pieces, offsets, strict=True)
        ]
        return name, {"bytes": file.bytes, "header_bytes": len(header), "checksums": digits}, places

    def _commit(self, results: list[Any]) -> list[None]:
        division = self._division
        assert division is not None
        written = list(filter(None, results))
        tensors = {name: {**fields, "pieces": []} for name, fields in division.tensors.items()}
        for index, (_, _, places) in enumerate(written):
            for name, offset, region in places:
                tensors[name]["pieces"].append([index, offset, region])
        text = manifest.to_text(
            {
                "block_bytes": manifest.BLOCK_BYTES,
                "files": {name: fields for name, fields, _ in written},
                "tensors": tensors,
                "state": division.state,
                "about": division.about,
                "random_states": self._random_states,
            }
        )
        sizes = {name: fields["bytes"] for name, fields, _ in written}
        folders.commit(self._folder, Path(self._staging), sizes, text)
        if self._keep is not None:
            folders.keep_last(self._folder, self._keep)
        return [None] * len(results)


def expect_one_folder(names: list[str]) -> list[None]:
    if len(set(names)) > 1:
        raise ValueError(f"all ranks must name the same folder, not {sorted(set(names))[:2]}")
    return [None] * len(names)


def _key_of(name: str, region: manifest.Region) -> str:
    return f"{name}[{','.join('+'.join(f'{begin}:{end}' for begin, end in dim) for dim in region)}]"


def _warn_of_failure(future: futures.Future[None]) -> None:
    if error := future.exception():
        warnings.warn(f"a background save has failed: {error}", stacklevel=1)


def save(
    state: Mapping[str, Any],
    path: str | os.PathLike[str],
    *,
    background: bool = False,
    keep: int | None = None,
) -> futures.Future[None] | None:
    """Writes a checkpoint that any layout and rank count can load. Every rank must call it.

    `state` holds models, optimizers, other objects with a `state_dict`, tensors and plain values.
    PyTorch's random state is stored too. The checkpoint appears whole or not at all. With
    `background`, it is written from a copy in host memory while training goes on, and the returned
    future says when it is safe. With `keep`, only that many of a numbered series such as step-10
    and step-20 stay.
    """
    wait_for_background_save()
    saving = _Save(Path(path), keep)
    saving.prepare(state, background)
    if not background:
        saving.finish()
        return None
    future = _background.submit(saving.finish)
    future.add_done_callback(_warn_of_failure)
    _running.append(future)
    return future
