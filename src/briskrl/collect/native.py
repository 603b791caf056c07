"""Hands a compiled policy to the shards, so that no process waits for another within a rollout."""

import math
from typing import Any

import numpy as np

from briskrl import specs, tree
from briskrl.envs.block import Block
from briskrl.envs.native import PolicyPlan, Rows, address
from briskrl.envs.process import Memory
from briskrl.tree import Tree

LEAST_STEPS = 8  # A shorter rollout would not repay the copy of the weights.
# Each process computes the whole batch. Beyond this many multiplications, that is better done once.
_MOST_PRODUCTS = 2_000_000


def fits(program: Any, block: Block, state: Tree) -> bool:
    """Whether the shards can run a `compiler.Portable` that returns `(action, extras, state)` and was given `state`.

    If its results have a fault, the ordinary way of acting is the one that reports it.
    """

    def layout(array: Any) -> Any:
        return (array.shape, array.dtype) if type(array) is np.ndarray else array and "no array"

    def returned(i: Any) -> Any:
        return program.outputs[i][1:] if type(i) is int and i >= 0 else i and "no tensor"

    if type(program.result) is not tuple or len(program.result) != 3:
        return False
    (action, extras, next_state), plan = program.result, block.plan
    try:
        actions = [returned(leaf.pick(action, "action")) for leaf in tree.leaves(plan.action_spec)]
    except specs.SpaceMismatch:
        return False
    states = ([*tree.flatten(tree.map(*pair)).items()] for pair in ((layout, state), (returned, next_state)))
    return (
        plan.num_envs * program.shared_bytes / 4 < _MOST_PRODUCTS
        and actions == [layout(rows[0]) for rows in block.action]
        and type(extras) is dict
        and all(type(returned(i)) is tuple for i in tree.leaves(extras))
        and next(states) == next(states)
    )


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
        size = program.shared_bytes + sum(_nbytes(x, steps + 1) for group in groups for x in group)
        self.memory: Any = np.zeros(size, np.uint8).data if in_caller else Memory(size)
        buffer: Any = getattr(self.memory, "buffer", self.memory)
        end = program.shared_bytes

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
        self.plan = PolicyPlan(program.code, inputs, outputs, first[0] if first else None)

    def begin(self, state: Tree, first: np.ndarray, rng: np.random.Generator) -> None:
        for shared, weights in self._weights:
            shared[:] = weights
        for table, leaf in zip(self._states, (x for x in tree.leaves(state) if x is not None), strict=True):
            table[0] = leaf
        self._first[0] = first
        self._draw(rng)

    def end(self) -> tuple[dict[str, Tree], Tree]:
        """The extras of the rollout, and the state after it."""
        states = iter(self._states)
        state = tree.map(lambda i: None if i is None else next(states)[-1].copy(), self._state)
        return tree.unflatten(self._extras, [table[:-1].copy() for table in self._tables]), state


def _nbytes(slot: Any, rows: int) -> int:
    size = rows * math.prod(slot.shape) * slot.dtype.itemsize
    return size + -size % 64
