"""The settings of the algorithms that learn from replay batches."""

import math
import os
from dataclasses import dataclass
from typing import Any, Literal

from briskrl.algos.fields import setting
from briskrl.algos.schedules import Schedule
from briskrl.algos.settings import Settings


@dataclass(frozen=True, kw_only=True)
class BatchSettings(Settings):
    """For an algorithm whose `update` takes a replay `Batch` of tensors."""

    num_envs: int = 1
    hidden: tuple[int, ...] = (256, 256)
    activation: Literal["tanh", "relu", "elu", "silu"] = "relu"
    max_grad_norm: float = 0.0
    normalize_obs: bool = False
    batch_size: int = setting(256, "transitions in one update, or sequences if recurrent")
    n_step: int = setting(1, "most steps of real rewards in a target")
    tau: float = setting(0.005, "share of the way that a target network moves when it is updated", most=1)
    frame_stack: int = setting(1, "frames on the first axis of an observation; each is then stored once")


@dataclass(frozen=True, kw_only=True)
class OffPolicySettings(BatchSettings):
    """For an algorithm that learns from a buffer of its own past steps."""

    learns_from = "replay"

    buffer_size: int = setting(1_000_000, "the newest transitions that are kept")
    warmup_steps: int = setting(1000, "steps of random actions before the first update", least=0)
    update_every_steps: int = setting(1, "steps between rounds of updates")
    updates_per_round: int = setting(1, "updates in each round")
    prioritized: bool = setting(False, "draw transitions by the size of their last error")
    priority_alpha: float = setting(0.6, "exponent of those priorities", most=10)
    priority_beta: float = setting(0.4, "exponent of the importance weights, which rises to 1", most=1)


@dataclass(frozen=True, kw_only=True)
class DQNSettings(OffPolicySettings):
    lr: float = 1e-3
    lr_schedule: Schedule = "linear"
    hidden: tuple[int, ...] = (128, 128)
    max_grad_norm: float = 10.0
    sequence_length: int = 16
    batch_size: int = 64
    n_step: int = 3
    tau: float = 1.0
    buffer_size: int = 100_000
    update_every_steps: int = 16
    updates_per_round: int = 4
    target_every_updates: int = setting(100, "updates between those of the target network")
    double: bool = setting(True, "the learning network chooses the action that the target network values")
    dueling: bool = setting(False, "separate layers for a state's value and its actions' advantages")
    noisy: bool = setting(False, "explore by learned noise on the weights after the encoder")
    epsilon_start: float = setting(1.0, "first probability of a random action", most=1)
    epsilon_end: float = setting(0.05, "last probability of a random action", most=1)
    epsilon_share: float = setting(0.2, "share of the run over which that probability falls", most=1)
    epsilon_schedule: Schedule = setting("linear", "how it falls")


@dataclass(frozen=True, kw_only=True)
class RainbowSettings(DQNSettings):
    prioritized: bool = True
    priority_alpha: float = 0.5
    dueling: bool = True
    noisy: bool = True
    epsilon_end: float = 0.0
    epsilon_share: float = 0.0
    atoms: int = setting(51, "returns that the distribution is over", least=2)
    min_return: float = setting(-100.0, "the lowest of those discounted returns", least=-math.inf)
    max_return: float = setting(100.0, "the highest", least=-math.inf)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_return >= self.max_return:
            raise ValueError(f"min_return ({self.min_return}) must be below max_return ({self.max_return}).")


@dataclass(frozen=True, kw_only=True)
class TD3Settings(OffPolicySettings):
    critics: int = setting(2, "critics, of which a target takes the lowest")
    actor_every_updates: int = setting(2, "updates between those of the actor and the target networks")
    noise: float = setting(0.1, "deviation of the exploration noise, for actions from -1 to 1")
    noise_schedule: Schedule = setting("constant", "how that noise falls to 0 over the run")
    target_noise: float = setting(0.2, "deviation of the noise on a target's action")
    target_noise_clip: float = setting(0.5, "limit of that noise")


@dataclass(frozen=True, kw_only=True)
class DDPGSettings(TD3Settings):
    critics: int = 1
    actor_every_updates: int = 1
    target_noise: float = 0.0


@dataclass(frozen=True, kw_only=True)
class SoftSettings(BatchSettings):
    """For an algorithm that also maximises its policy's entropy."""

    critics: int = setting(2, "critics in the ensemble")
    alpha: float = setting(1.0, "weight of the entropy; if it is learned, the first", least=1e-12)
    learn_alpha: bool = setting(True, "steer alpha so that the entropy meets target_entropy")
    target_entropy: float = setting(-1.0, "for each dimension of an action from -1 to 1", least=-math.inf)


@dataclass(frozen=True, kw_only=True)
class SACSettings(SoftSettings, OffPolicySettings):
    target_critics: int = setting(2, "critics, drawn at random, of which a target takes the lowest")
    actor_every_updates: int = setting(1, "updates between those of the actor")


@dataclass(frozen=True, kw_only=True)
class REDQSettings(SACSettings):
    critics: int = 10
    updates_per_round: int = 20
    actor_every_updates: int = 20


@dataclass(frozen=True, kw_only=True)
class DiscreteSACSettings(SoftSettings, OffPolicySettings):
    lr: float = 1e-3
    hidden: tuple[int, ...] = (128, 128)
    batch_size: int = 64
    tau: float = 0.02
    buffer_size: int = 100_000
    update_every_steps: int = 16
    updates_per_round: int = 4
    alpha: float = 0.2
    target_entropy: float = setting(
        0.5, "as a share of the entropy of a uniform choice of allowed actions", most=1
    )


@dataclass(frozen=True, kw_only=True)
class OfflineSettings(BatchSettings):
    """For an algorithm that learns from a fixed dataset. Its environment gives the spaces, and is not stepped."""

    learns_from = "dataset"

    steps: int = setting(100_000, "updates to train for")
    normalize_obs: bool = True
    reward_scale: float = setting(
        1.0, "multiplies rewards; critics fit best where returns are about 10 or less"
    )
    dataset: Any = setting(None, "a Minari id, a saved ReplayBuffer, or a D4RL-style .npz or HDF5 file")

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.dataset, os.PathLike):
            object.__setattr__(self, "dataset", os.fspath(self.dataset))


@dataclass(frozen=True, kw_only=True)
class CQLSettings(SoftSettings, OfflineSettings):
    penalty_weight: float = setting(5.0, "weight of the conservative penalty")
    penalty_actions: int = setting(10, "actions that the penalty draws from each of its three sources")


@dataclass(frozen=True, kw_only=True)
class IQLSettings(OfflineSettings):
    critics: int = setting(2, "critics, of which the value learns from the lowest")
    expectile: float = setting(
        0.7, "of the dataset's action values that a state's value is; 0.5 is the mean", most=1
    )
    beta: float = setting(3.0, "how strongly better actions are favoured; 0 is behaviour cloning")
