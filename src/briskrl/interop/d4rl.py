"""Offline data in D4RL's layout: flat arrays with a row for each step, one episode after another."""

from briskrl.replay.datasets import from_d4rl

__all__ = ["from_d4rl"]
