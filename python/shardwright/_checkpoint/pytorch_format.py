"""Reading what torch.distributed.checkpoint has written, without running its pickles' code."""

import io
import math
import pickle
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shardwright import _C
from shardwright._checkpoint.contents import Contents
from shardwright._checkpoint.values import Reference, Unreadable
from shardwright._hf.safetensors import TensorSpec
from shardwright._job.file_limits import read_limited

NAME = ".metadata"


class _Piece(NamedTuple):
    """A region of a tensor, as a list of one range for each dim, and the record that holds it."""

    record: int
    region: list[list[tuple[int, int]]]


class _Record:
    """Substitutes for any class or function that the metadata names. It only keeps the fields."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        # TensorProperties stores a tuple that begins with the dtype.
        vars(self).update(state if isinstance(state, dict) else {"dtype": state[0]})


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(found := vars(torch).get(name), torch.dtype):
            return found
        if (module, name) == ("torch", "Size"):
            return tuple
        if module.startswith(("torch.distributed.checkpoint", "torch.serialization", "pathlib")):
            return _Record
        raise ValueError(f"it names {module}.{name}, which is not part of such a checkpoint")


def _nest(flat: Mapping[tuple[Any, ...], Any]) -> dict[Any, Any]:
    """Builds nested dicts from paths. An integer in a path is a position in a list."""
    root: dict[Any, Any] = {}
    for path, value in flat.items():
        parent = root
        for key in path[:-1]:
            parent = parent.setdefault(key, {})
        parent[path[-1]] = value

    def with_lists(value: Any, depth: int) -> Any:
        if type(value) is not dict:
            return value
        inner = {key: with_lists(item, depth + 1) for key, item in value.items()}
        is_list = depth > 0 and inner and set(inner) == set(range(len(inner)))
        return [inner[index] for index in range(len(inner))] if is_list else inner

    nested: dict[Any, Any] = with_lists(root, 0)
    return nested


class PyTorchSource:
    """Reads such a folder. A record is a file's name, an offset and a length."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._records: list[tuple[str, int, int]] = []
        self._pieces: dict[str, list[_Piece]] = {}
        try:
            # It lists every piece, each of which takes more room in the other files.
            room = sum(path.stat().st_size for path in folder.glob("*.distcp"))
            text = read_limited(folder / NAME, "a manifest", room)
            self.contents = self._parse(_Unpickler(io.BytesIO(text)).load())
        except Exception as error:  # A damaged pickle can raise anything.
            raise ValueError(
                f"{folder / NAME} cannot be read: {str(error)[:300] or repr(error)}"
            ) from error

    def _add_record(self, info: Any) -> int:
        name, offset, length = info.relative_path, info.offset, info.length
        if Path(name).name != name or getattr(info, "transform_descriptors", None):
            raise ValueError(f"{name!r} is outside its folder, or compressed")
        path = self._folder / name
        if not path.is_file() or not 0 <= offset <= offset + length <= path.stat().st_size:
            raise ValueError(f"{path} is missing or cut short")
        self._records.append((name, offset, length))
        return len(self._records) - 1

    def _parse(self, metadata: Any) -> Contents:
        infos = {
            (index.fqn, getattr(index, "offset", None)): info
            for index, info in metadata.storage_data.items()
        }
        paths = metadata.planner_data or {}
        tensors: dict[str, TensorSpec] = {}
        flat: dict[tuple[Any, ...], Any] = {}
        for name, entry in metadata.state_dict_metadata.items():
            path = tuple(paths.get(name, (name,)))
            if not hasattr(entry, "chunks"):
                flat[path] = self._load(self._add_record(infos[name, None]))
                continue
            pieces = self._pieces[name] = [
                _Piece(
                    self._add_record(infos[name, chunk.offsets]),
                    [
                        [(begin, begin + size)]
                        for begin, size in zip(chunk.offsets, chunk.sizes, strict=True)
                    ],
                )
                for chunk in entry.chunks
                if 0 not in chunk.sizes
            ]
            tensors[name] = TensorSpec(entry.properties.dtype, tuple(entry.size))
            try:
                _C.check_tiling(tensors[name].shape, [piece.region for piece in pieces])
            except ValueError as error:
                raise ValueError(f"{name} is not whole: {error}") from error
            if tensors[name].nbytes > sum(self._records[piece.record][2] for piece in pieces):
                raise ValueError(f"{name} is larger than its files")
            flat[path] = Reference(name)
        return Contents(self._folder / NAME, _nest(flat), tensors, {}, None)

    def _load(self, record: int) -> Any:
        name, offset, length = self._records[record]
        try:
            with open(self._folder / name, "rb") as file:
                file.seek(offset)
                data = io.BytesIO(file.read(length))
            # torch.load itself does not compare the archive's checksums.
            with zipfile.ZipFile(data) as archive:
                if any(member.CRC for member in archive.infolist()) and archive.testzip():
                    raise ValueError("it does not match its checksum")
            data.seek(0)
            return torch.load(data, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            return Unreadable()
        except Exception as error:
            raise ValueError(
                f"{self._folder / name} is damaged at byte {offset}: {str(error)[:300]}"
            ) from error

    def _load_piece(self, name: str, piece: _Piece) -> torch.Tensor:
        data = self._load(piece.record)
        count = math.prod(end - begin for ((begin, end),) in piece.region)
        expected = self.contents.tensors[name].dtype, count
        if not isinstance(data, torch.Tensor) or (data.dtype, data.numel()) != expected:
            path = self._folder / self._records[piece.record][0]
            raise ValueError(f"{path} does not hold {name} as {NAME} says")
        return data

    def verify(self, targets: Mapping[str, list[torch.Tensor]]) -> tuple[Callable[[], None], int]:
        wanted = [
            (name, piece, target)
            for name, tensors in targets.items()
            for target in tensors
            for piece in self._pieces[name]
            if _C.needs_region(target, piece.region)
        ]

        def read() -> None:
            for name, piece, target in wanted:
                _C.fill_from_region(target, piece.region, self._load_piece(name, piece))

        return read, sum(self._load_piece(name, piece).nbytes for name, piece, _ in wanted)

    def verify_all(self) -> int:
        return sum(
            self._load_piece(name, piece).nbytes
            for name, pieces in self._pieces.items()
            for piece in pieces
        )

    def piece_count(self, name: str) -> int:
        return len(self._pieces[name])

    def random_state(self, rank: int) -> dict[str, torch.Tensor]:
        return {}
