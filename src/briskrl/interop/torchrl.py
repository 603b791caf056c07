"""Our pool as a TorchRL environment."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torchrl import data
from torchrl.envs import EnvBase

from briskrl import specs, tree
from briskrl.collect.rollout import observation_entries, outcome_entries
from briskrl.devices import to_tensordict
from briskrl.envs.vector import VectorEnv
from briskrl.spaces import OneHot
from briskrl.tree import Tree


class TorchRLPool(EnvBase):
    def __init__(self, envs: VectorEnv) -> None:
        n = envs.num_envs
        super().__init__(batch_size=(n,))
        self.envs, self.next_seed = envs, None
        self.observation_spec = _spec(observation_entries(envs.pool.obs_spec)).expand(n)
        self.full_action_spec = _spec({"action": envs.pool.action_spec}).expand(n)
        self.reward_spec = data.Unbounded((n, 1))
        flag = data.Categorical(2, (n, 1), dtype=torch.bool)
        self.done_spec = data.Composite(
            {key: flag.clone() for key in ("done", "terminated", "truncated")}, shape=(n,)
        )

    def _set_seed(self, seed: Any) -> None:
        self.next_seed = seed

    def _reset(self, tensordict: Any = None, **kwargs: Any) -> Any:
        mask = None if tensordict is None else tensordict.get("_reset", None)
        options = None if mask is None else {"reset_mask": mask.numpy(force=True).reshape(-1)}
        obs, _ = self.envs.reset(seed=self.next_seed, options=options)
        self.next_seed = None
        return self._tensordict(obs, {})

    def _step(self, tensordict: Any) -> Any:
        def pick(leaf: specs.Leaf) -> Any:
            value = tensordict["action", *map(str, leaf.path)]
            return value.numpy(force=True) if leaf.numeric else value

        action, chosen = tree.map(pick, self.envs.pool.action_spec), tensordict.get("_step", None)
        if chosen is None or chosen.all():
            obs, *outcome, _ = self.envs.step(action)
            return self._tensordict(obs, outcome_entries(*outcome))
        # The other rows keep their observation and flags, and get no reward.
        chosen, result = chosen.reshape(-1).cpu(), self._skip_tensordict(tensordict).cpu()
        obs, *outcome, _ = self.envs.step_some(action, chosen.nonzero()[:, 0].tolist())
        result[chosen] = self._tensordict(obs, outcome_entries(*outcome))[chosen]
        return result

    def _tensordict(self, obs: Tree, outcome: dict[str, Any]) -> Any:
        arrays = tree.map(
            lambda leaf, x: x if leaf.numeric else specs.objects(x), self.envs.pool.obs_spec, obs
        )
        return to_tensordict(observation_entries(arrays) | outcome, (self.envs.num_envs,))

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.envs.close()
        super().close(raise_if_closed=raise_if_closed)


def _spec(spec: Tree) -> Any:
    if not isinstance(spec, specs.Leaf):
        members = spec.items() if isinstance(spec, dict) else enumerate(spec)
        return data.Composite({str(key): _spec(sub) for key, sub in members})
    if not spec.numeric:
        return data.NonTensor(shape=())
    space: Any = spec.space
    like = {"shape": spec.shape, "dtype": torch.from_numpy(np.zeros(0, spec.dtype)).dtype}
    if isinstance(space, OneHot):
        return data.OneHot(space.n, **like)
    if isinstance(space, spaces.MultiBinary):
        return data.Binary(**like)
    if isinstance(space, spaces.Box):
        return data.Bounded(space.low, space.high, **like) if space.is_bounded() else data.Unbounded(**like)
    if isinstance(space, spaces.Discrete) and space.start == 0:
        return data.Categorical(int(space.n), **like)
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return data.Bounded(np.array(space.start), np.array(space.start + sizes - 1), **like)
