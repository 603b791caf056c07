"""Settings: the one source of keyword arguments, flags, config keys and their documentation."""

import math
import typing
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, Self

from briskrl.algos.fields import convert, describe, setting
from briskrl.algos.schedules import Schedule
from briskrl.errors import unknown

# The settings that may change when a run resumes, since no checkpoint depends on them.
CHANGEABLE = (
    *("steps", "device", "threads", "workers", "jit", "compile", "dataset", "info_keys", "target_return"),
    *("eval_every_steps", "eval_episodes", "checkpoint_every_steps", "log_every_steps"),
    *("actors", "sync", "backend", "address", "act_device", "cuda_graphs", "overlap"),
)
# The settings that an algorithm cannot follow when its `settings` are replaced. They shape its parts, or its data.
FIXED = (
    *(name for name in CHANGEABLE if name != "compile"),
    *("seed", "num_envs", "hidden", "activation", "normalize_obs", "recurrent", "recurrent_size", "log_std"),
    *(
        "normalize_returns",
        "rollout_steps",
        "dueling",
        "noisy",
        "atoms",
        "min_return",
        "max_return",
        "critics",
    ),
    *("alpha", "learn_alpha", "batch_size", "n_step", "frame_stack", "buffer_size", "warmup_steps"),
    *("update_every_steps", "updates_per_round", "prioritized", "priority_alpha", "priority_beta"),
)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What every algorithm has."""

    learns_from: ClassVar[str]  # a key of `training.feeds.FEEDS`

    steps: int = setting(100_000, "environment steps to train for, summed over all environments")
    seed: int = setting(0, "seeds the environments, the weights and every draw", least=0, most=2**63 - 1)
    device: str = setting("auto", 'cpu, cuda, cuda:N or mps; "auto" keeps small networks on the CPU')
    threads: int | Literal["auto"] = setting(
        "auto", 'torch threads while training; "auto" is 1 for small networks'
    )
    num_envs: int = setting(8, "copies of the environment")
    workers: int | Literal["auto"] = setting("auto", "processes that step them; 0 is this one", least=0)
    lr: float = setting(3e-4, "Adam's learning rate")
    lr_schedule: Schedule = setting("constant", "how the learning rate falls to 0 over the run")
    gamma: float = setting(0.99, "discount", most=1)
    hidden: tuple[int, ...] = setting((64, 64), "widths of the layers after the encoder")
    activation: Literal["tanh", "relu", "elu", "silu"] = setting("tanh", "activation of those layers")
    max_grad_norm: float = setting(0.5, "longer gradients are scaled down to this norm; 0 turns it off")
    normalize_obs: bool = setting(True, "standardise every Box that is not an image, by running statistics")
    recurrent: Literal["lstm", "gru"] | None = setting(
        None, "memory between the encoder and the hidden layers"
    )
    recurrent_size: int = setting(64, "width of that memory")
    sequence_length: int = setting(32, "consecutive steps that a recurrent network's gradient runs through")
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
    eval_episodes: int = setting(10, "episodes in each of them")
    target_return: float | None = setting(None, "stop when an evaluation reaches this mean", least=-math.inf)
    checkpoint_every_steps: int | Literal["auto"] = setting(
        "auto", 'steps between checkpoints; "auto" is by the clock, and 0 only at the end', least=0
    )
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
                raise unknown("setting", name, names)
        return cls(**values)


@dataclass(frozen=True, kw_only=True)
class OnPolicySettings(Settings):
    """For an algorithm whose `update` takes each fresh `Rollout`."""

    learns_from = "rollouts"

    rollout_steps: int = setting(128, "steps of each environment between updates")
    lam: float = setting(0.95, "GAE's lambda", most=1)
    entropy_weight: float = setting(0.0, "weight of the entropy bonus")
    value_weight: float = setting(0.5, "weight of the value loss")
    normalize_returns: bool = setting(True, "divide rewards by the running deviation of the return")
    normalize_advantages: bool = setting(True, "standardise each rollout's advantages")
    log_std: float = setting(
        0.0, "first log deviation of Box actions, whose bounds are -1 and 1", least=-math.inf
    )


@dataclass(frozen=True, kw_only=True)
class PPOSettings(OnPolicySettings):
    lr: float = 1e-3
    lr_schedule: Schedule = "linear"
    epochs: int = setting(10, "passes over each rollout")
    minibatch_size: int = setting(256, "most transitions in one gradient step")
    clip: float = setting(0.2, "how far the probability ratio may move from 1")
    clip_schedule: Schedule = setting("constant", "how clip falls to 0 over the run")


@dataclass(frozen=True, kw_only=True)
class A2CSettings(OnPolicySettings):
    lr: float = 1e-3
    lr_schedule: Schedule = "linear"
    rollout_steps: int = 16
    normalize_advantages: bool = False


@dataclass(frozen=True, kw_only=True)
class ReinforceSettings(OnPolicySettings):
    lr: float = 5e-3
    lr_schedule: Schedule = "linear"
    rollout_steps: int = 256
    lam: float = 1.0
