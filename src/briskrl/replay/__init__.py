"""Replay that stores each observation once and still knows every true successor."""

from briskrl.replay.batch import Batch
from briskrl.replay.buffer import ReplayBuffer

__all__ = ["Batch", "ReplayBuffer"]
