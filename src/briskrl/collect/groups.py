"""The agents that share a policy, as the columns of a rollout: those of environment 0, then of environment 1, ..."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from briskrl import specs, tree
from briskrl.collect.policy import PolicyRunner, RandomActions, RandomAllowedActions, stack
from briskrl.collect.rollout import EpisodeTracker, Rollout, new_stream_ids
from briskrl.envs import infos
from briskrl.envs.block import writer
from briskrl.envs.multi_agent import ACTS, FIRST, TERMINATED, TRUNCATED, Layout
from briskrl.spaces import STATE_KEY, UNNAMED_KEY, can_mask, observes_mask, with_state
from briskrl.tree import Tree


class Player:
    """Runs a policy on all the columns of a group, of which some are to act.

    The batch keeps its size, so that a compiled policy has one shape. The other columns repeat the observation of one
    that acts, their actions are dropped, and their state stays as it was.
    """

    def __init__(self, group: "Group", device: Any, beside_workers: bool) -> None:
        self._spaces, self._columns = (group.observation_space, group.action_space), len(group.env_ids)
        self._options = device, self._columns, beside_workers
        spec = specs.of(group.action_space)
        self.action = [np.zeros((1, self._columns, *leaf.shape), leaf.dtype) for leaf in tree.leaves(spec)]
        self._put = writer(spec, self.action, "action", (self._columns,))
        self._given: Any = ...
        self.set_policy(None)

    def set_policy(self, policy: Any) -> None:
        if policy is self._given:
            return
        self._given, (obs_space, action_space) = policy, self._spaces
        if policy is None and observes_mask(obs_space) and can_mask(obs_space["action_mask"], action_space):  # type: ignore[index]
            policy = RandomAllowedActions(action_space)
        self._random = RandomActions(specs.of(action_space), 1, self._columns) if policy is None else None
        self.runner = None if policy is None else PolicyRunner(policy, *self._options)

    def act(self, obs: Tree, acting: np.ndarray, events: np.ndarray, deterministic: bool, rng: Any) -> None:
        """Writes `action`."""
        if self._random:
            return self._random.fill(self.action, rng)
        runner, kept = self.runner, None
        assert runner
        if np.count_nonzero(acting) < len(acting):
            rows = np.where(acting, np.arange(len(acting)), acting.argmax())
            obs = tree.map(lambda leaf: leaf.take(rows, 0), obs)
            kept = None if runner.state is None else copy.deepcopy(runner.state)
        if runner.function:
            return self._put(0, runner.function(obs))
        self._put(0, runner.act(obs, acting & (events == ACTS | FIRST), deterministic, rng))
        if kept is not None:
            for old, new in zip(tree.leaves(kept), tree.leaves(runner.state), strict=True):
                for column in np.flatnonzero(acting).tolist() if isinstance(old, list) else [acting]:
                    if old is not None:
                        old[column] = new[column]
            runner.state = kept

    def take_extras(self) -> dict[str, Tree]:
        """Those of the calls since the last time, `[calls, columns, ...]`."""
        if not self.runner:
            return {}
        extras, self.runner.extras = self.runner.extras, []
        return stack(extras) if any(extras) else {}


class Group:
    """A transition runs from an agent's move to its next event, and belongs to the rollout in which that falls.

    In a parallel environment that is always the next step, so row t of a rollout is step t. In a turn-based one, each
    column's transitions are moved together into its last rows. They are then consecutive, as return estimators need.
    """

    def __init__(
        self, layout: Layout, agents: list[int], num_envs: int, device: Any, beside_workers: bool
    ) -> None:
        self.turn_based, self.agents = layout.turn_based, np.array(agents)
        self.names = tuple(layout.names[i] for i in agents)
        self._kind = kind = next(kind for kind in layout.kinds if agents[0] in kind.agents)
        self._state_leaves = slice(layout.kinds[-1].obs_leaves.stop, None)
        rows = [kind.agents.index(i) for i in agents]
        self._rows: Any = slice(None) if rows == list(range(len(kind.agents))) else np.array(rows)
        self.observation_space, self.action_space = kind.observation_space, kind.action_space
        self._as_own, self._as_action = (
            tree.builder(specs.of(x)) for x in (kind.observation_space, kind.action_space)
        )
        self._state_spec = None if layout.state_space is None else specs.of(layout.state_space)
        if layout.state_space is not None:
            self.observation_space = with_state(kind.observation_space, layout.state_space)
        self.env_ids = np.arange(num_envs).repeat(len(agents))
        n = len(self.env_ids)
        self.player, self.opponent = (Player(self, device, beside_workers) for _ in range(2))
        self._called: list[Any] = []  # whether the player acted, for each step of this rollout
        self._stream_id, self._start_step = np.zeros(n, np.int64), np.zeros(n, np.int64)
        self._episodes = EpisodeTracker(n)
        # The moves whose transitions have not ended yet: where there is one, and its observation, action and extras.
        self._waiting, self._moves = np.zeros(n, bool), dict[str, Tree]()

    def start(self, envs: np.ndarray) -> None:
        columns = np.isin(self.env_ids, envs)
        self._stream_id[columns] = new_stream_ids(int(columns.sum()))
        for array in (self._start_step, self._waiting, self._episodes.returns, self._episodes.lengths):
            array[columns] = 0
        self._called = []
        for player in (self.player, self.opponent):
            if player.runner:
                player.runner.extras = []

    def _observed(self, obs: Tree, axes: int) -> Tree:
        """The group's part of adapters' observations with that many leading `axes`, as a row for each agent."""
        every = (slice(None),) * axes

        def flat(leaf: np.ndarray) -> np.ndarray:
            return leaf.reshape(math.prod(leaf.shape[: axes + 1]), *leaf.shape[axes + 1 :])

        own = self._as_own([flat(leaf[*every, self._rows]) for leaf in obs[self._kind.obs_leaves]])
        if self._state_spec is None:
            return own
        state = tree.unflatten(
            self._state_spec, [flat(leaf.repeat(len(self.agents), axes)) for leaf in obs[self._state_leaves]]
        )
        return {**(own if isinstance(own, dict) else {UNNAMED_KEY: own}), STATE_KEY: state}

    def act(
        self, obs: Tree, action: Tree, opposed: Any, deterministic: bool, rng: Any, opponent_rng: Any
    ) -> None:
        """Writes the group's part of the adapters' `action`. `opposed` is the opponent's agent in each, or None."""
        events = obs[0].take(self.agents, 1).ravel()
        acting = (events & ACTS).view(bool)
        theirs = None if opposed is None else acting & (opposed[:, None] == self.agents).ravel()
        ours = acting if theirs is None else acting & ~theirs
        self._called.append(np.count_nonzero(ours) > 0)
        if self._called[-1]:
            self.player.act(self._observed(obs, 1), ours, events, deterministic, rng)
        if theirs is not None and np.count_nonzero(theirs):
            self.opponent.act(self._observed(obs, 1), theirs, events, deterministic, opponent_rng)
            for own, other in zip(self.player.action, self.opponent.action, strict=True):
                own[0, theirs] = other[0, theirs]
            if self.opponent.runner:
                self.opponent.runner.extras = []
        for whole, own in zip(action[self._kind.action_leaves], self.player.action, strict=True):
            whole[:, self._rows] = own.reshape(len(whole), len(self.agents), *own.shape[2:])

    def rollout(self, whole: Rollout, opposed: np.ndarray) -> Rollout:
        """The transitions that end in the adapters' rollout. `opposed` is `[steps, num_envs, agents]`."""
        steps, n = whole.steps, len(self.env_ids)
        columns, rows = np.arange(n), np.arange(1, steps + 1)[:, None]

        # A *cell* is a place in these tables: the waiting moves, each row of observations, and the final ones.
        def parts(obs: Tree, axes: int) -> dict[str, Tree]:
            events, rewards = (x[..., self.agents].ravel() for x in obs[:2])
            return {"obs": self._observed(obs, axes), "event": events, "reward": rewards}

        seen = parts(whole.obs_rows, 2)
        before = self._moves or tree.map(lambda leaf: leaf[:n], seen)
        table = tree.map(lambda x, y, z: np.concatenate([y, x, z]), seen, before, parts(whole.final_obs, 1))
        after = (rows + 1) * n + columns  # the cell that each step leads to
        after[whole.done[:, self.env_ids]] = np.arange((steps + 2) * n, len(table["event"]))
        own = ~opposed[..., self.agents].reshape(steps, n)
        moved = own & (table["event"][rows * n + columns] & ACTS != 0)
        eventful = table["event"][after] != 0
        # Row 0 is that of the waiting moves, and -1 is none.
        last_move = np.maximum.accumulate(np.vstack([self._waiting - 1, np.where(moved, rows, -1)]))
        last_event = np.maximum.accumulate(np.vstack([np.full(n, -1), np.where(eventful, rows, -1)]))
        ends = eventful & (last_move[1:] > last_event[:-1])

        # The step that ends each row's transition. Padding repeats the first real row.
        step, padding, valid = np.broadcast_to(rows - 1, ends.shape), None, ends
        if self.turn_based:
            padding, order = steps - ends.sum(0), ends.argsort(0, kind="stable")
            step, valid = order[np.maximum(step, np.minimum(padding, steps - 1)), columns], rows > padding
        move_row, after = np.where(ends, last_move[1:], rows)[step, columns], after[step, columns]
        cells, outcome = move_row * n + columns, np.where(valid, table["event"][after], 0)
        terminated, truncated = outcome & TERMINATED != 0, outcome & TRUNCATED != 0
        done, reward = terminated | truncated, np.where(valid, table["reward"][after], 0)
        last = np.where(valid[-1] & ~done[-1], after[-1], (steps + 1) * n + columns)

        actions = [leaf[:, :, self._rows] for leaf in whole.action[self._kind.action_leaves]]
        actions = [leaf.reshape(steps * n, *leaf.shape[3:]) for leaf in actions]
        waiting = self._moves.get("action") or [leaf[:n] for leaf in actions]
        actions = list(map(np.concatenate, zip(waiting, actions, strict=True)))
        self._waiting, kept_row = last_move[-1] > last_event[-1], np.maximum(last_move[-1], 0)
        extras, kept_extras = self._extras(move_row, valid, kept_row)
        kept = kept_row * n + columns
        self._moves = tree.map(lambda leaf: leaf[kept], table)
        self._moves |= {"action": [leaf[kept] for leaf in actions], "extras": kept_extras}

        episodes, _ = self._episodes.update(reward, done, valid)
        start_step, self._start_step = self._start_step, self._start_step + valid.sum(0)
        obs_cells = np.vstack([cells, last])
        return Rollout(
            obs_rows=tree.map(lambda leaf: leaf.take(obs_cells, 0), table["obs"]),
            final_obs=tree.map(lambda leaf: leaf.take(after[done], 0), table["obs"]),
            action=self._as_action([leaf.take(cells, 0) for leaf in actions]),
            reward=reward,
            terminated=terminated,
            truncated=truncated,
            first=valid & (table["event"][cells] & FIRST != 0),
            valid=valid,
            info=self._infos(whole.info, step, valid) if whole.info else {},
            extras=extras,
            env_ids=self.env_ids.copy(),
            stream_id=self._stream_id.copy(),
            start_step=start_step,
            episodes=replace(episodes, env_ids=self.env_ids[episodes.env_ids]),
            agents=self.names * whole.num_envs,
            padding=padding,
        )

    def _extras(self, move_row: np.ndarray, valid: np.ndarray, kept_row: np.ndarray) -> tuple[Tree, Tree]:
        """Those of the rollout and of the waiting moves. Each lacks a key that an earlier policy's move does."""
        call_of_row, columns = np.cumsum([0, *self._called]), np.arange(len(self.env_ids))
        new, old = self.player.take_extras(), self._moves.get("extras", {})
        if not call_of_row[-1]:
            new = tree.map(lambda leaf: leaf[None][:0], old)
        self._called, results = [], (dict[str, Tree](), dict[str, Tree]())
        for key, values in new.items():
            fits = key in old and _shapes(old[key], 0) == _shapes(values, 1)
            before = old[key] if fits else tree.map(lambda leaf: leaf[0], values)
            both = tree.map(lambda leaf, row: np.concatenate([row[None], leaf]), values, before)
            for result, rows, used in zip(results, (move_row, kept_row), (valid, self._waiting), strict=True):
                if fits or rows[used].all():
                    result[key] = tree.map(lambda leaf, rows=rows: leaf[call_of_row[rows], columns], both)
        return results

    def _infos(self, info: dict[str, Tree], step: np.ndarray, valid: np.ndarray) -> dict[str, Tree]:
        """The adapters' infos are `{key: {agent: value}}`."""
        builder, width = infos.InfoBuilder(), len(self.agents)
        cells = np.arange(valid.size).reshape(valid.shape)

        def add(
            into: infos.InfoBuilder, key: Any, values: Any, mask: Any, take: Callable[..., Any], j: int
        ) -> None:
            present = valid[:, j::width] & (True if mask is None else take(mask))
            if not present.any():
                return
            nested = isinstance(values, dict)
            inner = into.add((key,), cells[:, j::width][present], None if nested else take(values)[present])
            for item in infos.items(values) if nested else ():
                add(inner, *item, take, j)

        for j, agent in enumerate(map(str, self.agents)):
            places = step[:, j::width], self.env_ids[j::width]
            for key, by_agent, _ in infos.items(info):
                if agent in by_agent:
                    add(builder, key, by_agent[agent], by_agent[f"_{agent}"], lambda x, at=places: x[at], j)
        return builder.build(valid.shape)

    def state_dict(self) -> dict[str, Any]:
        states = [player.runner and player.runner.state for player in (self.player, self.opponent)]
        sums = self._episodes.returns, self._episodes.lengths
        return {
            "streams": (self._stream_id, self._start_step, self._waiting, *sums),
            "moves": self._moves,
            "states": states,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stream_id, self._start_step, self._waiting, *sums = state["streams"]
        (self._episodes.returns, self._episodes.lengths), self._moves = sums, state["moves"]
        for player, own in zip((self.player, self.opponent), state["states"], strict=True):
            if player.runner:
                player.runner.state = own


def _shapes(data: Tree, axis: int) -> dict[tree.Path, Any]:
    return {path: leaf.shape[axis:] for path, leaf in tree.flatten(data).items()}
