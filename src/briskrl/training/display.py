"""Progress on standard error: live on a terminal, and plain lines anywhere else."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

from briskrl.training.run import Run

_LIVE_EVERY_S = 0.2
_LINES_EVERY_S = 5.0


@contextmanager
def display(run: Run, enabled: bool = True) -> Iterator[Callable[[], None]]:
    """Gives a function to call after each round, which shows the run if enough time has passed."""
    if not enabled:
        yield lambda: None
        return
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
