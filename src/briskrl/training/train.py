"""The ways to get an agent: train one, resume a stored run, or load a stored run's agent."""

import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeAlias

from torch import nn

from briskrl import algos, jsonable, rules
from briskrl.algos.fields import meanings
from briskrl.algos.settings import CHANGEABLE, builtin_names, builtin_value, own_fields, scheduled
from briskrl.errors import EnvError, unknown
from briskrl.nn.optim import TorchOptimizer, optimizer_keys
from briskrl.nn.randomness import seeded
from briskrl.nn.trunk import Network, Trunk
from briskrl.runs import agent_file, metrics
from briskrl.runs.arguments import (
    CODE,
    code_settings,
    load_algo,
    load_object,
    load_settings,
    name_of,
    naming_code,
)
from briskrl.runs.details import details_of
from briskrl.runs.folder import AGENT_KEYS, BEST, LATEST, Checkpoints, Folder, refuse_existing
from briskrl.runs.record import Record, decode_space
from briskrl.training.agent import Agent
from briskrl.training.compatibility import check_can_resume
from briskrl.training.loop import COLLECTOR_OPTIONS, Run, use_eval_mode, use_jit
from briskrl.training.session import Session
from briskrl.training.team import make_agent, make_algorithm, members
from briskrl.training.transfer import Init

RunDir: TypeAlias = str | os.PathLike[str]
Callback: TypeAlias = Callable[[Run], Any]
Callbacks: TypeAlias = Callback | str | Sequence[Callback | str]


def train(
    algo: str | type,
    env: Any,
    *,
    steps: int,
    seed: int = 0,
    run_dir: RunDir | None = None,
    network: Network | str | None = None,
    eval_env: Any = None,
    callback: Callbacks | None = None,
    device: str = "auto",
    progress: bool = True,
    **settings: Any,
) -> Agent:
    """Trains an agent on an environment, and returns it.

    Training goes in rounds, each of which collects steps and learns from them. The last round is finished, so the agent
    may take a few more steps than you asked for.

    Args:
        algo: The name of an algorithm, such as "ppo", or a class that follows `briskrl.algos.Algo`.
        env: A Gymnasium id, a function or class that makes an environment, or anything else that a `Collector` takes.
        steps: The number of environment steps to train for, summed over all environments. For an offline algorithm, it
            is the number of updates.
        seed: The seed of the environments, the initial weights and every random draw.
        run_dir: A folder in which to keep the settings, metrics and checkpoints. By default, nothing is written.
        network: A function `network(obs_space, action_space)` that makes a torch module, in place of the default
            encoder.
        eval_env: The environment to evaluate on during training. By default, evaluations use new copies of `env`.
        callback: A function `callback(run)` that is called after each round, or a list of such functions.
        device: "cpu", "cuda", "cuda:N" or "mps". With "auto", a small network stays on the CPU.
        progress: Whether to show the progress on standard error.
        **settings: Any setting of the algorithm, such as `lr` or `init`. A setting that you leave out comes from the
            preset for the environment, or else from the defaults for its spaces. `env_kwargs`, `wrappers`, `timeout_s`
            and `restarts` are passed on to the `Collector`. `allow_pickle=True` lets a checkpoint hold objects that
            JSON cannot represent.
    """
    code = {"network": network, "eval_env": eval_env, "callback": callback}
    with _started(algo, env, run_dir, steps=steps, seed=seed, device=device, **code, **settings) as session:
        session.finish(progress)
    return session.run.agent


def train_iter(
    algo: str | type,
    env: Any,
    *,
    steps: int,
    run_dir: RunDir | None = None,
    progress: bool = True,
    **options: Any,
) -> Iterator[Run]:
    """Trains like `train`, as an iterator that yields the `Run` after each round.

    It takes the same arguments as `train`. If you leave the loop early, training stops, and a run that has a `run_dir`
    is saved.
    """
    with _started(algo, env, run_dir, steps=steps, **options) as session:
        yield from session.rounds(progress)


