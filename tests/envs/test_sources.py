import importlib.util
import subprocess
import sys
import textwrap
import threading

import gymnasium as gym
import pytest
from toys import Counter

from briskrl import Collector, ParallelCollector, make_vec

SCRIPT = """
import dataclasses, multiprocessing, sys, threading
import gymnasium as gym
import briskrl

multiprocessing.set_start_method("spawn")
print("script runs", flush=True)

@dataclasses.dataclass
class Note:
    text: str

    def setting(self):
        return SETTING

class Mine(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(9)

    def __init__(self, start=0):
        self.start, self.lock = start, threading.Lock()  # so that it cannot be pickled

    def reset(self, *, seed=None, options=None):
        return self.start, {"note": Note("hi"), "heavy": "this" in sys.modules}

SETTING = 1
import this  # stands for an import that workers must not pay for
gym.register("ByClass-v0", Mine, kwargs={"start": 1})
gym.register("ByName-v0", "__main__:Mine", kwargs={"start": 2})
makers = [Mine, "ByClass-v0", "ByName", lambda: Mine(3), lambda: gym.make("ByClass-v0"), lambda: gym.make("ByName-v0")]
envs = briskrl.make_vec(makers, workers=2)
obs, info = envs.reset()
assert obs.tolist() == [0, 1, 2, 3, 1, 2]
assert not info["heavy"].any()
SETTING = 2
assert info["note"][5] == Note("hi") and info["note"][5].setting() == 2
assert multiprocessing.get_start_method() == "spawn"
assert "torch" not in sys.modules and "numba" not in sys.modules
"""


def test_a_script_with_no_main_guard_works_under_spawn_and_never_imports_torch(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    result = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("script runs") == 1
    assert "Traceback" not in result.stderr


SPAWNING = """
import multiprocessing
import gymnasium as gym
import briskrl

class Mine(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(9)

    def reset(self, *, seed=None, options=None):
        return 4, {}

def trial():
    return briskrl.make_vec(Mine, 2, workers=1).reset()[0].tolist()

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(trial))
"""


def test_a_pool_works_inside_a_spawned_daemon_process(tmp_path):
    (tmp_path / "script.py").write_text(SPAWNING)
    assert subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True) == "[4, 4]\n"


def test_a_module_may_lie_in_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "sim_next_door.py").write_text("from toys import Counter")
    monkeypatch.chdir(tmp_path)
    with make_vec("sim_next_door:Counter") as envs:
        assert envs.get_attr("length") == (2,)


def test_a_factory_may_make_an_id_that_an_import_in_the_caller_registered():
    import ale_py  # noqa: F401

    with make_vec(lambda: gym.make("ALE/Pong-v5"), workers=1) as envs:
        assert envs.single_observation_space.shape == (210, 160, 3)


REGISTERING = """
import gymnasium, toys

seen = "Packaged-v0" in gymnasium.registry

class Packaged(toys.Counter):
    pass

gymnasium.register("Packaged-v0", Packaged, kwargs={"length": 5}, disable_env_checker=True)
"""


@pytest.fixture
def packaged(tmp_path, monkeypatch):
    """The entry of an id that a module registers when it is imported, as it is in this process."""
    (tmp_path / "registering.py").write_text(REGISTERING)
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("registering")
    yield gym.spec("Packaged-v0")
    del gym.registry["Packaged-v0"], sys.modules["registering"]


def test_a_workers_registry_has_the_callers_entries(packaged):
    packaged.kwargs["length"] = 3
    with make_vec(lambda: Counter(gym.spec("Packaged-v0").kwargs["length"]), workers=1) as envs:
        assert envs.get_attr("length") == (3,)


def test_the_callers_entry_holds_when_a_worker_imports_the_module_that_registers_it(packaged):
    def make():
        module = importlib.import_module("registering")
        env = gym.make("Packaged-v0")
        env.seen = module.seen
        return env

    packaged.kwargs["length"] = 9
    with make_vec(make, 2, workers=1) as envs:
        assert envs.get_attr("length") == (9, 9)
        assert envs.get_attr("seen") == (False, False)


