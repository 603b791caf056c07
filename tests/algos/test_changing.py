"""What a subclass adds is trained, saved and moved, and `optimizer=` takes any of torch's."""

import copy
from dataclasses import dataclass
from functools import partial

import gymnasium as gym
import pytest
import torch
from torch import nn

import briskrl
from briskrl import algos

pytestmark = pytest.mark.filterwarnings("error:.*runs as plain torch")

ONE_LOSS = ["ppo", "a2c", "reinforce", "pqn", "dqn", "rainbow"]
TWO_LOSSES = ["sac", "redq", "tqc", "discrete_sac", "ddpg", "td3", "cql", "iql"]
# With these, a step moves a parameter by exactly 0.25 times its gradient.
PLAIN_SGD = {"optimizer": "sgd", "lr": 0.25, "lr_schedule": "constant", "max_grad_norm": 0}


def build(cls, **settings):
    """The algorithm, and data for its `update`."""
    name = algos.builtin_name(cls)
    env_id = "CartPole-v1" if name in (*ONE_LOSS, "discrete_sac") else "Pendulum-v1"
    fields = cls.Settings.__dataclass_fields__
    single = {key: 1 for key in ("epochs", "actor_every_updates") if key in fields}
    settings = cls.Settings(**{"hidden": (8,), "device": "cpu", "jit": False} | single | settings)
    env = gym.make(env_id)
    with briskrl.nn.seeded(0):
        algo = cls(env.observation_space, env.action_space, settings)
    with briskrl.Collector(env_id, algo.policy, steps=16, workers=0, seed=0) as collector:
        rollout = next(collector)
    if settings.learns_from == "rollouts":
        return algo, rollout
    buffer = briskrl.ReplayBuffer(16, seed=0)
    buffer.add(rollout)
    return algo, buffer.sample(8, "cpu")


def with_extra(name, **slopes):
    """A subclass with a parameter `extra`, whose gradient in each of these losses is the slope given."""
    base = algos.algorithm_class(name)

    def __init__(self, *args, **kwargs):
        base.__init__(self, *args, **kwargs)
        self.extra = nn.Parameter(torch.zeros(()))

    def adding(method, slope):
        def loss(self, batch):
            value, metrics = method(self, batch)
            return value + slope * self.extra, metrics | {f"slope_{slope}": slope * self.extra}

        return loss

    losses = {method: adding(getattr(base, method), slope) for method, slope in slopes.items()}
    return type("WithExtra", (base,), {"__init__": __init__} | losses)


@pytest.mark.parametrize("name", ONE_LOSS)
def test_an_added_parameter_follows_its_gradient(name):
    algo, data = build(with_extra(name, loss=2), **PLAIN_SGD)
    algo.update(data)
    metrics = algo.update(data)
    assert algo.extra.item() == -1
    assert metrics["slope_2"] == -1 and not metrics["slope_2"].requires_grad


@pytest.mark.parametrize("name", TWO_LOSSES)
@pytest.mark.parametrize(
    ("slopes", "moved"),
    [({"critic_loss": 2}, -0.5), ({"actor_loss": 8}, -2), ({"critic_loss": 2, "actor_loss": 8}, -0.5)],
)
def test_an_added_parameter_is_the_critics_if_its_loss_reaches_it_and_else_the_actors(name, slopes, moved):
    algo, data = build(with_extra(name, **slopes), **PLAIN_SGD)
    algo.update(data)
    assert algo.extra.item() == moved


@pytest.mark.parametrize(("name", "method"), [("ppo", "loss"), ("dqn", "loss"), ("sac", "actor_loss")])
@pytest.mark.parametrize("optimizer", [None, torch.optim.AdamW])
def test_a_compiled_subclass_goes_on_from_its_state_bit_for_bit(name, method, optimizer):
    cls = with_extra(name, **{method: 2})
    (algo, data), (other, _) = (build(cls, jit=True, optimizer=optimizer, lr=0.01) for _ in range(2))
    algo.update(data)
    # Adam's first step is as long as the learning rate.
    assert algo.extra.item() == pytest.approx(-0.01, rel=1e-3)
    other.load_state_dict(copy.deepcopy(algo.state_dict()))
    for each in (algo, other):
        each.update(data)
        each.update(data)
    torch.testing.assert_close(dict(other.named_parameters()), dict(algo.named_parameters()), rtol=0, atol=0)


