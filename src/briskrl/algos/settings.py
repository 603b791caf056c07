"""Settings: the one source of keyword arguments, flags, config keys and their documentation."""

import math
import os
import typing
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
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
    *("actors", "sync", "backend", "address", "act_device", "cuda_graphs", "overlap"),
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
_CORRELATION = "correlation of each step's exploration noise with that of the step before"
_TANH_MEAN = "the mean of a bounded Box of actions passes through tanh, as in SAC and TD3"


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
    """What every algorithm has."""

    learns_from: ClassVar[str]  # a key of `training.feeds.FEEDS`

    steps: int = setting(100_000, "environment steps to train for, summed over all environments")
    seed: int = setting(0, "seeds the environments, the weights and every draw", least=0, most=2**63 - 1)
    device: str = setting("auto", 'cpu, cuda, cuda:N or mps; "auto" keeps small networks on the CPU')
    threads: int | Literal["auto"] = setting(
        "auto", 'torch threads while training; "auto" is 1 for small networks', most=1024
    )
    num_envs: int = setting(8, "copies of the environment")
    workers: int | Literal["auto"] = setting("auto", "processes that step them; 0 is this one", least=0)
    optimizer: Callable[..., Any] | str | None = setting(
        None,
        "a name in torch.optim, such as AdamW, or a function of (parameters, lr=), as file.py:name; by default Adam",
    )
    lr: float = setting(3e-4, "the optimiser's learning rate", most=10**6)
    lr_schedule: Schedule = setting(
        "constant",
        "how lr changes over the run: constant, linear, cosine, or a function of progress, as file.py:name",
    )
    weight_decay: float | None = setting(
        None, "as in AdamW, or for another optimizer its argument of that name", most=10**6
    )
    gamma: float = setting(0.99, "discount", most=1)
    hidden: tuple[int, ...] = setting((64, 64), "widths of the layers after the encoder", most=2**16)
    activation: Literal["tanh", "relu", "elu", "silu"] = setting("tanh", "activation of those layers")
    layer_norm: bool = setting(False, "layer normalisation before each of those activations")
    max_grad_norm: float = setting(0.5, "longer gradients are scaled down to this norm; 0 turns it off")
    normalize_obs: bool = setting(True, "standardise every Box that is not an image, by running statistics")
    recurrent: Literal["lstm", "gru"] | None = setting(
        None, "memory between the encoder and the hidden layers"
    )
    recurrent_size: int = setting(64, "width of that memory", most=2**14)
    sequence_length: int = setting(32, "consecutive steps that a recurrent network's gradient runs through")
    init: Any | None = setting(None, "a trained agent to start from: a run's folder, or a saved agent's file")
    freeze: tuple[str, ...] = setting(
        (), "parts that do not learn: encoder, actor, critic, or prefixes of the network's parameter names"
    )
    critic_warmup_steps: int | Literal["auto"] = setting(
        "auto",
        'steps in which only the critic learns; "auto" is 0 unless init brings no critic that fits',
        least=0,
    )
    policies: Policies = setting(
        "shared",
        "PettingZoo's agents with equal spaces share a policy; or separate, or {agent: group} as JSON",
    )
    central_critic: bool | Literal["auto"] = setting("auto", "the critics also see PettingZoo's env.state()")
    opponents: int | None = setting(
        20, "earlier versions to play in a two-player game; none if the players cooperate", least=0, most=1000
    )
    jit: bool | Literal["auto"] = setting(
        "auto", "run acting and updates as native code; with true, what cannot be compiled is an error"
    )
    compile: bool = setting(
        False, "use torch.compile on a loss that jit leaves to torch, which repays a long run"
    )
    cuda_graphs: bool = setting(False, "on CUDA, replay inference and updates from recorded graphs")
    act_device: str | None = setting(
        None, "where the policy acts; by default on `device`, and actors on the CPU"
    )
    overlap: bool = setting(
        False, "the policy decides for half of the environments while the other half steps"
    )
    actors: int = setting(0, "processes that each step some environments with a copy of the policy", least=0)
    sync: bool = setting(True, "actors wait for each update; with False they collect during it")
    backend: Literal["process", "ray"] = setting("process", "what actors run on")
    address: str | None = setting(None, "of a Ray cluster to join; by default a local one is started")
    eval_every_steps: int | Literal["auto"] = setting(
        "auto", 'steps between evaluations; "auto" is a tenth of the run, and 0 is never', least=0
    )
    eval_episodes: int = setting(10, "episodes in each of them", most=10**6)
    target_return: float | None = setting(None, "stop when an evaluation reaches this mean", least=-math.inf)
    checkpoint_every_steps: int | Literal["auto"] = setting(
        "auto", 'steps between checkpoints; "auto" is by the clock, and 0 only at the end', least=0
    )
    keep_checkpoints: int = setting(2, "the newest checkpoints that are kept", most=10**5)
    log_every_steps: int = setting(1000, "steps between rows of metrics")
    info_keys: tuple[str, ...] = setting((), "keys of `info` whose means join the metrics")

    def __post_init__(self) -> None:
        kinds = typing.get_type_hints(type(self))
        for field in fields(self):
            value = convert(
                field.name, getattr(self, field.name), kinds[field.name], describe(type(self), field.name)
            )
            object.__setattr__(self, field.name, value)

    @classmethod
    def of(cls, **values: Any) -> Self:
        """Like the constructor, but an unknown name gets the nearest known one."""
        names = [field.name for field in fields(cls)]
        for name in values:
            if name not in names:
                raise unknown("setting", name, names, meanings(name))
        return cls(**values)


