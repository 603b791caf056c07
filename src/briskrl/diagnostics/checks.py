"""What is wrong with an environment, or will make it slow, found by playing it at random."""

import copy
import math
import numbers
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from briskrl import specs, tree
from briskrl.envs import transport
from briskrl.envs.multi_agent import ACTS, TERMINATED, TRUNCATED, Adapter
from briskrl.envs.sources import Factory
from briskrl.spaces import allowed_actions, can_mask

_REPEATED_STEPS = 100
_SLOW_RESET_S, _SLOW_RESET_STEPS = 0.01, 100
_HEAVY_INFO_BYTES = 10_000

REMEDIES = {
    "error": "The traceback above shows where it was raised.",
    "space": "Return values inside the space, or widen the space.",
    "types": "Return (obs, info) from reset, and (obs, float, bool, bool, dict) from step.",
    "reused array": "Return a copy. briskrl copies at once, but a frame stack or another library keeps the array.",
    "NaN": "Find the division or overflow behind it, or end the episode first. Training stops on it.",
    "seeding": "Call super().reset(seed=seed), draw only from self.np_random, and set all state in reset.",
    "info": "Leave it out of the info, or pass info_keys without it, or use workers=0.",
    "slow reset": "Move slow set-up into __init__. Or use send and recv, so that fewer environments wait.",
    "heavy info": "Pass info_keys to keep only what you use. Training keeps only what it logs.",
    "no end": "Evaluation needs episodes that end. If these never do, truncate them after a time limit.",
}
_WARNINGS = {"slow reset", "heavy info", "no end"}


@dataclass
class Report:
    """`findings` has the first fact seen of each kind in `REMEDIES`."""

    steps: int = 0
    episodes: int = 0
    findings: dict[str, str] = field(default_factory=dict)
    error: Exception | None = None

    def note(self, kind: str, fact: str) -> None:
        self.findings.setdefault(kind, fact)

    @property
    def faults(self) -> list[str]:
        return [kind for kind in self.findings if kind not in _WARNINGS]


def check(factory: Factory, steps: int, seconds: float) -> Report:
    """Plays up to `steps` steps, or `seconds`, and then the first of them again from the same seed."""
    report = Report()
    try:
        with factory() as env:
            if isinstance(env, Adapter):  # as in training
                env.reset(seed=0)
                env.observe(env.masks_in_info, env.find_state_space())
            played = _inspect(env, report, steps, perf_counter() + seconds)
            for (call, expected), (_, _, again) in zip(played, _play(env), strict=False):
                if "NaN" not in report.findings and not data_equivalence(expected, again[:-1], exact=True):
                    report.note("seeding", f"With the same seed and actions, {call} gave something else.")
    except Exception as error:
        report.error = error
        report.note("error", f"After {report.steps} steps: {type(error).__name__}: {error}")
    return report


def _play(env: gym.Env[Any, Any]) -> Iterator[tuple[str, float, Any]]:
    """Endless `(call, its seconds, its result)`, the same calls each time."""
    if isinstance(env, Adapter):
        yield from _play_agents(env)
    actions = copy.deepcopy(env.action_space)
    actions.seed(0)
    seed: int | None = 0
    step, over, mask = 0, True, None
    while True:
        action = _draw(actions, mask)
        start = perf_counter()
        result = env.reset(seed=seed) if over else env.step(action)
        seconds, step = perf_counter() - start, step + (not over)
        yield _name_of_call(step, over), seconds, result
        masks = [
            x["action_mask"] for x in (result[0], result[-1]) if isinstance(x, dict) and "action_mask" in x
        ]
        mask = masks[0] if masks else None
        seed, over = None, not over and bool(result[2] or result[3])  # type: ignore[misc]


def _play_agents(env: Adapter) -> Iterator[tuple[str, float, Any]]:
    """`_play` for several agents. An observation is `{name: (obs, reward)}` of those that got one."""
    spaces = {name: copy.deepcopy(env.env.action_space(name)) for name in env.names}
    for seed, space in enumerate(spaces.values()):
        space.seed(seed)
    step, is_reset = 0, True
    while True:
        waiting = {} if is_reset else env.observations()
        actions = {
            name: _draw(spaces[name], isinstance(x, dict) and x.get("action_mask"))
            for name, x in waiting.items()
        }
        start, over = perf_counter(), False
        if is_reset:
            env.reset(seed=None if step else 0)
        else:
            over, step = env.play(actions), step + 1
        seconds, rewards = perf_counter() - start, dict(zip(env.names, env.rewards.tolist(), strict=True))
        seen = {
            name: (obs, rewards[name])
            for name, obs in env.observations(ACTS | TERMINATED | TRUNCATED).items()
        }
        outcome = () if is_reset else (0.0, over, False)
        yield _name_of_call(step, is_reset), seconds, (seen, *outcome, env.infos())
        is_reset = over


