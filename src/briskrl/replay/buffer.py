"""The replay buffer that users see."""

import math
import numbers
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from briskrl.collect.rollout import Rollout
from briskrl.envs import infos
from briskrl.errors import count, unknown
from briskrl.replay import archive
from briskrl.replay.batch import Batch, Prefetcher, deliver, resolve, stage
from briskrl.replay.hindsight import Hindsight
from briskrl.replay.links import NONE, SLOT
from briskrl.replay.mixing import mix, spread
from briskrl.replay.samplers import SAMPLERS, Prioritized, Sampler, Uniform, WithoutReplacement, draw_windows
from briskrl.replay.storage import Storage
from briskrl.replay.transitions import Prepared, Transitions, layout_of
from briskrl.tree import Tree

_MOST_ROWS = 10**8  # of a batch


class ReplayBuffer:
    """A replay buffer that keeps the newest `capacity` transitions, from any number of environments.

    It stores each observation once, and still gives the true next observation at the end of an episode.

    Args:
        capacity: The largest number of transitions to keep.
        storage: "array" keeps arrays in memory, "memmap" keeps them in temporary files, and "list" keeps each
            transition by itself.
        sampler: "uniform", "without_replacement" or "prioritized".
        n_step: The largest number of steps that a sampled transition spans.
        gamma: The discount of the rewards over those steps.
        frame_stack: The number of frames on the first axis of an observation. Each frame is then stored once.
        info_keys: The keys of a rollout's `info` to keep, or `None` for all of them.
        extras_keys: The keys of a rollout's `extras` to keep, or `None` for all of them.
        alpha: The exponent of the priorities.
        beta: The exponent of the importance weights.
        path: The folder for the files of "memmap". By default, it is the system's temporary folder.
        prefetch: Whether each call of `sample` also draws the next batch, and has a thread gather it.
        seed: The seed of the buffer's own random generator.
    """

    def __init__(
        self,
        capacity: int,
        *,
        storage: str = "array",
        sampler: str = "uniform",
        n_step: int = 1,
        gamma: float = 0.99,
        frame_stack: int = 1,
        info_keys: Sequence[str] | None = (),
        extras_keys: Sequence[str] | None = (),
        alpha: float = 0.6,
        beta: float = 0.4,
        path: str | os.PathLike[str] | None = None,
        prefetch: bool = False,
        seed: int | None = None,
    ) -> None:
        if sampler not in SAMPLERS:
            raise unknown("sampler", sampler, SAMPLERS)
        self._settings: dict[str, Any] = {
            "capacity": count("capacity", capacity),
            "storage": str(storage),
            "sampler": str(sampler),
            "n_step": count("n_step", n_step),
            "gamma": _number("gamma", gamma, 1),
            "frame_stack": count("frame_stack", frame_stack),
            "info_keys": _keys(info_keys),
            "extras_keys": _keys(extras_keys),
            "alpha": _number("alpha", alpha, 10),
            "beta": _number("beta", beta, 1),
            "path": None if path is None else os.fspath(path),
            "prefetch": bool(prefetch),
        }
        self._storage = Storage(storage, self._settings["path"])
        self._rng = np.random.default_rng(seed)
        self._prefetcher = Prefetcher()
        self._lock = threading.Lock()
        self._contents: tuple[Transitions, Sampler] | None = None  # Laid out by the first rollout.
        self._hindsight: Hindsight | None = None

    @property
    def capacity(self) -> int:
        return self._settings["capacity"]

    @property
    def beta(self) -> float:
        """The exponent of the importance weights. Assign to it to anneal it."""
        return self._settings["beta"]

    @beta.setter
    def beta(self, beta: float) -> None:
        self._settings["beta"] = _number("beta", beta, 1)

    def __len__(self) -> int:
        return len(self._contents[0].links) if self._contents else 0

    def __repr__(self) -> str:
        return f"<ReplayBuffer of {len(self):,} transitions, capacity {self.capacity:,}>"

    def add(self, rollout: Rollout) -> None:
        """Stores the valid steps of a rollout. Once the buffer is full, they replace the oldest transitions.

        If the rollout is refused with an error, the buffer stays as it was.
        """
        if not isinstance(rollout, Rollout):
            raise TypeError(
                f"add takes a Rollout, not a {type(rollout).__name__}. Build one with Rollout.from_arrays."
            )
        if type(rollout.reward) is not np.ndarray:
            rollout = rollout.to(None)
        info_keys, extras_keys = self._settings["info_keys"], self._settings["extras_keys"]
        info = {} if info_keys == [] else infos.select(rollout.info, info_keys)
        extras = {} if extras_keys == [] else _chosen_extras(rollout.extras, extras_keys)
        with self._lock:
            self._prefetcher.wait()
            contents = self._contents or self._lay_out(layout_of(rollout, extras))
            prepared = contents[0].prepare(rollout, info, extras)
            try:
                self._commit(contents, rollout, prepared)
            except KeyboardInterrupt:
                # The caller may well save the buffer on the way out, so leave no row half written.
                self._commit(contents, rollout, prepared)
                raise

    def _commit(self, contents: tuple[Transitions, Sampler], rollout: Rollout, prepared: Prepared) -> None:
        store, sampler = contents
        store.write(rollout, prepared)
        if type(sampler) is Prioritized:
            sampler.admit(prepared[0].table[:, SLOT].copy())
        self._contents = contents

    def sample(
        self,
        batch_size: int,
        device: Any = None,
        sequence: int | None = None,
        *,
        pad: bool = False,
        hindsight: Any = None,
        hindsight_share: float = 0.8,
        dataset: "ReplayBuffer | None" = None,
        dataset_share: float = 0.5,
    ) -> Batch:
        """Draws a `Batch`. Its arrays are your own, so later calls do not change them.

        Args:
            batch_size: The number of transitions, or of sequences.
            device: If given, the batch holds tensors on this device instead of NumPy arrays.
            sequence: If given, each array is `[sequence, batch_size, ...]`, and each column holds consecutive steps of
                one episode. Episodes with fewer stored steps are skipped, unless `pad` is set.
            pad: Whether to draw those shorter episodes too. Their last step is repeated to the end of the column, with
                a `weight` of 0 and an `index` of -1.
            hindsight: An environment with `compute_reward`. Some transitions then get a new goal, which their episode
                went on to achieve.
            hindsight_share: The share of the batch that gets a new goal.
            dataset: Another buffer, from which part of the batch is drawn uniformly.
            dataset_share: The share of the batch that comes from `dataset`.
        """
        length = None if sequence is None else count("sequence", sequence, 1, _MOST_ROWS)
        request = count("batch_size", batch_size, 1, _MOST_ROWS), length, bool(pad)
        device = resolve(device)
        if hindsight is not None or dataset is not None:
            if length is not None or self._settings["prefetch"]:
                other = "prefetch" if length is None else "sequence"
                raise ValueError(
                    f"{other} cannot be used with hindsight or a dataset. Leave one of them out."
                )
            goals = hindsight, _number("hindsight_share", hindsight_share, 1)
            fields = self._mixed(request[0], goals, dataset, _number("dataset_share", dataset_share, 1))
            return deliver(stage(fields, device), device)
        with self._lock:
            staged = self._prefetcher.take(request, device) or stage(
                self._read(*self._draw(*request)), device
            )
            if self._settings["prefetch"]:
                drawn = self._draw(*request)
                self._prefetcher.start(request, device, lambda: self._read(*drawn))
        return deliver(staged, device)

    def epoch(self, batch_size: int, device: Any = None) -> Iterator[Batch]:
        """Yields batches that hold every transition once, in random order. The last batch may be smaller.

        The `sampler` has no effect on it.
        """
        batch_size, device = count("batch_size", batch_size), resolve(device)
        with self._lock:
            order = WithoutReplacement(self._filled()[0].links, self._rng)
            order.shuffle()
        while True:
            with self._lock:
                if not len(ids := order.rest_of_epoch(batch_size)):
                    return
                fields = self._read(ids, ids, np.ones(len(ids)))
            yield deliver(stage(fields, device), device)

    def episodes(self) -> Iterator[Rollout]:
        """Yields the stored steps of each episode as a `Rollout` with one column, oldest episode first."""
        with self._lock:
            runs = self._contents[0].links.runs() if self._contents and len(self) else []
        for ids in runs:
            with self._lock:
                store = self._filled()[0]
                if not len(ids := ids[ids >= store.links.oldest]):
                    continue
                rollout = store.rollout(ids)
            yield rollout

    def update_priorities(self, index: Any, priority: Any) -> None:
        """Sets the priority of each transition in a batch's `index`.

        Padding is ignored, and so are transitions that have been overwritten since they were sampled.
        """
        ids, masses = _masses(index, priority, self._settings["alpha"])
        with self._lock:
            store, sampler = self._filled()
            if ids.max(initial=NONE) >= store.links.added:
                raise ValueError(
                    f"No transition in this buffer has had the index {ids.max()}. Pass the `index` of a batch that "
                    "was sampled from this buffer."
                )
            if isinstance(sampler, Prioritized):
                sampler.update(ids, masses)

    def save(self, path: str | os.PathLike[str], *, allow_pickle: bool = False) -> None:
        """Writes the buffer to one file. The buffer that `load` reads from it behaves exactly as this one would."""
        with self._lock:
            state = {
                "settings": self._settings,
                "rng": self._rng.bit_generator.state,
                "prefetched": self._prefetcher.state(),
                "contents": self._contents and [part.state() for part in self._contents],
            }
            archive.write(Path(path).expanduser(), state, allow_pickle)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        allow_pickle: bool = False,
        memmap_path: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Reads a buffer that `save` wrote. With `memmap_path`, its data is kept in files in that folder."""
        moved = {} if memmap_path is None else {"storage": "memmap", "path": memmap_path}
        with archive.read(Path(path).expanduser(), allow_pickle) as state:
            buffer = cls(**state["settings"] | moved)
            buffer._rng.bit_generator.state = state["rng"]
            buffer._prefetcher.restore(state["prefetched"])
            if state["contents"]:
                buffer._contents = buffer._lay_out(state["contents"][0]["layout"])
                for part, saved in zip(buffer._contents, state["contents"], strict=True):
                    part.restore(saved)
        return buffer

    def _lay_out(self, layout: dict[str, Tree]) -> tuple[Transitions, Sampler]:
        store = Transitions(self._storage, self.capacity, self._settings["frame_stack"], layout)
        return store, SAMPLERS[self._settings["sampler"]](store.links, self._rng)

    def _filled(self) -> tuple[Transitions, Sampler]:
        if not self._contents or not self._contents[0].links.added:
            raise ValueError("The buffer is empty. Add a rollout first.")
        return self._contents

    def _draw(self, n: int, length: int | None, pad: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ids to read, and the batch's index and weight."""
        _, sampler = self._filled()
        drawn, index = (sampler.draw(n), None) if length is None else draw_windows(sampler, n, length, pad)
        weight = sampler.weights(drawn, self.beta) if isinstance(sampler, Prioritized) else _ones(n)
        if index is None:
            return drawn, drawn, weight
        # Ids rise along an episode, so the running maximum repeats the last step over the padding.
        return np.maximum.accumulate(index), index, np.where(index == NONE, 0, weight)

    def _mixed(self, n: int, goals: tuple[Any, float], dataset: Any, share: float) -> dict[str, Tree]:
        if not isinstance(dataset, ReplayBuffer | None):
            raise TypeError(f"dataset must be a ReplayBuffer, not a {type(dataset).__name__}.")
        if dataset is not None and not len(dataset):
            raise ValueError("The dataset is an empty buffer. Add rollouts to it first.")
        from_dataset = 0 if dataset is None else len(spread(n, share)[0])
        how = self._rng, self._settings["n_step"], self._settings["gamma"], *goals
        with self._lock:
            ids, index, weight = self._draw(max(n - from_dataset, 1), None, False)
            fields = self._relabelled(ids, *how) | {"index": index, "weight": weight}
        if dataset is None:
            return fields
        # With this buffer's generator, so that its state is all there is to save.
        with dataset._lock:
            ids = Uniform(dataset._filled()[0].links, self._rng).draw(max(from_dataset, 1))
            return mix(fields, dataset._relabelled(ids, *how), n, share)

    def _relabelled(
        self, ids: np.ndarray, rng: np.random.Generator, n_step: int, gamma: float, env: Any, share: float
    ) -> dict[str, Tree]:
        store = self._filled()[0]
        if env is None or not len(rows := spread(len(ids), share)[0]):
            return store.read(ids, n_step, gamma)
        if self._hindsight is None or self._hindsight.env is not env:
            self._hindsight = Hindsight(env, store)
        return self._hindsight.read(ids, rows, rng.random(len(rows)), n_step, gamma)

    def _read(self, ids: np.ndarray, index: np.ndarray, weight: np.ndarray) -> dict[str, Tree]:
        fields = self._filled()[0].read(ids, self._settings["n_step"], self._settings["gamma"])
        fields["index"], fields["weight"] = index, weight
        return fields


def _ones(n: int) -> np.ndarray:
    """`np.ones`, at a third of its cost."""
    ones = np.empty(n)
    ones.fill(1.0)
    return ones


def _number(name: str, value: Any, most: float) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= most:
        raise ValueError(f"{name} must be a number from 0 to {most}, not {value!r}.")
    return float(value)


def _keys(keys: Sequence[str] | None) -> list[str] | None:
    return None if keys is None else [keys] if isinstance(keys, str) else list(keys)


def _chosen_extras(extras: dict[str, Tree], keys: list[str] | None) -> dict[str, Tree]:
    try:
        return extras if keys is None else {key: extras[key] for key in keys}
    except KeyError as error:
        raise ValueError(
            f"extras_keys names {error}, but the rollout's extras are {list(extras)}. "
            "Have the policy return it, or leave it out of extras_keys."
        ) from None


def _masses(index: Any, priority: Any, alpha: float) -> tuple[np.ndarray, np.ndarray]:
    """Flat ids, and `priority ** alpha` for each."""
    if hasattr(index, "detach"):
        index = index.numpy(force=True)
    if hasattr(priority, "detach"):
        priority = priority.cpu().double().numpy(force=True)
    ids, priority = np.asarray(index), np.asarray(priority, np.float64)
    if ids.dtype.kind not in "iu" or priority.shape != ids.shape[ids.ndim - priority.ndim :]:
        raise ValueError(
            f"index is {ids.dtype} of shape {ids.shape}, and priority has shape {priority.shape}. "
            "Pass a batch's index, and a priority for each of its entries or for each sequence."
        )
    if priority.shape != ids.shape:
        priority = np.broadcast_to(priority, ids.shape)
    priority = priority.ravel()
    least, most = float(priority.min(initial=1)), float(priority.max(initial=1))
    if not (least >= 0 and alpha * math.log10(most) < 280):  # Past that, a sum of masses could overflow.
        raise ValueError(
            f"A priority is {most if least >= 0 else least}, but each must be finite and not negative. "
            "Pass absolute errors, and check that training has not diverged."
        )
    masses = priority**alpha if alpha else np.sign(priority)
    return ids.astype(np.int64, copy=False).ravel(), masses
