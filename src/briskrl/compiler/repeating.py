"""Runs a program several times in a row, each time on its own results, as the steps of a rollout need.

The function is `carried, rows = function(carried, *others)`. No Python of anyone else's runs between two of those
calls, so the guards are checked once, and native code copies the results to where they are needed next.
"""

import ctypes
from typing import Any

import numpy as np
from torch import Tensor

from briskrl import tree
from briskrl.compiler.calling import Source, builtin
from briskrl.compiler.llvm import Code, host
from briskrl.compiler.program import Program


class Repeater:
    """`carried` and `rows` are where `program` leaves its two results. Their tensors are contiguous."""

    def __init__(self, program: Program, carried: Any, rows: Any) -> None:
        self._like = carried, rows
        self._carried, self._rows = _tensors(carried), _tensors(rows)
        copies = [[0, 0, x.data_ptr(), x.nbytes] for x in self._carried]
        copies += [[0, x.nbytes, x.data_ptr(), x.nbytes] for x in self._rows]
        self._words = np.array([0, len(copies), *np.ravel(copies)], np.int64)
        words, recipe = self._words.ctypes.data, (_write_copies,)
        body = Source()
        addresses = body.unpack("addresses", len(self._carried))
        program.write_run(body, addresses)
        body.lines.append(f"{body.name(builtin(host().compile([recipe])[recipe], words, words))}(i)")
        loop = ["for i in range(times):", *(f"    {line}" for line in body.lines)]
        body.lines = ["times, inputs, addresses = args", *loop]
        self._run = body.function()

    def __call__(self, times: int, tensors: list[Tensor], generators: list[Any]) -> tuple[Any, Any]:
        """The last `carried`, and the `rows` of all calls along their first axis. `tensors` are the first `carried`."""
        carried = [x.clone() for x in tensors]
        results = carried + [x.new_empty((times * x.shape[0], *x.shape[1:])) for x in self._rows]
        self._words[2::4] = addresses = [x.data_ptr() for x in results]
        self._run((times, carried + generators, addresses[: len(carried)]))
        remaining = iter(results)
        return tree.map(lambda x: next(remaining) if type(x) is Tensor else x, self._like)


def _tensors(data: Any) -> list[Tensor]:
    return [x for x in tree.leaves(data) if type(x) is Tensor]


def _write_copies(code: Code) -> None:
    """Each copy has a target, the bytes by which that moves on from call to call, a source and a size."""
    (call, count), start = code.words(2), code.emit("ptrtoint ptr %words to i64")
    with code.loop(count) as i:
        target, step, source, size = code.read_words(code.offset(code.offset(start, 16), i, 32), 4)
        memmove = str(ctypes.cast(ctypes.memmove, ctypes.c_void_p).value)
        code.call_address(memmove, code.offset(target, call, step), source, size)
