"""Settings: the one source of keyword arguments, flags, config keys and their documentation."""

import inspect
import math
import os
import typing
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from types import MemberDescriptorType
from typing import Any, ClassVar, Literal, Self

from briskrl.algos.fields import ADDED_LATER, Policies, Schedule, convert, describe, meanings, setting
from briskrl.errors import unknown

# For each schedule, the share of the way from its start to its end that is left at a progress from 0 to 1.
_LEFT: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}

# The settings that may change when a run resumes, since no checkpoint depends on them.
CHANGEABLE = (
    *("steps", "device", "threads", "workers", "jit", "compile", "dataset", "info_keys", "target_return"),
    *("eval_every_steps", "eval_episodes", "checkpoint_every_steps", "keep_checkpoints", "log_every_steps"),
    *("actors", "sync", "backend", "address", "act_device", "cuda_graphs", "overlap", "precision"),
)
# The settings that an algorithm cannot follow when its `settings` are replaced. They shape its parts, or its data.
FIXED = (
    *(name for name in CHANGEABLE if name != "compile"),
    *("seed", "num_envs", "hidden", "activation", "normalize_obs", "recurrent", "recurrent_size", "log_std"),
    *("init", "freeze", "critic_warmup_steps", "tanh_mean"),
    *("normalize_returns", "rollout_steps", "dueling", "noisy", "atoms", "min_return", "max_return"),
    *("optimizer", "weight_decay", "layer_norm", "critics", "critic_keys", "critic_hidden", "critic_lr"),
    *("policies", "central_critic", "opponents", "quantiles"),
    *("alpha", "learn_alpha", "batch_size", "n_step", "frame_stack", "buffer_size", "warmup_steps"),
    *("update_every_steps", "updates_per_round", "prioritized", "priority_alpha", "priority_beta"),
    *("hindsight", "hindsight_share", "dataset_share", "noise_correlation"),
)
_HUGE = 1e38  # float32 ends a little above it
_CORRELATION = "the correlation between the exploration noise of consecutive steps; 0 makes it independent"
_TANH_MEAN = "whether the mean of bounded continuous actions passes through tanh, as in SAC and TD3"


def scheduled(schedule: Schedule, progress: float, start: float, end: float = 0.0) -> float:
    """The value on the way from `start` to `end`, where it stays once `progress` passes 1."""
    if schedule == "constant":
        return start
    if not callable(schedule) and schedule not in _LEFT:
        raise unknown("schedule", schedule, ["constant", *_LEFT])
    left = (schedule if callable(schedule) else _LEFT[schedule])(min(progress, 1.0))
    if left is None or not 0 <= left < math.inf:
        raise ValueError(
            f"The schedule {schedule!r} gave {left} at the progress {progress:.3g}. It must give a finite factor of "
            "at least 0, as `lambda progress: 1 - progress` does."
        )
    return end + (start - end) * float(left)


@cache
def own_fields(cls: type[Any]) -> set[str]:
    """The fields that a user's class of settings declares, whether they are new or have a new default."""
    ours = [field for base in cls.__mro__ if base.__module__ == __name__ for field in fields(base)]
    return {field.name for field in fields(cls) if field not in ours}


def undeclared(cls: type[Any]) -> dict[str, str]:
    """The names that a user's class of settings assigns without making them fields, each with what to do about it."""
    found = {}
    for base in (x for x in cls.__mro__ if x.__module__ != __name__ and issubclass(x, Settings)):
        typed, decorated = inspect.get_annotations(base), "__dataclass_fields__" in vars(base)
        for name, value in vars(base).items():
            is_new = name in typed and "ClassVar" not in str(typed[name]) and not hasattr(Settings, name)
            is_default = name in {field.name for field in fields(cls)} and not isinstance(
                value, MemberDescriptorType
            )
            if (is_new or is_default) and not (decorated and name in typed):
                found[name] = (
                    f"{base.__name__}.{name} does not define a setting or its default. Put "
                    "@dataclass(frozen=True, kw_only=True) above the class, and give each setting a type, as in "
                    "`lr: float = 0.001`."
                )
    return found


def builtin_value(settings: "Settings", name: str) -> Any:
    """A setting that was added after the first release. Where a user's class declares or lacks it, the default."""
    cls: Any = type(settings)
    if name in cls.__dataclass_fields__ and name not in own_fields(cls):
        return getattr(settings, name)
    return builtin_default(name)


