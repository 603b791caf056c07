import json
import time

import numpy as np
import pytest
from gymnasium import spaces
from toys import Counter

from briskrl.cli import main
from briskrl.diagnostics.checks import REMEDIES


class Sleepy(Counter):
    def step(self, action):
        print("noise")
        time.sleep(0.001)
        return super().step(action)


def test_bench_prints_the_same_figures_as_a_table_and_as_json(capfd):
    from briskrl.cli.diagnostics import _table

    assert main(["bench", f"{__file__}:Sleepy", "--num-envs", "1", "--seconds", "0.01", "--json"]) == 0
    result = json.loads(capfd.readouterr().out)
    speeds = result["steps_per_s"]
    assert list(speeds) == [
        "limit",
        "briskrl Collector",
        "briskrl make_vec",
        "Gymnasium SyncVectorEnv",
        "Gymnasium AsyncVectorEnv",
    ]
    assert (
        0 < speeds["limit"] <= 1000 and 0 < speeds["briskrl Collector"] <= 1000
    )  # a step sleeps for a millisecond
    table = _table(result)
    assert all(f"{speed:,.0f}" in table for speed in speeds.values())
    assert table.endswith(result["summary"])


class OutOfBounds(Counter):
    observation_space = spaces.Box(0, 50, ())


class WrongShape(Counter):
    observation_space = spaces.Box(0, np.inf, (2,))


class Reuses(Counter):
    out = np.zeros((), np.float32)

    def observe(self):
        self.out[...] = self.t
        return self.out


class Sound(Counter):
    def observe(self):
        return np.array(self.np_random.random(), np.float32)


class Unseeded(Counter):
    def observe(self):
        return np.array(np.random.default_rng().random(), np.float32)


class NanReward(Sound):
    def step(self, action):
        return super().step(action)[0], np.nan, True, False, {}


class OldStyle(Sound):
    def step(self, action):
        return self.observe(), 1.0, False, {}


class Raises(Sound):
    def step(self, action):
        raise KeyError("gearbox")


class SlowReset(Sound):
    def reset(self, **options):
        time.sleep(0.05)
        return super().reset(**options)


class HeavyInfo(Sound):
    def step(self, action):
        return *super().step(action)[:4], {"t": 0, "frame": np.zeros(50_000, np.uint8)}


@pytest.mark.parametrize(
    ("name", "kind", "fact", "status"),
    [
        ("OutOfBounds", "space", "the reset after step 2 returned obs = 100.", 1),
        ("WrongShape", "space", "shape (), but its space says (2,)", 1),
        ("Reuses", "reused array", "step 1 returned obs in the same memory", 1),
        ("Unseeded", "seeding", "reset gave something else", 1),
        ("NanReward", "NaN", "step 1 returned the reward nan", 1),
        ("OldStyle", "types", "step 1 returned (ndarray, float, bool, dict)", 1),
        ("Raises", "error", "KeyError: 'gearbox'", 1),
        ("SlowReset", "slow reset", "A reset takes", 0),
        ("HeavyInfo", "heavy info", "50 kB of info, most under 'frame'", 0),
    ],
)
def test_check_reports_each_fault_with_its_remedy(capsys, name, kind, fact, status):
    assert main(["check", f"{__file__}:{name}", "--steps", "7"]) == status
    out = capsys.readouterr().out
    assert f"({kind})" in out and fact in out and REMEDIES[kind] in out


@pytest.mark.parametrize("env", ["CartPole-v1", "Taxi-v4", "Hopper-v5", f"{__file__}:Sound"])
def test_check_passes_a_sound_environment(capsys, env):
    assert main(["check", env, "--steps", "250"]) == 0
    assert capsys.readouterr().out.startswith(f"{env}: no fault in 250 steps")
