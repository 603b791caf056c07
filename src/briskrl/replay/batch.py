"""A batch of transitions, and its way to a torch device."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from briskrl import tree
from briskrl.tree import Tree

_AT_ONCE = 32


@dataclass(eq=False)
class Batch:
    """Transitions from a `ReplayBuffer`. Each array has the shape `[batch, ...]`, or `[sequence, batch, ...]`.

    The TD target is `reward + discount * V(next_obs)`, for any `n_step`. `reward`, `discount` and `weight` are float64
    as arrays, and float32 as tensors.

    Attributes:
        obs: The observation at the first step of the transition.
        action: The action at that step.
        reward: The discounted sum of the rewards of the `k` steps that the transition spans. `k` is `n_step`, or less
            at the end of an episode.
        next_obs: The observation after those steps.
        discount: `gamma ** k`, or 0 if the episode terminated.
        terminated: Whether the episode terminated at the last of those steps.
        info: The info of the first step.
        extras: What the policy recorded at the first step.
        index: The id to pass to `update_priorities`. An id is never reused.
        weight: The importance weight. The largest in a batch is 1, and padding has 0.
    """

    obs: Tree
    action: Tree
    reward: Any
    next_obs: Tree
    discount: Any
    terminated: Any
    info: dict[str, Tree]
    extras: dict[str, Tree]
    index: Any
    weight: Any


def split(batch: Batch, count: int) -> Iterator[Batch]:
    """`count` batches of equal size, whose leaves are views of consecutive rows of `batch`."""
    size = len(batch.reward) // count
    # A few at a time, since hundreds of new objects at once would set off Python's garbage collector.
    for start in range(0, count, _AT_ONCE):
        some = min(_AT_ONCE, count - start)
        sizes = [start * size, *[size] * some, (count - start - some) * size]
        yield from map(Batch, *[_parts(field, sizes) for field in vars(batch).values()])


def _parts(data: Tree, sizes: list[int]) -> Any:
    """Runs of rows of these sizes, apart from the first and the last."""
    if isinstance(data, dict | tuple):
        if not data:
            return [type(data)() for _ in sizes[2:]]
        leaves = [_parts(leaf, sizes) for leaf in tree.leaves(data)]
        return [tree.unflatten(data, [parts[i] for parts in leaves]) for i in range(len(sizes) - 2)]
    if isinstance(data, np.ndarray):
        return np.split(data, np.cumsum(sizes))[1:-2]
    # "Unsafe" means that autograd does not link the parts to the whole, which nobody uses again.
    return data.unsafe_split_with_sizes(sizes)[1:-1]


@functools.cache
def resolve(device: Any) -> Any:
    if device is None:
        return None
    from briskrl import devices

    return devices.resolve(device)


@functools.cache
def _to_tensors() -> Callable[[Tree], Tree]:
    """`devices.to_torch` for what a buffer reads: new arrays, which need none of its other checks."""
    from torch import from_numpy

    def convert(data: Tree) -> Tree:
        if type(data) is np.ndarray:
            return from_numpy(data) if data.dtype.kind in "biufc" else data
        if isinstance(data, dict):
            return {key: convert(sub) for key, sub in data.items()} if data else {}
        return tuple(map(convert, data))

    return convert


def stage(fields: dict[str, Tree], device: Any) -> dict[str, Tree]:
    """The host's part of the way to `device`, which another thread may do."""
    if device is None:
        return fields
    narrow = {name: fields[name].astype(np.float32) for name in ("reward", "discount", "weight")}
    tensors = _to_tensors()(fields | narrow)
    if device.type != "cuda":
        return tensors
    return tree.map(lambda leaf: leaf if isinstance(leaf, np.ndarray) else leaf.pin_memory(), tensors)


def deliver(staged: dict[str, Tree], device: Any) -> Batch:
    """The rest of the way. The caller does this, so that the copy is queued on the caller's CUDA stream."""
    if device is None or device.type == "cpu":
        return Batch(**staged)
    from briskrl import devices

    def send(leaf: Any) -> Any:
        return leaf if isinstance(leaf, np.ndarray) else leaf.to(device, non_blocking=True)

    return Batch(**(tree.map(send, staged) if device.type == "cuda" else devices.to_torch(staged, device)))


class Prefetcher:
    """At most one batch, read and staged by a thread, for the next call that makes the same request."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "briskrl-prefetch")  # It starts with its first task.
        self._request: Any = None
        self._ahead: Future[tuple[Tree, Any, Tree]] | None = None

    def start(self, request: Any, device: Any, read: Callable[[], dict[str, Tree]]) -> None:
        def work() -> tuple[Tree, Any, Tree]:
            fields = read()
            return fields, device, stage(fields, device)

        self._request, self._ahead = request, self._thread.submit(work)

    def wait(self) -> None:
        if self._ahead:
            self._ahead.exception()

    def take(self, request: Any, device: Any) -> dict[str, Tree] | None:
        if not self._ahead:
            return None
        self.wait()
        ahead, self._ahead = self._ahead, None
        fields, staged_for, staged = ahead.result()
        if request != self._request:
            return None
        return staged if staged_for == device else stage(fields, device)

    def state(self) -> Any:
        return self._ahead and [self._request, self._ahead.result()[0]]

    def restore(self, state: Any) -> None:
        if state:
            self.start(state[0], None, lambda: state[1])
