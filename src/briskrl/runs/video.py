"""One episode of an agent, as a video file."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from briskrl.envs.multi_agent import FIRST, Adapter
from briskrl.envs.sources import Wrapper, factories, resolve
from briskrl.errors import require

_MAX_STEPS = 30_000

# From an observation and a state to an action and the next state.
Step = Callable[[Any, Any], tuple[Any, Any]]


def film(
    step: Step,
    env: str,
    path: Path,
    *,
    seed: int,
    env_kwargs: dict[str, Any] | None,
    wrappers: Sequence[Wrapper],
) -> None:
    av = require("av", "plot")
    if path.suffix.lower() != ".mp4":
        raise ValueError(f"A video is an .mp4 file, and {path} is not. Change its ending.")
    if isinstance(resolve(env), EnvSpec):
        env_kwargs = (env_kwargs or {}) | {"render_mode": "rgb_array"}
    with closing(factories(env, 1, env_kwargs, wrappers)[0]()) as playing:
        frames = (_frames_of_agents if isinstance(playing, Adapter) else _frames)(step, playing, seed)
        first = next(frames)
        path.parent.mkdir(parents=True, exist_ok=True)
        with av.open(str(path), "w") as file:
            stream = file.add_stream(
                "h264", Fraction(playing.metadata.get("render_fps") or 30).limit_denominator(1000)
            )
            stream.height, stream.width = first.shape[:2]
            for frame in chain([first], frames):
                file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
            file.mux(stream.encode())


def _frames(step: Step, env: gym.Env[Any, Any], seed: int) -> Iterator[np.ndarray]:
    obs, state = env.reset(seed=seed)[0], None
    yield _frame(env)
    for _ in range(_MAX_STEPS):
        action, state = step(obs, state)
        obs, _, terminated, truncated, _ = env.step(action)
        yield _frame(env)
        if terminated or truncated:
            return


def _frames_of_agents(step: Step, env: Any, seed: int) -> Iterator[np.ndarray]:
    env.reset(seed=seed)
    yield _frame(env)
    states: dict[Any, Any] = {}
    for _ in range(_MAX_STEPS):
        actions, states = step(env.observations(), states | dict.fromkeys(env.observations(FIRST)))
        over = env.play(actions)
        yield _frame(env)
        if over:
            return


def _frame(env: gym.Env[Any, Any]) -> np.ndarray:
    frame: Any = env.render() if env.render_mode == "rgb_array" else None
    if np.shape(frame)[2:] != (3,):
        raise ValueError(
            'A video needs an environment whose render_mode is "rgb_array", and whose render() gives '
            """[height, width, 3]. If its factory takes that, pass --env-kwargs '{"render_mode": "rgb_array"}'."""
        )
    # The format that every player knows needs even sides.
    height, width, _ = np.shape(frame)
    return np.pad(np.asarray(frame, np.uint8), [(0, height % 2), (0, width % 2), (0, 0)], "edge")
