"""The feeds of algorithms that learn from batches: of their own past steps, or of a fixed dataset."""

import math
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import BadZipFile

import numpy as np

from briskrl import specs, tree
from briskrl.algos.schedules import scheduled
from briskrl.errors import require
from briskrl.replay import Batch, ReplayBuffer
from briskrl.spaces import observes_mask

if TYPE_CHECKING:
    from briskrl.training.run import Run

_LEAST_PRIORITY = 1e-6  # so that every transition can be drawn again
_ROUND = 16  # steps or updates in one `advance`, which spreads the loop's own cost over them
_AHEAD_BYTES = 2**20
_CHECK_ROWS = 1024


def _buffer_options(settings: Any) -> dict[str, Any]:
    # Spawned, since the bare seed is also that of the agent's own generator.
    rng = np.random.default_rng(np.random.SeedSequence(settings.seed, spawn_key=(2,)))
    return {
        "n_step": settings.n_step,
        "gamma": settings.gamma,
        "frame_stack": settings.frame_stack,
        "seed": rng,
    }


class Replay:
    """Off-policy: after the warm-up, each `update_every_steps` steps earn `updates_per_round` updates."""

    def __init__(self, settings: Any) -> None:
        self.rollout_steps = math.ceil(settings.update_every_steps / settings.num_envs)
        self.buffer: ReplayBuffer | None = None  # The settings are final only once the spaces are known.

    def advance(self, run: "Run") -> None:
        settings: Any = run.settings
        if self.buffer is None:
            self.buffer = self._new_buffer(settings)
            if settings.steps <= settings.warmup_steps:
                warnings.warn(
                    f"This run will learn nothing: its {settings.steps:,} steps all fall within warmup_steps="
                    f"{settings.warmup_steps:,}. Raise steps, or lower warmup_steps.",
                    stacklevel=2,
                )
        if settings.prioritized:
            self.buffer.beta = scheduled("linear", run.algo.progress, settings.priority_beta, 1.0)
        turns = math.ceil(_ROUND / max(settings.update_every_steps, settings.updates_per_round))
        batches = self._batches(run, self.buffer, min(turns * settings.updates_per_round, _ROUND))
        for _ in range(turns):
            self._collect(run, self.buffer, warming_up=run.agent.steps < settings.warmup_steps)
            earned = (run.agent.steps - settings.warmup_steps) // settings.update_every_steps
            for _ in range(earned * settings.updates_per_round - run.agent.updates):
                run.update(batch := next(batches))
                if settings.prioritized:
                    self.buffer.update_priorities(batch.index, _priority(run.algo) + _LEAST_PRIORITY)
            if run.finished:
                break

    def _batches(self, run: "Run", buffer: ReplayBuffer, count: int) -> Iterator[Batch]:
        """Small uniform batches are drawn `count` at a time, since the cost of a draw is nearly all fixed."""
        settings: Any = run.settings
        length, size = settings.sequence_length if settings.recurrent else None, settings.batch_size
        obs_bytes = sum(leaf.nbytes for leaf in tree.leaves(specs.of(run.envs.observation_space)))
        while length or settings.prioritized or count * size * obs_bytes > _AHEAD_BYTES:
            yield buffer.sample(size, run.device, length, pad=True)
        while True:
            fields = vars(buffer.sample(count * size, run.device))
            parts = tree.map(lambda leaf: iter(leaf.reshape(count, size, *leaf.shape[1:])), fields)
            yield from [Batch(**tree.map(next, parts)) for _ in range(count)]

    def _new_buffer(self, settings: Any) -> ReplayBuffer:
        options = _buffer_options(settings)
        if settings.recurrent:  # The algorithm adds up its n steps itself, along each sequence.
            options |= {"n_step": 1, "extras_keys": ["state"]}
        sampler = "prioritized" if settings.prioritized else "uniform"
        return ReplayBuffer(settings.buffer_size, sampler=sampler, alpha=settings.priority_alpha, **options)

    def _collect(self, run: "Run", buffer: ReplayBuffer, warming_up: bool) -> None:
        # Only the policy knows which actions a mask allows, and what its memory holds.
        if not warming_up or run.settings.recurrent or observes_mask(run.envs.observation_space):
            buffer.add(run.collect())
            return
        policy, run.envs.policy = run.envs.policy, None
        try:
            buffer.add(run.collect())
        finally:
            run.envs.policy = policy

    def state_dict(self) -> dict[str, Any]:
        return {"buffer": self.buffer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.buffer = state["buffer"]


def _priority(algo: Any) -> Any:
    if not hasattr(algo, "priority"):
        raise ValueError(
            f"prioritized=True needs {type(algo).__name__}.update to set `self.priority` to the size of each "
            "transition's error. Set it, or turn prioritized off."
        )
    return algo.priority


class Dataset:
    """Offline: every step of the run is one update, and the environments stand still."""

    rollout_steps = 1

    def __init__(self, settings: Any) -> None:
        options = _buffer_options(settings)
        self.rng = options["seed"]
        self.buffer = _load(settings.dataset, options)
        for batch in self.buffer.epoch(_CHECK_ROWS):
            _check_finite(batch)
        self.example = self.buffer.sample(1)

    def advance(self, run: "Run") -> None:
        settings: Any = run.settings
        _check_fits(self.example.obs, run.envs.observation_space, "obs")
        _check_fits(self.example.action, run.envs.action_space, "action")
        for _ in range(min(_ROUND, settings.steps - run.agent.steps)):
            run.update(self.buffer.sample(settings.batch_size, run.device))
            run.agent.steps += 1

    def state_dict(self) -> dict[str, Any]:
        return {"rng": self.rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state = state["rng"]


def _load(dataset: Any, options: dict[str, Any]) -> ReplayBuffer:
    """A new buffer, so that the run's own discount, n steps and generator apply, and the user's is untouched."""
    from briskrl.interop.d4rl import from_d4rl
    from briskrl.interop.minari import from_minari

    if isinstance(dataset, ReplayBuffer):
        if not len(dataset):
            raise ValueError("The dataset is an empty buffer. Add rollouts to it first.")
        buffer = ReplayBuffer(len(dataset), **options)
        for episode in dataset.episodes():
            buffer.add(episode)
        return buffer
    if not isinstance(dataset, str):
        raise ValueError(
            "An offline algorithm needs dataset=: a Minari id, a ReplayBuffer or the file that it saved, or a "
            f"D4RL-style .npz or HDF5 file. It got {'nothing' if dataset is None else type(dataset).__name__}."
        )
    path = Path(dataset).expanduser()
    if not path.is_file():
        if not re.search(r"-v\d+$", dataset):
            raise FileNotFoundError(
                f"The dataset {dataset!r} is not a file, nor a Minari id, which ends in -vN."
            )
        return from_minari(dataset, **options)[0]
    if path.suffix.lower() not in (".npz", ".h5", ".hdf5"):
        return _load(ReplayBuffer.load(path), options)
    reader: Any = np.lib.npyio.NpzFile if path.suffix.lower() == ".npz" else require("h5py", "offline").File
    try:
        with reader(str(path)) as data:
            return from_d4rl(data, **options)
    except (BadZipFile, OSError) as error:
        raise ValueError(f"{path} is cut short, damaged, or not a {path.suffix} file ({error}).") from error


def _check_finite(batch: Batch) -> None:
    for root in ("obs", "action", "reward", "next_obs"):
        for path, leaf in tree.flatten(getattr(batch, root)).items():
            if leaf.dtype.kind == "f" and not np.isfinite(leaf).all():
                raise ValueError(
                    f"The dataset has a NaN or infinite {tree.name(root, path)}. Mend or drop those episodes."
                )


def _check_fits(data: Any, space: Any, root: str) -> None:
    try:
        for leaf in tree.leaves(specs.of(space)):
            leaf.conform(leaf.pick(data, root)[0], root)
    except specs.SpaceMismatch as error:
        raise ValueError(
            f"The dataset has {error}. Name the environment, with the wrappers, that it was recorded in."
        ) from None
