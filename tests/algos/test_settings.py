import math
from dataclasses import dataclass
from typing import ClassVar

import pytest

from briskrl import algos
from briskrl.algos import A2CSettings, PPOSettings
from briskrl.algos.settings import scheduled


@pytest.mark.parametrize(
    ("name", "given", "value"),
    [
        ("steps", 1e6, 1_000_000),
        ("steps", "1e6", 1_000_000),
        ("steps", "1_000_000", 1_000_000),
        ("seed", str(2**62 + 1), 2**62 + 1),
        ("lr", "3e-4", 3e-4),
        ("gamma", 1, 1.0),
        ("hidden", [32, 16], (32, 16)),
        ("hidden", "32, 16", (32, 16)),
        ("hidden", 32, (32,)),
        ("hidden", "", ()),
        ("workers", "Auto", "auto"),
        ("workers", "0", 0),
        ("recurrent", "LSTM", "lstm"),
        ("recurrent", "none", None),
        ("compile", "False", False),
        ("log_std", -2, -2.0),
    ],
)
def test_values_are_read_as_people_type_them(name, given, value):
    read = getattr(PPOSettings.of(**{name: given}), name)
    assert (read, type(read)) == (value, type(value))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"gama": 0.9}, "Unknown setting 'gama'. Did you mean 'gamma'"),
        ({"lr": math.nan}, "lr must be a finite number from 0 to 1,000,000, not nan"),
        ({"lr": "inf"}, "lr must be a finite number"),
        ({"lr": "fast"}, "lr must be a finite number"),
        ({"gamma": 1.5}, "gamma must be a finite number from 0 to 1, not 1.5"),
        ({"steps": math.nan}, "steps must be a whole number"),
        ({"epochs": 2.5}, "epochs must be a whole number of at least 1"),
        ({"epochs": True}, "epochs must be a whole number of at least 1"),
        ({"hidden": (64, 0)}, "hidden must be a whole number of at least 1"),
        ({"activation": "rellu"}, "Did you mean 'relu'"),
        ({"compile": "maybe"}, "compile must be true or false"),
    ],
)
def test_a_bad_setting_is_refused_by_name(values, message):
    with pytest.raises(ValueError, match=message):
        PPOSettings.of(**values)


def test_a_changed_default_keeps_its_range_and_a_users_field_has_none():
    @dataclass(frozen=True, kw_only=True)
    class Mine(A2CSettings):
        offset: float = 0.0

    assert Mine(offset="-2").offset == -2
    with pytest.raises(ValueError, match="rollout_steps must be a whole number of at least 1"):
        Mine(rollout_steps=0)


def test_algorithms_are_found_by_name_with_their_settings():
    for name in algos.ALGORITHMS:
        assert algos.algorithm_class(name).Settings is algos.settings_class(name)
    with pytest.raises(ValueError, match="Did you mean 'ppo'"):
        algos.settings_class("PPO2")
    with pytest.raises(ValueError, match="needs a class attribute `Settings`"):
        algos.settings_class(dict)


def test_schedules():
    assert [scheduled("constant", p, 4) for p in (0, 0.5, 1)] == [4, 4, 4]
    assert [scheduled("linear", p, 4, 2) for p in (0, 0.25, 1, 3)] == [4, 3.5, 2, 2]
    assert [scheduled("cosine", p, 4) for p in (0, 1 / 3, 1)] == pytest.approx([4, 3, 0])


def test_a_class_of_settings_that_forgets_the_decorator_or_a_type_gets_advice():
    class Undecorated(PPOSettings):
        weight: float = 0.1

    @dataclass(frozen=True, kw_only=True)
    class Untyped(PPOSettings):
        lr = 0.5

    with pytest.raises(ValueError, match=r"Unknown setting 'weight'.*@dataclass"):
        Undecorated.of(weight=0.2)
    for settings, name in [(Undecorated, "weight"), (Untyped, "lr")]:
        with pytest.warns(UserWarning, match=rf"{settings.__name__}\.{name} does not define a setting"):
            algos.settings_class(type("Mine", (), {"Settings": settings}))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("slots", [False, True])
def test_constants_and_methods_of_a_class_of_settings_get_no_warning(slots):
    @dataclass(frozen=True, kw_only=True, slots=slots)
    class Mine(PPOSettings):
        lr: float = 0.5
        limit: ClassVar[int] = 3
        title = "mine"

    class Derived(Mine):
        def double(self):
            return 2 * self.lr

    assert algos.settings_class(type("Algo", (), {"Settings": Derived}))().double() == 1
