"""From an algorithm's name and an environment to a trained agent, at one go or after a break."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeAlias

from briskrl import algos
from briskrl.algos.settings import CHANGEABLE
from briskrl.errors import unknown
from briskrl.nn.trunk import Network
from briskrl.training import log
from briskrl.training.agent import Agent
from briskrl.training.experiment import Experiment
from briskrl.training.folder import Folder, refuse_existing
from briskrl.training.loading import fitting
from briskrl.training.names import load_algo
from briskrl.training.record import CODE, Record
from briskrl.training.run import COLLECTOR_OPTIONS, Run

RunDir: TypeAlias = str | os.PathLike[str]
Callback: TypeAlias = Callable[[Run], Any]


def train(
    algo: str | type,
    env: Any,
    *,
    steps: int,
    seed: int = 0,
    run_dir: RunDir | None = None,
    network: Network | str | None = None,
    eval_env: Any = None,
    callback: Callback | str | None = None,
    device: str = "auto",
    progress: bool = True,
    **settings: Any,
) -> Agent:
    """Trains in whole rounds until `steps` environment steps are reached.

    `algo` is a name such as "ppo", or a class that follows `briskrl.algos.Algo`. `env` and `eval_env` are
    whatever a `Collector` takes. `settings` are the algorithm's, over its preset for that environment, over the
    defaults for its spaces. `env_kwargs`, `wrappers`, `timeout_s` and `restarts` go to the collector.

    With `run_dir`, settings, metrics and checkpoints are kept there, and `allow_pickle=True` lets a checkpoint
    hold objects that JSON cannot. `callback(run)` is called after each round.
    """
    code = {"network": network, "eval_env": eval_env, "callback": callback}
    with _started(
        algo, env, run_dir, steps=steps, seed=seed, device=device, **code, **settings
    ) as experiment:
        experiment.finish(progress)
    return experiment.run.agent


def train_iter(
    algo: str | type,
    env: Any,
    *,
    steps: int,
    run_dir: RunDir | None = None,
    progress: bool = True,
    **options: Any,
) -> Iterator[Run]:
    """`train` as an iterator, which gives the run after each round. Leaving the loop stops and saves it."""
    with _started(algo, env, run_dir, steps=steps, **options) as experiment:
        yield from experiment.rounds(progress)


@contextmanager
def _started(
    algo: str | type, env: Any, run_dir: RunDir | None, allow_pickle: bool = False, **options: Any
) -> Iterator[Experiment]:
    path = None if run_dir is None else Path(run_dir).expanduser()
    with ExitStack() as stack:
        if path:
            refuse_existing(path)
        # Before the folder is made, so that a mistake in the arguments leaves nothing behind.
        experiment = Experiment(stack, {"algo": algo, "env": env} | options, recorded=path is not None)
        if path:
            folder = stack.enter_context(closing(Folder(path, allow_pickle)))
            refuse_existing(path)
            experiment.record().write(path)
            experiment.keep_in(folder)
        yield experiment


def resume(
    run_dir: RunDir,
    steps: int | None = None,
    env: Any = None,
    network: Network | str | None = None,
    callback: Callback | str | None = None,
    *,
    progress: bool = True,
    allow_pickle: bool = False,
    **options: Any,
) -> Agent:
    """Goes on from the latest checkpoint, to the run's total of steps or to a new one.

    Pass again whatever was your own code or object: `env`, `network`, `callback`, and among `options`, `algo`,
    `eval_env`, `wrappers` or `dataset`. `options` may also change the settings that do not shape learning,
    such as `device`, `workers` and `eval_every_steps`.
    """
    path = Path(run_dir).expanduser()
    named = {"steps": steps, "env": env, "network": network, "callback": callback}
    given = {name: value for name, value in named.items() if value is not None} | options
    Record.read(path)  # so that a wrong path is refused before a lock is made there
    with ExitStack() as stack:
        folder = stack.enter_context(closing(Folder(path, allow_pickle)))
        before = Record.read(path)
        experiment = Experiment(stack, _arguments(before, given), recorded=True)
        run, record = experiment.run, experiment.record()
        if record.spaces != before.spaces:
            raise ValueError(
                f"The run was not trained with this environment's spaces, {run.agent.observation_space} and "
                f"{run.agent.action_space}. Pass the env, env_kwargs and wrappers that it had."
            )
        if state := folder.latest.read():
            if before.arguments["steps"] != run.settings.steps < state["steps"]:
                raise ValueError(
                    f"steps is the run's new total, and it has taken {state['steps']:,} already."
                )
            with fitting():
                experiment.restore(state)
        elif len(log.read(path)) > 1 and before.arguments["checkpoint_every_steps"] != 0:
            raise FileNotFoundError(
                f"The checkpoints of {path} are gone, and starting over would erase its metrics. Restore them "
                "from a copy, or train in another folder."
            )
        record.versions = before.versions + [new for new in record.versions if new != before.versions[-1]]
        record.write(path)
        experiment.keep_in(folder)
        experiment.finish(progress)
    return run.agent


def _arguments(record: Record, given: dict[str, Any]) -> dict[str, Any]:
    if "callback" in record.own and "callback" not in given:
        warnings.warn(f"The run goes on without its callback, {record.own['callback']}.", stacklevel=3)
    arguments = record.recall([*record.arguments, *record.own.keys() - {"callback"}], given)
    settings_class = algos.settings_class(load_algo(arguments["algo"]))
    defaults = {field.name: field for field in fields(settings_class)}
    for name in given.keys() - {*CODE, *COLLECTOR_OPTIONS, *CHANGEABLE, *record.own}:
        if name not in defaults:
            raise unknown("setting", name, defaults)
        raise ValueError(f"{name} cannot change when a run resumes. These can: {', '.join(CHANGEABLE)}.")
    # A setting that is newer than the run gets its plain default, and not today's preset.
    settings = settings_class.of(**{name: x for name, x in arguments.items() if name in defaults})
    return {name: getattr(settings, name) for name in defaults} | arguments | given