@cache
def builtin_default(name: str) -> Any:
    """The default in the first class of this module that declares the setting."""
    return next(vars(cls)[name] for cls in globals().values() if is_dataclass(cls) and name in vars(cls))


def builtin_names(cls: Any, names: Iterable[str]) -> list[str]:
    """`names`, without any newer setting that a user's class declares with a meaning of its own."""
    return [name for name in names if name not in ADDED_LATER or name not in own_fields(cls)]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings that every algorithm has. Each class of settings is a frozen dataclass with keyword arguments."""

    learns_from: ClassVar[str]  # a key of `training.feeds.FEEDS`

    steps: int = setting(
        100_000, "the number of environment steps to train for, summed over all environments"
    )
    seed: int = setting(
        0, "the seed of the environments, the initial weights and every random draw", least=0, most=2**63 - 1
    )
    device: str = setting(
        "auto",
        'where the networks learn: cpu, cuda, cuda:N or mps; "auto" is the CPU for a small network, and otherwise '
        "CUDA if there is one",
    )
    threads: int | Literal["auto"] = setting(
        "auto",
        'the number of torch threads during training; "auto" is 1 for a small network, and otherwise torch\'s own',
        most=1024,
    )
    num_envs: int = setting(8, "the number of copies of the environment")
    workers: int | Literal["auto"] = setting(
        "auto",
        'the number of worker processes that step the environments; 0 keeps them in this process, and "auto" uses '
        "every core",
        least=0,
    )
    optimizer: Callable[..., Any] | str | None = setting(
        None,
        "the name of a class in torch.optim, such as AdamW, or a function of (parameters, lr=), as file.py:name; by "
        "default Adam",
    )
    lr: float = setting(3e-4, "the learning rate", most=10**6)
    lr_schedule: Schedule = setting(
        "constant",
        "how lr changes over the run: constant, linear or cosine (both fall to 0), or a function of the progress, "
        "as file.py:name",
    )
    weight_decay: float | None = setting(
        None, "weight decay as in AdamW; another optimizer gets it as its argument of that name", most=10**6
    )
    gamma: float = setting(0.99, "the discount factor", most=1)
    hidden: tuple[int, ...] = setting(
        (64, 64), "the widths of the hidden layers, which follow the encoder", most=2**16
    )
    activation: Literal["tanh", "relu", "elu", "silu"] = setting(
        "tanh", "the activation of the hidden layers: tanh, relu, elu or silu"
    )
    layer_norm: bool = setting(
        False, "whether each hidden layer has layer normalisation before its activation"
    )
    max_grad_norm: float = setting(0.5, "the gradient is clipped to this norm; 0 turns clipping off")
    normalize_obs: bool = setting(
        True,
        "whether to standardise observations by their running mean and standard deviation; categories, and images "
        "that are not taken for grids, are left alone",
    )
    recurrent: Literal["lstm", "gru"] | None = setting(
        None, "adds a recurrent cell, lstm or gru, between the encoder and the hidden layers"
    )
    recurrent_size: int = setting(64, "the width of the recurrent cell", most=2**14)
    sequence_length: int = setting(
        32, "the number of consecutive steps through which a recurrent network's gradient flows"
    )
    init: Any | None = setting(
        None, "a trained agent to start from: a run's folder, a saved agent's file, or in Python an Agent"
    )
    freeze: tuple[str, ...] = setting(
        (),
        "the parts that do not learn: encoder, actor, critic, statistics, or prefixes of your parameters' names",
    )
    critic_warmup_steps: int | Literal["auto"] = setting(
        "auto",
        'the number of steps at the start in which only the critic learns; "auto" is 0, or about a tenth of the run '
        "if init has no critic that fits",
        least=0,
    )
    policies: Policies = setting(
        "shared",
        "which agents of a PettingZoo environment share a policy: shared (those with equal spaces), separate "
        "(none), or {agent: group} as JSON",
    )
    central_critic: bool | Literal["auto"] = setting(
        "auto",
        'whether the critics also see a PettingZoo environment\'s state(); "auto" uses it if there is one of up to '
        "64 kB",
    )
    opponents: int | None = setting(
        20,
        "in a two-player game, the number of earlier versions of the policy to play against; 0 plays only the "
        "current one, and none is for players that cooperate",
        least=0,
        most=1000,
    )
    jit: bool | Literal["auto"] = setting(
        "auto",
        'whether to compile acting and updates to native code; "auto" falls back to plain torch with a warning, and '
        "true raises an error instead",
    )
    compile: bool = setting(
        False, "whether to use torch.compile on a loss that jit leaves to torch; it suits only long runs"
    )
    precision: Literal["auto", "float32", "bfloat16"] = setting(
        "auto",
        'the number format in which the encoder computes; "auto" is bfloat16 for the built-in encoder of large '
        "images on hardware that supports it, and otherwise float32",
    )
    cuda_graphs: bool = setting(
        False, "whether to run acting and updates as CUDA graphs, when the device is CUDA"
    )
    act_device: str | None = setting(
        None, "the device on which the policy acts; by default that of device, or the CPU in actor processes"
    )
    overlap: bool = setting(
        False, "whether the policy chooses actions for half of the environments while the other half steps"
    )
    actors: int = setting(
        0,
        "the number of actor processes, each of which steps some of the environments with a copy of the policy",
        least=0,
    )
    sync: bool = setting(
        True, "whether actor processes wait for each update; with false, they keep collecting during it"
    )
    backend: Literal["process", "ray"] = setting(
        "process", "what actor processes run on: process (this machine) or ray"
    )
    address: str | None = setting(
        None, "the address of a Ray cluster to join; by default a local one is started"
    )
    eval_every_steps: int | Literal["auto"] = setting(
        "auto",
        'the number of steps between evaluations; "auto" is a tenth of the run, but at least 10,000 unless eval_env '
        "or target_return is given; 0 turns evaluation off",
        least=0,
    )
    eval_episodes: int = setting(10, "the number of episodes in each evaluation during training", most=10**6)
    target_return: float | None = setting(
        None, "training stops when the mean return of an evaluation reaches this value", least=-math.inf
    )
    checkpoint_every_steps: int | Literal["auto"] = setting(
        "auto",
        'the number of steps between checkpoints; "auto" is every 30 seconds, or less often if saving is slow; with '
        "0, there is one only after the first round and at the end",
        least=0,
    )
    keep_checkpoints: int = setting(2, "how many of the newest checkpoints are kept", most=10**5)
    log_every_steps: int = setting(1000, "the number of steps between rows of metrics")
    info_keys: tuple[str, ...] = setting(
        (), "the keys of the environment's info whose means are logged as metrics"
    )

    def __post_init__(self) -> None:
        kinds = typing.get_type_hints(type(self))
        for field in fields(self):
            value = convert(
                field.name, getattr(self, field.name), kinds[field.name], describe(type(self), field.name)
            )
            object.__setattr__(self, field.name, value)

    @classmethod
    def of(cls, **values: Any) -> Self:
        """Like the constructor, but the error for an unknown name suggests the nearest known one."""
        names = [field.name for field in fields(cls)]
        for name in values:
            if name not in names and name in undeclared(cls):
                raise ValueError(f"Unknown setting {name!r}. {undeclared(cls)[name]}")
            if name not in names:
                raise unknown("setting", name, names, meanings(name))
        return cls(**values)


@dataclass(frozen=True, kw_only=True)
class CriticSettings:
    """What the built-in algorithms with a critic beside their policy add to their settings."""

    critic_keys: tuple[str, ...] = setting((), "the keys of a Dict observation that only the critics see")
    critic_hidden: tuple[int, ...] | None = setting(
        None, "the widths of the critics' hidden layers; by default the same as hidden", most=2**16
    )
    critic_lr: float | None = setting(
        None, "the learning rate of the critics; by default the same as lr", most=10**6
    )


@dataclass(frozen=True, kw_only=True)
class OnPolicySettings(Settings):
    """The base of the settings of an on-policy algorithm, whose `update` takes each new `Rollout`."""

    learns_from = "rollouts"

    rollout_steps: int = setting(
        128, "the number of steps that each environment takes between two updates", most=10**8
    )
    lam: float = setting(0.95, "the lambda of generalised advantage estimation (GAE)", most=1)
    entropy_weight: float = setting(0.0, "the weight of the entropy bonus in the loss", most=_HUGE)
    value_weight: float = setting(0.5, "the weight of the value loss in the loss", most=_HUGE)
    normalize_returns: bool = setting(
        True, "whether to divide rewards by the running standard deviation of the discounted return"
    )
    normalize_advantages: bool = setting(True, "whether to standardise the advantages of each rollout")
    log_std: float = setting(
        0.0,
        "the initial log standard deviation of continuous actions, on a scale where their bounds are -1 and 1",
        least=-_HUGE,
        most=_HUGE,
    )
    tanh_mean: bool = setting(False, _TANH_MEAN)


@dataclass(frozen=True, kw_only=True)
class PPOSettings(CriticSettings, OnPolicySettings):
    lr: float = 1e-3
    lr_schedule: Schedule = "linear"
    epochs: int = setting(10, "the number of passes over each rollout", most=10**5)
    minibatch_size: int = setting(256, "the largest number of transitions in one gradient step")
    clip: float = setting(
        0.2,
        "how far the ratio of new to old action probability may move from 1 before it is clipped",
        most=_HUGE,
    )
    clip_schedule: Schedule = setting(
        "constant", "how clip changes over the run; it takes the same values as lr_schedule"
    )
    target_kl: float | None = setting(
        None,
        "an update stops early once a minibatch's KL divergence from the old policy is over 1.5 times this",
    )


@dataclass(frozen=True, kw_only=True)
class A2CSettings(CriticSettings, OnPolicySettings):
    lr: float = 1e-3
    lr_schedule: Schedule = "linear"
    rollout_steps: int = 16
    normalize_advantages: bool = False


@dataclass(frozen=True, kw_only=True)
class ReinforceSettings(CriticSettings, OnPolicySettings):
    lr: float = 5e-3
    lr_schedule: Schedule = "linear"
    rollout_steps: int = 256
    lam: float = 1.0


@dataclass(frozen=True, kw_only=True)
class PQNSettings(Settings):
    learns_from = "rollouts"

    num_envs: int = 32
    lr: float = 1e-3
    lr_schedule: Schedule = "linear"
    activation: Literal["tanh", "relu", "elu", "silu"] = "relu"
    layer_norm: bool = setting(
        True,
        "whether each hidden layer has layer normalisation, which keeps learning stable without a target network",
    )
    max_grad_norm: float = 10.0
    rollout_steps: int = setting(
        32, "the number of steps that each environment takes between two updates", most=10**8
    )
    lam: float = setting(0.95, "the lambda of the Q(lambda) returns; 0 is one-step Q-learning", most=1)
    epochs: int = setting(4, "the number of passes over each rollout", most=10**5)
    minibatch_size: int = setting(128, "the largest number of transitions in one gradient step")
    dueling: bool = setting(
        False, "whether the network has separate layers for the state's value and for the actions' advantages"
    )
    epsilon_start: float = setting(1.0, "the probability of a random action at the start of the run", most=1)
    epsilon_end: float = setting(
        0.05, "the probability of a random action once it has stopped falling", most=1
    )
    epsilon_share: float = setting(
        0.2, "the share of the run over which epsilon falls from epsilon_start to epsilon_end", most=1
    )
    epsilon_schedule: Schedule = setting(
        "linear", "how epsilon falls; it takes the same values as lr_schedule"
    )


@dataclass(frozen=True, kw_only=True)
class BatchSettings(Settings):
    """For an algorithm whose `update` takes a replay `Batch` of tensors."""

    num_envs: int = 1
    hidden: tuple[int, ...] = (256, 256)
    activation: Literal["tanh", "relu", "elu", "silu"] = "relu"
    max_grad_norm: float = 0.0
    normalize_obs: bool = False
    batch_size: int = setting(
        256,
        "the number of transitions in one update, or of sequences if the network is recurrent",
        most=10**8,
    )
    n_step: int = setting(
        1, "the number of steps of real rewards in a TD target, before it bootstraps", most=10**6
    )
    tau: float = setting(
        0.005,
        "how far a target network moves towards the trained one when it is updated; 1 copies it",
        most=1,
    )
    frame_stack: int = setting(
        1,
        "the number of frames that the environment stacks on the first axis of an observation, so that the replay "
        "buffer can store each frame once",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        offline = isinstance(self, OfflineSettings)
        dataset = vars(self)["dataset"] if offline else builtin_value(self, "dataset")
        if isinstance(dataset, os.PathLike):
            object.__setattr__(self, "dataset", os.fspath(dataset))


@dataclass(frozen=True, kw_only=True)
class OffPolicySettings(BatchSettings):
    """The base of the settings of an off-policy algorithm, whose `update` takes a `Batch` from a replay buffer."""

    learns_from = "replay"

    buffer_size: int = setting(1_000_000, "the number of transitions that the replay buffer keeps")
    warmup_steps: int = setting(
        1000, "the number of steps with random actions before the first update", least=0
    )
    update_every_steps: int = setting(1, "the number of steps between two rounds of updates", most=10**8)
    updates_per_round: int = setting(1, "the number of updates in each round", most=10**7)
    prioritized: bool = setting(
        False, "whether to use prioritized replay, which samples transitions with large errors more often"
    )
    priority_alpha: float = setting(0.6, "the exponent of the priorities in prioritized replay", most=10)
    priority_beta: float = setting(
        0.4,
        "the initial exponent of the importance weights in prioritized replay; it rises to 1 over the run",
        most=1,
    )
    hindsight: bool = setting(
        False,
        "whether to use hindsight replay, which replaces a transition's goal with one that its episode went on to "
        "achieve",
    )
    hindsight_share: float = setting(
        0.8, "with hindsight, the share of each batch that gets a new goal", most=1
    )
    dataset: Any | None = setting(
        None,
        "demonstrations to learn from as well: a Minari id, a ReplayBuffer or its file, or a D4RL-style file",
    )
    dataset_share: float = setting(
        0.5, "with a dataset, the share of each batch that is drawn from it", most=1
    )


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
    target_every_updates: int = setting(
        100, "the number of updates after which the target network is updated"
    )
    double: bool = setting(
        True,
        "whether to use double Q-learning, in which the trained network chooses the action that the target network "
        "values",
    )
    dueling: bool = setting(
        False, "whether the network has separate layers for the state's value and for the actions' advantages"
    )
    noisy: bool = setting(
        False,
        "whether to explore with noisy layers, which add learned noise to the weights after the encoder",
    )
    epsilon_start: float = setting(1.0, "the probability of a random action at the start of the run", most=1)
    epsilon_end: float = setting(
        0.05, "the probability of a random action once it has stopped falling", most=1
    )
    epsilon_share: float = setting(
        0.2, "the share of the run over which epsilon falls from epsilon_start to epsilon_end", most=1
    )
    epsilon_schedule: Schedule = setting(
        "linear", "how epsilon falls; it takes the same values as lr_schedule"
    )


@dataclass(frozen=True, kw_only=True)
class RainbowSettings(DQNSettings):
    prioritized: bool = True
    priority_alpha: float = 0.5
    dueling: bool = True
    noisy: bool = True
    epsilon_end: float = 0.0
    epsilon_share: float = 0.0
    atoms: int = setting(
        51, "the number of evenly spaced returns that the predicted distribution is over", least=2, most=10**5
    )
    min_return: float = setting(
        -100.0, "the lowest discounted return that the distribution can represent", least=-_HUGE, most=_HUGE
    )
    max_return: float = setting(
        100.0, "the highest discounted return that the distribution can represent", least=-_HUGE, most=_HUGE
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_return >= self.max_return:
            raise ValueError(f"min_return ({self.min_return}) must be below max_return ({self.max_return}).")


@dataclass(frozen=True, kw_only=True)
class TD3Settings(CriticSettings, OffPolicySettings):
    critics: int = setting(
        2, "the number of critics; a TD target uses the lowest of their values", most=10**4
    )
    actor_every_updates: int = setting(
        2, "the actor and the target networks are updated once in this many updates of the critics"
    )
    noise: float = setting(
        0.1,
        "the standard deviation of the exploration noise, on a scale where the actions' bounds are -1 and 1",
        most=_HUGE,
    )
    noise_schedule: Schedule = setting(
        "constant", "how noise changes over the run; it takes the same values as lr_schedule"
    )
    noise_correlation: float = setting(0.0, _CORRELATION, most=1)
    target_noise: float = setting(
        0.2, "the standard deviation of the noise that is added to the action in a TD target"
    )
    target_noise_clip: float = setting(0.5, "target_noise is clipped to plus or minus this value", most=_HUGE)


@dataclass(frozen=True, kw_only=True)
class DDPGSettings(TD3Settings):
    critics: int = 1
    actor_every_updates: int = 1
    target_noise: float = 0.0


@dataclass(frozen=True, kw_only=True)
class SoftSettings(CriticSettings, BatchSettings):
    """For an algorithm that also maximises its policy's entropy."""

    critics: int = setting(2, "the number of critics", most=10**4)
    alpha: float = setting(
        1.0,
        "the weight of the entropy (the temperature); with learn_alpha, its initial value",
        least=1e-12,
        most=_HUGE,
    )
    learn_alpha: bool = setting(
        True, "whether to adjust alpha so that the policy's entropy meets target_entropy"
    )
    target_entropy: float = setting(
        -1.0,
        "the entropy that learn_alpha aims for, for each dimension of an action whose bounds are -1 and 1",
        least=-_HUGE,
        most=_HUGE,
    )


