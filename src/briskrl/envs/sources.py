"""From what a user calls an environment (an id, a file, factories) to one factory for each copy."""

import contextlib
import hashlib
import importlib
import importlib.metadata
import importlib.util
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from briskrl import errors
from briskrl.envs import legacy, multi_agent, transport

Factory = Callable[[], gym.Env[Any, Any]]
Wrapper = Callable[[gym.Env[Any, Any]], gym.Env[Any, Any]]

_MOST_COPIES = 100_000  # of a Python environment. A batched one, such as `TorchPendulum`, may hold more.
_EXTRAS = {"gymnasium.envs.mujoco": ("mujoco", "mujoco"), "gymnasium.envs.box2d": ("Box2D", "box2d")}
# The name of one of its modules, or an id in its own registry.
_PETTINGZOO_NAME = re.compile(r"[a-z0-9_.]+_v\d+|(atari|butterfly|classic|mpe|sisl)/\w+-v\d+")


def factories(
    env: Any, num_envs: int = 1, env_kwargs: Mapping[str, Any] | None = None, wrappers: Iterable[Wrapper] = ()
) -> list[Factory]:
    num_envs = errors.count("num_envs", num_envs, most=_MOST_COPIES)
    wrappers = wrapper_list(wrappers)
    if isinstance(env, list | tuple):
        if not env or num_envs not in (1, len(env)):
            raise ValueError(
                f"The list has {len(env)} factories, but num_envs is {num_envs}. Give a factory for each "
                "environment, and leave num_envs out."
            )
        return [factories(one, 1, env_kwargs, wrappers)[0] for one in env]
    if isinstance(env, str):
        env = resolve(env)
    if isinstance(env, EnvSpec):
        env = partial(gym.make, transport.portable(env))
    multi_agent.refuse_vectorized(env)
    if torch_env_class(env):
        raise TypeError(
            f"{env.__name__} is a TorchEnv, which steps all its copies together in one process. Give it to train, "
            "evaluate or a Collector, with no actors."
        )
    if exists(env):
        raise TypeError(
            f"{env} exists already, so it cannot be built in a worker. Pass an id or a factory, such as "
            "`lambda: MyEnv()`, or hand it to Collector or train as it is."
        )
    if not callable(env):
        advice = " For a PettingZoo module, pass module.parallel_env or module.env." * hasattr(env, "raw_env")
        raise TypeError(f"An environment is an id, a factory or a list of factories, not {env!r}.{advice}")
    return [partial(_build, env, dict(env_kwargs or {}), wrappers)] * num_envs


def wrapper_list(wrappers: Iterable[Wrapper]) -> list[Wrapper]:
    listed: list[Any] = list(wrappers) if isinstance(wrappers, Iterable) else [None]
    if not all(map(callable, listed)):
        raise TypeError(
            f"wrappers must be a list of functions from an environment to an environment, not {wrappers!r}. "
            "For example: wrappers=[lambda env: TimeLimit(env, 100)]."
        )
    return listed


def exists(env: Any) -> bool:
    """Whether `env` is an environment or a vector environment, rather than a way to make one."""
    return not isinstance(env, type) and hasattr(env, "step") and hasattr(env, "reset")


def torch_env_class(env: Any) -> Any:
    """The subclass of `TorchEnv` that `env` is or names, or None."""
    found = resolve(env) if isinstance(env, str) and ":" in env else env
    module = sys.modules.get("briskrl.envs.torch_env")  # which has been imported if there is a subclass
    return found if module and isinstance(found, type) and issubclass(found, module.TorchEnv) else None


def _build(factory: Callable[..., Any], kwargs: dict[str, Any], wrappers: list[Wrapper]) -> gym.Env[Any, Any]:
    return wrap(factory(**kwargs), wrappers)


def wrap(env: Any, wrappers: Iterable[Wrapper]) -> gym.Env[Any, Any]:
    env = _checked(legacy.Adapter(env) if legacy.is_single(env) else env, "The factory")
    for wrapper in wrappers:
        env = _checked(wrapper(env), f"The wrapper {wrapper!r}")
    return multi_agent.adapted(env)


def _checked(env: Any, source: str) -> gym.Env[Any, Any]:
    multi_agent.refuse_vectorized(env)
    if not (isinstance(env, gym.Env) or multi_agent.is_pettingzoo(env)) or isinstance(
        env, gym.vector.VectorEnv
    ):
        raise TypeError(
            f"{source} gave {env!r}. It must return one gymnasium.Env, or one PettingZoo environment."
        )
    return env


