"""What surrounds each round of a run: evaluation, the callback, metrics, checkpoints and the progress display."""

import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import torch

from briskrl import algos, rules, tree
from briskrl.algos.settings import builtin_value
from briskrl.envs.sources import exists, wrapper_list
from briskrl.runs import agent_file, metrics
from briskrl.runs.arguments import load_algo, load_object, load_settings
from briskrl.runs.env_state import EnvState, log_actions
from briskrl.runs.folder import Folder
from briskrl.runs.interruptions import deferred_signals, shelter
from briskrl.runs.record import Record
from briskrl.training.agent import Agent
from briskrl.training.evaluation import Evaluator, can_wrap
from briskrl.training.loop import Run, use_eval_mode

_STOPPING = "saving when this round ends. Ctrl-C again stops at once."
_LIVE_EVERY_S = 0.2
_LINES_EVERY_S = 5.0


class Session:
    """One call of `train` or `resume`. `arguments` are those of `train`, and `stored` says that it has a folder.
    What it opens is closed with `stack`.

    A round is open from its learning until its callback has returned and its row is written. A checkpoint of an
    open round, which a signal during a long evaluation leaves, resumes with that evaluation.
    """

    def __init__(self, stack: ExitStack, arguments: dict[str, Any], stored: bool) -> None:
        self._stack, options = stack, dict(arguments)
        algo, env = load_algo(options.pop("algo")), options.pop("env")
        options = load_settings(options, algos.settings_class(algo))
        eval_env, wrappers = options.pop("eval_env", None), options.pop("wrappers", ())
        network, callback = (load_object(options.pop(name, None)) for name in ("network", "callback"))
        callbacks = callback if type(callback) in (list, tuple) else [callback] * (callback is not None)
        self._callbacks = list(map(load_object, callbacks))
        if not all(map(callable, self._callbacks)):
            raise TypeError(
                f"callback must be a function that takes the run, or a list of them, not {callback!r}."
            )
        wrappers = wrapper_list(map(load_object, wrappers) if type(wrappers) in (list, tuple) else wrappers)
        sheltered = [partial(shelter, os.getpid())] * stored
        # An instance is never stepped behind its owner's back, so its episodes are not rerun.
        added = [*sheltered, log_actions] if stored and not exists(env) and can_wrap(env) else []
        self.run = run = stack.enter_context(
            Run(algo, env, network=network, wrappers=wrappers + added, **options)
        )
        shared = {name: options[name] for name in ("env_kwargs", "timeout_s", "restarts") if name in options}
        self._evaluator = Evaluator(
            run.agent, run.settings, env, eval_env, shared | {"wrappers": wrappers + sheltered}, run.is_game
        )
        stack.callback(self._evaluator.close)
        self.record = _describer(arguments, run.settings, run.agent)
        kept = {name: x for name, x in arguments.items() if name not in agent_file.LEFT_OUT}
        run.agent._algo, run.agent._record = run.algo, _describer(kept, run.settings, run.agent)
        self._env_state = EnvState(run.envs, stored and can_wrap(env) and not run.settings.actors)
        self._kept: tuple[Folder, metrics.Writer] | None = None
        self._user_keys: set[str] = set()
        self._open = False
        self._closed_at = self._logged_at = 0  # the steps of the last whole round, and of the last row
        self._saved: tuple[int, bool] | None = None
        self._seconds, self._clock = 0.0, time.perf_counter()

    def keep_in(self, folder: Folder) -> None:
        writer = self._stack.enter_context(
            closing(metrics.Writer(folder.path, self._logged_at, folder.check))
        )
        self._kept, self.run.envs._check_attr = (folder, writer), folder.check_storable

    def save_again(self, folder: Folder) -> None:
        """For a state that changed as it was restored, before the record that would hide the reason is written."""
        folder.save(self._state(), builtin_value(self.run.settings, "keep_checkpoints"))

    def finish(self, progress: bool) -> None:
        with self._display(progress) as refresh:
            while not self._over:  # again after a signal whose own handler lets the program go on
                with self._signals() as caught:
                    while not (self._over or caught):
                        if self._open_round(caught):
                            self._close_round()
                            refresh()
                    self._save(announce=bool(caught))
        use_eval_mode(self.run.agent.policy)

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
        use_eval_mode(self.run.agent.policy)

    @property
    def _over(self) -> bool:
        return self.run.finished and not self._open

    def _display(self, progress: bool) -> AbstractContextManager[Callable[[], None]]:
        if progress and self._kept:
            steps = self.run.agent.steps
            resumed = f", {'finished at' if self._over else 'from'} step {steps:,}" * (steps > 0)
            print(f"Run: {self._kept[0].path}{resumed}", file=sys.stderr)
        if progress and self.run._init_report:
            print(self.run._init_report, file=sys.stderr)
        self._clock = time.perf_counter()
        return _progress_display(self.run) if progress else nullcontext(lambda: None)

    def _signals(self) -> AbstractContextManager[list[int]]:
        return deferred_signals(_STOPPING) if self._kept else nullcontext([])

    def _due(self, every_steps: int) -> bool:
        return every_steps > 0 and self.run.agent.steps // every_steps > self._closed_at // every_steps

    def _open_round(self, caught: list[int]) -> bool:
        """Learns, and evaluates if that is due. False if a signal cut the evaluation short."""
        run, evaluator = self.run, self._evaluator
        if not self._open:
            run.advance()
            self._open = True
        run.evaluation = None
        if evaluator.every_steps and (
            self._due(evaluator.every_steps) or run.agent.steps >= run.settings.steps
        ):
            run.evaluation = evaluator.evaluate(run.threads, lambda: caught)
            if run.evaluation is None:
                return not caught
            score = run.evaluation.mean
            run.scores = {
                "test_return": score,
                "best_return": float(np.fmax(score, run.scores.get("best_return", score))),
            }
            run.scores |= {f"test_return/{name}": x for name, x in run.evaluation.agent_means.items()}
            if run.evaluation.success_rate is not None:
                run.scores["test_success_rate"] = run.evaluation.success_rate
            if self._kept:
                self._kept[0].save_if_best(score, run.state_dict)
        return True

    def _close_round(self) -> None:
        run = self.run
        for callback in self._callbacks:
            callback(run)
        run.assigned.end_round()
        if self._kept and run.user_state.keys() != self._user_keys:  # The next checkpoint may be hours away.
            self._kept[0].check_storable("The run's user_state", run.user_state)
            self._user_keys = set(run.user_state)
        now = time.perf_counter()
        self._seconds, self._clock = self._seconds + now - self._clock, now
        if run.evaluation or run.finished:
            _check_weights(getattr(run.algo, "state_dict", dict)(), run.agent.steps)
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
            warnings.warn(
                f"No step reported the info_keys {sorted(run.infos.unseen)}, so they were not logged. Check them "
                "against the keys of the environment's info.",
                stacklevel=2,
            )

    def _log(self) -> None:
        run = self.run
        if self._kept:
            row = {name: x for name, x in run.metrics.items() if run.evaluation or name not in run.scores}
            clock = {"steps": run.agent.steps, "seconds": round(self._seconds, 3)}
            self._kept[1].add(clock | metrics.apart(row, ["seconds"]))
        run.infos.sums.clear()
        run.assigned.end_round()
        self._logged_at = run.agent.steps

    def _save(self, announce: bool = False) -> None:
        run = self.run
        if not self._kept:
            return
        folder, writer = self._kept
        if self._saved != (run.agent.steps, self._open):
            writer.sync()
            folder.save(self._state(), builtin_value(self.run.settings, "keep_checkpoints"))
            self._saved = run.agent.steps, self._open
        if announce:
            print(f"Saved at step {run.agent.steps:,}. The run to resume is {folder.path}", file=sys.stderr)

    def _state(self) -> dict[str, Any]:
        loop = {
            "open": self._open,
            "closed_at": self._closed_at,
            "logged_at": self._logged_at,
            "seconds": self._seconds,
        }
        state = self.run.state_dict() | self._env_state.state_dict() | {"loop": loop}
        _check_weights(state["algo"], self.run.agent.steps)
        return state

    def restore(self, state: dict[str, Any], same_env: bool) -> None:
        run, loop = self.run, state["loop"]
        if not same_env:  # The old environment's episodes would stay in the means.
            state = state | {"recent_returns": [], "successes": [], "agent_returns": {}}
        run.load_state_dict(state)
        self._open, self._closed_at, self._logged_at = loop["open"], loop["closed_at"], loop["logged_at"]
        self._seconds, self._saved = loop["seconds"], (run.agent.steps, self._open)
        # Not the first seed again, which would repeat the run's first episodes.
        seed = int(np.random.SeedSequence([run.settings.seed, run.agent.steps]).generate_state(1)[0] >> 2)
        load = self._env_state.load_state_dict if same_env else self._env_state.start_afresh
        load(state, None if run.settings.learns_from == "dataset" else seed)


