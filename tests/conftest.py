import os
import re
import signal
import sys
from dataclasses import replace

import gymnasium as gym
import pytest
from hypothesis import settings
from processes import resources

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")

if sys.platform == "win32":  # Wine 8 aborts in this function, and `shutil` copies without it.
    vars(sys.modules["_winapi"]).pop("CopyFile2", None)

if "Taxi-v4" not in gym.registry:  # The oldest Gymnasium that briskrl allows calls it v3.
    gym.registry["Taxi-v4"] = replace(gym.spec("Taxi-v3"), id="Taxi-v4")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--without", default="", help="skip the tests that fail for lack of these modules: a,b")


def skip_if_a_module_is_lacking(report, node):
    if report.failed:
        names = re.findall(r"(?:No module named '|This needs )(\w+)", report.longreprtext + report.capstderr)
        if lacking := set(names) & set(node.config.getoption("without").split(",")):
            report.outcome, report.longrepr = "skipped", (str(node.path), 0, f"needs {min(lacking)}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return skip_if_a_module_is_lacking((yield), collector)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return skip_if_a_module_is_lacking((yield), item)


@pytest.fixture
def no_leaks():
    before = resources()
    yield
    assert resources() == before


@pytest.fixture(autouse=True)
def interruptible():
    """Ctrl-C as in a terminal. A job that a shell starts in the background ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
