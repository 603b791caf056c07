"""A trained agent as one ONNX file."""

import copy
import logging
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from briskrl import specs, tree
from briskrl.errors import require
from briskrl.nn import Trunk
from briskrl.spaces import without_keys
from briskrl.training.agent import Agent
from briskrl.training.team import TeamAgent
from briskrl.tree import Tree

_EXAMPLE_ROWS = 3  # a batch of one would be fixed in the graph


def export(agent: Agent, path: str | os.PathLike[str]) -> None:
    """Writes an agent's deterministic policy as an ONNX file, which maps a batch of observations to actions.

    Normalisation and action scaling are inside the model. Its input is named "obs" and its output "action". A nested
    space has one input or output for each array, such as "obs.arm.0". A recurrent agent also takes "state", which is
    zeros at the start of an episode, and returns "next_state".

    An agent with several policies writes one file for each group, so "policy.onnx" becomes "policy-GROUP.onnx".
    """
    if not hasattr(agent, "policy"):
        raise TypeError(
            f"export takes an agent, not this {type(agent).__name__}. Pass what `train` or `briskrl.load(run_dir)` "
            "returns, or `briskrl.Agent(policy, observation_space, action_space)`."
        )
    for file, one in files_of(agent, path).items():
        _export(one, file)


def files_of(agent: Any, path: str | os.PathLike[str]) -> dict[Any, Any]:
    """The files that `export` writes, each with its policy's agent."""
    if not isinstance(agent, TeamAgent):
        return {path: agent}
    file, groups = Path(path), list(agent._members)
    names = [re.sub(r"[^\w+.-]", "_", group) for group in groups]
    if len({name.lower() for name in names}) < len(names):
        raise ValueError(
            f"Two of the groups {groups} would get the same file name. Export each group by itself: "
            "export(agent[group], path)."
        )
    paths = [file.with_stem(f"{file.stem}-{name}") for name in names] if names[1:] else [file]
    return {own: agent[group] for own, group in zip(paths, groups, strict=True)}


def _export(agent: Agent, path: str | os.PathLike[str]) -> None:
    for module in ("onnx", "onnxscript"):
        require(module, "export")
    if torch.__version__ < "2.7":  # which compares as a version
        raise ImportError(
            "Export needs torch 2.7 or later, since older ones fix the size of the batch. Upgrade torch."
        )
    actor = getattr(agent.policy, "module", None)
    if not isinstance(actor, nn.Module):
        raise ValueError(
            f"A {type(agent.policy).__name__} cannot be exported. Give the policy a `module`, such as a "
            "briskrl.nn.Actor, whose forward(obs, state) returns (action, state)."
        )
    obs = specs.of(without_keys(agent.observation_space, getattr(agent, "critic_keys", ())))
    action = specs.of(agent.action_space)
    inputs = _names("obs", obs)
    examples = [
        torch.zeros(_EXAMPLE_ROWS, *x.shape, dtype=getattr(torch, x.dtype.name)) for x in tree.leaves(obs)
    ]
    state = agent.policy.initial_state(_EXAMPLE_ROWS)
    examples += [] if state is None else [torch.as_tensor(state).cpu()]
    actor = copy.deepcopy(actor).cpu()
    for layer in actor.modules():
        if isinstance(layer, Trunk):
            layer._use_float32()  # Few runtimes have convolutions in bfloat16.
    with _hushed():
        program = torch.onnx.export(
            _Flat(actor, obs, action).eval(),
            (examples,),
            input_names=inputs + ["state"] * (state is not None),
            output_names=_names("action", action) + ["next_state"] * (state is not None),
            dynamic_shapes=([{0: "batch"} for _ in examples],),
            dynamo=True,
            verbose=False,
        )
    assert program
    model = program.model_proto
    # These hold stack traces, with the paths of this machine.
    for part in (
        model.graph,
        *model.graph.node,
        *model.graph.input,
        *model.graph.output,
        *model.graph.value_info,
    ):
        part.ClearField("metadata_props")
    file = Path(path).expanduser()
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(model.SerializeToString())


class _Flat(nn.Module):
    """An actor between flat lists, in the order of the spaces' leaves."""

    def __init__(self, actor: nn.Module, obs: Tree, action: Tree) -> None:
        super().__init__()
        self.actor, self.obs, self.action = actor, obs, action

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        recurrent = len(inputs) > len(tree.leaves(self.obs))
        action, state = self.actor(tree.unflatten(self.obs, inputs), inputs[-1] if recurrent else None)
        return [leaf.pick(action, "action") for leaf in tree.leaves(self.action)] + [state] * recurrent


def _names(root: str, spec: Tree) -> list[str]:
    for leaf in tree.leaves(spec):
        if not leaf.numeric:
            raise ValueError(
                f"{tree.name(root, leaf.path)} is a {type(leaf.space).__name__}, which an ONNX graph cannot "
                "hold. Turn it into numbers with a wrapper, and train again."
            )
    return [".".join(map(str, (root, *leaf.path))) for leaf in tree.leaves(spec)]


@contextmanager
def _hushed() -> Iterator[None]:
    """Without torch's remarks on its own internals, and on torchvision being absent."""
    logger: Any = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            warnings.filterwarnings("ignore", ".*The axis name")
            yield
    finally:
        logger.setLevel(level)
