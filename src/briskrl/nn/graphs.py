"""CUDA graphs: a function's kernels are recorded once, and then launched with one call."""

import gc
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import is_dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from briskrl import tree
from briskrl.tree import Tree

_WARM_UP_CALLS = 3
_MAX_GRAPHS = 8


def graphed(function: Callable[..., Any], enabled: bool = True) -> Callable[..., Any]:
    """`function`, replayed from a CUDA graph once it has had the same shapes a few times.

    It takes and returns nested tensors, and may also take flags. It must change its state only in place, must not
    read a tensor's value on the host, and must return nothing that has a gradient. Off CUDA it runs as it is.
    """
    return Graphed(function) if enabled else function


class Graphed:
    """`generators` are those that `function` draws from, besides torch's global one."""

    def __init__(self, function: Callable[..., Any], generators: Sequence[torch.Generator] = ()) -> None:
        self.function, self.generators = function, generators
        self.calls: Counter[Any] = Counter()
        self.graphs: dict[Any, tuple[Any, list[Any], Tree]] = {}
        self.stream: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        # A graph holds the addresses of the original's tensors.
        return type(self), (self.function, self.generators)

    def __call__(self, *args: Tree) -> Tree:
        leaves = _leaves(args)
        if not _can_capture(leaves):
            return self.function(*args)
        key = tuple((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves)
        if key not in self.graphs:
            if len(self.graphs) == _MAX_GRAPHS:
                return self.function(*args)
            device = next(x.device for x in leaves if isinstance(x, Tensor))
            self.calls[key] += 1
            if self.calls[key] <= _WARM_UP_CALLS:
                return self._warm_up(args, device)
            inputs = _map(_clone, args)
            graph, outputs = self._capture(inputs, device)
            self.graphs[key] = graph, _leaves(inputs), outputs
        graph, slots, outputs = self.graphs[key]
        for slot, leaf in zip(slots, leaves, strict=True):
            if isinstance(slot, Tensor):
                slot.copy_(leaf)
        graph.replay()
        return _map(_clone, outputs)

    def _warm_up(self, args: Tree, device: torch.device) -> Tree:
        """A real call, on the stream of the capture, where libraries set up their workspaces."""
        self.stream = self.stream or torch.cuda.Stream(device)
        current = torch.cuda.current_stream(device)
        self.stream.wait_stream(current)
        with torch.cuda.stream(self.stream):
            outputs = self.function(*args)
        current.wait_stream(self.stream)
        return outputs

    def _capture(self, inputs: Tree, device: torch.device) -> tuple[Any, Tree]:
        graph = torch.cuda.CUDAGraph()
        for generator in self.generators:
            graph.register_generator_state(generator)
        gc.collect()  # an old graph that is freed during a capture would spoil it
        # Thread-local, so that a buffer's prefetching thread may go on pinning memory.
        capture = torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local")
        try:
            with torch.cuda.device(device), capture:
                outputs = self.function(*inputs)
        except RuntimeError as error:
            error.add_note(
                "This was while recording a CUDA graph, in which a network cannot read a tensor's value "
                "(.item(), `if tensor:`, a boolean index) or copy one from the host. Use cuda_graphs=False."
            )
            raise
        return graph, outputs


def _can_capture(leaves: list[Any]) -> bool:
    arrays = [x for x in leaves if isinstance(x, Tensor | np.ndarray)]
    return bool(arrays) and all(isinstance(x, Tensor) and x.is_cuda for x in arrays)


def _map(function: Callable[[Any], Any], data: Tree) -> Tree:
    """`tree.map` that also goes into a dataclass, such as a `Batch`."""

    def visit(leaf: Any) -> Any:
        return replace(leaf, **_map(function, vars(leaf))) if is_dataclass(type(leaf)) else function(leaf)

    return tree.map(visit, data)


def _leaves(data: Tree) -> list[Any]:
    leaves: list[Any] = []
    _map(leaves.append, data)
    return leaves


def _clone(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf
