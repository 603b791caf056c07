"""Everything that a buffer stores, laid out after the first rollout that it is given."""

from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from briskrl import specs, tree
from briskrl.collect.rollout import Rollout
from briskrl.envs import infos
from briskrl.envs.block import by_cell
from briskrl.replay.archive import ColumnToSave
from briskrl.replay.frames import Frames, Pending
from briskrl.replay.links import ROW, Links, Placement
from briskrl.replay.storage import Column, Storage, blank, chunks, copy_rows, row_bytes
from briskrl.tree import Path, Tree

# What `prepare` hands to `write`: the placement, each observation leaf's new frames, the other columns' new
# rows, and the number of rows stored before.
Prepared: TypeAlias = tuple[Placement, list[tuple[Frames, Pending]], list[tuple[Column, np.ndarray]], int]

_BOOL = np.dtype(bool)


def layout_of(rollout: Rollout, extras: Tree) -> dict[str, Tree]:
    """Arrays with no rows, but the shapes and dtypes that every later rollout must have."""
    fixed = {"obs": rollout.obs_rows, "action": rollout.action, "extras": extras}
    return tree.map(lambda leaf: np.empty((0, *leaf.shape[2:]), leaf.dtype), fixed)


class Transitions:
    def __init__(self, storage: Storage, capacity: int, frame_stack: int, layout: dict[str, Tree]) -> None:
        self.layout = layout
        self._field_layouts = {root: _FieldLayout(root, data) for root, data in layout.items()}
        obs = tree.flatten(layout["obs"])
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
        self.infos = _InfoColumns(storage, capacity)
        self._obs_leaves, self._columns = list(self.frames.values()), tree.leaves(self.plain)
        self._as_obs = tree.builder(layout["obs"])
        self._as_action = tree.builder(layout["action"])
        self._actions = tree.leaves(self.plain["action"])

    def prepare(self, rollout: Rollout, info: dict[str, Tree], extras: Tree) -> Prepared:
        """Does all that can refuse the rollout, and changes no stored value."""
        grid, expected = _check_grid(rollout), self._field_layouts
        place = self.links.place(rollout)
        rows = expected["obs"].leaves(rollout.obs_rows, (grid[0] + 1, grid[1]))
        finals = expected["obs"].leaves(rollout.final_obs, (place.ends,))
        plain = expected["action"].leaves(rollout.action, grid)
        if extras or self.layout["extras"]:
            plain += expected["extras"].leaves(extras, grid)
        filled, pending, values = self.links.added - self.links.oldest, [], []
        if not len(place.table):  # Skipped steps still break their streams.
            return place, [], [], filled
        for i, frames in enumerate(self._obs_leaves):
            pending.append((frames, frames.prepare(place, rows[i], finals[i])))
        for i, column in enumerate(self._columns):
            values.append((column, _kept(plain[i], place)))
        if info or self.infos.columns:
            for path, leaf in tree.flatten(info).items():
                _check_leading("info", path, leaf, grid)
            info = self.infos.prepare(tree.map(partial(_kept, place=place), info), len(place.table), filled)
            values += zip(tree.leaves(self.infos.columns), tree.leaves(info), strict=True)
        return place, pending, values, filled

    def write(self, rollout: Rollout, prepared: Prepared) -> None:
        """Stores the rollout. After an interruption, it may be called again."""
        place, pending, values, filled = prepared
        for frames, new in pending:
            frames.write(place, new, filled)
        for column, rows in values:
            column[place.slots] = rows
        self.links.write(place, rollout)

    def read(self, ids: np.ndarray, n_step: int, gamma: float) -> dict[str, Tree]:
        """The transitions that begin at `ids`, which may have any shape."""
        return self.gather(self.links.follow(ids.ravel(), n_step, gamma), ids.shape)

    def gather(self, followed: tuple[np.ndarray, ...], shape: tuple[int, ...]) -> dict[str, Tree]:
        """The transitions that `Links.follow` found, as a batch of this shape."""
        first, last, reward, discount, terminated = followed
        obs, next_obs = [], []
        for frames in self._obs_leaves:
            pair = frames.read(first, last, shape)
            obs.append(pair[0])
            next_obs.append(pair[1])
        if len(shape) > 1:
            first, reward, discount, terminated = (
                x.reshape(shape) for x in (first, reward, discount, terminated)
            )

        def take(column: Column) -> np.ndarray:
            return column.take(first, 0)

        return {
            "obs": self._as_obs(obs),
            "action": self._as_action(list(map(take, self._actions))),
            "reward": reward,
            "next_obs": self._as_obs(next_obs),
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
            "frames": {path: frames.columns(filled) for path, frames in self.frames.items()},
            **tree.map(lambda column: ColumnToSave(column, filled), columns),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.links.restore(state["links"])
        for path, frames in self.frames.items():
            frames.restore(state["frames"][path], len(self.links))
        self.infos.columns = tree.map(
            lambda saved: self.infos.new_column(saved.shape, saved.dtype), state["info"]
        )
        columns = {"rows": self.links.rows, "plain": self.plain, "info": self.infos.columns}
        tree.map(lambda column, saved: saved.read_into(column), columns, state)


class _InfoColumns:
    """The columns of `info`, whose keys come and go and whose types change from one rollout to the next."""

    def __init__(self, storage: Storage, capacity: int) -> None:
        self.storage, self.capacity = storage, capacity
        self.columns: dict[Any, Tree] = {}

    def prepare(self, info: dict[Any, Tree], rows: int, filled: int) -> dict[Any, Tree]:
        """Adds and widens columns until they can hold `info`, and returns it with exactly their structure."""
        self.columns, values = self._fit(self.columns, info, rows, filled)
        return values

    def _fit(self, column: Tree, value: Tree, rows: int, filled: int) -> tuple[Tree, Tree]:
        if value is None:
            return column, tree.map(lambda leaf: blank((rows, *leaf.shape[1:]), leaf.dtype), column)
        if isinstance(value, dict) and isinstance(column, dict | None):
            # Users' own arrays come without masks, and nothing else would tell a missing value from a zero.
            bare = [f"_{key}" for key in infos.value_keys(value) if f"_{key}" not in value]
            column, value = column or {}, value | {mask: np.ones(rows, bool) for mask in bare}
            pairs = {key: self._fit(column.get(key), value.get(key), rows, filled) for key in column | value}
            return {key: pair[0] for key, pair in pairs.items()}, {
                key: pair[1] for key, pair in pairs.items()
            }
        if not isinstance(value, np.ndarray):
            value = _as_objects(value, rows)
        if column is None:
            return self.new_column(value.shape[1:], value.dtype), value
        if isinstance(column, dict) or column.shape[1:] != value.shape[1:]:
            if isinstance(column, dict) or column.shape[1:] or not column.dtype.hasobject:
                slots = np.arange(filled)
                old = tree.map(lambda leaf: leaf.take(slots, 0), column)
                column = self.new_column((), np.dtype(object))
                column[slots] = _as_objects(old, filled)
            return column, _as_objects(value, rows)
        if column.dtype != value.dtype:
            column = self._widen(column, value, filled)
        return column, value

    def _widen(self, column: Column, value: np.ndarray, filled: int) -> Column:
        dtype = infos.common_dtype([np.empty_like(value[:0], column.dtype), value])
        stored = (column.take(slots, 0) for slots in chunks(column, filled))
        if dtype is None or (dtype != column.dtype and infos.would_round(stored, dtype)):
            dtype = np.dtype(object)
        if dtype == column.dtype:
            return column
        wider = self.new_column(column.shape[1:], dtype)
        copy_rows(column, wider, filled)
        return wider

    def new_column(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Column:
        self.storage.check_room("A key of info", self.capacity * row_bytes(np.empty((0, *shape), dtype)))
        return self.storage.column((self.capacity, *shape), dtype)


def _as_objects(values: Tree, rows: int) -> np.ndarray:
    return specs.objects(infos.unbatch(values, range(rows)))


class _FieldLayout:
    """The keys, shapes and dtypes that one field of every rollout must have."""

    def __init__(self, root: str, layout: Tree) -> None:
        self.root = root
        self.likes = {path: (like.shape[1:], like.dtype) for path, like in tree.flatten(layout).items()}
        self.lone = self.likes.get(())

    def leaves(self, data: Tree, leading: tuple[int, ...]) -> list[np.ndarray]:
        """Those of `data`, checked, in the layout's order."""
        lone = self.lone
        if lone and type(data) is np.ndarray and (data.shape, data.dtype) == (leading + lone[0], lone[1]):
            return [data]
        root, leaves = self.root, tree.flatten(data)
        if leaves.keys() != self.likes.keys():
            have, want = (
                ", ".join(tree.name(root, path) for path in x) or "none" for x in (leaves, self.likes)
            )
            raise _changed(have, want)
        for path, leaf in leaves.items():
            shape, dtype = self.likes[path]
            if leaf.shape != leading + shape or leaf.dtype != dtype:
                _check_leading(root, path, leaf, leading)
                have = f"{tree.name(root, path)} as {leaf.dtype} of shape {leaf.shape[len(leading) :]}"
                raise _changed(have, f"{dtype} of shape {shape}")
        return [leaves[path] for path in self.likes]


def _kept(leaf: np.ndarray, place: Placement) -> np.ndarray:
    rows = by_cell(leaf)
    return rows if place.sources is None else rows.take(place.sources, 0)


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
    reward, terminated, truncated, valid = (
        rollout.reward,
        rollout.terminated,
        rollout.truncated,
        rollout.valid,
    )
    grid = (len(reward), len(rollout.stream_id))
    if rollout.start_step.shape != grid[1:] or rollout.start_step.dtype.kind not in "iu":
        raise ValueError(
            f"The rollout's start_step is {rollout.start_step.dtype} of shape {rollout.start_step.shape}. "
            f"It needs a whole number for each of the {grid[1]} entries of stream_id."
        )
    if (
        grid == reward.shape == terminated.shape == truncated.shape == valid.shape
        and _BOOL is terminated.dtype is truncated.dtype is valid.dtype
        and reward.dtype.kind == "f"
    ):
        return grid
    for name in ("reward", "terminated", "truncated", "valid"):
        array = getattr(rollout, name)
        if array.shape != grid or array.dtype.kind not in ("biuf" if name == "reward" else "b"):
            raise ValueError(
                f"The rollout's {name} is {array.dtype} of shape {array.shape}. Rewards are numbers and "
                f"flags are bools, both of shape [steps, num_envs], which is {grid} here."
            )
    return grid
