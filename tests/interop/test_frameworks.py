"""Each library trains through the pool, and bootstraps a time-out from the true final observation."""

from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from reference import ODD_SPACES, Wanderer
from toys import Counter

import briskrl


def counters(**options):
    """One that times out and one that terminates, each after two steps."""
    makers = [partial(Counter, 2, "truncated"), partial(Counter, 2, "terminated")]
    return briskrl.make_vec(makers, wrappers=[gym.wrappers.FlattenObservation], **options)


def moved(module, train):
    before = torch.nn.utils.parameters_to_vector(module.parameters()).clone()
    train()
    return not torch.equal(before, torch.nn.utils.parameters_to_vector(module.parameters()))


def test_stable_baselines3():
    from stable_baselines3 import PPO

    with closing(briskrl.as_sb3(counters())) as envs:
        model = PPO("MlpPolicy", envs, n_steps=4, batch_size=8, n_epochs=1, gamma=0.5, device="cpu")
        model.policy.predict_values = lambda obs: obs.float()  # each observation is worth its number
        model.policy.set_training_mode(True)
        _, callback = model._setup_learn(8)
        model.collect_rollouts(envs, callback, model.rollout_buffer, 4)
        assert model.rollout_buffer.observations[..., 0].T.tolist() == [[0, 1, 100, 101]] * 2
        assert model.rollout_buffer.rewards.T.tolist() == [[1, 1 + 2 / 2, 1, 1 + 102 / 2], [1, 1, 1, 1]]
        assert moved(model.policy, lambda: model.learn(16))
        envs.set_attr("length", 5, indices=1)
        assert envs.get_attr("length", [1, 0]) == [5, 2]
        assert envs.env_is_wrapped(gym.wrappers.FlattenObservation) == [True, True]
        assert envs.has_attr("length") and not envs.has_attr("width")


def test_tianshou():
    from tianshou.algorithm import DQN
    from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.data import Collector, VectorReplayBuffer
    from tianshou.trainer import OffPolicyTrainerParams
    from tianshou.utils.net.common import Net

    with (
        closing(briskrl.as_tianshou(counters())) as envs,
        closing(briskrl.as_tianshou(counters(workers=0))) as tests,
    ):
        policy = DiscreteQLearningPolicy(
            model=Net(state_shape=1, action_shape=2, hidden_sizes=[8]), action_space=envs.action_space[0]
        )
        algorithm = DQN(policy=policy, optim=AdamOptimizerFactory(lr=1e-2), gamma=0.5)
        buffer = VectorReplayBuffer(100, 2)
        collector = Collector(algorithm, envs, buffer)
        collector.collect(n_step=8, reset_before_collect=True)
        batch, index = buffer.sample(0)
        assert batch.obs_next.ravel().tolist() == [1, 2, 101, 102] * 2
        worth = lambda buffer, index: torch.as_tensor(buffer[index].obs_next)  # noqa: E731
        targets = algorithm.compute_nstep_return(batch, buffer, index, worth, gamma=0.5).returns
        assert targets.ravel().tolist() == [1.5, 2, 51.5, 52, 1.5, 1, 51.5, 1]

        # Three episodes of two environments: at the end Tianshou steps only one of them.
        testing = Collector(algorithm, tests)
        assert testing.collect(n_episode=3, reset_before_collect=True).returns.tolist() == [2, 2, 2]
        assert tests.get_env_attr("t") == [0, 0]
        params = OffPolicyTrainerParams(
            training_collector=collector,
            test_collector=testing,
            max_epochs=1,
            epoch_num_steps=16,
            collection_step_num_env_steps=4,
            test_step_num_episodes=1,
            batch_size=4,
            show_progress=False,
            verbose=False,
        )
        assert moved(policy, lambda: algorithm.run_training(params))


def test_torchrl():
    from tensordict.nn import TensorDictModule
    from torchrl.collectors import Collector
    from torchrl.modules import QValueActor
    from torchrl.objectives import DQNLoss, SoftUpdate
    from torchrl.objectives.value import TD0Estimator

    env = briskrl.as_torchrl(counters())
    policy = QValueActor(torch.nn.Linear(1, 2), in_keys=["observation"], spec=env.action_spec_unbatched)
    collector = Collector(env, policy, frames_per_batch=8, total_frames=8)
    (data,) = list(collector)
    collector.shutdown()
    start = data["observation"][0, 0].item()
    assert (data["next", "observation"][..., 0] - start).tolist() == [[1, 2, 101, 102]] * 2
    worth = TensorDictModule(lambda obs: obs - start, ["observation"], ["state_value"])
    targets = TD0Estimator(gamma=0.5, value_network=worth)(data.clone())["value_target"]
    assert targets[..., 0].tolist() == [[1.5, 2, 51.5, 52], [1.5, 1, 51.5, 1]]
    loss = DQNLoss(policy, action_space="categorical")
    SoftUpdate(loss, eps=0.9)
    assert moved(
        policy,
        lambda: (loss(data.reshape(-1))["loss"].backward(), torch.optim.SGD(loss.parameters(), 0.1).step()),
    )