@contextmanager
def _started(
    algo: str | type, env: Any, run_dir: RunDir | None, allow_pickle: bool = False, **options: Any
) -> Iterator[Session]:
    path = None if run_dir is None else Path(run_dir).expanduser()
    with ExitStack() as stack:
        if path:
            refuse_existing(path, fine_tuning=options.get("init") is not None)
        # Before the folder is made, so that a mistake in the arguments leaves nothing behind.
        if init := _init(algo, options, allow_pickle):
            options["init"] = init
        with rules.following(init.rules() if init else rules.in_force()):
            session = Session(stack, {"algo": algo, "env": env} | options, stored=path is not None)
        _check_outputs(session.run.algo, may_refuse=True)
        if path:
            folder = stack.enter_context(closing(Folder(path, allow_pickle)))
            refuse_existing(path)
            folder.write_record(session.record(), type(session.run.settings))
            session.keep_in(folder)
            if init:  # so that a resume never needs it
                session.save_again(folder)
        yield session


def _init(algo: str | type, options: dict[str, Any], allow_pickle: bool) -> Init | None:
    """The agent that `init` stands for. A stored one is built with this run's code, if that is what it names."""
    settings_class: Any = algos.settings_class(load_algo(algo))
    if (init := options.get("init")) is None or "init" in own_fields(settings_class):
        return None
    if not isinstance(init, str | os.PathLike):
        return Init(init)
    path, given = Path(init).expanduser(), {"algo": algo, "network": options.get("network")}
    record = agent_file.read(path)[0] if agent_file.is_named_by(path) else Record.read(path)
    code: Any = {name: x for name, x in given.items() if name in record.own}
    for name, x in code.items():
        details = record.details.get(name) if x is not None and not isinstance(x, str) else None
        if x is None or not record.is_named(name, name_of(x)) or details not in (None, details_of(x)):
            how = "network= or --network" if name == "network" else "the first argument"
            raise ValueError(
                f"init={os.fspath(init)!r} was trained with the {name} {record.own[name]}, and this run has "
                f"{'the default' if x is None else 'another, ' + name_of(x)}. Give this run the same {name}, as "
                f"{how}. Or load the agent with its own {name}, and pass init=briskrl.load({os.fspath(init)!r}, "
                f"{name}=...)."
            )
    return Init(load(path, **code, device="cpu", allow_pickle=allow_pickle), os.fspath(init))


def resume(
    run_dir: RunDir,
    steps: int | None = None,
    env: Any = None,
    network: Network | str | None = None,
    callback: Callbacks | None = None,
    *,
    progress: bool = True,
    allow_pickle: bool = False,
    **options: Any,
) -> Agent:
    """Continues a stored run from its latest checkpoint, and returns the agent.

    A run does not store your code. Pass again every function, class or object of your own that it was started with.

    Args:
        run_dir: The run's folder.
        steps: A new total number of steps. By default, the run goes on to the total that it had. The schedules of `lr`
            and `clip` follow the new total, so a higher total raises them again. Exploration never rises.
        env: The environment, if it was your own, or another one to go on with. Another environment gets none of the old
            one's state, and the best checkpoint is then chosen anew.
        network: Your own network, if the run had one.
        callback: A function `callback(run)` that is called after each round, or a list of such functions.
        progress: Whether to show the progress on standard error.
        allow_pickle: Whether checkpoints may hold pickled objects. Unpickling can run code, so use it only on runs that
            you trust.
        **options: Your own `algo`, `eval_env`, `wrappers`, `optimizer`, schedule or `dataset`. You may also change the
            settings that do not affect learning, such as `device`, `workers` and `eval_every_steps`.
    """
    path = Path(run_dir).expanduser()
    named = {"steps": steps, "env": env, "network": network, "callback": callback}
    given = {name: value for name, value in named.items() if value is not None} | options
    Record.read(path)  # so that a wrong path is refused before a lock is made there
    with ExitStack() as stack:
        folder = stack.enter_context(closing(Folder(path, allow_pickle)))
        before = Record.read(path)
        with rules.following(before.rules):
            session = Session(stack, _arguments(before, given), stored=True)
            run, record = session.run, session.record()
        check_can_resume(before.spaces, (run.agent.observation_space, run.agent.action_space))
        _check_outputs(run.algo, may_refuse=False)
        if state := folder.latest.read():
            if before.arguments["steps"] != run.settings.steps < state["steps"]:
                raise ValueError(
                    f"steps is the run's new total, and it has taken {state['steps']:,} already. Add the extra steps "
                    "to that number."
                )
            _restore(session, folder, state, before, record, progress)
        elif builtin_value(run.settings, "init") is not None:
            raise FileNotFoundError(
                f"{path} has no checkpoint, so the weights that it took from init are lost. Start it again with "
                "init, in another folder."
            )
        elif len(metrics.read(path)) > 1 and before.arguments["checkpoint_every_steps"] != 0:
            raise FileNotFoundError(
                f"The checkpoints of {path} are gone, and starting over would erase its metrics. Restore them "
                "from a copy, or train in another folder."
            )
        record.versions = before.versions + [new for new in record.versions if new != before.versions[-1]]
        folder.write_record(record, type(run.settings))
        session.keep_in(folder)
        session.finish(progress)
    return run.agent


