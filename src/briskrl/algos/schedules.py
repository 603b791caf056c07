"""Values that change over a run, as functions of its progress from 0 to 1."""

import math
from typing import Literal, TypeAlias

Schedule: TypeAlias = Literal["constant", "linear", "cosine"]


def scheduled(schedule: Schedule, progress: float, start: float, end: float = 0.0) -> float:
    """The value on the way from `start` to `end`, where it stays once `progress` passes 1."""
    progress = min(progress, 1.0)
    left = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[
        schedule
    ]
    return end + (start - end) * left
