"""From an algorithm's name and an environment to a trained agent."""

from typing import Any

from briskrl.nn.trunk import Network
from briskrl.training.agent import Agent
from briskrl.training.display import display
from briskrl.training.run import Run


def train(
    algo: str | type,
    env: Any,
    *,
    steps: int,
    seed: int = 0,
    network: Network | None = None,
    device: str = "auto",
    progress: bool = True,
    **settings: Any,
) -> Agent:
    """Trains in whole rounds until `steps` environment steps are reached.

    `algo` is a name such as "ppo", or a class that follows `briskrl.algos.Algo`. `env` is whatever a
    `Collector` takes. `settings` are the algorithm's, over its preset for that environment, over the defaults
    for its spaces. `env_kwargs`, `wrappers`, `timeout_s` and `restarts` go to the collector.
    """
    run = Run(algo, env, network=network, steps=steps, seed=seed, device=device, **settings)
    with run, display(run, progress) as refresh:
        while not run.finished:
            run.advance()
            refresh()
    return run.agent