@dataclass(frozen=True, kw_only=True)
class SACSettings(SoftSettings, OffPolicySettings):
    target_critics: int = setting(
        2, "a TD target uses the lowest value of this many critics, which are chosen at random"
    )
    actor_every_updates: int = setting(1, "the actor is updated once in this many updates of the critics")
    noise_correlation: float = setting(0.0, _CORRELATION, most=1)


@dataclass(frozen=True, kw_only=True)
class REDQSettings(SACSettings):
    critics: int = 10
    updates_per_round: int = 20
    actor_every_updates: int = 20


@dataclass(frozen=True, kw_only=True)
class TQCSettings(SoftSettings, OffPolicySettings):
    quantiles: int = setting(
        25, "the number of quantiles of the return that each critic predicts", least=2, most=1000
    )
    dropped_quantiles: int = setting(
        2,
        "a TD target pools the quantiles of all critics, and drops this many of the highest for each critic",
        least=0,
    )
    actor_every_updates: int = setting(1, "the actor is updated once in this many updates of the critics")
    noise_correlation: float = setting(0.0, _CORRELATION, most=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dropped_quantiles >= self.quantiles:
            raise ValueError(
                f"dropped_quantiles ({self.dropped_quantiles}) must be below quantiles ({self.quantiles}), or a target "
                "would have none left. Lower dropped_quantiles, or raise quantiles."
            )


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
        0.5,
        "the entropy that learn_alpha aims for, as a share of that of a uniform choice among the allowed actions",
        most=1,
    )


