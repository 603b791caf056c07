"""Mends a half-filled block after a worker was replaced, so that it holds only steps that happened."""

from typing import Any

import numpy as np

from briskrl import tree
from briskrl.collect.blocks import Access
from briskrl.collect.policy import PolicyRunner
from briskrl.collect.streams import Streams
from briskrl.envs.block import Block


def break_episodes(block: Block, streams: Streams, t: int, columns: np.ndarray) -> int:
    """Forgets row `t` of these columns, and truncates their episodes before it. Returns how many there were.

    At row 0 the last good step is in a rollout that has left. It stays a cut, and the caller starts new streams.
    """
    broken = columns[~streams.first_at(block, t)[columns]]
    block.flags[:, t, columns] = block.layouts[t, columns] = 0
    block.ends[columns] = block.began(slice(t))[:, columns].sum(axis=0)
    if t:
        block.truncated[t - 1, broken] = True
        block.end(broken, [rows[t] for rows in block.obs])
    return len(broken)


def act_again(actor: PolicyRunner, access: Access, t: int, columns: np.ndarray, **options: Any) -> None:
    """Decides anew for the restarted columns of row `t`. The others have taken their step, and keep it."""

    def splice(kept: Any, new: Any) -> None:
        if kept is not None:
            kept[columns] = new[columns]

    taken = [array[t].copy() for array in access.block.action]
    if actor.function:
        access.put_action(t, actor.function(access.observe(t)))
    else:
        kept = actor.extras[t], actor.state
        actor.clear_state()
        access.put_action(t, actor.act(access.observe(t), np.ones(actor.num_envs, bool), **options))
        tree.map(splice, kept, (actor.extras.pop(), actor.state))
        actor.state = kept[1]
    for array, row in zip(access.block.action, taken, strict=True):
        splice(row, array[t])
        array[t] = row
