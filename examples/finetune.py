"""From a controller's demonstrations to a fine-tuned policy in one ONNX file."""

import briskrl

ENV = "CartPole-v1"


def controller(obs):
    """Pushes towards the side that the pole leans to. It overshoots, and lasts about 40 steps."""
    return (obs[:, 2] > 0).astype(int)


if __name__ == "__main__":
    demonstrations = briskrl.ReplayBuffer(10_000)
    with briskrl.Collector(ENV, controller, steps=500, num_envs=20, workers=0, seed=0) as collector:
        demonstrations.add(next(collector))

    clone = briskrl.train("bc", ENV, steps=1000, dataset=demonstrations)  # steps are updates here
    print("Cloned:", briskrl.evaluate(clone, ENV, episodes=20))

    agent = briskrl.train("ppo", ENV, steps=60_000, init=clone)  # The critic learns alone first.
    print("Tuned:", briskrl.evaluate(agent, ENV, episodes=20))

    briskrl.export(agent, "policy.onnx")
