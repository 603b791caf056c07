"""How a setting is declared, and how a value from Python, a file or a flag becomes one."""

import dataclasses
import json
import math
import numbers
import types
import typing
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, TypeAlias

from briskrl.errors import count, unknown

Schedule: TypeAlias = Literal["constant", "linear", "cosine"] | Callable[[float], float]
Policies: TypeAlias = Literal["shared", "separate"] | dict[str, str]

_BOOLEANS = {"true": True, "false": False}
# A user's class may have had a field of such a name first, with another meaning.
ADDED_LATER = (
    *("init", "freeze", "critic_warmup_steps", "tanh_mean"),
    *("jit", "optimizer", "weight_decay", "layer_norm", "target_kl", "keep_checkpoints"),
    *("critic_keys", "critic_hidden", "critic_lr"),
    *("hindsight", "hindsight_share", "dataset_share", "noise_correlation"),
    *("policies", "central_critic", "opponents", "quantiles", "precision"),
)
_MOST_ITEMS = 4096

# For each of our settings, the names that other libraries have for it. Where two claim a name, the first that an
# algorithm has is meant.
_OTHER_NAMES = {
    "steps": "total_timesteps timesteps total_frames total_steps",
    "rollout_steps": "n_steps num_steps rollout_fragment_length",
    "n_step": "n_steps estimation_step",
    "num_envs": "n_envs",
    "lr": "learning_rate",
    "gamma": "discount discount_factor",
    "lam": "gae_lambda lambda lambda_ lmbda",
    "epochs": "n_epochs update_epochs num_epochs",
    "minibatch_size": "batch_size mini_batch_size",
    "clip": "clip_range clip_coef clip_epsilon clip_param eps_clip",
    "entropy_weight": "ent_coef entropy_coef entropy_coeff",
    "alpha": "ent_coef",
    "value_weight": "vf_coef value_coef vf_loss_coeff",
    "hidden": "net_arch hidden_sizes fcnet_hiddens policy_kwargs",
    "critic_hidden": "critic_hidden_dims",
    "critic_lr": "qf_learning_rate q_lr",
    "activation": "activation_fn",
    "optimizer": "optimizer_class",
    "normalize_advantages": "normalize_advantage norm_adv",
    "warmup_steps": "learning_starts init_random_frames start_timesteps",
    "update_every_steps": "train_freq train_frequency",
    "updates_per_round": "gradient_steps",
    "target_every_updates": "target_update_interval target_network_frequency target_update_freq",
    "actor_every_updates": "policy_delay policy_frequency",
    "critics": "n_critics",
    "quantiles": "n_quantiles",
    "dropped_quantiles": "top_quantiles_to_drop_per_net",
    "epsilon_start": "exploration_initial_eps start_e",
    "epsilon_end": "exploration_final_eps end_e",
    "epsilon_share": "exploration_fraction",
    "target_noise": "target_policy_noise policy_noise",
    "noise": "action_noise exploration_noise",
    "noise_correlation": "use_sde sde_sample_freq",
    "hindsight": "her replay_buffer_class goal_selection_strategy",
    "hindsight_share": "n_sampled_goal her_ratio",
    "eval_every_steps": "eval_freq",
    "eval_episodes": "n_eval_episodes",
}


def meanings(name: str) -> list[str]:
    """The settings that another library's `name` may stand for."""
    return [ours for ours, theirs in _OTHER_NAMES.items() if name in theirs.split()]


def setting(default: Any, help: str, *, least: float | None = None, most: float = math.inf) -> Any:
    """A documented field. With no `least`, a whole number is at least 1 and any other at least 0."""
    return dataclasses.field(default=default, metadata={"help": help, "least": least, "most": most})


def describe(cls: Any, name: str) -> typing.Mapping[str, Any]:
    """A field's help and range. A subclass that only changes the default keeps its parent's."""
    parents = [cls] if name in ADDED_LATER else cls.__mro__
    fields = (getattr(parent, "__dataclass_fields__", {}).get(name) for parent in parents)
    found: Any = next((field.metadata for field in fields if field and field.metadata), {})
    return {"help": "", "least": -math.inf, **found}


def convert(name: str, value: Any, kind: Any, about: typing.Mapping[str, Any]) -> Any:
    """`value` as the annotated type `kind`. Text is read as people mean it: "1e6", "64,64", "False"."""
    origin, options = typing.get_origin(kind), typing.get_args(kind)
    word = value.strip().lower() if isinstance(value, str) else None
    if kind == Schedule:  # Text with a colon names a function.
        return value if callable(value) or ":" in (word or "") else convert(name, value, options[0], about)
    if kind == Policies:
        with suppress(ValueError):
            value = json.loads(value) if (word or "").startswith("{") else value
        if isinstance(value, typing.Mapping):
            return {str(agent): str(group) for agent, group in value.items()}
        if word not in typing.get_args(options[0]):
            raise ValueError(
                f'{name} must be "shared", "separate" or {{"agent": "group", ...}}, not {value!r}.'
            )
        return word
    if origin in (typing.Union, types.UnionType):
        if type(None) in options and (value is None or word == "none"):
            return None
        if any(
            typing.get_origin(option) is Literal and word in typing.get_args(option) for option in options
        ):
            return word
        kinds = [option for option in options if option is not type(None)]
        plain = [option for option in kinds if typing.get_origin(option) is not Literal] or kinds
        return convert(name, value, plain[0], about) if len(plain) == 1 else value
    if origin is Literal:
        if (chosen := value if word is None else word) not in options:
            raise unknown(name, value, map(str, options))
        return chosen
    if origin is tuple:
        if isinstance(value, typing.Mapping):
            remedy = " The critics' widths are critic_hidden." * (name == "hidden")
            raise ValueError(f"{name} must be one list, not {value!r}.{remedy}")
        if word is not None:
            value = value.strip().strip("()[]").replace(",", " ").split()
        items = value if hasattr(value, "__len__") else [value]
        count(f"The length of {name}", len(items), 0, _MOST_ITEMS)
        return tuple(convert(name, x, options[0], about) for x in items)
    if kind is bool:
        if word not in _BOOLEANS and value not in (True, False):
            raise ValueError(f"{name} must be true or false, not {value!r}.")
        return bool(value) if word is None else _BOOLEANS[word]
    if kind in (int, float):
        return _number(name, value, kind, about)
    return str(value) if kind is str else value


def _number(name: str, value: Any, kind: type, about: typing.Mapping[str, Any]) -> float:
    if isinstance(value, str):
        with suppress(ValueError):
            value = int(value) if value.strip().isdecimal() else float(value)
    least = about["least"] if about["least"] is not None else 1 if kind is int else 0
    most = about.get("most", math.inf)
    if kind is int:
        value = count(name, value, least, most)
    real = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
    if not real or not least <= value <= most:
        limits = (
            f" from {least:,} to {most:,}"
            if most < math.inf
            else f" of at least {least}" * (least > -math.inf)
        )
        hint = f" To change it during the run, pass your function as {name}_schedule." * (
            callable(value) and name in ("lr", "clip")
        )
        raise ValueError(f"{name} must be a finite number{limits}, not {value!r}.{hint}")
    return kind(value)
