"""Keeps what it takes to play an environment's current episode again."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from briskrl import jsonable, specs, tree

MAX_STEPS = 100_000  # of one episode; past that, memory and the time of a checkpoint would grow without end
_BEFORE_RESET = -1


def same(a: Any, b: Any) -> bool:
    """Whether two values are plain data, and equal bit for bit."""
    return jsonable.can_encode([a, b]) and jsonable.encode(a) == jsonable.encode(b)


class Recorder(gym.Wrapper[Any, Any, Any, Any]):
    """Notes how the last reset was seeded, and the actions and the attributes set since."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self.replaying: Iterator[None] = iter(())
        self._start: Any = None  # a seed, or the generator's state
        self._actions: list[Any] = []
        self._changes: list[tuple[int, str, Any]] = []  # after how many steps, which attribute, what value
        self._obs: Any = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._start = seed
        if seed is None and isinstance(rng := self.np_random, np.random.Generator):
            self._start = rng.bit_generator.state
        names = dict.fromkeys(name for _, name, _ in self._changes)
        self._changes = [(_BEFORE_RESET, name, self.env.get_wrapper_attr(name)) for name in names]
        self._actions = []
        self._obs, info = self.env.reset(seed=seed, options=options)
        return self._obs, info

    def step(self, action: Any) -> Any:
        if len(self._actions) < MAX_STEPS:
            self._actions.append(action)
        outcome = self.env.step(action)
        self._obs = outcome[0]
        return outcome

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        if self.env.has_wrapper_attr(name) and all(name != known for _, known, _ in self._changes):
            self._changes.append((_BEFORE_RESET, name, self.env.get_wrapper_attr(name)))
        was_set = self.env.set_wrapper_attr(name, value, force=force)
        if was_set and len(self._actions) < MAX_STEPS:
            self._changes.append((len(self._actions), name, value))
        return was_set

    def episode(self) -> dict[str, Any] | None:
        """What `replay` takes, or None if this episode cannot be played again."""
        leaves, steps = tree.leaves(specs.of(self.action_space)), len(self._actions)
        usable = isinstance(self.np_random, np.random.Generator) and all(leaf.numeric for leaf in leaves)
        if not usable or steps >= MAX_STEPS:
            return None
        actions = tree.map(lambda *rows: np.array(rows), *self._actions) if steps else None
        episode = {"start": self._start, "steps": steps, "actions": actions, "changes": self._changes}
        return episode | {"obs": self._obs}

    def replay(self, episode: dict[str, Any]) -> Iterator[None]:
        """Plays the episode again, a step at a time. Its attributes are set even if it ends early."""
        changes: dict[int, list[tuple[str, Any]]] = {}
        for t, name, value in episode["changes"]:
            changes.setdefault(t, []).append((name, value))
        start, ended = episode["start"], False
        for t in range(_BEFORE_RESET, episode["steps"] + 1):
            for name, value in changes.get(t, ()):
                self.set_wrapper_attr(name, value)
            if t == _BEFORE_RESET:
                if isinstance(start, dict):
                    self.np_random.bit_generator.state = start
                self.reset(seed=None if isinstance(start, dict) else start)
            elif t < episode["steps"] and not ended:
                ended = any(self.step(tree.map(lambda rows, t=t: rows[t], episode["actions"]))[2:4])
            yield
        if ended:
            self._obs = None

    def reproduced(self, episode: dict[str, Any]) -> bool:
        return same(self._obs, episode["obs"])
