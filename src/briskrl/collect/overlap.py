"""Two groups of environments take turns: the policy decides for one while the workers step the other."""

import contextlib
import copy
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from briskrl import machine, tree
from briskrl.collect.blocks import Access
from briskrl.collect.policy import PolicyRunner
from briskrl.envs.pool import Pool
from briskrl.envs.sources import exists
from briskrl.tree import Tree


def choose_workers(env: Any, num_envs: int, workers: int | str, restarts: int) -> int | str:
    """Each group needs workers of its own, and all the cores that the policy leaves while it has its turn."""
    if exists(env) or restarts or workers in (0, 1) or (num_envs == 1 and not isinstance(env, list | tuple)):
        raise ValueError(
            "overlap needs an id or a factory, at least 2 environments and 2 workers, and no restarts. "
            "Change those, or leave it out."
        )
    return 2 * max(machine.usable_cores() - 1, 1) if workers == "auto" else workers


@dataclass
class _Group:
    members: list[Any]
    columns: slice
    access: Access
    actor: PolicyRunner
    stepping: bool = False


def fill(
    pool: Pool, access: Access, actor: PolicyRunner, first_at: Callable[..., np.ndarray], **options: Any
) -> float:
    """Fills the block, and returns the seconds spent in the policy. `options` are for `actor.act`."""
    block, half, policy_s = access.block, len(pool.members) // 2, 0.0
    if not pool.members:
        raise pool.closed_error()
    groups = [
        _group(members, access, actor) for members in (pool.members[:half], pool.members[half:]) if members
    ]

    def wait_for(group: _Group) -> None:
        if group.stepping:
            group.stepping = False
            pool.finish(group.members, block)

    try:
        for t in range(block.plan.steps):
            for group in groups:
                wait_for(group)
                started, obs = perf_counter(), group.access.observe(t)
                if actor.function:
                    action = actor.function(obs)
                else:
                    action = group.actor.act(obs, first_at(block, t)[group.columns], **options)
                group.access.put_action(t, action)
                policy_s += perf_counter() - started
                pool.begin(block, t, t + 1, group.members)
                group.stepping = True
        for group in groups:
            wait_for(group)
    except Exception:
        for group in groups if pool.members else ():  # so that the pool stays usable
            with contextlib.suppress(Exception):
                wait_for(group)
        raise
    except BaseException:  # Ctrl-C, which may have come between two workers' orders
        pool.close()
        raise
    actor.state = _side_by_side(*(group.actor.state for group in groups))
    actor.extras = list(map(_side_by_side, *(group.actor.extras for group in groups)))
    return policy_s


def _group(members: list[Any], access: Access, actor: PolicyRunner) -> _Group:
    columns = slice(members[0].ids.start, members[-1].ids.stop)
    own = copy.copy(actor)
    own.num_envs, own.extras = columns.stop - columns.start, []
    own.state = tree.map(lambda leaf: None if leaf is None else leaf[columns], actor.state)
    return _Group(members, columns, Access(access.block, columns, access.uploads), own)


def _side_by_side(*parts: Tree) -> Tree:
    def concatenate(*leaves: Any) -> Any:
        if leaves[0] is None or isinstance(leaves[0], list):
            return leaves[0] and [row for rows in leaves for row in rows]
        if isinstance(leaves[0], np.ndarray):
            return np.concatenate(leaves)
        import torch

        return torch.cat(leaves)

    return tree.map(concatenate, *parts)