@dataclass(frozen=True, kw_only=True)
class CriticSettings:
    """What the built-in algorithms with a critic beside their policy add to their settings."""

    critic_keys: tuple[str, ...] = setting((), "keys of a Dict observation that only the critics see")
    critic_hidden: tuple[int, ...] | None = setting(
        None, "widths of the critics' layers; by default those of hidden", most=2**16
    )
    critic_lr: float | None = setting(None, "the critics' learning rate; by default lr", most=10**6)


@dataclass(frozen=True, kw_only=True)
class OnPolicySettings(Settings):
    """For an algorithm whose `update` takes each fresh `Rollout`."""

    learns_from = "rollouts"

    rollout_steps: int = setting(128, "steps of each environment between updates", most=10**8)
    lam: float = setting(0.95, "GAE's lambda", most=1)
    entropy_weight: float = setting(0.0, "weight of the entropy bonus", most=_HUGE)
    value_weight: float = setting(0.5, "weight of the value loss", most=_HUGE)
    normalize_returns: bool = setting(True, "divide rewards by the running deviation of the return")
    normalize_advantages: bool = setting(True, "standardise each rollout's advantages")
    log_std: float = setting(
        0.0, "first log deviation of Box actions, whose bounds are -1 and 1", least=-_HUGE, most=_HUGE
    )
    tanh_mean: bool = setting(False, _TANH_MEAN)


@dataclass(frozen=True, kw_only=True)
class PPOSettings(CriticSettings, OnPolicySettings):
    lr: float = 1e-3
    lr_schedule: Schedule = "linear"
    epochs: int = setting(10, "passes over each rollout", most=10**5)
    minibatch_size: int = setting(256, "most transitions in one gradient step")
    clip: float = setting(0.2, "how far the probability ratio may move from 1", most=_HUGE)
    clip_schedule: Schedule = setting("constant", "how clip falls to 0 over the run")
    target_kl: float | None = setting(None, "an update ends once a minibatch's kl is over 1.5 times this")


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
        True, "layer normalisation, which keeps learning stable with no target network"
    )
    max_grad_norm: float = 10.0
    rollout_steps: int = setting(32, "steps of each environment between updates", most=10**8)
    lam: float = setting(0.95, "lambda of the Q(lambda) returns; 0 is one-step Q-learning", most=1)
    epochs: int = setting(4, "passes over each rollout", most=10**5)
    minibatch_size: int = setting(128, "most transitions in one gradient step")
    dueling: bool = setting(False, "separate layers for a state's value and its actions' advantages")
    epsilon_start: float = setting(1.0, "first probability of a random action", most=1)
    epsilon_end: float = setting(0.05, "last probability of a random action", most=1)
    epsilon_share: float = setting(0.2, "share of the run over which that probability falls", most=1)
    epsilon_schedule: Schedule = setting("linear", "how it falls")