@pytest.mark.parametrize(
    "make", [torch.optim.Adam, lambda weights, lr: [torch.optim.Adam(weights, lr)], briskrl.nn.Adam]
)
def test_a_parameter_that_the_users_own_optimiser_holds_is_left_alone(make):
    algo, data = build(with_extra("ppo", loss=2))
    algo.update(data)
    before = algo.extra.item()
    algo.mine = make([algo.extra], lr=0.1)
    algo.update(data)
    assert algo.extra.item() == before < 0


def test_the_state_of_the_users_own_optimiser_is_saved():
    (algo, _), (other, _) = (build(with_extra("dqn")) for _ in range(2))
    for each in (algo, other):
        each.mine = torch.optim.SGD([each.extra], lr=1, momentum=0.5)
        each.extra.grad = torch.ones(())
    algo.mine.step()
    other.load_state_dict(algo.state_dict())
    other.mine.step()
    assert other.extra.item() == -1 - 1.5


def test_an_added_part_moves_to_the_device():
    algo, _ = build(algos.DQN)
    algo.device = torch.device("meta")
    algo.extra = nn.Linear(2, 2)
    assert {weight.device.type for weight in algo.parameters()} == {"meta"}


def test_a_delayed_actors_metrics_come_from_the_updates_that_train_it():
    algo, data = build(with_extra("td3", actor_loss=8), **PLAIN_SGD, actor_every_updates=2)
    assert [algo.update(data).get("slope_8") for _ in range(4)] == [None, 0, None, -16]


def test_a_loss_that_is_not_a_scalar_and_metrics_is_refused():
    class Bare(algos.PPO):
        def loss(self, batch):
            return super().loss(batch)[0]

    algo, data = build(Bare)
    with pytest.raises(TypeError, match=r"Bare\.loss must return a scalar tensor and a dict of metrics"):
        algo.update(data)


def test_a_metric_that_is_not_one_number_is_named(tmp_path):
    class Wide(algos.A2C):
        def loss(self, batch):
            return super().loss(batch)[0], {"errors": batch["advantage"]}

    options = {"num_envs": 2, "rollout_steps": 4, "workers": 0, "jit": False, "progress": False}
    with pytest.raises(ValueError, match=r"metric 'errors' has shape \[8\]"):
        briskrl.train(Wide, "CartPole-v1", steps=8, run_dir=tmp_path, **options)


@pytest.mark.parametrize("shape", [(16, 1), (17, 1), (1, 16)])
def test_prepared_data_in_the_order_of_the_steps_reaches_the_loss_with_them(shape):
    class Mine(algos.PPO):
        def prepare(self, rollout):
            column = rollout.obs_rows.flatten(2)[: max(shape), 0, 0]
            return super().prepare(rollout) | {"mine": column.reshape(shape)}

        def loss(self, batch):
            error = (batch["mine"] - batch["obs"].flatten(1)[:, 0]).abs().max()
            return super().loss(batch)[0], {"error": error}

    algo, rollout = build(Mine)
    assert algo.update(rollout)["error"] == 0


@pytest.mark.parametrize("name", ["ppo", "a2c", "pqn"])
@pytest.mark.parametrize("shape", [(), (16,), (15, 1), (16, 4), (8, 2)])
def test_prepared_data_without_a_row_for_each_step_is_refused(name, shape):
    """The last two have enough rows to index, which would pair them with the wrong steps."""

    class Mine(algos.algorithm_class(name)):
        def prepare(self, rollout):
            return super().prepare(rollout) | {"mine": {"x": torch.zeros(shape)}}

    algo, rollout = build(Mine)
    with pytest.raises(
        ValueError, match=r'prepare\(rollout\)\["mine"\]\["x"\] has shape .* is \[16, 1\] here'
    ):
        algo.update(rollout)


