"""Everything that a buffer stores, laid out after the first rollout that it is given."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from briskrl import tree
from briskrl.collect.rollout import Rollout
from briskrl.replay.archive import Filled
from briskrl.replay.frames import Frames
from briskrl.replay.infos import Infos
from briskrl.replay.links import ROW, Links
from briskrl.replay.storage import Column, Storage, row_bytes
from briskrl.tree import Path, Tree


def layout_of(rollout: Rollout, extras: Tree) -> dict[str, Tree]:
    """Arrays with no rows, but the shapes and dtypes that every later rollout must have."""
    fixed = {"obs": rollout.obs_rows, "action": rollout.action, "extras": extras}
    return tree.map(lambda leaf: np.empty((0, *leaf.shape[2:]), leaf.dtype), fixed)


class Transitions:
    def __init__(self, storage: Storage, capacity: int, frame_stack: int, layout: dict[str, Tree]) -> None:
        self.layout = layout
        self._leaves = {root: tree.flatten(data) for root, data in layout.items()}
        obs = self._leaves["obs"]
        depths = {path: _depth(like, frame_stack) for path, like in obs.items()}
        if frame_stack > 1 and frame_stack not in depths.values():
            shapes = ", ".join(f"{tree.name('obs', path)} is {like.shape[1:]}" for path, like in obs.items())
            raise ValueError(
                f"frame_stack is {frame_stack}, but no observation has a first axis of that size: {shapes}. "
                "Stack the frames in the environment, with FrameStackObservation, or pass frame_stack=1."
            )
        plain = {"action": layout["action"], "extras": layout["extras"]}
        step_bytes = ROW.itemsize + sum(row_bytes(like) for like in tree.leaves(plain))
        step_bytes += sum(Frames.bytes_per_step(obs[path], depths[path]) for path in obs)
        storage.check_room(f"A buffer of {capacity:,} transitions", capacity * step_bytes)

        self.links = Links(storage.array((capacity,), ROW))
        self.frames = {path: Frames(storage, capacity, obs[path], depths[path]) for path in obs}
        self.plain = tree.map(lambda like: storage.column((capacity, *like.shape[1:]), like.dtype), plain)
        self.infos = Infos(storage, capacity)
        self._frame_tree = tree.unflatten(layout["obs"], self.frames.values())
        self._plain_leaves = {root: tree.flatten(columns) for root, columns in self.plain.items()}

    def prepare(self, rollout: Rollout, info: dict[str, Tree], extras: Tree) -> Callable[[], np.ndarray]:
        """Does all that can refuse the rollout, and changes no stored value.

        The function that it returns stores the rollout and gives the slots written. It may be called again.
        """
        grid = _check_grid(rollout)
        place = self.links.place(rollout)
        rows = self._check("obs", rollout.obs_rows, (grid[0] + 1, grid[1]))
        finals = self._check("obs", rollout.final_obs, (place.ends,))
        plain = {
            "action": self._check("action", rollout.action, grid),
            "extras": self._check("extras", extras, grid),
        }
        if not len(place.slot):
            self.links.write(place, rollout)  # Skipped steps still break their streams.
            return lambda: place.slot

        def kept(leaf: np.ndarray) -> np.ndarray:
            return leaf.reshape(grid[0] * grid[1], *leaf.shape[2:]).take(place.source, 0)

        filled = len(self.links)
        pending = [
            (pool, pool.prepare(place, rows[path], finals[path])) for path, pool in self.frames.items()
        ]
        if info or self.infos.columns:
            for path, leaf in tree.flatten(info).items():
                _check_leading("info", path, leaf, grid)
            info = self.infos.prepare(tree.map(kept, info), len(place.slot), filled)

        def write() -> np.ndarray:
            for pool, frames in pending:
                pool.write(place, frames, filled)
            for root, columns in self._plain_leaves.items():
                for path, column in columns.items():
                    column[place.slot] = kept(plain[root][path])
            if info:
                for column, values in zip(tree.leaves(self.infos.columns), tree.leaves(info), strict=True):
                    column[place.slot] = values
            self.links.write(place, rollout)
            return place.slot

        return write

    def read(self, ids: np.ndarray, n_step: int, gamma: float) -> dict[str, Tree]:
        """The transitions that begin at `ids`, which may have any shape."""
        first, last, reward, discount, terminated = self.links.follow(ids.ravel(), n_step, gamma)
        pairs = tree.map(lambda pool: pool.read(first, last, ids.shape), self._frame_tree)
        if ids.ndim > 1:
            first, reward, discount, terminated = (
                x.reshape(ids.shape) for x in (first, reward, discount, terminated)
            )

        def take(column: Column) -> np.ndarray:
            return column.take(first, 0)

        return {
            "obs": tree.map(lambda pair: pair[0], pairs),
            "action": tree.map(take, self.plain["action"]),
            "reward": reward,
            "next_obs": tree.map(lambda pair: pair[1], pairs),
            "discount": discount,
            "terminated": terminated,
            "info": tree.map(take, self.infos.columns) if self.infos.columns else {},
            "extras": tree.map(take, self.plain["extras"]) if self.plain["extras"] else {},
        }

    def rollout(self, ids: np.ndarray) -> Rollout:
        """Consecutive ids as one column."""
        fields = self.read(ids[:, None], 1, 1.0)
        extras, _ = fields.pop("extras"), fields.pop("discount")
        truncated = self.links.rows["truncated"][ids[:, None] % self.links.capacity]
        return replace(Rollout.from_arrays(**fields, truncated=truncated), extras=extras)

    def state(self) -> dict[str, Any]:
        filled = len(self.links)
        columns = {"rows": self.links.rows, "plain": self.plain, "info": self.infos.columns}
        return {
            "layout": self.layout,
            "links": self.links.state(),
            "frames": {path: pool.columns(filled) for path, pool in self.frames.items()},
            **tree.map(lambda column: Filled(column, filled), columns),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.links.restore(state["links"])
        for path, pool in self.frames.items():
            pool.restore(state["frames"][path], len(self.links))
        self.infos.columns = tree.map(
            lambda saved: self.infos.new_column(saved.shape, saved.dtype), state["info"]
        )
        columns = {"rows": self.links.rows, "plain": self.plain, "info": self.infos.columns}
        tree.map(lambda column, saved: saved.read_into(column), columns, state)

    def _check(self, root: str, data: Tree, leading: tuple[int, ...]) -> dict[Path, np.ndarray]:
        leaves, expected = tree.flatten(data), self._leaves[root]
        if leaves.keys() != expected.keys():
            have, want = (
                ", ".join(tree.name(root, path) for path in x) or "none" for x in (leaves, expected)
            )
            raise _changed(have, want)
        for path, leaf in leaves.items():
            like = expected[path]
            if leaf.shape != leading + like.shape[1:] or leaf.dtype != like.dtype:
                _check_leading(root, path, leaf, leading)
                have = f"{tree.name(root, path)} as {leaf.dtype} of shape {leaf.shape[len(leading) :]}"
                raise _changed(have, f"{like.dtype} of shape {like.shape[1:]}")
        return leaves


def _depth(like: np.ndarray, frame_stack: int) -> int:
    return frame_stack if like.shape[1:2] == (frame_stack,) and not like.dtype.hasobject else 1


def _changed(have: str, want: str) -> ValueError:
    return ValueError(
        f"The rollout has {have}, but the buffer holds {want}. A buffer keeps the layout of its first "
        "rollout: convert the data, or use another buffer."
    )


def _check_leading(root: str, path: Path, leaf: np.ndarray, leading: tuple[int, ...]) -> None:
    if leaf.shape[: len(leading)] != leading:
        raise ValueError(
            f"The rollout's {tree.name(root, path)} has shape {leaf.shape}, but must begin with {leading}. "
            "Build rollouts of your own with Rollout.from_arrays."
        )


def _check_grid(rollout: Rollout) -> tuple[int, int]:
    """The compiled loops check no bounds, so this comes before any of them."""
    grid = (len(rollout.reward), len(rollout.stream_id))
    for name in ("reward", "terminated", "truncated", "valid"):
        array = getattr(rollout, name)
        if array.shape != grid or array.dtype.kind not in ("biuf" if name == "reward" else "b"):
            raise ValueError(
                f"The rollout's {name} is {array.dtype} of shape {array.shape}. Rewards are numbers and "
                f"flags are bools, both of shape [steps, num_envs], which is {grid} here."
            )
    return grid
