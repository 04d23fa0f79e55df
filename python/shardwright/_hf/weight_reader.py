"""Reading a model's tensor from the stored ones, each rank only the slices that it holds."""

from collections.abc import Mapping

import torch

from shardwright import _C
from shardwright._hf.boxes import Box, whole_box
from shardwright._hf.conversions import Conversion
from shardwright._hf.safetensors import Stored
from shardwright._hf.weight_folder import StoredTensor


class WeightReader:
    def __init__(self, stored: Mapping[str, StoredTensor]) -> None:
        self._stored = stored

    def _read_boxes(self, target: torch.Tensor, boxes: list[Box]) -> None:
        places = []
        for box in boxes:
            entry = self._stored[box.source]
            assert isinstance(entry, Stored)
            offset = entry.offset + box.offset * entry.dtype.itemsize
            places.append((entry.path, offset, entry.dtype, box.start, box.size, box.strides))
        _C.read_own_slices(target, places)

    def read_whole(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        entry = self._stored[name]
        tensor = torch.empty(entry.shape, dtype=dtype, device="cpu")
        if isinstance(entry, torch.Tensor):
            tensor.copy_(entry.detach())
        elif tensor.numel() > 0:
            self._read_boxes(tensor, [whole_box(name, entry.shape)])
        return tensor

    def read(
        self, target: torch.Tensor, name: str, conversion: Conversion, boxes: list[Box] | None
    ) -> None:
        """Fills `target` with the conversion's result `name`, which lies in `boxes`."""
        region = [[(0, extent)] for extent in target.shape]
        sources = conversion.sources
        if boxes is not None and all(isinstance(self._stored[key], Stored) for key in sources):
            self._read_boxes(target, boxes)
        elif _C.needs_region(target, region):
            # What is computed or pickled is made whole, on each rank that holds some of it.
            tensors = {key: self.read_whole(key, conversion.dtype) for key in sources}
            _C.fill_from_region(target, region, conversion.run(tensors)[name].to(target.dtype))
