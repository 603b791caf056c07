"""What a recording is lowered to: stages that call kernels or torch, on tensors that stand for places in memory."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from briskrl.compiler.llvm import NoLowering, Processor, Recipe, needs
from briskrl.compiler.recording import Operation, memory_of


class Call(NamedTuple):
    recipe: Recipe
    words: list[Any]  # Each is an integer, a tensor for its address, or a tensor and an offset in bytes.


class Stage(NamedTuple):
    shares: list[list[Call]]  # The calls for each thread. With none, torch runs `operation`.
    writes: Sequence[Tensor]
    reads: Sequence[Tensor]
    always: bool  # It runs even if nothing reads what it writes.
    operation: Operation


class Plan:
    def __init__(self, processor: Processor, threads: int) -> None:
        self.processor, self.threads = processor, threads
        self.stages: list[Stage] = []
        self.constants: dict[tuple[str, torch.dtype], Tensor] = {}
        self.checked: list[Operation] = []  # A kernel that fails returns its place here, counted from 1.
        self.renamed: dict[int, int] = {}  # Blocks of memory that are to be the same as others.

    def lower(self, operation: Operation, lowering: Callable[["Plan", Operation], None]) -> None:
        """Adds the stages that `lowering` makes of `operation`, or else one that calls torch."""
        if not self.try_to(operation, lowering):
            self.stages.append(Stage([], operation.writes, operation.reads, True, operation))

    def try_to(self, operation: Operation, lowering: Callable[["Plan", Operation], None]) -> bool:
        count, renamed = len(self.stages), len(self.renamed)
        self._operation = operation
        try:
            lowering(self, operation)
        except (NoLowering, RuntimeError):
            # The latter is torch's, if the operands fit no view that is needed.
            del self.stages[count:]
            while len(self.renamed) > renamed:
                self.renamed.popitem()
            return False
        return True

    def add(
        self,
        shares: list[list[Call]],
        writes: Sequence[Tensor],
        reads: Sequence[Tensor],
        always: bool = False,
    ) -> None:
        for call in itertools.chain(*shares):
            self.processor.write(call.recipe)
        self.stages.append(Stage(shares, writes, reads, always, self._operation))

    def failure(self) -> int:
        """The status with which a kernel says that torch would raise an error for the present operation."""
        self.checked.append(self._operation)
        return len(self.checked)

    def constant(self, number: Any, dtype: torch.dtype) -> Tensor:
        key = repr(number), dtype
        if key not in self.constants:
            needs(isinstance(number, float) or (isinstance(number, int) and abs(number) < 2**63))
            exact = torch.float64 if isinstance(number, float) else torch.int64
            self.constants[key] = torch.tensor(number, dtype=exact).to(dtype)
        return self.constants[key]

    def keep(self, tensor: Tensor) -> Tensor:
        """Makes `tensor` one more of the constants."""
        return self.constants.setdefault((str(id(tensor)), tensor.dtype), tensor)

    def temporary(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype)

    def try_rename(self, new: Tensor, old: Tensor) -> bool:
        """Lets `new` lie where `old` does, which spares a copy, if it is fresh and is laid out as `old` is."""
        layouts = [(x.shape, x.stride(), x.dtype, x.storage_offset()) for x in (new, old)]
        if fits := not self._operation.changed and layouts[0] == layouts[1]:
            self.renamed[memory_of(new)] = self.block(old)
        return fits

    def block(self, tensor: Tensor) -> int:
        return self.renamed.get(memory := memory_of(tensor), memory)

    def split(self, size: int, multiple: int = 1) -> list[tuple[int, int]]:
        """`range(size)` in a part for each thread, cut only at a `multiple`."""
        cuts = [size * i // self.threads // multiple * multiple for i in range(self.threads)]
        return [(start, stop) for start, stop in itertools.pairwise([*cuts, size]) if start < stop]
