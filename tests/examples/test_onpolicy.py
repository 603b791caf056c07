def test_custom_environment(scores):
    result = scores("custom_environment.py")
    assert result["Random"] < -200
    assert result["Trained"] > -60


def test_custom_network(scores):
    result = scores("custom_network.py")
    assert min(result["Encoder"], result["WholeNetwork"]) > 80


def test_training_loop(scores):
    assert scores("training_loop.py")["Trained"] > 100