@dataclass(frozen=True, kw_only=True)
class BatchSettings(Settings):
    """For an algorithm whose `update` takes a replay `Batch` of tensors."""

    num_envs: int = 1
    hidden: tuple[int, ...] = (256, 256)
    activation: Literal["tanh", "relu", "elu", "silu"] = "relu"
    max_grad_norm: float = 0.0
    normalize_obs: bool = False
    batch_size: int = setting(256, "transitions in one update, or sequences if recurrent", most=10**8)
    n_step: int = setting(1, "most steps of real rewards in a target", most=10**6)
    tau: float = setting(0.005, "share of the way that a target network moves when it is updated", most=1)
    frame_stack: int = setting(1, "frames on the first axis of an observation; each is then stored once")

    def __post_init__(self) -> None:
        super().__post_init__()
        offline = isinstance(self, OfflineSettings)
        dataset = vars(self)["dataset"] if offline else builtin_value(self, "dataset")
        if isinstance(dataset, os.PathLike):
            object.__setattr__(self, "dataset", os.fspath(dataset))


@dataclass(frozen=True, kw_only=True)
class OffPolicySettings(BatchSettings):
    """For an algorithm that learns from a buffer of its own past steps."""

    learns_from = "replay"

    buffer_size: int = setting(1_000_000, "the newest transitions that are kept")
    warmup_steps: int = setting(1000, "steps of random actions before the first update", least=0)
    update_every_steps: int = setting(1, "steps between rounds of updates", most=10**8)
    updates_per_round: int = setting(1, "updates in each round", most=10**7)
    prioritized: bool = setting(False, "draw transitions by the size of their last error")
    priority_alpha: float = setting(0.6, "exponent of those priorities", most=10)
    priority_beta: float = setting(0.4, "exponent of the importance weights, which rises to 1", most=1)
    hindsight: bool = setting(
        False, "also learn as if the goal had been one that the episode went on to achieve"
    )
    hindsight_share: float = setting(0.8, "share of each batch that gets such a goal", most=1)
    dataset: Any | None = setting(None, "demonstrations: a Minari id, a saved ReplayBuffer, or a D4RL file")
    dataset_share: float = setting(0.5, "share of each batch that is drawn from them", most=1)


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
    atoms: int = setting(51, "returns that the distribution is over", least=2, most=10**5)
    min_return: float = setting(-100.0, "the lowest of those discounted returns", least=-_HUGE, most=_HUGE)
    max_return: float = setting(100.0, "the highest", least=-_HUGE, most=_HUGE)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_return >= self.max_return:
            raise ValueError(f"min_return ({self.min_return}) must be below max_return ({self.max_return}).")


@dataclass(frozen=True, kw_only=True)
class TD3Settings(CriticSettings, OffPolicySettings):
    critics: int = setting(2, "critics, of which a target takes the lowest", most=10**4)
    actor_every_updates: int = setting(2, "updates between those of the actor and the target networks")
    noise: float = setting(0.1, "deviation of the exploration noise, for actions from -1 to 1", most=_HUGE)
    noise_schedule: Schedule = setting("constant", "how that noise falls to 0 over the run")
    noise_correlation: float = setting(0.0, _CORRELATION, most=1)
    target_noise: float = setting(0.2, "deviation of the noise on a target's action")
    target_noise_clip: float = setting(0.5, "limit of that noise", most=_HUGE)