def _restore(
    session: Session, folder: Folder, state: dict[str, Any], before: Record, record: Record, progress: bool
) -> None:
    """Restores `state`, and sees to what differs between the record `before` and the new one."""
    settings, steps, total = session.run.settings, state["steps"], before.arguments["steps"]
    same_env = before.trains_as(record)
    outdated = not same_env or ("progress_reached" not in state and total != settings.steps)
    state.setdefault("progress_reached", min(steps / total, 1.0) if state["updates"] else 0.0)  # for format 1
    with _fitting():
        session.restore(state, same_env)
    if not before.evaluates_as(record):
        if aside := folder.set_best_aside(steps):
            warnings.warn(
                "The run goes on with another environment, so its best checkpoint is chosen anew. The old best "
                f"checkpoint is in {aside}.",
                stacklevel=3,
            )
        outdated, session.run.scores = outdated or bool(session.run.scores), {}
    if outdated:
        session.save_again(folder)
    for name in ("lr", "clip") if progress and total != settings.steps else ():
        schedule: Any = getattr(settings, key := f"{name}_schedule", None)
        if schedule in ("linear", "cosine") or (callable(schedule) and key in code_settings(type(settings))):
            old, new = (
                scheduled(schedule, steps / end, getattr(settings, name)) for end in (total, settings.steps)
            )
            print(
                f"The schedule of {name} now spans the new total of steps, so {name} goes from {old:.3g} to "
                f"{new:.3g}.",
                file=sys.stderr,
            )


def _check_outputs(algo: Any, may_refuse: bool) -> None:
    """A whole network's outputs that nothing reads. A user's algorithm may read any, and a stored run must go on."""
    algo = next(iter(members(algo).values()))
    trunk = getattr(getattr(algo.policy, "module", None), "trunk", None)
    if not (isinstance(trunk, Trunk) and trunk.unread and algos.builtin_name(type(algo))):
        return
    is_builtin = type(algo).__module__.startswith("briskrl.")
    message = (
        f"The built-in algorithm does not read {sorted(map(str, trunk.unread))} of the network's outputs."
    )
    if any(re.search("std|sigma|log_?(var|scale)", str(name).lower()) for name in trunk.unread):
        message += (
            " It learns one standard deviation for each action dimension, which starts from the setting log_std and "
            "does not depend on the observation. Leave that output out, or use sac, whose standard deviation does."
        )
        if is_builtin and may_refuse:
            raise ValueError(message)
    elif not is_builtin:
        return
    warnings.warn(message, stacklevel=2)


def _arguments(record: Record, given: dict[str, Any]) -> dict[str, Any]:
    if "callback" in record.own and "callback" not in given:
        warnings.warn(
            f"The run goes on without its callback, {record.own['callback']}. To keep it, pass callback= or "
            "--callback again.",
            stacklevel=3,
        )
    arguments = record.recall([*record.arguments, *record.own.keys() - {"callback"}], given)
    settings_class: Any = algos.settings_class(load_algo(arguments["algo"]))
    defaults = {field.name: field for field in fields(settings_class)}
    changeable = builtin_names(settings_class, CHANGEABLE)  # A user's own field may shape learning.
    allowed = {*CODE, *COLLECTOR_OPTIONS, *changeable, *record.own}
    for name in naming_code(record.arguments, settings_class):
        raise ValueError(
            f"run.json has been edited or damaged: it names code as its {name}, {record.arguments[name]!r}, which "
            "briskrl never stores there. Restore it from a copy."
        )
    optimizers = load_settings(given, settings_class).get("optimizer"), record.arguments.get("optimizer")
    if len({str(optimizer).lower() for optimizer in optimizers}) == 1:
        allowed.add("optimizer")
    for name in given.keys() - allowed:
        if name not in defaults:
            raise unknown("setting", name, defaults, meanings(name))
        raise ValueError(f"{name} cannot change when a run resumes. These can: {', '.join(changeable)}.")
    # A setting that is newer than the run gets its plain default, and not today's preset.
    settings = settings_class.of(**{name: x for name, x in arguments.items() if name in defaults})
    return {name: getattr(settings, name) for name in defaults} | arguments | given