def test_prioritized_replay_refuses_a_loss_that_drops_the_priority():
    class Forgetful(algos.DQN):
        def loss(self, batch):
            return super().loss(batch)[0], {}

    with pytest.raises(ValueError, match='metric "priority"'):
        briskrl.train(Forgetful, "CartPole-v1", steps=64, warmup_steps=16, prioritized=True, jit=False)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        torch.optim.AdamW,
        partial(torch.optim.AdamW, weight_decay=0.5, betas=(0.5, 0.9)),
        partial(torch.optim.SGD, momentum=0.9),
        torch.optim.RMSprop,
    ],
)
def test_a_torch_optimiser_is_scheduled_and_clipped_as_in_a_plain_loop(make, jit):
    settings = {"optimizer": make, "lr": 0.1, "lr_schedule": "linear", "max_grad_norm": 0.01}
    (algo, batch), (plain, _) = (build(algos.DQN, jit=on, **settings) for on in (jit, False))
    weights = list(plain.model.parameters())
    optimizer = make(weights, lr=0.1)
    for algo.progress in (0, 0.25, 0.5, 0.75):
        algo.update(batch)
        optimizer.param_groups[0]["lr"] = 0.1 * (1 - algo.progress)
        optimizer.zero_grad()
        plain.loss(batch)[0].backward()
        nn.utils.clip_grad_norm_(weights, 0.01)
        optimizer.step()
    torch.testing.assert_close(list(algo.model.parameters()), weights, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [("adamv", "Adam"), (torch.optim.LBFGS, "several times"), (lambda weights, lr: None, "must be a class")],
)
def test_what_is_no_usable_optimiser_is_refused(optimizer, message):
    with pytest.raises(ValueError, match=message):
        build(algos.PPO, optimizer=optimizer)


def test_a_field_of_the_users_own_settings_keeps_its_meaning():
    @dataclass(frozen=True, kw_only=True)
    class Own(algos.PPOSettings):
        optimizer: str = "mine"
        jit: float = -0.5

    algo, data = build(type("Sub", (algos.PPO,), {"Settings": Own}), jit=-2.5)
    assert (algo.settings.optimizer, algo.settings.jit) == ("mine", -2.5)
    assert isinstance(algo.learner.optimizer, briskrl.nn.Adam) and "kl" in algo.update(data)


def flat(module):
    return nn.utils.parameters_to_vector(module.parameters()).detach()


@pytest.mark.parametrize("value", [None, {}, [1], nn.Tanh()])
def test_outside_the_built_in_update_the_actors_optimiser_leaves_the_critics_alone(value):
    algo, batch = build(algos.SAC)
    actor, critics = flat(algo.policy.module), flat(algo.learner.critics)
    for _ in range(2):
        algo.learner.actor_optimizer.minimize(algo.actor_loss(batch)[0])
        algo.anything = value
    assert torch.equal(flat(algo.learner.critics), critics) and not torch.equal(
        flat(algo.policy.module), actor
    )


def test_attributes_of_a_subclass_leave_the_update_compiled():
    class Remembering(algos.DQN):
        def update(self, batch):
            self._metrics = self._scheduled = self._holders = self.latest = super().update(batch)
            return self.latest

    algo, batch = build(Remembering, jit=True, target_every_updates=1)
    for _ in range(40):
        algo.update(batch)
        algo.state_dict()
    assert algo._compiled_step.explain().count("native code for") == 1


def test_a_state_loads_although_the_users_optimiser_is_only_made_later():
    (algo, data), (other, _) = (build(with_extra("ppo", loss=2)) for _ in range(2))
    algo.mine = torch.optim.SGD([algo.extra], lr=1)
    algo.update(data)
    other.load_state_dict(algo.state_dict())
    assert torch.equal(flat(other), flat(algo))


def test_a_gradient_that_waits_for_the_users_optimiser_is_kept():
    algo, data = build(with_extra("ppo", loss=2), **PLAIN_SGD)
    algo.mine, algo.extra.grad = torch.optim.SGD([algo.extra], lr=1), torch.ones(())
    algo.update(data)
    assert (algo.extra.item(), algo.extra.grad.item()) == (0, 1)


def test_an_optimiser_in_the_place_of_a_built_in_one_follows_the_schedule():
    algo, _ = build(algos.PPO, lr=0.5, lr_schedule="linear")
    algo.learner.optimizer = briskrl.nn.Adam(algo.parameters(), 0.5)
    algo.progress = 0.75
    assert algo.learner.optimizer.lr.item() == 0.125


@pytest.mark.parametrize("recurrent", [None, "gru"])
def test_the_features_of_a_batch_are_those_that_the_value_came_from(recurrent):
    class Checking(algos.PPO):
        def loss(self, batch):
            value = self.learner.model.critic(self.learner.features(batch)).squeeze(1)
            loss, metrics = super().loss(batch)
            return loss, metrics | {"gap": (value - batch["value"]).abs().max()}

    algo, data = build(Checking, recurrent=recurrent, sequence_length=5)
    assert algo.update(data)["gap"] < 1e-5
