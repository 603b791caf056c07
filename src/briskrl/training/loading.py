"""An agent from a stored run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from briskrl import algos, jsonable
from briskrl.errors import EnvError
from briskrl.nn.randomness import seeded
from briskrl.nn.trunk import Network
from briskrl.training import stored_spaces
from briskrl.training.acting import use_jit
from briskrl.training.agent import Agent
from briskrl.training.checkpoints import Checkpoints
from briskrl.training.folder import AGENT_KEYS, BEST, LATEST
from briskrl.training.names import load_algo, load_object
from briskrl.training.record import Record


def load(
    run_dir: str | os.PathLike[str],
    network: Network | str | None = None,
    *,
    algo: type | str | None = None,
    best: bool = False,
    device: str = "auto",
    spaces: tuple[Any, Any] | None = None,
    allow_pickle: bool = False,
) -> Agent:
    """The agent of the latest checkpoint, or with `best` that of the best evaluation. It needs no environment.

    Pass `network` and `algo` again if they were your own, and `spaces` if one was of a class of your own.
    """
    path = Path(run_dir).expanduser()
    record = Record.read(path)
    code = record.recall(["algo", "network"], {"algo": algo, "network": network})
    state = Checkpoints(path / (BEST if best else LATEST), allow_pickle).read(AGENT_KEYS)
    if state is None:
        cause = "best checkpoint, since it was never evaluated" if best else "checkpoint yet. Resume it first"
        raise FileNotFoundError(f"The run {path} has no {cause}.")
    kind = load_algo(code["algo"])
    settings_class = algos.settings_class(kind)
    names = {field.name for field in fields(settings_class)}
    stored = {name: value for name, value in record.arguments.items() if name in names}
    settings = settings_class.of(**stored | {"device": device, "compile": False})
    obs_space, action_space = spaces or jsonable.decode(record.spaces, {"space": stored_spaces.build})
    with seeded(0):  # a user's class may draw its first weights from the caller's generator
        learner = algos.algorithm_class(kind)(
            obs_space, action_space, settings, network=load_object(code.get("network"))
        )
    with fitting():
        learner.load_state_dict(state["algo"])
    use_jit(learner.policy, settings)
    agent = Agent(learner.policy, obs_space, action_space, atari=record.atari, seed=settings.seed)
    agent.steps, agent.updates = state["steps"], state["updates"]
    return agent


@contextmanager
def fitting() -> Iterator[None]:
    """Explains torch's refusal of a state."""
    try:
        yield
    except EnvError:
        raise
    except RuntimeError as error:
        raise ValueError(
            f"The checkpoint does not fit. Pass the network and algorithm that the run had. {error}"
        ) from error