def load(
    run_dir: RunDir,
    network: Network | str | None = None,
    *,
    algo: type | str | None = None,
    best: bool = False,
    checkpoint: int | None = None,
    device: str = "auto",
    spaces: tuple[Any, Any] | None = None,
    allow_pickle: bool = False,
) -> Agent:
    """Returns the agent of a stored run, or of a file that `Agent.save` wrote. No environment is needed.

    Args:
        run_dir: The run's folder, or the agent's file. By default, the latest checkpoint of a run is loaded.
        network: Your own network, if the agent was trained with one.
        algo: Your own algorithm class, if the agent was trained with one.
        best: Whether to load the checkpoint that had the best evaluation.
        checkpoint: The step count of an earlier checkpoint to load. The run must still keep that checkpoint.
        device: Where to put the network. With "auto", a small network stays on the CPU.
        spaces: The observation space and the action space. They are needed only if one is of a class of your own.
        allow_pickle: Whether the checkpoint may hold pickled objects. Unpickling can run code, so use it only on runs
            that you trust.
    """
    path = Path(run_dir).expanduser()
    state: Any = None
    if agent_file.is_named_by(path):
        if best or checkpoint is not None:
            raise ValueError(f"{path} holds one agent. To choose a checkpoint, give the run's folder.")
        record, state = agent_file.read(path)
    else:
        record = Record.read(path)
    code = record.recall(["algo", "network"], {"algo": algo, "network": network})
    if not (from_file := state is not None):
        state = Checkpoints(path / (BEST if best else LATEST), allow_pickle).read(AGENT_KEYS, checkpoint)
    if state is None:
        cause = "best checkpoint, since it was never evaluated" if best else "checkpoint yet. Resume it first"
        raise FileNotFoundError(f"The run {path} has no {cause}.")
    kind = load_algo(code["algo"])
    settings_class: Any = algos.settings_class(kind)
    names = {field.name for field in fields(settings_class)}
    stored = {name: value for name, value in record.arguments.items() if name in names}
    # An agent never learns, so any optimiser can stand in for the user's own, and needs none of its state.
    if stands_in := "optimizer" in record.own.keys() - own_fields(settings_class):
        stored["optimizer"] = "SGD"
    settings = settings_class.of(**stored | {"device": device, "compile": False})
    obs_space, action_space = spaces or jsonable.decode(record.spaces, {"space": decode_space})
    # A user's class may draw its first weights from the caller's generator.
    with seeded(0), rules.following(record.rules):
        algorithm = make_algorithm(
            algos.algorithm_class(kind), obs_space, action_space, settings, load_object(code.get("network"))
        )
    if stands_in and isinstance(algorithm, nn.Module):
        unused = tuple(f"{name}." for name, x in algorithm.named_modules() if isinstance(x, TorchOptimizer))
        state["algo"] |= {key: x for key, x in algorithm.state_dict().items() if key.startswith(unused)}
    if from_file and (left_out := optimizer_keys(algorithm)):
        state["algo"] |= {key: x for key, x in algorithm.state_dict().items() if key in left_out}
    with _fitting():
        algorithm.load_state_dict(state["algo"])
    use_jit(algorithm.policy, settings)
    use_eval_mode(algorithm.policy)
    agent = make_agent(algorithm, obs_space, action_space, atari=record.atari, seed=settings.seed)
    agent.steps, agent.updates = state["steps"], state["updates"]
    agent._algo, agent._record = algorithm, lambda: record
    agent._fresh_critic = state.get("fresh_critic", False)
    return agent


@contextmanager
def _fitting() -> Iterator[None]:
    """Explains torch's refusal of a state."""
    try:
        yield
    except EnvError:
        raise
    except RuntimeError as error:
        raise ValueError(
            f"The checkpoint does not fit. Pass the network and algorithm that the run had. {error}"
        ) from error
