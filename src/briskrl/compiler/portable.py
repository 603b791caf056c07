"""A program for other processes, which have no torch: its machine code, with offsets in place of addresses."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from briskrl.compiler import draws, rows
from briskrl.compiler.calling import Copies
from briskrl.compiler.llvm import Code, host, needs
from briskrl.compiler.plan import Stage
from briskrl.compiler.program import Program, write_table
from briskrl.compiler.recording import Operation, aten, memory_of
from briskrl.envs import native

_MOST_BYTES = 2**23  # of all the tensors that it reads


class Recorded(NamedTuple):
    """What a `Program` was made from, and the function's nested `result`."""

    operations: Sequence[Operation]
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    fixed: Sequence[Tensor]
    result: Any


@dataclass
class Slot:
    """An array in a program's private memory. An input that no kernel reads has no `place`."""

    place: int | None
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Portable(Program):
    """Raises `NoLowering` unless the function is all native code but for its draws, and treats rows separately.

    Attributes:
        code: The program. It reads the tensors that outlive a call from shared memory, and writes only to its own.
        weights: For each of those tensors, its place in shared memory and a view of the values to put there.
        inputs, draws, outputs: A `Slot` for each.
        result: The function's nested result, with an index into `outputs` for each tensor.
    """

    def __init__(self, recorded: Recorded) -> None:
        ordered = draws.draws_first(recorded.operations)
        self._draws = list(itertools.takewhile(draws.needs_no_tensor, ordered))
        operations, drawn = ordered[len(self._draws) :], [x.result for x in self._draws]
        outputs, indices = list(recorded.outputs), {id(x): i for i, x in enumerate(recorded.outputs)}
        result = Copies(
            recorded.result, lambda x: indices[id(x)] if isinstance(x, Tensor) else needs(x is None)
        )
        needs(result.classes <= {dict, tuple} and all(x.is_torch for x in operations))
        self._fixed = set(map(memory_of, recorded.fixed))
        sizes = {memory_of(x): x.untyped_storage().nbytes() for each in operations for x in each.reads}
        needs(sum(sizes.values()) < _MOST_BYTES and rows.are_separate(operations, recorded.inputs, outputs))
        self._transposed: dict[int, tuple[Tensor, Tensor]] = {}
        operations = list(map(self._with_dense_weights, operations))
        for i, x in enumerate(outputs):
            if not x.is_contiguous() or memory_of(x) in self._fixed:
                outputs[i] = x.new_empty(x.shape)
                operations.append(Operation(aten.clone.default, (x,), {}, outputs[i]))
        self._given = [*recorded.inputs, *drawn]
        needs(all(x.is_contiguous() for x in self._given))
        self._starts: dict[int, tuple[int, int]] = {}
        self._sizes = {native.PRIVATE: 0, native.SHARED: 0}
        self.weights: list[tuple[int, np.ndarray]] = []
        dense = [x for x, _ in self._transposed.values()]
        super().__init__(operations, [], outputs, [*recorded.fixed, *dense, *self._given])
        self.result = result.data
        self.outputs = [self._slot(x, True) for x in self.results]
        self.inputs, self.draws = ([self._slot(x, False) for x in each] for each in (recorded.inputs, drawn))
        self.shared_bytes = self._sizes[native.SHARED]
        self.code = self._code(self._sizes[native.PRIVATE])

    def drawer(self, tables: Sequence[np.ndarray]) -> Callable[[np.random.Generator], None]:
        """A function that fills `tables`, a row of each of the `draws` for every call, as those calls would draw."""
        return draws.drawer(self._draws, tables)

    def _with_dense_weights(self, operation: Operation) -> Operation:
        """A linear layer's weights are transposed as they are shared, so that no call has to. No sum changes."""
        if operation.operator not in (aten.addmm.default, aten.mm.default):
            return operation
        *others, weight = operation.args
        if memory_of(weight) not in self._fixed or weight.is_contiguous():
            return operation
        dense = weight.new_empty(weight.shape)
        self._transposed[memory_of(dense)] = dense, weight
        return replace(operation, args=(*others, dense))

    def _link(self, stages: list[Stage]) -> None:
        needs(all(len(stage.shares) == 1 for stage in stages))
        written = [*self._given, *(x for stage in stages for x in map(self._locate, stage.writes))]
        self._private = set(map(memory_of, (*written, *self.results)))
        calls = [call for stage in stages for call in stage.shares[0]]
        recipes = list(dict.fromkeys([(_write_call,), (write_table,), *(call.recipe for call in calls)]))
        addresses = host().compile(recipes)
        kernels = native.Kernels([addresses[x] for x in recipes], [host().sources[x] for x in recipes])
        words: list[tuple[int, int]] = []
        table = [(native.NOTHING, len(calls))]
        for call in calls:
            table += [(native.KERNELS + recipes.index(call.recipe), 0), (native.WORDS, 8 * len(words))]
            for word in call.words:
                tensor, offset = word if type(word) is tuple else (word, 0)
                base, start = (
                    (native.NOTHING, word) if type(word) is int else self._find(self._locate(tensor))
                )
                words.append((base, start + offset))
        bases, offsets = np.array([*words, *table], np.int64).T.copy()
        self._code = partial(native.NativeCode, kernels, offsets, bases, 8 * len(words))

    def _find(self, x: Tensor) -> tuple[int, int]:
        """The memory in which a tensor lies, and its offset there."""
        if (block := memory_of(x)) not in self._starts:
            base = native.PRIVATE if block in self._private else native.SHARED
            self._starts[block], storage = (base, self._sizes[base]), x.untyped_storage()
            if base == native.SHARED:
                whole = x.new_empty(0, dtype=torch.uint8).set_(storage)
                _, source = self._transposed.get(block, (None, whole))
                self.weights.append((self._sizes[base], np.from_dlpack(source)))
            self._sizes[base] += storage.nbytes() + -storage.nbytes() % 64
        base, start = self._starts[block]
        return base, start + int(x.storage_offset()) * x.itemsize

    def _slot(self, x: Tensor, is_output: bool) -> Slot:
        needs(x.dtype != torch.bfloat16)
        place = self._find(x)[1] if is_output or memory_of(x) in self._starts else None
        return Slot(place, tuple(x.shape), x.new_empty(0).numpy().dtype)


def portable(recorded: Recorded) -> Portable | None:
    try:
        return Portable(recorded)
    except Exception:  # Whatever the reason, the function still runs in this process.
        return None


def _write_call(code: Code) -> None:
    """Copies row `t` of each input in, runs a table of kernels, and copies each output out to its row `t`.

    Python calls it with `t`, as a method of a `bytes` object that holds its words. It returns the kernels' status.
    """
    code.parameters += ", i64 %argument"
    words = code.offset(code.emit("ptrtoint ptr %words to i64"), bytes.__basicsize__ - 1)
    from_python, to_python, run_table, table = code.read_words(words, 4)
    t = code.call_address(from_python, "%argument")

    def copy_all(start: str) -> str:
        (count,), entries = code.read_words(start, 1), code.offset(start, 8)
        with code.loop(count) as i:
            to, to_step, of, of_step, size = code.read_words(code.offset(entries, i, 40), 5)
            ends = [("ptr", code.pointer(code.offset(x, t, y))) for x, y in ((to, to_step), (of, of_step))]
            code.call("llvm.memcpy.p0.p0.i64", "void", *ends, ("i64", size), ("i1", "false"))
        return code.offset(entries, count, 40)

    outputs = copy_all(code.offset(words, 32))
    status = code.call_address(run_table, table)
    copy_all(outputs)
    code.fail_if("icmp eq i64 0, 0", code.call_address(to_python, status))
