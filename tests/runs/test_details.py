from argparse import Namespace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from toys import Counter

from briskrl.runs.details import details_of


def closure(value):
    return lambda: Counter(value)


def reading(**arguments):
    args = Namespace(**arguments)
    return lambda: Counter(args.length, args.seed)


def with_a_global(value):
    return eval("lambda: Counter(LENGTH)", {"LENGTH": value})


KINDS = {
    "a keyword": lambda x: partial(Counter, length=x),
    "a default": lambda x: lambda length=x: Counter(length),
    "a constant": lambda x: eval(f"lambda: Counter({x})"),
    "a global": with_a_global,
    "a dict": lambda x: closure({"length": [x]}),
    "the middle of an array": lambda x: closure(np.eye(99)[40 + x]),
    "a tensor": lambda x: closure(torch.tensor(x)),
    "a long text": lambda x: closure("a" * 99 + str(x)),
    "parsed arguments": lambda x: reading(length=x, seed=0),
    "a wrapper in a list": lambda x: [partial(gym.wrappers.TimeLimit, max_episode_steps=x)],
    "an environment": lambda x: gym.make("Pendulum-v1", g=x),
}


@pytest.mark.parametrize("kind", KINDS)
def test_details_differ_when_a_value_does_and_only_then(kind):
    make = KINDS[kind]
    assert details_of(make(1)) == details_of(make(1)) != details_of(make(2))


def test_the_seed_and_arguments_that_are_not_read_make_no_difference():
    assert details_of(reading(length=1, seed=0, resume=False)) == details_of(
        reading(length=1, seed=1, resume=True)
    )


def test_a_long_text_is_not_shown_and_a_cycle_ends():
    cycle = ["a secret that is long"]
    cycle.append(cycle)
    assert "secret" not in details_of(closure(cycle))
    assert details_of(partial(Counter, 5, end="truncated")) == "5, end='truncated'"


def test_a_global_counts_only_if_it_is_read_and_not_for_an_attribute_of_its_name():
    def details(**values):
        return details_of(eval("lambda: Simulator(size).steps", values))

    assert details(size=1, steps=1) == details(size=1, steps=2) != details(size=2, steps=2)
