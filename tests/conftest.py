import os
import signal

import pytest
from hypothesis import settings
from processes import resources

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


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
