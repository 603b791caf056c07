"""A compiled policy in a shard, which then needs nothing from the caller for a whole rollout. No torch is needed.

Every shard runs the caller's own machine code on a whole batch, so its results have the same bits. It renews and
keeps only the rows of its own environments. `compiler/portable.py` writes the code, and `collect/native.py` the plan.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from briskrl.envs.block import Block

# What a word of a program counts from. Kernel i has the number `KERNELS + i`, and the first is the one to call.
NOTHING, WORDS, PRIVATE, SHARED, KERNELS = range(5)
_NAME, _ONE_ARGUMENT = ctypes.create_string_buffer(b"policy"), 0x8
_NEW_FUNCTION = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
_DEFINITIONS: dict[int, np.ndarray] = {}


class Kernels(NamedTuple):
    """Their addresses, and the object file and name of each, from which another process loads them."""

    addresses: list[int]
    sources: list[tuple[bytes, str]]

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_kernels, (self.sources,)


def _load_kernels(sources: list[tuple[bytes, str]]) -> Kernels:
    return Kernels([_engine(file).get_function_address(name) for file, name in sources], sources)


@cache
def _engine(object_file: bytes) -> Any:
    import llvmlite.binding as binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target.create_target_machine(jit=True))
    engine.add_object_file(binding.ObjectFileRef.from_data(object_file))
    engine.finalize_object()
    return engine


class NativeCode(NamedTuple):
    """A program that can lie anywhere: each of its `words` is an offset from what its entry in `bases` names."""

    kernels: Kernels
    words: np.ndarray
    bases: np.ndarray
    table: int  # the offset in `words` of the kernels to run
    private_bytes: int


class Rows(NamedTuple):
    """An array with a row for each step, and the `place` of that row in a program's private memory."""

    place: int
    in_block: bool  # If not, it lies in the shared memory that also holds the weights.
    start: int
    row_bytes: int
    by_env: bool = True  # Whether a row has an equal part for each environment.


class PolicyPlan(NamedTuple):
    code: NativeCode
    inputs: list[Rows]
    outputs: list[Rows]
    first: Rows | None  # the input that says where episodes start, if the program reads it
    seconds: (
        int  # the start in shared memory of a float for each environment, for the time that the policy took
    )


def address(buffer: Any) -> int:
    return np.frombuffer(buffer, np.uint8).ctypes.data


def _built_in(kernel: int, words: list[int]) -> Callable[[int], int]:
    """`kernel` as one of Python's own functions. After a simulator's step, `ctypes` takes as long as a network."""
    new, *conversions = (
        ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0
        for name in ("PyCFunction_NewEx", "PyLong_AsVoidPtr", "PyLong_FromLongLong")
    )
    # A `PyMethodDef` must outlive its functions.
    definition = np.array([ctypes.addressof(_NAME), kernel, _ONE_ARGUMENT, 0], np.int64)
    own = np.array([*conversions, *words], np.int64).tobytes()
    return _NEW_FUNCTION(new)(address(_DEFINITIONS.setdefault(kernel, definition)), own, None)


def decider(plan: PolicyPlan, block: Block, shared: Any, ids: range) -> Callable[[int], None]:
    """`decide(t)`, which writes the policy's results for row `t` of the environments `ids`."""
    code, steps, n = plan.code, block.plan.steps, block.plan.num_envs
    private, words = np.zeros(code.private_bytes + 64, np.uint8), code.words.copy()
    private = private[-address(private) % 64 :]
    words += np.array([0, *map(address, (words, private, shared)), *code.kernels.addresses])[code.bases]

    def copies(arrays: list[Rows], envs: range, inwards: bool) -> list[int]:
        """Their number, and for each a target, a source and a size. Each address comes with its step for a row."""
        entries = [len(arrays)]
        for rows in arrays:
            share = rows.row_bytes // n
            skip, size = (envs.start * share, len(envs) * share) if rows.by_env else (0, rows.row_bytes)
            own = address(private) + rows.place + skip, 0
            table = address(block.buffer if rows.in_block else shared) + rows.start + skip, rows.row_bytes
            entries += [*own, *table, size] if inwards else [*table, *own, size]
        return entries

    def reading(envs: range) -> Callable[[int], int]:
        call, run_table, *_ = code.kernels.addresses
        moves = copies(plan.inputs, envs, True) + copies(plan.outputs, ids, False)
        return _built_in(call, [run_table, address(words) + code.table, *moves])

    # The other environments keep their first inputs. Zeros might be an index that is out of range.
    at_first, later, flags = reading(range(n)), reading(ids), None
    seconds, spent = np.ndarray(n, np.float64, shared, plan.seconds)[ids.start : ids.stop], 0.0
    if plan.first:
        first = np.ndarray((steps, n), bool, shared, plan.first.start)[1:]
        flags = list(zip(*(x[:, ids.start : ids.stop] for x in (*block.flags[:2], first)), strict=False))

    def decide(t: int, _kept_alive: Any = (words, private, shared, block)) -> None:
        nonlocal spent
        started = perf_counter()
        if flags and t:
            np.logical_or(*flags[t - 1])
        if later(t) if t else at_first(t):
            raise IndexError(
                "The policy used an index that is out of range. Set BRISKRL_JIT=0 to see the line that did."
            )
        spent = perf_counter() - started + (spent if t else 0.0)
        if t == steps - 1:
            seconds[:] = spent

    return decide