def test_torchrl_specs_match_nested_spaces():
    from torchrl.envs.utils import check_env_specs

    space = gym.spaces.Dict(numbers=ODD_SPACES["numbers"], choice=gym.spaces.Discrete(3))
    with closing(briskrl.as_torchrl(briskrl.make_vec(partial(Wanderer, space, space), 2, workers=0))) as env:
        check_env_specs(env)
        env.set_seed(4)
        expected = Wanderer(space, space).reset(seed=5)[0]["numbers"][0]
        np.testing.assert_array_equal(env.reset()["numbers", "0"][1], expected)


def test_only_our_pool_can_be_adapted():
    with pytest.raises(TypeError, match="make_vec"):
        briskrl.as_sb3(gym.make_vec("CartPole-v1"))


@pytest.mark.parametrize("workers", [0, 1])
def test_stable_baselines3_gets_the_attributes_and_errors_of_its_own_vector_environment(workers):
    from stable_baselines3.common.vec_env import DummyVecEnv

    makers = [partial(Counter, length) for length in (2, 3, 4)]
    with closing(briskrl.as_sb3(briskrl.make_vec(makers, workers=workers))) as ours:
        for envs in (DummyVecEnv(makers), ours):
            assert envs.get_attr("length", -1) == [4]
            envs.set_attr("length", 7, indices=[-2])
            assert envs.get_attr("length", (-1, 0, 1)) == [4, 2, 7]
            assert envs.env_method("observe", indices=-1) == [-100]
            for call in (envs.get_attr, envs.env_method):
                with pytest.raises(AttributeError, match="width"):
                    call("width")
            with pytest.raises(IndexError):
                envs.set_attr("length", 9, indices=3)
            assert envs.get_attr("length") == [2, 7, 4]


@pytest.mark.parametrize(("workers", "seed"), [(0, 3), (1, np.array([7, 5, 9]))])
def test_tianshou_collects_what_it_does_from_its_own_vector_environment_after_seed(workers, seed):
    from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
    from tianshou.data import Collector, VectorReplayBuffer
    from tianshou.env import DummyVectorEnv
    from tianshou.utils.net.common import Net

    def collected(envs, seed):
        policy = DiscreteQLearningPolicy(
            model=Net(state_shape=4, action_shape=2), action_space=envs.action_space[0]
        )
        collector = Collector(policy, envs, VectorReplayBuffer(900, 3))
        seeds = envs.seed(seed)
        collector.collect(n_episode=5, random=True, reset_before_collect=True)
        batch, _ = collector.buffer.sample(0)
        return seeds, batch.obs, batch.act, batch.obs_next

    expected = collected(DummyVectorEnv([partial(gym.make, "CartPole-v1")] * 3), np.array(seed).tolist())
    with closing(briskrl.as_tianshou(briskrl.make_vec("CartPole-v1", 3, workers=workers))) as envs:
        np.testing.assert_equal(collected(envs, seed), expected)
        with pytest.raises(AttributeError, match="width"):
            envs.get_env_attr("width")


class Echo(gym.Env):
    """Observes its last action."""

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return action, 0.0, False, False, {}


@pytest.mark.parametrize("ids", [[2, 0], [-1], [0, 1, 2]])
@pytest.mark.parametrize("form", [list, np.array])
@pytest.mark.parametrize("nested", [False, True])
def test_tianshou_steps_any_environments_with_an_action_for_each(ids, form, nested):
    space = gym.spaces.Dict(arm=gym.spaces.Discrete(9)) if nested else gym.spaces.Discrete(9)
    actions = [{"arm": 5 + i} if nested else 5 + i for i in ids]
    with closing(briskrl.as_tianshou(briskrl.make_vec(partial(Echo, space), 3, workers=0))) as envs:
        envs.reset()
        obs, *_, infos = envs.step(form(actions), ids)
        assert obs.tolist() == actions and [info["env_id"] for info in infos] == [i % 3 for i in ids]
        with pytest.raises(ValueError, match="one action for each"):
            envs.step(form(actions * 2), ids)


@pytest.mark.parametrize("workers", [0, 1])
def test_torchrl_steps_some_environments_as_it_does_its_own(workers):
    from torchrl.envs import GymWrapper, SerialEnv

    def made(length):
        return gym.wrappers.FlattenObservation(Counter(length))

    def played(env):
        episodes = env.rollout(9, break_when_any_done=False, break_when_all_done=True)["next"]
        start = env.reset()
        step = env.rand_step(start.clone().set("_step", torch.tensor([False, True])))["next"]
        return [
            (episodes["observation"] - episodes["observation"][:, :1]).flatten(1).tolist(),
            episodes["done"].flatten(1).tolist(),
            (step["observation"] - start["observation"]).flatten().tolist(),
            step["reward"].flatten().tolist(),
        ]

    expected = [[[0, 1, 1, 1], [0, 1, 2, 3]], [[0, 1, 1, 1], [0, 0, 0, 1]], [0, 1], [0, 1]]
    theirs = SerialEnv(2, [lambda n=n: GymWrapper(made(n), categorical_action_encoding=True) for n in (2, 4)])
    ours = briskrl.as_torchrl(briskrl.make_vec([partial(made, 2), partial(made, 4)], workers=workers))
    for env in (theirs, ours):
        with closing(env):
            assert played(env) == expected
