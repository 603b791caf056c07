"""CUDA graphs: a function's kernels are recorded once, and then launched with one call."""

import gc
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from briskrl.compiler.calling import Copies
from briskrl.tree import Tree


def graphed(function: Callable[..., Any], enabled: bool = True) -> Callable[..., Any]:
    """Returns a function that runs `function` as a CUDA graph, once it has seen the same shapes a few times.

    `function` takes and returns tensors, which may be nested, and it may also take flags. It must change its state only
    in place. It must not read a tensor's value on the CPU, or return a tensor that needs a gradient. With tensors that
    are not on CUDA, or with `enabled=False`, it runs unchanged.
    """
    return Graphed(function) if enabled else function


class Graphed:
    """`generators` are those that `function` draws from, besides torch's global one."""

    warm_up_calls = 3
    max_graphs = 8

    def __init__(self, function: Callable[..., Any], generators: Sequence[torch.Generator] = ()) -> None:
        self.function, self.generators = function, generators
        self.calls: Counter[Any] = Counter()
        self.graphs: dict[Any, tuple[Any, list[Tensor], Tree]] = {}
        self.stream: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        # A graph holds the addresses of the original's tensors.
        return type(self), (self.function, self.generators)

    def __call__(self, *args: Tree) -> Tree:
        tensors, flags = _split(args, [], [])
        if (
            not tensors
            or any(isinstance(x, np.ndarray) for x in flags)
            or not all(x.is_cuda for x in tensors)
        ):
            return self.function(*args)
        key = (*[(x.shape, x.dtype) for x in tensors], *flags)
        if key in self.graphs:
            graph, slots, outputs = self.graphs[key]
            torch._foreach_copy_(slots, tensors)
            graph.replay()
            return copied(outputs)
        if len(self.graphs) == self.max_graphs:
            return self.function(*args)
        self.calls[key] += 1
        if self.calls[key] <= self.warm_up_calls:
            return self._warm_up(args, tensors[0].device)
        inputs = copied(args)
        graph, outputs = self._capture(inputs, tensors[0].device)
        self.graphs[key] = graph, _split(inputs, [], [])[0], outputs
        return copied(outputs)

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
        """The graph and its outputs, after it has run once."""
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
        graph.replay()
        return graph, outputs


def _split(data: Tree, tensors: list[Tensor], flags: list[Any]) -> tuple[list[Tensor], list[Any]]:
    """Adds the leaves of a tuple, dict or dataclass, such as a `Batch`, to `tensors` and `flags`."""
    if not isinstance(data, tuple):
        data = data if isinstance(data, dict) else vars(data)
        flags.append(tuple(data))  # The order of the keys says which tensor is which.
    for part in data if isinstance(data, tuple) else data.values():
        if isinstance(part, Tensor):
            tensors.append(part)
        elif isinstance(part, (dict, tuple)) or is_dataclass(type(part)):
            _split(part, tensors, flags)
        else:
            flags.append(part)
    return tensors, flags


def copied(data: Tree) -> Tree:
    return Copies(data, lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf).data
