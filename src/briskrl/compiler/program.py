"""Gives a plan its memory and its machine code, and runs it.

Kernels are called from tables, each a count and then that many pairs of a kernel's address and its arguments'.
The only memory that is allocated at a call is what torch's own operators need.
"""

import ctypes
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from briskrl.compiler import threads
from briskrl.compiler.calling import Source, builtin
from briskrl.compiler.draws import FILLS, draws_first
from briskrl.compiler.llvm import Code, host
from briskrl.compiler.lowerings import lower_all
from briskrl.compiler.plan import Call, Plan, Stage
from briskrl.compiler.recording import Operation, aten, map_tensors, memory_of, tensors_in

_ALIGNMENT = 64


class Program:
    """Repeats `operations` on other `inputs`. `results` then hold what `outputs` did, until the next run.

    The memory of `fixed` tensors is used where it is. Every other tensor gets a place in one shared allocation.
    """

    def __init__(
        self,
        operations: Sequence[Operation],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        fixed: Sequence[Tensor],
    ) -> None:
        self._threads = threads.count(max((x.numel() for each in operations for x in each.writes), default=0))
        plan = Plan(host(), self._threads)
        lower_all(plan, draws_first(operations), outputs)
        self._renamed = plan.renamed
        self._inputs = {memory_of(x): i for i, x in enumerate(inputs)}
        self._addresses = (ctypes.c_int64 * len(inputs))()
        self.native_inputs: dict[int, int] = {}  # those that kernels use, each with its place in `_addresses`
        self._input_starts = [x.storage_offset() * x.itemsize for x in inputs]  # in bytes
        # Where each block of memory lies: in which storage, and from which byte.
        self._places = {memory_of(x): (x.untyped_storage(), 0) for x in (*fixed, *plan.constants.values())}
        stages = self._needed(plan.stages, outputs)
        self._allocate(stages, outputs)
        self.results = [self._locate(x) for x in outputs]
        self.native = Counter(
            str(x) for x in {id(s.operation): s.operation for s in stages if s.shares}.values()
        )
        self.in_torch = Counter(str(stage.operation) for stage in stages if not stage.shares)
        self._checked = [self._torch_call(operation) for operation in plan.checked]
        self._link(stages)

    def write_run(self, source: Source, addresses: Sequence[str]) -> None:
        """Writes a run on the variable `inputs`: tensors, whose first elements are at `addresses`, then generators."""
        given = ", ".join(addresses[i] for i in self.native_inputs)
        for part in self._parts:
            if type(part) is int:
                kernels = builtin(self._run_table, part, ctypes.addressof(self._addresses))
                call, given = f"{source.name(kernels)}({given})", ""
                source.lines.append(f"if status := {call}: {source.name(self._fail)}(status, inputs)")
            else:
                source.lines.append(f"{source.name(part)}(inputs)")

    def _fail(self, status: int, inputs: Sequence[Any]) -> None:
        self._checked[status - 1](inputs)  # which raises torch's own error
        raise IndexError("An index is out of range.")

    def _block(self, tensor: Tensor) -> int:
        return self._renamed.get(memory := memory_of(tensor), memory)

    def _needed(self, stages: list[Stage], outputs: Sequence[Tensor]) -> list[Stage]:
        wanted, needed = {*self._places, *self._inputs, *map(self._block, outputs)}, []
        for stage in reversed(stages):
            if stage.always or not wanted.isdisjoint(map(self._block, stage.writes)):
                wanted.update(map(self._block, stage.reads))
                needed.append(stage)
        return needed[::-1]

    def _allocate(self, stages: list[Stage], outputs: Sequence[Tensor]) -> None:
        """A block takes the place of the one of its size that was last freed, which is the likeliest in a cache."""
        uses = [*([*stage.writes, *stage.reads] for stage in stages), outputs]
        blocks = [{self._block(x): x.untyped_storage().nbytes() for x in tensors} for tensors in uses]
        last_use = {block: i for i, used in enumerate(blocks) for block in used}
        sizes = {block: 0 for block in last_use if block not in self._places and block not in self._inputs}
        for used in blocks:
            sizes.update(
                {block: max(sizes[block], nbytes) for block, nbytes in used.items() if block in sizes}
            )
        free: dict[int, list[int]] = defaultdict(list)
        starts: dict[int, int] = {}
        end = 0
        for i, used in enumerate(blocks):
            for block in (block for block in used if block in sizes and block not in starts):
                if not free[size := sizes[block]]:
                    free[size].append(end)
                    # With a gap, so that blocks differ in their cache sets.
                    end += size + -size % _ALIGNMENT + _ALIGNMENT
                starts[block] = free[size].pop()
            for block in (block for block in used if block in sizes and last_use[block] == i):
                free[sizes[block]].append(starts[block])
        memory = torch.empty(end, dtype=torch.uint8)
        memory.numpy().fill(0)  # Torch would start its threads for that.
        storage = memory.untyped_storage()
        self._places.update({block: (storage, start) for block, start in starts.items()})

    def _locate(self, tensor: Tensor) -> Any:
        """The tensor in this program's memory, or a `_View` if it is part of an input."""
        if (block := self._block(tensor)) in self._inputs:
            index = self._inputs[block]
            return _View(
                index, tensor, int(tensor.storage_offset() * tensor.itemsize - self._input_starts[index])
            )
        if block not in self._places:  # The operation that uses it is never run.
            return None
        storage, start = self._places[block]
        offset = start // tensor.itemsize + tensor.storage_offset()
        return tensor.new_empty(0).set_(storage, offset, tensor.shape, tensor.stride())

    def _torch_call(self, operation: Operation) -> Callable[[Sequence[Any]], None]:
        args, kwargs, result = map_tensors(self._locate, (operation.args, operation.kwargs, operation.result))
        if not operation.is_torch:
            return partial(_call_python, operation.operator, args, None if result is None else result.numpy())
        if fill := FILLS.get(operation.operator):  # which takes half as long as drawing a new tensor
            return partial(_call_fill, partial(fill, result, generator=kwargs.get("generator")))
        uses_inputs = any(memory_of(x) in self._inputs for x in operation.reads)
        if operation.operator is aten._to_copy.default:  # A cast can write where its result is to lie.
            return partial(_call_torch, aten.copy_.default, (result, args[0]), {}, None, uses_inputs)
        return partial(_call_torch, operation.operator, args, kwargs, result, uses_inputs)

    def _link(self, stages: list[Stage]) -> None:
        """Writes every table and every kernel's arguments into one array of words."""
        recipes = [call.recipe for stage in stages for calls in stage.shares for call in calls]
        shared = [threads.write_fork, threads.write_thread, threads.write_share] * (self._threads > 1)
        kernels = host().compile([*recipes, *((write,) for write in (write_table, _write_move, *shared))])
        words: list[int] = []
        own: list[int] = []  # the words that hold a place in `words`, in bytes
        # For each address within an input: its word, the input, and the bytes from its start.
        moves: list[int] = []

        def add(values: Sequence[Any]) -> _Place:
            start = len(words)
            for value in values:
                if type(value) is _Place:
                    own.append(len(words))
                elif type(value) is not int:
                    tensor, offset = value if type(value) is tuple else (value, 0)
                    value = offset + tensor.storage_offset() * tensor.itemsize
                    if (index := self._inputs.get(block := self._block(tensor))) is not None:
                        value -= self._input_starts[index]
                        index = self.native_inputs.setdefault(index, len(self.native_inputs))
                        moves.extend(
                            (_Place(8 * len(words)), ctypes.addressof(self._addresses) + 8 * index, value)
                        )
                    else:
                        value += self._places[block][0].data_ptr() + self._places[block][1]
                words.append(value)
            return _Place(8 * start)

        def pairs_of(calls: Sequence[Call]) -> list[int]:
            return [word for call in calls for word in (kernels[call.recipe], add(call.words))]

        def table(calls: Sequence[Call]) -> _Place:
            return add([len(calls), *pairs_of(calls)])

        def calls_of(stage: Stage) -> list[Call]:
            if len(stage.shares) == 1:
                return stage.shares[0]
            return [
                Call((threads.write_share,), [run_table, mail, len(stage.shares), *map(table, stage.shares)])
            ]

        def pairs_for(group: list[Stage]) -> list[int]:
            calls = [call for stage in group for call in calls_of(stage)]
            if all(len(stage.shares) == 1 for stage in group):
                return pairs_of(calls)
            (fork, numbering), thread = threads.openmp(), kernels[threads.write_thread,]
            arguments = [numbering, run_table, table(calls), mail, self._threads, fork, thread]
            return pairs_of([Call((threads.write_fork,), arguments)])

        run_table = self._run_table = kernels[write_table,]
        self._mail = torch.zeros(self._threads, threads.MAILBOX_BYTES, dtype=torch.uint8)
        mail = self._mail.data_ptr()
        groups = [list(group) for _, group in groupby(stages, lambda stage: bool(stage.shares))]
        parts: list[Any] = []
        for group in groups:
            if group[0].shares:
                parts.append(pairs_for(group))
            else:
                parts += [self._torch_call(stage.operation) for stage in group]
        # The first table begins by pointing every kernel at this call's inputs.
        first = [kernels[_write_move,], add([len(moves) // 3, *moves])]
        for i, part in enumerate(parts):
            if type(part) is list:
                pairs, first = first + part, []
                parts[i] = add([len(pairs) // 2, *pairs])
        self._words = np.array(words, np.int64)
        self._words[own] += (base := self._words.ctypes.data)
        self._parts = [int(base + part) if type(part) is _Place else part for part in parts]


class _Place(int):
    """An address within a program's words, in bytes from their start."""


class _View:
    """Part of an input, which is another tensor at each call."""

    def __init__(self, index: int, like: Tensor, offset: int) -> None:
        self.index, self.offset = index, offset
        self.shape, self.strides, self.dtype = like.shape, like.stride(), like.dtype

    def of(self, inputs: Sequence[Any]) -> Tensor:
        whole = inputs[self.index]
        start = whole.storage_offset() * whole.itemsize + self.offset
        if whole.dtype is not self.dtype:
            whole = whole.as_strided([0], [1], 0).view(self.dtype)
        return whole.as_strided(self.shape, self.strides, start // whole.itemsize)


def bind(data: Any, inputs: Sequence[Any]) -> Any:
    """`data` with this call's tensors in place of views of inputs."""
    if type(data) in (list, tuple):
        return [bind(part, inputs) for part in data]
    if type(data) is dict:
        return {key: bind(part, inputs) for key, part in data.items()}
    return data.of(inputs) if type(data) is _View else data


def _call_torch(operator: Any, args: Any, kwargs: Any, result: Any, uses_inputs: bool, inputs: Any) -> None:
    if uses_inputs:
        args, kwargs = bind(args, inputs), bind(kwargs, inputs)
    fresh = operator(*args, **kwargs)
    for place, value in (
        zip(result, fresh, strict=True) if type(result) in (list, tuple) else [(result, fresh)]
    ):
        for target, source in zip(tensors_in(place), tensors_in(value), strict=False):
            target.copy_(source)


def _call_fill(fill: Callable[[], Tensor], _: Any) -> None:
    fill()


def _call_python(function: Any, args: Any, place: np.ndarray | None, inputs: Any) -> None:
    if place is None:
        function(inputs, *bind(args, inputs))
    else:
        place[...] = function(inputs, *args)


def write_table(code: Code) -> None:
    (count,), start = code.words(1), code.emit("ptrtoint ptr %words to i64")
    with code.loop(count) as i:
        status = code.call_address(*code.read_words(code.offset(code.offset(start, 8), i, 16), 2))
        code.fail_if(f"icmp ne i64 {status}, 0", status)


def _write_move(code: Code) -> None:
    (count,), start = code.words(1), code.emit("ptrtoint ptr %words to i64")
    with code.loop(count) as i:
        word, source, offset = code.read_words(code.offset(code.offset(start, 8), i, 24), 3)
        code.do(f"store i64 {code.offset(code.read_words(source, 1)[0], offset)}, ptr {code.pointer(word)}")