def _describer(arguments: dict[str, Any], settings: Any, agent: Agent) -> Callable[[], Record]:
    """A function that makes the run's record, which a run without a folder needs only if its agent is saved."""
    spaces, atari, in_force = [agent.observation_space, agent.action_space], agent.atari, rules.in_force()
    return lambda: replace(Record.of(arguments, settings, spaces, atari), rules=in_force)


def _check_weights(state: Any, steps: int) -> None:
    """A discrete policy goes on acting with NaN weights, so no rollout would show them."""
    if any(isinstance(x, torch.Tensor) and x.isnan().any() for x in tree.leaves(state)):
        raise FloatingPointError(
            f"The weights are NaN at step {steps:,}: training has diverged. Any earlier checkpoint is kept. Try a "
            "lower lr, or normalize_obs=True."
        )


@contextmanager
def _progress_display(run: Run) -> Iterator[Callable[[], None]]:
    """Gives a function to call after each round, which shows the run if enough time has passed.

    It writes to standard error: live on a terminal, and plain lines anywhere else.
    """
    start, steps_before = time.perf_counter(), run.agent.steps
    shown = start
    with ExitStack() as stack:
        live = stack.enter_context(_live()) if sys.stderr.isatty() else None

        def refresh() -> None:
            nonlocal shown
            now = time.perf_counter()
            if now - shown < (_LIVE_EVERY_S if live else _LINES_EVERY_S) and not run.finished:
                return
            shown = now
            lines = _status(run, (run.agent.steps - steps_before) / (now - start))
            if live:
                live.update(_panel(run, lines), refresh=True)
            else:
                print(" | ".join(lines), file=sys.stderr, flush=True)

        yield refresh


