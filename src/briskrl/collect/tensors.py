"""Collects from a vector environment written in torch, whose data never leaves its device."""

from operator import itemgetter
from time import perf_counter
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from briskrl import devices, specs, tree
from briskrl.collect.policy import PolicyRunner, RandomActions
from briskrl.collect.rollout import Rollout
from briskrl.collect.streams import Streams
from briskrl.errors import EnvError
from briskrl.tree import Tree

_CONTRACT = (
    "A torch environment resets in the same step (AutoresetMode.SAME_STEP), and gives the observations from "
    'before any reset as info["final_obs"], with a row for every environment.'
)


class TensorLoop:
    """Makes a collector's rollouts from a vector environment with `metadata["torch"]`, without a block.

    No step waits for the device.
    """

    def __init__(self, source: Any, streams: Streams, info_keys: tuple[Any, ...] | None) -> None:
        if source.convention is not AutoresetMode.SAME_STEP:
            raise ValueError(f"{source.envs} has the autoreset mode {source.convention.value}. {_CONTRACT}")
        if not all(leaf.numeric for leaf in tree.leaves((source.obs_spec, source.action_spec))):
            raise ValueError(f"{source.envs} is a torch environment, so its spaces must be numeric.")
        self._source, self._streams, self._info_keys = source, streams, info_keys
        self.num_envs: int = source.num_envs

    def reset(self, seed: int | None, columns: np.ndarray) -> dict[str, Any]:
        """Resets the environments, and returns their info."""
        if len(columns) < self.num_envs:
            raise ValueError(
                f"A collector can reset the environments of {self._source.envs} only all at once."
            )
        obs, info = self._source.envs.reset(seed=seed)
        self.env_device = torch.as_tensor(tree.leaves(obs)[0]).device
        self._obs = self._observation(obs, "obs")
        return info

    @torch.no_grad()
    def collect(
        self, length: int, runner: PolicyRunner | None, deterministic: bool, rng: np.random.Generator
    ) -> tuple[Rollout, float]:
        """The next rollout, and the seconds that the policy took for it."""
        policy_s, steps, finals = 0.0, [], {}
        first = torch.tensor(self._streams.first, device=self.env_device)
        drawn = None if runner else self._random_actions(length, rng)
        for t in range(length):
            policy_s -= perf_counter()
            if runner:
                action, extras = self._decide(runner, first, deterministic, rng)
            else:
                action, extras = tree.map(itemgetter(t), drawn), {}
            policy_s += perf_counter()
            step, final = self._step(action)
            steps.append(step | {"first": first, "extras": extras})
            first = step["terminated"] | step["truncated"]
            if final is not None:
                finals[t] = final
        return self._rollout(steps, finals), policy_s

    def state_dict(self) -> dict[str, Any]:
        return {"obs": tree.map(torch.clone, self._obs)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._obs = self._observation(state["obs"], "obs")

    def _random_actions(self, steps: int, rng: np.random.Generator) -> Tree:
        spec = self._source.action_spec
        arrays = tree.map(lambda leaf: np.empty((steps, self.num_envs, *leaf.shape), leaf.dtype), spec)
        RandomActions(spec, steps, self.num_envs).fill(tree.leaves(arrays), rng)
        return devices.to_torch(arrays, self.env_device)

    def _decide(
        self, runner: PolicyRunner, first: Tensor, deterministic: bool, rng: np.random.Generator
    ) -> tuple[Tree, Tree]:
        obs, extras = tree.map(torch.clone, self._obs), {}
        if runner.function:
            action = runner.call(obs)
        else:
            action, extras, runner.state = runner.call(
                obs, runner.state, first=first.clone(), deterministic=deterministic, rng=rng
            )
        return self._conform(self._source.action_spec, action, "action"), self._snapshot(extras, "extras")

    def _step(self, action: Tree) -> tuple[dict[str, Tree], Tree]:
        """What the step adds to a rollout, and its final observations if it gave any."""
        obs, *outcome, info = self._source.envs.step(tree.map(torch.clone, action))
        keys = (
            info if self._info_keys is None else [*self._info_keys, *(f"_{key}" for key in self._info_keys)]
        )
        kept = {key: x for key, x in info.items() if key in keys and key not in ("final_obs", "_final_obs")}
        step = self._snapshot(dict(zip(("reward", "terminated", "truncated"), outcome, strict=True)), "step")
        step |= {name: step[name].bool() for name in ("terminated", "truncated")}
        step |= {"obs": self._obs, "action": action, "info": self._snapshot(kept, "info")}
        self._obs = self._observation(obs, "obs")
        return step, self._observation(info["final_obs"], "final_obs") if "final_obs" in info else None

    def _rollout(self, steps: list[dict[str, Tree]], finals: dict[int, Tree]) -> Rollout:
        streams, infos = self._streams, [step.pop("info") for step in steps]
        obs_rows = tree.map(_stack, *(step.pop("obs") for step in steps), self._obs)
        data = tree.map(_stack, *steps)
        valid = torch.ones(len(steps), self.num_envs, dtype=torch.bool, device=self.env_device)
        for name in ("reward", "terminated", "truncated"):
            if data[name].shape != valid.shape:
                raise self._blame(f"{name} with shape {tuple(data[name].shape[1:])}, not ({self.num_envs},)")
        # The host gets only these, for the episodes' statistics.
        reward, done = devices.to_numpy((data["reward"], data["terminated"] | data["truncated"]))
        ended = np.flatnonzero(done.any(1)).tolist()
        if not finals.keys() >= set(ended):
            raise self._blame(f'an end with no info["final_obs"]. {_CONTRACT[:-1]}')
        final_obs = tree.map(lambda obs: obs[:0].clone(), self._obs)
        if ended:
            where = (data["terminated"] | data["truncated"])[ended]
            final_obs = tree.map(lambda *rows: torch.stack(rows)[where], *(finals[t] for t in ended))
        rollout = Rollout(
            obs_rows=obs_rows,
            final_obs=final_obs,
            valid=valid,
            info=_stack_infos(infos, valid[0]),
            env_ids=np.arange(self.num_envs),
            stream_id=streams.stream_id.copy(),
            start_step=streams.start_step.copy(),
            episodes=streams.episodes.update(reward, done)[0],
            **data,
        )
        streams.first, streams.start_step = done[-1], streams.start_step + len(steps)
        return rollout

    def _observation(self, obs: Tree, root: str) -> Tree:
        try:
            return self._conform(self._source.obs_spec, obs, root)
        except specs.SpaceMismatch as error:
            raise self._blame(str(error)) from None

    def _conform(self, spec: Tree, data: Tree, root: str) -> Tree:
        """A copy of a batch of a space's members, since either side may write into its tensors again."""

        def conform(leaf: specs.Leaf) -> Tensor:
            value, shape = torch.as_tensor(leaf.pick(data, root)), (self.num_envs, *leaf.shape)
            if value.shape != shape:
                fault = f"shape {tuple(value.shape)}, but its space says {shape}"
            elif value.is_floating_point() and leaf.dtype.kind != "f":
                fault = f"{value.dtype} values, but its space says {leaf.dtype}"
            else:
                return value.to(self.env_device, devices.torch_dtype(leaf.dtype), copy=True)
            raise specs.SpaceMismatch(f"{tree.name(root, leaf.path)} with {fault}")

        return tree.map(conform, spec)

    def _snapshot(self, data: Tree, root: str) -> Tree:
        """A copy as tensors over the environments. A lone number is everyone's."""

        def snapshot(leaf: Any) -> Tensor:
            if not isinstance(leaf, Tensor | np.ndarray | np.number | int | float):
                raise TypeError(
                    f"With a torch environment, {root} can hold only tensors and numbers, not {leaf!r}. "
                    "Leave it out, as `info_keys` does for an info."
                )
            value = torch.as_tensor(leaf).to(self.env_device, copy=True)
            return value if value.ndim else value.expand(self.num_envs)

        return tree.map(snapshot, data)

    def _blame(self, fault: str) -> EnvError:
        return EnvError(f"{self._source.envs} returned {fault}.", range(self.num_envs))


def _stack(*rows: Tensor) -> Tensor:
    return torch.stack(rows)


def _stack_infos(infos: list[dict[str, Any]], everywhere: Tensor) -> dict[str, Any]:
    """Each step's info as `[steps, num_envs]` tensors, with a mask that is false where a step lacks the key."""
    latest, nowhere, stacked = {key: x for info in infos for key, x in info.items()}, ~everywhere, {}
    mask_keys = {f"_{key}" for key in latest}
    for key, example in latest.items():
        if key in mask_keys:
            continue
        if isinstance(example, dict):
            stacked[key] = _stack_infos([info.get(key, {}) for info in infos], everywhere)
        else:
            absent = tree.map(torch.zeros_like, example)
            stacked[key] = tree.map(_stack, *(info.get(key, absent) for info in infos))
        masks = [info.get(f"_{key}", everywhere) if key in info else nowhere for info in infos]
        stacked[f"_{key}"] = tree.map(_stack, *masks)
    return stacked