@dataclass(frozen=True, kw_only=True)
class OfflineSettings(BatchSettings):
    """The base of the settings of an offline algorithm, whose `update` takes a `Batch` from a fixed dataset.

    The environment is used only for its spaces and for evaluation.
    """

    learns_from = "dataset"

    steps: int = setting(100_000, "the number of updates to train for")
    normalize_obs: bool = True
    reward_scale: float = setting(
        1.0,
        "rewards are multiplied by this; the critics learn best when discounted returns are about 10 or less",
        most=_HUGE,
    )
    dataset: Any = setting(
        None,
        "the data to learn from: a Minari id, a ReplayBuffer or its file, or a D4RL-style .npz or HDF5 file",
    )


@dataclass(frozen=True, kw_only=True)
class BCSettings(OfflineSettings):
    lr: float = 1e-3
    lr_schedule: Schedule = "linear"
    tanh_mean: bool = setting(True, _TANH_MEAN)
    critic_keys: tuple[str, ...] = setting(
        (),
        "the keys of a Dict observation that the policy does not see, so that a later run can give them to its "
        "critics",
    )


@dataclass(frozen=True, kw_only=True)
class CQLSettings(SoftSettings, OfflineSettings):
    penalty_weight: float = setting(
        5.0, "the weight of the conservative penalty in the critics' loss", most=_HUGE
    )
    penalty_actions: int = setting(
        10, "the number of actions that the penalty samples from each of its three distributions", most=10**4
    )


@dataclass(frozen=True, kw_only=True)
class IQLSettings(CriticSettings, OfflineSettings):
    critics: int = setting(
        2, "the number of critics; the value network learns from the lowest of their values", most=10**4
    )
    expectile: float = setting(
        0.7,
        "the expectile of the dataset's action values that the value network learns; 0.5 is their mean",
        most=1,
    )
    beta: float = setting(
        3.0,
        "how strongly the policy favours actions with a high advantage; 0 is behaviour cloning",
        most=_HUGE,
    )