@dataclass(frozen=True, kw_only=True)
class DDPGSettings(TD3Settings):
    critics: int = 1
    actor_every_updates: int = 1
    target_noise: float = 0.0


@dataclass(frozen=True, kw_only=True)
class SoftSettings(CriticSettings, BatchSettings):
    """For an algorithm that also maximises its policy's entropy."""

    critics: int = setting(2, "critics in the ensemble", most=10**4)
    alpha: float = setting(1.0, "weight of the entropy; if it is learned, the first", least=1e-12, most=_HUGE)
    learn_alpha: bool = setting(True, "steer alpha so that the entropy meets target_entropy")
    target_entropy: float = setting(
        -1.0, "for each dimension of an action from -1 to 1", least=-_HUGE, most=_HUGE
    )


@dataclass(frozen=True, kw_only=True)
class SACSettings(SoftSettings, OffPolicySettings):
    target_critics: int = setting(2, "critics, drawn at random, of which a target takes the lowest")
    actor_every_updates: int = setting(1, "updates between those of the actor")
    noise_correlation: float = setting(0.0, _CORRELATION, most=1)


@dataclass(frozen=True, kw_only=True)
class REDQSettings(SACSettings):
    critics: int = 10
    updates_per_round: int = 20
    actor_every_updates: int = 20


@dataclass(frozen=True, kw_only=True)
class TQCSettings(SoftSettings, OffPolicySettings):
    quantiles: int = setting(25, "quantiles of the return that each critic gives", least=2, most=1000)
    dropped_quantiles: int = setting(
        2, "a target drops this many times `critics` of the highest of all critics' quantiles", least=0
    )
    actor_every_updates: int = setting(1, "updates between those of the actor")
    noise_correlation: float = setting(0.0, _CORRELATION, most=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dropped_quantiles >= self.quantiles:
            raise ValueError(
                f"dropped_quantiles ({self.dropped_quantiles}) must be below quantiles ({self.quantiles})."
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
        0.5, "as a share of the entropy of a uniform choice of allowed actions", most=1
    )


@dataclass(frozen=True, kw_only=True)
class OfflineSettings(BatchSettings):
    """For an algorithm that learns from a fixed dataset. Its environment gives the spaces, and is not stepped."""

    learns_from = "dataset"

    steps: int = setting(100_000, "updates to train for")
    normalize_obs: bool = True
    reward_scale: float = setting(
        1.0, "multiplies rewards; critics fit best where returns are about 10 or less", most=_HUGE
    )
    dataset: Any = setting(None, "a Minari id, a saved ReplayBuffer, or a D4RL-style .npz or HDF5 file")


@dataclass(frozen=True, kw_only=True)
class BCSettings(OfflineSettings):
    lr: float = 1e-3
    lr_schedule: Schedule = "linear"
    tanh_mean: bool = setting(True, _TANH_MEAN)
    critic_keys: tuple[str, ...] = setting(
        (), "keys of a Dict observation that are left to a later run's critics"
    )


@dataclass(frozen=True, kw_only=True)
class CQLSettings(SoftSettings, OfflineSettings):
    penalty_weight: float = setting(5.0, "weight of the conservative penalty", most=_HUGE)
    penalty_actions: int = setting(
        10, "actions that the penalty draws from each of its three sources", most=10**4
    )


@dataclass(frozen=True, kw_only=True)
class IQLSettings(CriticSettings, OfflineSettings):
    critics: int = setting(2, "critics, of which the value learns from the lowest", most=10**4)
    expectile: float = setting(
        0.7, "of the dataset's action values that a state's value is; 0.5 is the mean", most=1
    )
    beta: float = setting(3.0, "how strongly better actions are favoured; 0 is behaviour cloning", most=_HUGE)
