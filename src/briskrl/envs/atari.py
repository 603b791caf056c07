"""The preprocessing of Mnih et al. (2015) for ale-py's games."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import FrameStackObservation, OrderEnforcing, PassiveEnvChecker

from briskrl import errors

GAME_KEY = "game"
_SIZE, _SKIP, _STACK, _MAX_NOOPS = 84, 4, 4, 30
_NOOP, _FIRE = 0, 1


def atari(env: gym.Env[Any, Any], *, training: bool = True) -> gym.Env[Any, Any]:
    """Wraps an Atari game in the standard preprocessing. `train` does this by itself for an Atari id.

    Each action is repeated for four frames, and the maximum of the last two frames is kept, in grey at 84x84. An
    observation is a stack of four such images, as bytes. A game starts with up to 30 no-op actions, and each life
    starts with FIRE.

    With `training`, losing a life terminates the episode, and rewards are replaced by their sign. `Rollout.episodes`
    reports whole games and their true scores in either case.
    """
    return FrameStackObservation(_Atari(env, training), _STACK)


class _Atari(gym.Wrapper[Any, Any, Any, Any]):
    """Not Gymnasium's `AtariPreprocessing`, which gives a stale screen as an episode's final observation."""

    reports_episodes = True

    def __init__(self, env: gym.Env[Any, Any], training: bool) -> None:
        super().__init__(env)
        game: Any = env.unwrapped
        if not hasattr(game, "ale") or not isinstance(env.action_space, gym.spaces.Discrete):
            raise TypeError(f"Atari preprocessing needs an ale-py game with discrete actions, not {env}.")
        if env.has_wrapper_attr("reports_episodes"):
            raise ValueError(
                "This game has Atari preprocessing already, which `train` adds to Atari ids. Use it once."
            )
        self.resize = _Resizer(*game.ale.getScreenDims())
        self.ale, self.training = game.ale, training
        self.fires = game.get_action_meanings()[_FIRE] == "FIRE"
        # A fixed skip of ALE's own moves here, where the last two frames can be seen. A random one stays there.
        self.skip = 1
        if isinstance(game._frameskip, int):
            self.skip, game._frameskip = game._frameskip if game._frameskip > 1 else _SKIP, 1
        self.bare = game._frameskip == 1 and _is_bare(env)
        self.emulator: Any = env  # until the first reset, before which Gymnasium refuses a step
        self.screens = np.zeros((2, *self.ale.getScreenDims()), np.uint8)
        self.observation_space = gym.spaces.Box(0, 255, (_SIZE, _SIZE), np.uint8)
        self.between_lives, self.lives = False, 0
        self.score, self.length = 0.0, 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        same_game, self.between_lives = self.between_lives and seed is None and not options, False
        if same_game:
            info = self._start_life()[3]
        if not same_game or self.ale.game_over():
            info = self.env.reset(seed=seed, options=options)[1]
            self.emulator = _Emulator(self.unwrapped) if self.bare else self.env
            self.score, self.length = 0.0, 0
            self._play(_NOOP, int(self.np_random.integers(1, _MAX_NOOPS + 1)))
            info |= self._start_life()[3]
        self.lives = self.ale.lives()
        return self.resize(self.screens[0]), info

    def step(self, action: Any) -> Any:
        reward, terminated, truncated, info = self._play(action, self.skip)
        self.length += 1
        # Some games show no lives for a few frames before they end.
        life_lost = 0 < self.ale.lives() < self.lives and not (terminated or truncated)
        if life_lost and not self.training:
            more, terminated, truncated, info = self._start_life()
            reward += more
        self.lives, self.between_lives = self.ale.lives(), life_lost and self.training
        # At every step, since a wrapper outside this one may end the game.
        info = {**info, GAME_KEY: {"r": self.score, "l": self.length, "life_lost": self.between_lives}}
        reward = float((reward > 0) - (reward < 0)) if self.training else reward
        return self.resize(self.screens[0]), reward, terminated or self.between_lives, truncated, info

    def _start_life(self) -> tuple[float, bool, bool, dict[str, Any]]:
        return self._play(_FIRE if self.fires else _NOOP, self.skip)

    def _play(self, action: Any, frames: int) -> tuple[float, bool, bool, dict[str, Any]]:
        total, pooled = 0.0, False
        for left in reversed(range(frames)):
            _, reward, terminated, truncated, info = self.emulator.step(action)
            total += float(reward)
            if terminated or truncated:
                break
            if left == 1:
                self.ale.getScreenGrayscale(self.screens[1])
                pooled = True
        self.ale.getScreenGrayscale(self.screens[0])
        if pooled:
            np.maximum(self.screens[0], self.screens[1], out=self.screens[0])
        self.score += total
        return total, terminated, truncated, info


def _is_bare(env: Any) -> bool:
    """Whether nothing of the user's, which might read the screens or count the frames, lies around the game."""
    while type(env) in (OrderEnforcing, PassiveEnvChecker):
        env = env.env
    return type(env) is errors.require("ale_py", "atari").AtariEnv


class _Emulator:
    """The game's own `step` without its RGB screen, which takes a third as long as the frame itself."""

    def __init__(self, game: Any) -> None:
        self.game = game

    def step(self, action: Any) -> tuple[None, float, bool, bool, dict[str, Any]]:
        game, ale = self.game, self.game.ale
        reward = ale.act(game._action_set[action])
        return None, reward, ale.game_over(with_truncation=False), ale.game_truncated(), game._get_info()


class _Resizer:
    """Resizes screens, but only the bands of rows that have changed. In 210 rows, each 5 become 2 on their own."""

    def __init__(self, height: int, width: int) -> None:
        self.cv2 = errors.require("cv2", "atari")
        bands = _SIZE // 2 if height == 210 else 1
        self.large = np.zeros((bands, height // bands, width), np.uint8)
        self.small = np.zeros((bands, _SIZE // bands, _SIZE), np.uint8)

    def __call__(self, screen: np.ndarray) -> np.ndarray:
        bands = screen.reshape(self.large.shape)
        (changed,) = (bands != self.large).any(axis=(1, 2)).nonzero()
        if len(changed):
            self.large[changed] = fresh = bands[changed]
            size = _SIZE, len(changed) * self.small.shape[1]
            shrunk = self.cv2.resize(
                fresh.reshape(-1, screen.shape[1]), size, interpolation=self.cv2.INTER_AREA
            )
            self.small[changed] = shrunk.reshape(len(changed), -1, _SIZE)
        return self.small.reshape(_SIZE, _SIZE).copy()
