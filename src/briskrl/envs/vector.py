"""The pool as a Gymnasium vector environment."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from briskrl import errors, machine, specs, tree
from briskrl.envs import sources
from briskrl.envs.block import Plan, writer
from briskrl.envs.infos import InfoBuilder
from briskrl.envs.multi_agent import layout_of
from briskrl.envs.pool import Pool
from briskrl.envs.supervision import WorkerLost
from briskrl.tree import Tree

Step = tuple[Tree, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]
_POLL_S = 200e-6


def make_vec(
    env: Any,
    num_envs: int = 1,
    *,
    workers: int | str = "auto",
    autoreset_mode: str | AutoresetMode = "NextStep",
    copy: bool = True,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Iterable[sources.Wrapper] = (),
    timeout_s: float | None = None,
) -> "VectorEnv":
    """Makes a Gymnasium vector environment that runs on every core, with the same results as `SyncVectorEnv`.

    Args:
        env: A Gymnasium id, or a function that makes an environment. A list of such functions also sets `num_envs`.
        num_envs: The number of copies of the environment.
        workers: The number of worker processes, which then hold all the environments. With 0, the environments stay in
            this process. "auto" splits them over `min(usable cores, num_envs)` processes, of which this process is one
            unless `timeout_s` is set. While other programs keep the cores busy, "auto" moves cheap environments into
            this process if that is safe.
        autoreset_mode: When an environment is reset after an episode, as in Gymnasium: "NextStep", "SameStep" or
            "Disabled".
        copy: With False, the returned arrays are views that are valid only until the next call.
        env_kwargs: Keyword arguments for `gymnasium.make` or for your function.
        wrappers: Functions that take an environment and return a wrapped one. They are applied in order, in the process
            that holds the environment.
        timeout_s: The longest time, in seconds, that one call to an environment or to its constructor may take.
    """
    modes = {mode.value: mode for mode in AutoresetMode}
    mode = modes.get(autoreset_mode) if isinstance(autoreset_mode, str) else autoreset_mode
    if not isinstance(mode, AutoresetMode):
        raise errors.unknown("autoreset_mode", autoreset_mode, modes)
    pool = Pool(sources.factories(env, num_envs, env_kwargs, wrappers), workers, timeout_s)
    try:
        if layout_of(pool):
            raise TypeError(
                "A vector environment has one agent in each copy. For PettingZoo, use Collector or train."
            )
        return VectorEnv(pool, mode, copy)
    except BaseException:
        pool.close()
        raise


class VectorEnv(gym.vector.VectorEnv[Any, Any, Any]):
    """The Gymnasium vector environment that `make_vec` returns.

    Attributes:
        groups: The environments of each process. `send` and `recv` step one such group at a time.
    """

    def __init__(self, pool: Pool, mode: AutoresetMode, copy: bool) -> None:
        self.pool, self.autoreset_mode, self.copy = pool, mode, copy
        self.num_envs = n = pool.num_envs
        self.groups = [slice(ids.start, ids.stop) for ids in pool.groups]
        plan = Plan(pool.obs_spec, pool.action_spec, 1, n, mode, for_gymnasium=True)
        machine.check_memory(f"A step of {n} environments", 2 * plan.obs_bytes, "Use fewer environments.")
        self.metadata, self.render_mode = {**pool.metadata, "autoreset_mode": mode}, pool.render_mode
        self.single_observation_space, self.single_action_space = pool.observation_space, pool.action_space
        self.observation_space = batch_space(pool.observation_space, n)
        self.action_space = batch_space(pool.action_space, n)
        self._block, self._as_obs = pool.allocate(plan), tree.builder(pool.obs_spec)
        self._all, self._parts = _Part(self, range(n)), [_Part(self, ids) for ids in pool.groups]
        self._sent: list[int] = []
        self._unready = set(range(n))  # the environments that must be reset before they can step

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Tree, dict[str, Any]]:
        """Resets the environments, and seeds environment `i` with `seed + i`.

        With `options={"reset_mask": mask}`, it resets only those where `mask` is true.
        """
        self._check_idle()
        n = self.num_envs
        seeds: Any = [None] * n if seed is None else seed if np.iterable(seed) else range(seed, seed + n)
        if len(seeds) != n:
            raise ValueError(
                f"reset got {len(seeds)} seeds for {n} environments. Give one for each, or one int."
            )
        ids: Iterable[int] = range(n)
        if options is not None and "reset_mask" in options:
            options = dict(options)
            mask = np.asarray(options.pop("reset_mask"))
            if mask.shape != (n,) or mask.dtype != bool:
                raise ValueError(f"reset_mask must be {n} bools, not {mask.dtype} of shape {mask.shape}.")
            ids = np.flatnonzero(mask).tolist()
        self._unready.update(ids)
        self.pool.reset(
            self._block, 1, {i: None if seeds[i] is None else int(seeds[i]) for i in ids}, options
        )
        self._unready.difference_update(ids)
        return self._observation(self._all), self._all.reset_infos.read()

    def step(self, actions: Tree) -> Step:
        """Steps every environment, and returns the batched `(obs, reward, terminated, truncated, info)`."""
        self._check_idle()
        self._submit(self._all, actions)
        try:
            self.pool.fill(self._block)
        except errors.EnvError:
            self._unready.update(self._all.ids)
            raise
        return self._result(self._all)

    def step_some(self, actions: Tree, ids: Sequence[int]) -> Step:
        """Steps only `ids`, for libraries that do. The other rows of `actions` and of the result mean nothing."""
        self._check_idle()
        self._submit(self._all, actions, ids)
        self.pool.step_some(self._block, ids)
        return self._result(self._all)

    def send(self, actions: Tree, group: int) -> None:
        """Starts a step of the environments `groups[group]`, and returns at once."""
        self._check_idle([group])
        if group not in range(len(self.groups)):
            raise ValueError(
                f"There is no group {group!r}: there are {len(self.groups)}, one for each process."
            )
        self.pool.may_gather = False  # or a `step` between two sends would move them back and forth
        if not self.pool.spread():
            raise RuntimeError(
                'send needs worker processes. With workers="auto", these environments moved into this process while '
                "the cores were busy, and they now hold something that cannot be pickled to move them back. Set "
                "workers to a number."
            )
        self._submit(self._parts[group], actions)
        self.pool.begin(self._block, 0, 1, self.pool.members[group : group + 1])
        self._sent.append(group)

    def recv(
        self, group: int | None = None
    ) -> tuple[int, Tree, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """Waits for a step that `send` started, and returns `(group, obs, reward, terminated, truncated, info)`.

        By default, it returns the first group that has finished.
        """
        self._check_idle([])
        if not self._sent or (group is not None and group not in self._sent):
            raise RuntimeError(
                "recv() would wait for ever, as no step was sent. Call send(actions, group) first."
            )
        if group is None:
            group = self._first_ready()
        self._sent.remove(group)
        try:
            self.pool.finish([self.pool.members[group]], self._block)
        except errors.EnvError:
            self._unready.update(self._parts[group].ids)
            raise
        return group, *self._result(self._parts[group])

    def _first_ready(self) -> int:
        wait_s = 0.0
        while len(self._sent) > 1:
            for group in self._sent:
                try:
                    if self.pool.members[group].ready(wait_s):
                        return group
                except WorkerLost:
                    self.close()
                    raise
            wait_s = _POLL_S
        return self._sent[0]

    def _check_idle(self, groups: Sequence[int] | None = None) -> None:
        if not self.pool.members:
            self.pool.check_open()
        if self._sent and (busy := [group for group in self._sent if groups is None or group in groups]):
            raise RuntimeError(f"Group {busy[0]} is still stepping. Call recv({busy[0]}) first.")

    def _submit(self, part: "_Part", actions: Tree, ids: Sequence[int] = ()) -> None:
        if self._unready and (unready := sorted(self._unready.intersection(ids or part.ids))):
            raise gym.error.ResetNeeded(
                f"Environments {unready} have not started, have failed, or ended with autoreset disabled. "
                'Call reset() first, or reset(options={"reset_mask": mask}) for some.'
            )
        try:
            part.put_action(0, actions)
        except specs.SpaceMismatch as error:
            raise ValueError(f"The step got {error}.") from None

    def _observation(self, part: "_Part") -> Tree:
        return self._as_obs(
            [tuple(x) if x.dtype.hasobject else x.copy() if self.copy else x for x in part.obs]
        )

    def _result(self, part: "_Part") -> Step:
        terminated, truncated = part.terminated.copy(), part.truncated.copy()
        ended = self.autoreset_mode is not AutoresetMode.NEXT_STEP and (
            1 in terminated.data or 1 in truncated.data
        )
        if ended and self.autoreset_mode is AutoresetMode.SAME_STEP:
            info = self._read_ends(part, terminated | truncated)
        else:
            info = part.infos.read()
            if ended:
                self._unready.update(itertools.compress(part.ids, terminated | truncated))
        return self._observation(part), part.reward.copy(), terminated, truncated, info

    def _read_ends(self, part: "_Part", done: np.ndarray) -> dict[str, Any]:
        """Where an episode ended, the step's outcome goes under `final_*`, and the reset's info in its place."""
        builder, cells = InfoBuilder(), np.flatnonzero(done)
        finals = [self._as_obs([_member(array, part.ids[i]) for array in self._block.final]) for i in cells]
        builder.add(("final_obs",), cells, specs.objects(finals))
        final_info = builder.add(("final_info",), cells, None)
        if np.count_nonzero(self._block.layouts):
            part.infos.add_to(final_info, done)
            part.infos.add_to(builder, ~done)
            part.reset_infos.add_to(builder, done)
        return builder.build(done.shape)

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls a method, or reads an attribute, of each environment."""
        self._check_idle()
        return self.pool.call(name, args, kwargs)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Returns an attribute of each environment."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Sets an attribute of each environment. A list or tuple has one value for each."""
        self._check_idle()
        self.pool.set_attr(name, values)

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    @property
    def np_random_seed(self) -> Any:
        return self.call("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> Any:
        return self.call("np_random")

    def hand_over(self) -> Pool:
        """The pool, for a collector to step. To step it here again takes a reset."""
        self._check_idle()
        self._unready.update(self._all.ids)
        return self.pool

    def close_extras(self, **kwargs: Any) -> None:
        for name in ("_block", "_all", "_parts"):
            vars(self).pop(name, None)
        self.pool.close()

    def __del__(self) -> None:
        """Gymnasium 1.2 would close here. The pool may be in other hands, and closes itself when it is dropped."""

    def __enter__(self) -> "VectorEnv":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Part:
    """The columns of some consecutive environments, sliced once."""

    def __init__(self, envs: VectorEnv, ids: range) -> None:
        block, columns = envs._block, slice(ids.start, ids.stop)
        self.ids = ids
        self.obs = [array[1, columns] for array in block.obs]
        self.reward = block.reward[0, columns]
        self.infos, self.reset_infos = (envs.pool.reader(block, row, ids) for row in (0, 1))
        self.terminated, self.truncated = block.flags[:2, 0, columns]
        targets = [array[:, columns] for array in block.action]
        self.put_action = writer(block.plan.action_spec, targets, "actions", (len(ids),))


def _member(final: np.ndarray, i: int) -> Any:
    return final[0, i] if final.dtype.hasobject else final[0, i].copy()