def test_the_workers_of_an_actor_know_the_callers_ids(packaged):
    packaged.kwargs["length"] = 2
    with ParallelCollector(lambda: gym.make("Packaged"), steps=4, actors=1, workers=1) as collector:
        assert next(collector).episodes.lengths.tolist() == [2, 2]


def test_a_file_gives_a_factory_or_an_id_and_may_import_its_neighbours(tmp_path):
    (tmp_path / "neighbour_of_sim.py").write_text("LENGTH = 7")
    source = """
        import gymnasium, toys
        def make(extra=0):
            import neighbour_of_sim
            return toys.Counter(neighbour_of_sim.LENGTH + extra)
        gymnasium.register("FromFile-v0", make, disable_env_checker=True)
    """
    (tmp_path / "my sim.py").write_text(textwrap.dedent(source))
    names = [f"{tmp_path}/my sim.py:make", f"{tmp_path}/my sim.py:FromFile-v0", "toys:Counter"]
    with make_vec(names, workers=1) as envs:
        assert envs.get_attr("length") == (7, 7, 2)
    with make_vec(names[0], env_kwargs={"extra": 1}) as envs:
        assert envs.get_attr("length") == (8,)
    with pytest.raises(ValueError, match="Did you mean 'make'"):
        make_vec(f"{tmp_path}/my sim.py:mkae")


def test_a_factory_that_cannot_travel_stays_in_the_caller_or_says_why():
    lock = threading.Lock()

    def make():
        return lock and Counter()

    with pytest.raises(ValueError, match=r"cannot be sent to a worker.*workers=0"):
        make_vec(make, 2, workers=1)
    with pytest.warns(UserWarning, match="cannot be sent"), make_vec(make, 2) as envs:
        assert envs.reset()[0].tolist() == [0, 0]


def test_an_instance_is_stepped_in_place_and_stays_open():
    env = Counter(9)
    env.close = lambda: pytest.fail("closed")
    with Collector(env, steps=3) as collector:
        next(collector)
    assert (env.episode, env.t) == (0, 3)


SHARED = Counter()


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("CartPol-v1", {}, "Unknown environment 'CartPol-v1'. Did you mean 'CartPole-v1'"),
        ("cartpole-v1", {}, "Did you mean 'CartPole-v1'"),
        ("Taxi-v9", {}, "Did you mean 'Taxi-v"),
        ("cartpole_v1", {}, "Did you mean 'CartPole-v1'"),
        ("tictactoe_v3", {}, "v3'. For a PettingZoo .* module:env or module:parallel_env"),
        ("classic/tictactoe-v3", {}, "module:env or module:parallel_env"),
        ("pettingzoo.classic.tictactoe_v3", {}, "module:env or module:parallel_env"),
        ("nowhere.py:make", {}, "There is no file"),
        ("sim.py", {}, "sim.py:make_env"),
        (Counter(), {}, "exists already"),
        (3, {}, "an id, a factory"),
        ([Counter] * 2, {"num_envs": 3}, "2 factories, but num_envs is 3"),
        (Counter, {"num_envs": 0}, "num_envs must be a whole number of at least 1"),
        (Counter, {"workers": "many"}, 'workers, unless it is "auto", must be'),
        (Counter, {"workers": 0, "timeout_s": 1}, "need worker processes"),
        (Counter, {"timeout_s": float("nan")}, "positive number"),
        (Counter, {"autoreset_mode": "same_step"}, "Did you mean 'SameStep'"),
        (Counter, {"wrappers": len}, "wrappers must be a list"),
        (Counter, {"wrappers": [lambda env: None]}, "must return one gymnasium.Env"),
        (lambda: SHARED, {"num_envs": 2, "workers": 0}, "one environment twice"),
    ],
)
def test_bad_input_names_its_remedy(env, options, message):
    with pytest.raises(Exception, match=message):
        make_vec(env, **options)


def test_a_missing_extra_names_its_install_command(monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name in ("mujoco", "ale_py") else find_spec(name)
    )
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[mujoco\]"'):
        make_vec("Hopper-v5")
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[atari\]"'):
        make_vec("ALE/Unheard-v5")
