"""Rollouts built by hand, in which every value says which transition it belongs to."""

from dataclasses import replace

import numpy as np

from briskrl import ReplayBuffer, Rollout, tree


def column(obs, reward=None, *, end=None, stream=None, start=0, info=None):
    """One stream's steps through `obs`, which has a row more than there are steps."""
    steps = len(tree.leaves(obs)[0]) - 1
    last = np.arange(steps)[:, None] == steps - 1
    rollout = Rollout.from_arrays(
        obs=tree.map(lambda x: np.asarray(x)[:-1, None], obs),
        next_obs=tree.map(lambda x: np.asarray(x)[1:, None], obs),
        action=np.arange(start, start + steps)[:, None],
        reward=np.reshape(np.ones(steps) if reward is None else reward, (steps, 1)),
        terminated=last & (end in ("terminated", "both")),
        truncated=last & (end in ("truncated", "both")),
        info=tree.map(lambda x: np.asarray(x)[:, None], info or {}),
    )
    if stream is None:
        return rollout
    return replace(rollout, stream_id=np.array([stream]), start_step=np.array([start]))


def everything(buffer):
    """The fields of all transitions, oldest first."""
    [batch] = buffer.epoch(len(buffer))
    return type(batch)(**tree.map(lambda leaf: leaf[np.argsort(batch.index)], vars(batch)))


def assert_same(a, b):
    """Two batches, bit for bit."""
    a, b = tree.flatten(vars(a)), tree.flatten(vars(b))
    assert a.keys() == b.keys()
    for path in a:
        assert (a[path].dtype, a[path].shape) == (b[path].dtype, b[path].shape), path
        np.testing.assert_equal(a[path].tolist(), b[path].tolist(), err_msg=str(path))


def buffer_of(*rollouts, capacity=100, **options):
    buffer = ReplayBuffer(capacity, **{"seed": 0} | options)
    for rollout in rollouts:
        buffer.add(rollout)
    return buffer
