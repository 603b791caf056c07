import pytest

import briskrl


def test_custom_environment(scores):
    result = scores("custom_environment.py")
    assert result["Random"] < -200
    assert result["Trained"] > -60


def test_custom_network(scores):
    result = scores("custom_network.py")
    assert min(result["Encoder"], result["WholeNetwork"]) > 80


def test_training_loop(scores):
    assert scores("training_loop.py")["Trained"] > 100


def test_change_ppo_learns_the_task_and_the_prediction(scores, monkeypatch):
    errors, train = [], briskrl.train

    def watch(run):
        errors.append(run.metrics["prediction_error"])

    short = {"steps": 15_000, "callback": watch}
    monkeypatch.setattr(briskrl, "train", lambda *args, **options: train(*args, **options | short))
    assert scores("change_ppo.py")["Trained"] > 100  # Random actions score 22.
    assert errors[-1] < errors[0] / 2


def test_finetuning_improves_on_the_clone_and_exports_it(scores, tmp_path, monkeypatch):
    pytest.importorskip("onnxscript")
    monkeypatch.chdir(tmp_path)
    result = scores("finetune.py")
    assert result["Cloned"] < 60 < 200 < result["Tuned"]
    assert (tmp_path / "policy.onnx").stat().st_size


def test_several_agents(scores):
    result = scores("several_agents.py")
    assert result["Random"] < 0.5 and result["Trained"] == 1
