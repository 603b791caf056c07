"""Hands a compiled policy to the shards, so that no process waits for another within a rollout."""

import math
from typing import Any

import numpy as np

from briskrl import tree
from briskrl.envs.block import Block
from briskrl.envs.native import PolicyPlan, Rows, address
from briskrl.envs.process import Memory
from briskrl.tree import Tree

LEAST_STEPS = 8  # A shorter rollout would not repay the copy of the weights.
# Each process computes the whole batch. Beyond this many multiplications, that is better done once.
_MOST_PRODUCTS = 2_000_000


def fits(program: Any, block: Block, state: Tree) -> bool:
    """Whether the shards can run a `Portable` that returns `(action, extras, state)` and was given `state`.

    If its results have a fault, the ordinary way of acting is the one that reports it.
    """
    is_plain = all(x is None or type(x) is np.ndarray for x in tree.leaves(state))
    if not is_plain or type(program.result) is not tuple or len(program.result) != 3:
        return False
    action, extras, next_state = tree.map(
        lambda i: program.outputs[i] if type(i) is int else i, program.result
    )
    expected = tree.unflatten(block.plan.action_spec, [rows[0] for rows in block.action])
    return (
        block.plan.num_envs * program.shared_bytes / 4 < _MOST_PRODUCTS
        and type(extras) is dict
        and None not in tree.leaves(extras)
        and _layout(action) == _layout(expected)
        and list(_layout(next_state).items()) == list(_layout(state).items())
    )


def _layout(data: Tree) -> dict[Any, Any]:
    return {path: None if x is None else (x.shape, x.dtype) for path, x in tree.flatten(data).items()}


class NativePolicy:
    """The memory through which a program that `fits` reaches the shards, for the rollouts of one block.

    It holds the weights, and a row for each step of the random draws, `first`, the state and the extras.
    """

    def __init__(self, program: Any, block: Block, in_caller: bool) -> None:
        (action, self._extras, self._state), steps = program.result, block.plan.steps
        extras, state = (
            [program.outputs[i] for i in tree.leaves(x) if i is not None] for x in (self._extras, self._state)
        )
        groups = program.draws, program.inputs[-1:], state, extras
        # First come the weights, and a number for each environment: the seconds that its shard spent on the policy.
        end = program.shared_bytes + 64 * math.ceil(block.plan.num_envs / 8)
        size = end + sum(_nbytes(x, steps + 1) for group in groups for x in group)
        self.memory: Any = np.zeros(size, np.uint8).data if in_caller else Memory(size)
        buffer: Any = getattr(self.memory, "buffer", self.memory)
        self._seconds = np.ndarray(block.plan.num_envs, np.float64, buffer, program.shared_bytes)

        def table(slot: Any) -> np.ndarray:
            nonlocal end
            start, end = end, end + _nbytes(slot, steps + 1)
            return np.ndarray((steps + 1, *slot.shape), slot.dtype, buffer, start)

        def rows(slots: Any, arrays: Any, in_block: bool = False, by_env: bool = True) -> list[Rows]:
            base = address(block.buffer if in_block else buffer)
            return [
                Rows(slot.place, in_block, array.ctypes.data - base, array[0].nbytes, by_env)
                for slot, array in zip(slots, arrays, strict=True)
                if slot.place is not None and array.size
            ]

        draws, (self._first,), self._states, self._tables = ([*map(table, group)] for group in groups)
        self._weights = [(np.ndarray(x.shape, x.dtype, buffer, start), x) for start, x in program.weights]
        self._draw = program.drawer([x[:steps] for x in draws])
        # The program takes the observation, the state and `first`.
        first, count = rows(program.inputs[-1:], [self._first]), len(block.obs)
        inputs = rows(program.inputs[:count], block.obs, True) + rows(program.inputs[count:-1], self._states)
        inputs += first + rows(program.draws, draws, by_env=False)
        actions = [program.outputs[x.pick(action, "action")] for x in tree.leaves(block.plan.action_spec)]
        outputs = rows(actions, block.action, True) + rows(extras, self._tables)
        outputs += rows(state, [x[1:] for x in self._states])
        self.plan = PolicyPlan(
            program.code, inputs, outputs, first[0] if first else None, program.shared_bytes
        )

    def begin(self, state: Tree, first: np.ndarray, rng: np.random.Generator) -> None:
        for shared, weights in self._weights:
            shared[:] = weights
        for table, leaf in zip(self._states, (x for x in tree.leaves(state) if x is not None), strict=True):
            table[0] = leaf
        self._first[0] = first
        self._draw(rng)

    def end(self) -> tuple[dict[str, Tree], Tree, float]:
        """The extras of the rollout, the state after it, and the most seconds that a shard spent on the policy."""
        states = iter(self._states)
        state = tree.map(lambda i: None if i is None else next(states)[-1].copy(), self._state)
        extras = tree.unflatten(self._extras, [table[:-1].copy() for table in self._tables])
        return extras, state, max(self._seconds.tolist())


def _nbytes(slot: Any, rows: int) -> int:
    size = rows * math.prod(slot.shape) * slot.dtype.itemsize
    return size + -size % 64
