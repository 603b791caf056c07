"""`compile=True` for the built-in networks: forward, backward and optimiser become one compiled function.

`torch.compile` stops at the loss, and checks its assumptions in Python on every call. Those two cost a small network
most of what compiling gains. Here the step is traced once, as a tape is, and given to the same compiler.
"""

import copy
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx

from briskrl import tree
from briskrl.nn.modes import compiler_options
from briskrl.nn.tape import Taped
from briskrl.tree import Tree


class Fused(Taped):
    warm_up_calls = 0  # Compiled kernels round differently, and a resumed run must take the same ones.
    max_graphs = 4

    def _capture(self, inputs: Tree, device: torch.device) -> tuple[Any, Tree]:
        saved = copy.deepcopy(self.owner.state_dict())
        try:
            with torch.compiler.set_stance("force_eager"):
                outputs = self.function(*inputs)
                traced = _trace(lambda: _results(self.function(*inputs)))
        finally:  # Both of those took a real step.
            self.owner.load_state_dict(saved)
        graph, memory = _with_inputs(traced)
        # The wrapper in C++ leaves no Python between the kernels.
        results, options = _results(outputs), compiler_options(cpp_wrapper=True, size_asserts=False)
        with torch.no_grad():
            program: Any = torch._inductor.compile(graph, memory, options)

        def replay() -> None:
            torch._foreach_copy_(results, program(*memory))

        replay()
        return SimpleNamespace(replay=replay), outputs


def _results(outputs: Tree) -> list[Tensor]:
    return [leaf for leaf in tree.leaves(outputs) if leaf is not None]


def _trace(function: Callable[[], list[Tensor]]) -> fx.GraphModule:
    from torch.fx.experimental.proxy_tensor import make_fx

    # A loss under `torch.compile`, which is there for when this cannot be used, is then traced as plain Python.
    with torch._dynamo.config.patch(error_on_nested_fx_trace=False):
        return make_fx(function, {torch.ops.aten._fused_adam_.tensor_lr: _adam})()


def _adam(*state: list[Tensor], lr: Tensor, beta1: float, beta2: float, eps: float, **options: Any) -> None:
    """The compiler cannot look into Adam's kernel, so this is what `Adam` asks of it (Kingma and Ba 2015)."""
    (weights,), (gradient,), (mean,), (square,), _, (count,) = state
    if options.get("grad_scale") is not None:
        gradient = gradient / options["grad_scale"]
    mean.lerp_(gradient, 1 - beta1)
    square.lerp_(gradient.square(), 1 - beta2)
    # Stacked, since the compiler would otherwise work these out again for every weight.
    step, scale = torch.stack([lr / (1 - beta1**count), (1 - beta2**count).rsqrt()])
    weights.sub_(step * mean / (square.sqrt() * scale + eps))


def _with_inputs(traced: fx.GraphModule) -> tuple[fx.GraphModule, list[Any]]:
    """Turns the tensors that a trace holds as constants into inputs: one for each block of memory."""
    graph = fx.Graph()
    inputs: dict[int, tuple[fx.Node, Tensor]] = {}
    sources: dict[fx.Node, Any] = {}
    held = {node: getattr(traced, node.target).detach() for node in traced.graph.find_nodes(op="get_attr")}
    for tensor in held.values():
        if (storage := tensor.untyped_storage()).data_ptr() not in inputs:
            whole = tensor.new_empty(0).set_(storage) if storage.nbytes() > tensor.nbytes else tensor
            inputs[storage.data_ptr()] = graph.placeholder(f"memory_{len(inputs)}"), whole
    for node in traced.graph.nodes:
        if node not in held:
            sources[node] = graph.node_copy(node, sources.__getitem__)
            continue
        tensor = held[node]
        sources[node], whole = inputs[tensor.untyped_storage().data_ptr()]
        if (tensor.shape, tensor.stride()) != (whole.shape, whole.stride()):
            view = sources[node], tensor.shape, tensor.stride(), tensor.storage_offset()
            sources[node] = graph.call_function(torch.ops.aten.as_strided.default, view)
    return fx.GraphModule({}, graph), [whole for _, whole in inputs.values()]