def _draw(space: gym.Space[Any], mask: Any) -> Any:
    if can_mask(mask, space):
        return allowed_actions(space, np.array([mask]), space.np_random)[0]
    return space.sample()


def _name_of_call(step: int, is_reset: bool) -> str:
    return f"the reset after step {step}" if is_reset and step else "reset" if is_reset else f"step {step}"


def _check_agents(env: Adapter, result: Any, call: str, report: Report) -> None:
    for name, (obs, reward) in result[0].items():
        whose = f"{call}, for agent {name!r},"
        _check_obs(specs.of(env.env.observation_space(name)), obs, [], whose, report)
        _check_info(result[-1][name], whose, report)
        if not math.isfinite(reward):
            report.note("NaN", f"{whose} returned the reward {reward}.")


def _inspect(env: gym.Env[Any, Any], report: Report, steps: int, deadline: float) -> list[tuple[str, Any]]:
    spec = specs.of(env.observation_space)
    played: list[tuple[str, Any]] = []
    times: dict[bool, list[float]] = {False: [], True: []}
    previous: list[np.ndarray] = []
    for call, seconds, result in _play(env):
        is_step = call.startswith("step")
        if not _check_types(result, is_step, call, report):
            return []
        times[is_step].append(seconds)
        if isinstance(env, Adapter):
            _check_agents(env, result, call, report)
        else:
            previous = _check_obs(spec, result[0], previous, call, report)
            _check_info(result[-1], call, report)
        if len(played) < _REPEATED_STEPS:
            played.append((call, copy.deepcopy(result[:-1])))
        report.steps += is_step
        report.episodes += is_step and bool(result[2] or result[3])
        if is_step and (report.steps >= steps or perf_counter() > deadline):
            break
    # The first reset may load what later ones reuse.
    reset_s, step_s = statistics.median(times[False][1:] or [0.0]), statistics.median(times[True])
    if reset_s > max(_SLOW_RESET_S, _SLOW_RESET_STEPS * step_s):
        report.note(
            "slow reset", f"A reset takes {reset_s * 1e3:,.0f} ms, as long as {reset_s / step_s:,.0f} steps."
        )
    if not report.episodes:
        report.note("no end", f"No episode ended in {report.steps:,} random steps.")
    return played


def _check_types(result: Any, is_step: bool, call: str, report: Report) -> bool:
    """Whether the result can be read at all."""
    flag = bool | np.bool_ | numbers.Integral
    expected: list[Any] = [object, numbers.Real | np.ndarray, flag, flag, dict] if is_step else [object, dict]
    fits = (
        isinstance(result, tuple) and len(result) == len(expected) and all(map(isinstance, result, expected))
    )
    if not fits or (is_step and np.ndim(result[1])):
        kinds = [type(x).__name__ for x in result] if isinstance(result, tuple) else [type(result).__name__]
        report.note("types", f"{call} returned ({', '.join(kinds)}).")
        return False
    if is_step and not math.isfinite(result[1]):
        report.note("NaN", f"{call} returned the reward {result[1]}.")
    return True


def _check_obs(
    spec: Any, obs: Any, previous: list[np.ndarray], call: str, report: Report
) -> list[np.ndarray]:
    """Returns the observation's own arrays, for the next call to compare with."""
    arrays = []
    for leaf in tree.leaves(spec):
        name = tree.name("obs", leaf.path)
        try:
            raw = leaf.pick(obs, "obs")
            value = leaf.conform(raw, "obs").astype(leaf.dtype) if leaf.numeric else raw
        except specs.SpaceMismatch as error:
            report.note("space", f"{call} returned {error}.")
            continue
        if leaf.dtype.kind == "f" and np.isnan(value).any():
            report.note("NaN", f"{call} returned NaN in {name}.")
        elif not leaf.space.contains(value):
            shown = np.array2string(value, threshold=8) if leaf.numeric else repr(value)
            report.note("space", f"{call} returned {name} = {shown:.200}, outside {leaf.space}.")
        if isinstance(raw, np.ndarray):
            arrays.append(raw)
            if any(np.shares_memory(raw, old) for old in previous):
                report.note("reused array", f"{call} returned {name} in the same memory as the call before.")
    return arrays


def _check_info(info: dict[str, Any], call: str, report: Report) -> None:
    sizes = {}
    for key, value in info.items():
        try:
            tree.flatten(value, (key,))
            sizes[key] = len(transport.pack_reply(value))
        except Exception as error:
            report.note("info", f"{call} returned info[{key!r}], which cannot leave a worker: {error}")
    if (total := sum(sizes.values())) > _HEAVY_INFO_BYTES and call.startswith("step"):
        largest = max(sizes, key=sizes.__getitem__)
        report.note("heavy info", f"{call} returned {total / 1e3:,.0f} kB of info, most under {largest!r}.")