def _status(run: Run, rate: float) -> list[str]:
    metrics, seconds = run.metrics, run.seconds
    steps, total = run.agent.steps, run.settings.steps
    left = timedelta(seconds=round(max(total - steps, 0) / rate)) if rate else "unknown time"
    recent = f"{metrics['return']:,.2f}" if "return" in metrics else "none yet"
    if "success_rate" in metrics:
        recent += f", success {metrics['success_rate']:.0%}"
    if run.scores:
        recent += f", test return {metrics['test_return']:,.2f}, best {metrics['best_return']:,.2f}"
    shares = {name: f"{spent / (sum(seconds.values()) or 1):.0%}" for name, spent in seconds.items()}
    return [
        f"{steps:,}/{total:,} steps, {rate:,.0f} steps/s on {run.device}, {left} left",
        f"recent return {recent}",
        f"time: environment {shares['env']}, policy {shares['policy']}, learning {shares['learning']}",
    ]


def _live() -> Any:
    from rich.console import Console
    from rich.live import Live

    # A refresh thread would compete with the loop. If it were redirected, a user's stdout would end up
    # on our stderr even when it goes to a file.
    return Live(console=Console(stderr=True), auto_refresh=False, redirect_stdout=sys.stdout.isatty())


def _panel(run: Run, lines: list[str]) -> Any:
    from rich.console import Group
    from rich.progress_bar import ProgressBar
    from rich.text import Text

    bar = ProgressBar(total=run.settings.steps, completed=run.agent.steps, width=60)
    return Group(bar, Text("\n" + "\n".join(lines)))
