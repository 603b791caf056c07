from pathlib import Path

import pytest

import briskrl


def test_offline(scores, monkeypatch):
    # benchmarks/learning.py trains on the same recording for long enough to learn.
    train = briskrl.train
    monkeypatch.setattr(briskrl, "train", lambda *args, **options: train(*args, **options | {"steps": 20}))
    result = scores("offline.py")
    assert result["Dataset"] == pytest.approx((-1250 - 150) / 2, abs=50)
    assert -2000 < result["Trained"] < 0


def test_new_algorithm(scores):
    assert len((Path(__file__).parents[2] / "examples/new_algorithm.py").read_text().splitlines()) < 100
    assert scores("new_algorithm.py")["Trained"] > 100