def wrapper_names(env: gym.Env[Any, Any]) -> set[str]:
    """The names of the classes, and their bases, that `env` is wrapped in."""
    if not isinstance(env, gym.Wrapper):
        return set()
    return {cls.__name__ for cls in type(env).__mro__} | wrapper_names(env.env)


def resolve(name: str) -> EnvSpec | Callable[..., Any]:
    """What `Name-v0`, `module:Name-v0`, `module:factory` or `path/to/file.py:factory` stands for."""
    place, _, last = name.rpartition(":")
    if not place and name.endswith(".py"):
        raise ValueError(f"Say which function or class in the file makes the environment: {name}:make_env.")
    if place:
        module = load_module(place)
        if callable(getattr(module, last, None)):
            return getattr(module, last)
        if not _registered(last):
            own = [
                key
                for key, value in vars(module).items()
                if getattr(value, "__module__", "") == module.__name__
            ]
            raise errors.unknown(f"factory or id in {place}:", last, [*own, *gym.registry])
    # These register their ids on import, which is slow enough to put off until an id is missing.
    for package in ("ale_py", "myosuite"):
        if not _registered(last) and importlib.util.find_spec(package):
            importlib.import_module(package)
    # Gymnasium before 1.0 called a package's entry point for its namespace. Some, such as MinAtar, still rely on that.
    if "/" in last and not _registered(last):
        namespace = last.partition("/")[0]
        if not any(spec.namespace == namespace for spec in gym.registry.values()):
            for plugin in importlib.metadata.entry_points(group="gymnasium.envs", name=namespace):
                plugin.load()()
    if not (versions := _registered(last)):
        if re.match(r"ALE/|\w+NoFrameskip-v\d", last):
            errors.require("ale_py", "atari")
        if _PETTINGZOO_NAME.fullmatch(last) and last.replace("_", "-") not in map(str.lower, gym.registry):
            raise ValueError(
                f"Unknown environment {last!r}. For a PettingZoo environment, pass its factory as module:env or "
                "module:parallel_env, such as pettingzoo.classic.tictactoe_v3:env."
            )
        raise ValueError(
            f"{errors.unknown('environment', last, gym.registry)} If a package or a file of yours registers it, "
            f"write package:{last} or file.py:{last}."
        )
    spec = gym.registry[versions[-1]]
    for prefix, (package, extra) in _EXTRAS.items():
        if str(spec.entry_point).startswith(prefix) and not importlib.util.find_spec(package):
            raise errors.missing_extra(package, extra)
    return spec


def _registered(name: str) -> list[str]:
    """`name` if it is registered. If it has no version, all its versions, the latest last."""
    if name in gym.registry:
        return [name]
    versions = [other for other in gym.registry if re.fullmatch(re.escape(name) + r"-v\d+", other)]
    return sorted(versions, key=lambda other: int(other.rpartition("-v")[2]))


def load_module(place: str) -> Any:
    """Imports a module by its name, or once by the path of its `.py` file, which may import its neighbours."""
    # The `briskrl` command, unlike `python`, does not look for modules in the current folder.
    if place.isidentifier() and Path(f"{place}.py").is_file() and not importlib.util.find_spec(place):
        place += ".py"
    if not place.endswith(".py"):
        return importlib.import_module(place)
    path = Path(place).expanduser().resolve()
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no file {path}. Give its path from the current folder, or in full."
        )
    name = f"{re.sub(r'[^A-Za-z0-9]', '_', path.stem)}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        with contextlib.ExitStack() as on_failure:
            sys.modules[name] = module = importlib.util.module_from_spec(spec)
            on_failure.callback(sys.modules.pop, name)
            # For good, as `python file.py` does it: the file's functions may import their neighbours later.
            if str(path.parent) not in sys.path:
                sys.path.append(str(path.parent))
            spec.loader.exec_module(module)
            on_failure.pop_all()
    return sys.modules[name]


def is_atari(env: Any) -> bool:
    """Whether `env` is the id of an ale-py game."""
    spec = resolve(env) if isinstance(env, str) else env
    return isinstance(spec, EnvSpec) and "ale_py" in str(spec.entry_point)
