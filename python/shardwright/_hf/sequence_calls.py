"""One call of a scan or a convolution over tokens, and how it restarts at packed documents."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

# The keyword that numbers each token's document, in kernel libraries and in `transformers`.
DOCUMENTS = "seq_idx"


@dataclass(frozen=True)
class Interface:
    """The tensors of a function, with a letter for each of their leading dimensions.

    `b` counts rows, `t` tokens, `h` heads or channels, and `g` groups of heads. The function treats
    rows and heads apart. `w` is the width of a causal convolution, and any other letter a feature.
    """

    positional: Mapping[str, str]
    by_keyword: Mapping[str, str]
    result_like: str = "hidden_states"
    state: tuple[str, str] | None = None
    """The flag that asks for the last state as a second result, and that state's letters."""
    always_returns_pair: bool = False
    restarts_by: str | None = None
    """The keyword by which its kernel library takes documents."""


@dataclass(frozen=True)
class SequenceCall:
    name: str
    interface: Interface
    function: Callable[..., Any]
    values: Mapping[str, Any]
    positional_count: int

    @staticmethod
    def of(
        name: str,
        interface: Interface,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
    ) -> "SequenceCall | None":
        """Returns the call, or None if the interface does not describe all that it does."""
        values = {**dict(zip(interface.positional, arguments, strict=False)), **keywords}
        call = SequenceCall(name, interface, function, values, len(arguments))
        return call if len(arguments) <= len(interface.positional) and call._is_covered() else None

    def _is_covered(self) -> bool:
        tensors, extents = self.tensors, self.extents
        # Layers hand on all of the model's keywords, such as positions, which no kernel reads.
        has_other_weights = any(
            torch.is_tensor(value) and value.is_floating_point() and value.dim() > 0
            for name, value in self.values.items()
            if name not in tensors
        )
        has_shapes = all(
            list(tensor.shape[: len(self.letters[name])])
            == [extents.get(letter) for letter in self.letters[name]]
            for name, tensor in tensors.items()
        )
        if has_other_weights or not has_shapes or self.interface.result_like not in tensors:
            return False
        has_state = self.returns_state or any(name.startswith("initial") for name in tensors)
        # What a state means beside documents is for the kernel to say.
        is_packed = DOCUMENTS in tensors or "cu_seqlens" in tensors
        return (
            0 not in extents.values()
            and extents["h"] % self.groups == 0
            and self.leading.dim() == len(self.result_letters[0])
            and not (has_state and is_packed)
        )

    @functools.cached_property
    def letters(self) -> dict[str, str]:
        return {**self.interface.positional, **self.interface.by_keyword, DOCUMENTS: "bt"}

    @functools.cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        values = self.values
        return {name: values[name] for name in self.letters if torch.is_tensor(values.get(name))}

    @functools.cached_property
    def extents(self) -> dict[str, int]:
        return {
            letter: extent
            for name, tensor in self.tensors.items()
            for letter, extent in zip(self.letters[name], tensor.shape, strict=False)
        }

    @property
    def groups(self) -> int:
        return self.extents.get("g", 1)

    @property
    def leading(self) -> torch.Tensor:
        """Returns the operand that has the first result's shape."""
        return self.tensors[self.interface.result_like]

    @property
    def returns_state(self) -> bool:
        return bool(self.interface.state and self.values.get(self.interface.state[0]))

    @property
    def result_letters(self) -> list[str]:
        first, state = self.letters[self.interface.result_like], self.interface.state
        return [first, state[1]] if state and self.returns_state else [first]

    def has_tokens(self, name: str) -> bool:
        return "t" in self.letters[name]

    def replaced(self, changes: Mapping[str, Any]) -> "SequenceCall":
        return replace(self, values={**self.values, **changes})

    def without(self, *names: str) -> "SequenceCall":
        kept = {name: value for name, value in self.values.items() if name not in names}
        return replace(self, values=kept)

    def as_returned(self, results: Sequence[torch.Tensor]) -> Any:
        """Returns the results in the form that the function's caller expects."""
        if len(results) > 1:
            return tuple(results)
        return (results[0], None) if self.interface.always_returns_pair else results[0]

    def run(self) -> list[torch.Tensor]:
        """Returns the results. With documents, the tensors must be plain."""
        if DOCUMENTS not in self.tensors:
            return self._call()
        documents = self.tensors[DOCUMENTS]
        begins = documents.diff(prepend=documents[:, :1] - 1) != 0
        if self.interface.restarts_by:
            # That is how `transformers` says that it has no kernel library for this call.
            with suppress(ValueError):
                return [self._run_in_library(begins)]
        return [self.without(DOCUMENTS, "cu_seqlens")._run_each_document(begins)]

    def _call(self) -> list[torch.Tensor]:
        keywords = dict(self.values)
        names = itertools.islice(self.interface.positional, self.positional_count)
        output = self.function(*[keywords.pop(name) for name in names], **keywords)
        return list(output[: len(self.result_letters)]) if isinstance(output, tuple) else [output]

    def _run_in_library(self, begins: torch.Tensor) -> torch.Tensor:
        if self.interface.restarts_by == DOCUMENTS:
            return self.replaced({DOCUMENTS: begins.cumsum(1, dtype=torch.int32) - 1})._call()[0]
        # Such kernels take one row.
        call = self.without(DOCUMENTS)
        changes = {
            name: tensor.flatten(0, 1)[None]
            for name, tensor in call.tensors.items()
            if call.has_tokens(name)
        }
        ends = torch.cat([begins.flatten(), begins.new_ones(1)]).nonzero()[:, 0]
        row = call.replaced(changes | {"cu_seqlens": ends.int()})._call()[0][0]
        return torch.unflatten(row, 0, begins.shape)

    def _run_each_document(self, begins: torch.Tensor) -> torch.Tensor:
        dims = {
            name: self.letters[name].index("t") for name in self.tensors if self.has_tokens(name)
        }
        rows = {name: self.tensors[name].split(1) for name in dims}
        results = []
        for row, flags in enumerate(begins.cpu()):
            bounds = [*flags.nonzero()[:, 0].tolist(), len(flags)]
            lengths = [end - begin for begin, end in itertools.pairwise(bounds)]
            pieces = [rows[name][row].split(lengths, dim) for name, dim in dims.items()]
            documents = [
                self.replaced(dict(zip(dims, document, strict=True)))._call()[0]
                for document in zip(*pieces, strict=True)
            ]
            results.append(torch.cat(documents, dims[self.interface.result_like]))
        return torch.cat(results)
