"""What surrounds each round of a run: evaluation, the callback, metrics, checkpoints and the display."""

import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np

from briskrl.envs.sources import exists, wrapper_list
from briskrl.training import restoring, signals
from briskrl.training.display import display
from briskrl.training.environments import can_wrap
from briskrl.training.finite import check_weights
from briskrl.training.folder import Folder
from briskrl.training.log import Log
from briskrl.training.names import load_algo, load_object
from briskrl.training.record import Record
from briskrl.training.run import Run
from briskrl.training.tester import Tester

_STOPPING = "saving when this round ends. Ctrl-C again stops at once."


class Experiment:
    """`arguments` are those of `train`. What it opens is closed with `stack`.

    A round is open from its learning until its callback has returned and its row is written. A checkpoint of an
    open round, which a signal during a long evaluation leaves, resumes with that evaluation.
    """

    def __init__(self, stack: ExitStack, arguments: dict[str, Any], recorded: bool) -> None:
        self._stack, options = stack, dict(arguments)
        algo, env = load_algo(options.pop("algo")), options.pop("env")
        eval_env, wrappers = options.pop("eval_env", None), options.pop("wrappers", ())
        network, self._callback = (load_object(options.pop(name, None)) for name in ("network", "callback"))
        if self._callback is not None and not callable(self._callback):
            raise TypeError(f"callback must be a function that takes the run, not {self._callback!r}.")
        wrappers = wrapper_list(map(load_object, wrappers) if type(wrappers) in (list, tuple) else wrappers)
        sheltered = [partial(signals.shelter, os.getpid())] * recorded
        # An instance is never stepped behind its owner's back, so its episodes are not replayed.
        added = [*sheltered, restoring.record] if recorded and not exists(env) else []
        self.run = run = stack.enter_context(
            Run(algo, env, network=network, wrappers=wrappers + added, **options)
        )
        shared = {name: options[name] for name in ("env_kwargs", "timeout_s", "restarts") if name in options}
        self._tester = Tester(run, env, eval_env, shared | {"wrappers": wrappers + sheltered})
        stack.callback(self._tester.close)
        self._environments = restoring.Environments(
            run, recorded and can_wrap(env) and not run.settings.actors
        )
        settings = {field.name: getattr(run.settings, field.name) for field in fields(run.settings)}
        self._arguments = {name: x for name, x in arguments.items() if x is not None} | settings
        self._kept: tuple[Folder, Log] | None = None
        self._open = False
        self._closed_at = self._logged_at = 0  # the steps of the last whole round, and of the last row
        self._saved: tuple[int, bool] | None = None
        self._seconds, self._clock = 0.0, time.perf_counter()

    def record(self) -> Record:
        return Record.of(self._arguments, self.run.agent)

    def keep_in(self, folder: Folder) -> None:
        self._kept = folder, self._stack.enter_context(closing(Log(folder.path, self._logged_at)))

    def finish(self, progress: bool) -> None:
        with self._display(progress) as refresh:
            while not self._over:  # again after a signal whose own handler lets the program go on
                with self._signals() as caught:
                    while not (self._over or caught):
                        if self._open_round(caught):
                            self._close_round()
                            refresh()
                    self._save(announce=bool(caught))

    def rounds(self, progress: bool) -> Iterator[Run]:
        """Between two rounds the caller's code runs, so there the signal handlers are the caller's."""
        with self._display(progress) as refresh:
            while not self._over:
                with self._signals() as caught:
                    self._open_round(caught)
                    if caught:
                        self._save(announce=True)
                        continue
                try:
                    yield self.run
                except GeneratorExit:
                    self.run.stop()
                self._close_round()
                refresh()
            self._save()

    @property
    def _over(self) -> bool:
        return self.run.finished and not self._open

    def _display(self, progress: bool) -> AbstractContextManager[Callable[[], None]]:
        if progress and self._kept:
            steps = self.run.agent.steps
            resumed = f", {'finished at' if self._over else 'from'} step {steps:,}" * (steps > 0)
            print(f"Run: {self._kept[0].path}{resumed}", file=sys.stderr)
        self._clock = time.perf_counter()
        return display(self.run, progress)

    def _signals(self) -> AbstractContextManager[list[int]]:
        return signals.deferred(_STOPPING) if self._kept else nullcontext([])

    def _due(self, every_steps: int) -> bool:
        return every_steps > 0 and self.run.agent.steps // every_steps > self._closed_at // every_steps

    def _open_round(self, caught: list[int]) -> bool:
        """Learns, and evaluates if that is due. False if a signal cut the evaluation short."""
        run, tester = self.run, self._tester
        if not self._open:
            run.advance()
            self._open = True
        run.evaluation = None
        if tester.every_steps and (self._due(tester.every_steps) or run.agent.steps >= run.settings.steps):
            run.evaluation = tester.test(lambda: caught)
            if run.evaluation is None:
                return not caught
            score = run.evaluation.mean
            run.scores = {
                "test_return": score,
                "best_return": float(np.fmax(score, run.scores.get("best_return", score))),
            }
            if self._kept:
                self._kept[0].save_if_best(run, score)
        return True

    def _close_round(self) -> None:
        run = self.run
        if self._callback:
            self._callback(run)
        now = time.perf_counter()
        self._seconds, self._clock = self._seconds + now - self._clock, now
        if run.evaluation or run.finished:
            check_weights(getattr(run.algo, "state_dict", dict)(), run.agent.steps)
        if self._due(run.settings.log_every_steps) or run.evaluation or run.finished:
            self._log()
        every_steps = run.settings.checkpoint_every_steps
        if isinstance(every_steps, int):
            # The first round's shows at once if something cannot be stored.
            due = self._due(every_steps) or self._saved is None
        else:
            due = self._kept is not None and self._kept[0].time_to_save()
        self._open, self._closed_at = False, run.agent.steps
        if due:
            self._save()
        if run.finished and run.infos.unseen:
            warnings.warn(f"No step reported the info_keys {sorted(run.infos.unseen)}.", stacklevel=2)

    def _log(self) -> None:
        run = self.run
        if self._kept:
            row = {name: x for name, x in run.metrics.items() if run.evaluation or name not in run.scores}
            self._kept[1].add({"steps": run.agent.steps, "seconds": round(self._seconds, 3)} | row)
        run.infos.sums.clear()
        self._logged_at = run.agent.steps

    def _save(self, announce: bool = False) -> None:
        run = self.run
        if not self._kept:
            return
        folder, log = self._kept
        if self._saved != (run.agent.steps, self._open):
            log.sync()
            loop: dict[str, Any] = {
                "open": self._open,
                "closed_at": self._closed_at,
                "logged_at": self._logged_at,
            }
            loop["seconds"] = self._seconds
            folder.save(run.state_dict() | self._environments.state_dict() | {"loop": loop})
            self._saved = run.agent.steps, self._open
        if announce:
            print(f"Saved at step {run.agent.steps:,}. The run to resume is {folder.path}", file=sys.stderr)

    def restore(self, state: dict[str, Any]) -> None:
        run, loop = self.run, state["loop"]
        run.load_state_dict(state)
        self._open, self._closed_at, self._logged_at = loop["open"], loop["closed_at"], loop["logged_at"]
        self._seconds, self._saved = loop["seconds"], (run.agent.steps, self._open)
        self._environments.load_state_dict(state)
