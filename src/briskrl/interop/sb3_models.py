"""A Stable-Baselines3 model's weights in the networks of the built-in algorithm of the same name.

The two libraries have the same layers, but scale, order and count their inputs and outputs differently. Those
differences are folded into the first and last layers, so the result is an ordinary agent.
"""

import math
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common import preprocessing, torch_layers, vec_env
from torch import Tensor, nn

from briskrl import algos, rules, specs, tree
from briskrl.nn import Target
from briskrl.nn.encoders import Convolutions
from briskrl.nn.layers import ACTIVATIONS
from briskrl.nn.normalizers import LIMIT, Standardize
from briskrl.runs.record import Record
from briskrl.spaces import is_image, observes_mask
from briskrl.training.agent import Agent

Layer: TypeAlias = tuple[Tensor, Tensor]  # a weight, `[outputs, inputs]`, and a bias

_ALGORITHMS = ("PPO", "A2C", "DQN", "SAC", "DDPG", "TD3")  # DDPG derives from TD3.
_EXTRACTORS = (torch_layers.FlattenExtractor, torch_layers.NatureCNN, torch_layers.CombinedExtractor)
_ACTIVATIONS = {kind: name for name, kind in ACTIVATIONS.items()}
_OTHER_WAY = (
    'Train a new agent, or record the model\'s episodes and imitate them with train("bc", ..., dataset=).'
)


@torch.no_grad()
def convert(model: Any, vec_normalize: Any) -> Agent:
    name, policy = _algorithm(model), model.policy
    normalize = _vec_normalize(model, vec_normalize)
    obs_space, action_space = _observation_space(model), model.action_space
    _check_spaces(obs_space, action_space)
    extractor, actor, critic_extractor, critics = _networks(policy, name)
    if type(extractor) not in _EXTRACTORS:
        raise _refusal(f"the features_extractor_class {type(extractor).__name__}")

    chosen: dict[str, Any] = {"hidden": _widths(actor), "activation": _ACTIVATIONS[policy.activation_fn]}
    chosen |= {"gamma": model.gamma, "normalize_obs": bool(normalize and normalize.norm_obs), "device": "cpu"}
    chosen["precision"] = "float32"  # In bfloat16, the actions would not be the model's.
    if critics and _widths(critics[0]) != _widths(actor):
        chosen["critic_hidden"] = _widths(critics[0])
    if name in ("ppo", "a2c"):
        chosen["normalize_returns"] = bool(normalize and normalize.norm_reward)
    elif critics:
        chosen["critics"] = len(critics)
    settings = algos.settings_class(name).of(**chosen)
    # Stable-Baselines3 flattens a binary grid, as this rule does.
    flat_grids = rules.in_force() | {"encoder": "convolutions-from-8x8"}
    with rules.following(flat_grids):
        algo = algos.algorithm_class(name)(obs_space, action_space, settings)
    ours = algo.policy.module

    columns = _copy_encoder(ours.trunk.encoder, extractor, obs_space, policy)
    if settings.normalize_obs:
        _copy_obs_statistics(ours.trunk.normalizer, normalize, obs_space)
    # Here the critics share the actor's encoder, so one that learned from other features would give nonsense.
    if fresh_critic := critic_extractor is not extractor and bool(list(critic_extractor.parameters())):
        critics = []
    actor, *critics = ([columns.applied_to(first), *rest] for first, *rest in (actor, *critics))
    if name in ("ppo", "a2c"):
        _copy_on_policy(algo, policy, actor, critics, normalize)
    else:
        _copy_off_policy(algo, model, actor, critics, normalize)

    ours.eval()
    agent = Agent(algo.policy, obs_space, action_space)
    agent.steps, agent.updates = int(model.num_timesteps), int(model._n_updates)
    record = Record.of({"algo": name}, settings, [obs_space, action_space], atari=False)
    record = replace(record, own={"env": "that of a Stable-Baselines3 model"}, rules=flat_grids)
    agent._algo, agent._record, agent._fresh_critic = algo, lambda: record, fresh_critic
    return agent


def _refusal(what: str, remedy: str = _OTHER_WAY) -> ValueError:
    return ValueError(f"from_sb3 cannot convert {what}. {remedy}")


def _algorithm(model: Any) -> str:
    """Our name for the model's algorithm, if its policy is one that we have too."""
    if not isinstance(model, sb3.common.base_class.BaseAlgorithm):
        raise TypeError(
            f"from_sb3 takes a model of Stable-Baselines3, not this {type(model).__name__}. Load a file with that "
            'library first, as in `PPO.load("model.zip")`.'
        )
    kind = next((base for name in _ALGORITHMS if isinstance(model, base := getattr(sb3, name))), None)
    if kind is None:
        raise _refusal(f"{type(model).__name__}, which is none of {', '.join(_ALGORITHMS)}")
    if type(model).predict is not kind.predict:
        raise _refusal(f"{type(model).__name__}, which has a `predict` of its own")
    if type(model.policy) not in kind.policy_aliases.values():
        raise _refusal(f"the policy class {type(model.policy).__name__}")
    if model.use_sde:
        raise _refusal("a model with use_sde=True")
    if (activation := model.policy.activation_fn) not in _ACTIVATIONS:
        known = ", ".join(each.__name__ for each in _ACTIVATIONS)
        raise _refusal(f"the activation_fn {getattr(activation, '__name__', activation)}, only {known}")
    return kind.__name__.lower()


def _vec_normalize(model: Any, given: Any) -> Any:
    if given is None:
        found = model.get_vec_normalize_env()
        # An on-policy model keeps such an observation only if it was trained behind a VecNormalize.
        if found is None and isinstance(model, sb3.PPO | sb3.A2C) and model._last_original_obs is not None:
            warnings.warn(
                "This model was trained behind a VecNormalize. If that normalised observations, the agent needs its "
                "statistics: pass vec_normalize=VecNormalize.load(path, env).",
                stacklevel=5,
            )
    elif (found := vec_env.unwrap_vec_normalize(given)) is None:
        raise TypeError(
            f"vec_normalize must be a VecNormalize, not this {type(given).__name__}. Load a file with "
            "`VecNormalize.load(path, env)` first."
        )
    if found is not None and type(found).normalize_obs is not vec_env.VecNormalize.normalize_obs:
        raise _refusal(f"{type(found).__name__}, which has a `normalize_obs` of its own")
    return found


def _observation_space(model: Any) -> spaces.Space[Any]:
    """That of the environment. The model's own has the channels of images moved to the front."""
    space = model.observation_space
    if model.env is not None:
        transposed = vec_env.unwrap_vec_wrapper(model.env, vec_env.VecTransposeImage)
        if transposed is None or transposed.skip:
            return space

    def channels_last(part: Any) -> Any:
        if not preprocessing.is_image_space(part):
            return part
        return spaces.Box(0, 255, (*part.shape[1:], part.shape[0]), np.uint8)

    is_dict = isinstance(space, spaces.Dict)
    moved = (
        spaces.Dict([(key, channels_last(x)) for key, x in space.items()])
        if is_dict
        else channels_last(space)
    )
    if model.env is None and moved != space:
        warnings.warn(
            "This model has no environment, so the agent takes images with their channels last. If the environment "
            "gives them first, load the model with env=.",
            stacklevel=5,
        )
    return moved


def _check_spaces(obs_space: spaces.Space[Any], action_space: spaces.Space[Any]) -> None:
    if observes_mask(obs_space):
        raise _refusal('the observation "action_mask", which here would mask the actions')
    if isinstance(action_space, spaces.Box) and action_space.low.dtype.kind != "f":
        raise _refusal(f"the action space {action_space}, whose actions the model does not round")
    for root, space in {"obs": obs_space, "action": action_space}.items():
        for leaf in tree.leaves(specs.of(space)):
            if np.any(getattr(leaf.space, "start", 0)):
                raise _refusal(f"{tree.name(root, leaf.path)}, a {leaf.space} that does not start at 0")


def _networks(policy: Any, name: str) -> tuple[Any, list[Layer], Any, list[list[Layer]]]:
    """The actor's extractor and layers, then the critics' extractor and the layers of each."""

    def layers(*modules: nn.Module) -> list[Layer]:
        parts = list(modules)
        for i, part in enumerate(parts):
            if type(part) is not (policy.activation_fn if i % 2 else nn.Linear):
                raise _refusal(f"a network that was changed to have a {type(part).__name__}")
        return [(part.weight.cpu(), part.bias.cpu()) for part in parts[::2]]  # type: ignore[misc]

    if name in ("ppo", "a2c"):
        actor = layers(*policy.mlp_extractor.policy_net, policy.action_net)
        value = layers(*policy.mlp_extractor.value_net, policy.value_net)
        return policy.pi_features_extractor, actor, policy.vf_features_extractor, [value]
    if name == "dqn":
        return (
            policy.q_net.features_extractor,
            layers(*policy.q_net.q_net),
            policy.q_net.features_extractor,
            [],
        )
    if name == "sac":
        *actor, mean = layers(*policy.actor.latent_pi, policy.actor.mu)
        (log_std,) = layers(policy.actor.log_std)
        actor.append((torch.cat([mean[0], log_std[0]]), torch.cat([mean[1], log_std[1]])))
    else:
        actor = layers(*policy.actor.mu[:-1])  # Our head has the tanh.
    critics = [layers(*critic) for critic in policy.critic.q_networks]
    return policy.actor.features_extractor, actor, policy.critic.features_extractor, critics


def _widths(layers: list[Layer]) -> tuple[int, ...]:
    return tuple(len(bias) for _, bias in layers[:-1])


class _Columns:
    """Says that their feature `i` is our feature `places[i]` times `factors[i]`. We have `size` features."""

    def __init__(self) -> None:
        self.places, self.factors, self.size = torch.zeros(0, dtype=torch.long), torch.zeros(0), 0

    def add(self, places: Tensor, size: int, factor: float = 1.0) -> None:
        self.places = torch.cat([self.places, self.size + places])
        self.factors = torch.cat([self.factors, torch.full(places.shape, factor)])
        self.size += size

    def applied_to(self, layer: Layer) -> Layer:
        """Their first layer as ours. A critic's has the action after the features."""
        weight, bias = layer
        features, count = weight.new_zeros(len(weight), self.size), len(self.places)
        features[:, self.places] = weight[:, :count] * self.factors
        return torch.cat([features, weight[:, count:]], 1), bias


def _copy_encoder(encoder: Any, extractor: Any, obs_space: Any, policy: Any) -> _Columns:
    columns, is_dict = _Columns(), isinstance(obs_space, spaces.Dict)
    if is_dict and list(extractor.extractors) != list(obs_space):
        raise _refusal(f"an extractor whose keys, {list(extractor.extractors)}, are not those of its space")
    for i, leaf in enumerate(tree.leaves(specs.of(obs_space))):
        ours, theirs = (
            (encoder.parts[i], extractor.extractors[leaf.path[0]]) if is_dict else (encoder, extractor)
        )
        seen = policy.observation_space[leaf.path[0]] if is_dict else policy.observation_space
        factor = 1 / 255 if policy.normalize_images and preprocessing.is_image_space(seen) else 1.0
        what = f"{tree.name('obs', leaf.path)}, which is {leaf.space},"
        if type(theirs) is torch_layers.NatureCNN:
            if not (
                isinstance(ours, Convolutions) and (ours.channels, ours.height, ours.width) == seen.shape
            ):
                raise _refusal(
                    f"the NatureCNN on {what} since only uint8 images with few channels get one here"
                )
            (dense,), (their_dense,) = _of_type(ours, nn.Linear), _of_type(theirs, nn.Linear)
            if (width := their_dense.out_features) > dense.out_features:
                raise _refusal(f"features_dim={width}, only up to {dense.out_features}")
            convolutions = _of_type(ours, nn.Conv2d)
            _assign(convolutions, [(x.weight, x.bias) for x in _of_type(theirs, nn.Conv2d)])
            convolutions[0].weight.mul_(factor / ours.scale)
            # Our further units keep their random weights and are not read, so training can still put them to use.
            dense.weight[:width], dense.bias[:width] = their_dense.weight, their_dense.bias
            columns.add(torch.arange(width), dense.out_features)
        elif type(theirs) not in (torch_layers.FlattenExtractor, nn.Flatten):
            raise _refusal(f"the features extractor {type(theirs).__name__}")
        elif is_image(leaf.space):
            raise _refusal(
                f"a FlattenExtractor, as in MlpPolicy, on {what} since images get convolutions here"
            )
        else:
            places = torch.arange(int(preprocessing.get_flattened_obs_dim(seen)))
            if seen.shape != leaf.shape:  # a small image, which they flatten with its channels first
                places = places.view(leaf.shape).permute(2, 0, 1).flatten()
            columns.add(places, len(places), factor)
    return columns


def _copy_obs_statistics(normalizer: Any, normalize: Any, obs_space: spaces.Space[Any]) -> None:
    if normalize.clip_obs != LIMIT:
        remedy = f"Set its clip_obs to {LIMIT:g} first, if the model plays as well with that."
        raise _refusal(f"a VecNormalize with clip_obs={normalize.clip_obs}", remedy)
    moments = tree.flatten(normalize.obs_rms)
    for leaf, part in zip(tree.leaves(specs.of(obs_space)), normalizer.parts, strict=True):
        theirs, name = moments.pop(leaf.path, None), tree.name("obs", leaf.path)
        if theirs is None and isinstance(part, Standardize):
            raise _refusal(f"a VecNormalize whose norm_obs_keys leave out {name}, or that is another model's")
        if theirs is not None and not isinstance(part, Standardize):
            raise _refusal(f"a VecNormalize that normalises the image {name}")
        if theirs is not None:
            if theirs.mean.shape != leaf.shape:
                fault = f"a VecNormalize of the shape {theirs.mean.shape}, since {name} has {leaf.shape}"
                raise _refusal(fault, "Pass the one that the model was trained with.")
            _copy_moments(part, theirs, normalize.epsilon)
    for path in moments:
        fault = f"a VecNormalize of {tree.name('obs', path)}, which the model does not have"
        raise _refusal(fault, "Pass the one that the model was trained with.")


def _copy_moments(ours: Standardize, theirs: Any, epsilon: float) -> None:
    mean, var = (torch.as_tensor(x, dtype=torch.float64) for x in (theirs.mean, theirs.var))
    if ours.precise:
        ours.origin.copy_(mean)
    ours.count.fill_(math.ceil(theirs.count))
    ours.mean.copy_(mean - ours.origin)
    ours.var.copy_(var)
    ours.scale.copy_((var + epsilon).rsqrt())


def _copy_on_policy(
    algo: Any, policy: Any, actor: list[Layer], critics: list[list[Layer]], normalize: Any
) -> None:
    model, (weight, bias) = algo.learner.model, actor[-1]
    if isinstance(policy.action_space, spaces.Box):
        # Their outputs are the actions themselves, and ours go from -1 to 1.
        (gaussian,) = model.actor.head.parts
        centre, radius = gaussian.to_box.centre, gaussian.to_box.radius
        radius = torch.where(radius > 0, radius, 1)
        weight, bias = weight / radius[:, None], (bias - centre) / radius
        gaussian.log_std.copy_(policy.log_std.cpu() - radius.log())
    elif isinstance(policy.action_space, spaces.MultiBinary):
        # They have a logit for each 1, and we also have one for each 0.
        weight, bias = (torch.stack([torch.zeros_like(x), x], 1).flatten(0, 1) for x in (weight, bias))
    _assign(_of_type(model.actor.body, nn.Linear), [*actor[:-1], (weight, bias)])
    for critic in critics:
        _assign(_of_type(model.critic, nn.Linear), critic)
    if algo.learner.returns is not None:
        _copy_moments(algo.learner.returns.sums, normalize.ret_rms, normalize.epsilon)


def _copy_off_policy(
    algo: Any, model: Any, actor: list[Layer], critics: list[list[Layer]], normalize: Any
) -> None:
    # Our values are in the units of the rewards, which their VecNormalize may have scaled.
    unit = (
        math.sqrt(normalize.ret_rms.var + normalize.epsilon) if normalize and normalize.norm_reward else 1.0
    )
    _assign(linears := _of_type(algo.policy.module.body, nn.Linear), actor)
    last = linears[-1] if isinstance(model, sb3.DQN) else algo.learner.critics.layers[-1]
    for i, critic in enumerate(critics):
        for ours, (weight, bias) in zip(algo.learner.critics.layers, critic, strict=True):
            ours.weight[i], ours.bias[i] = weight.T, bias
    for weight in last.parameters() if critics or isinstance(model, sb3.DQN) else ():
        weight.mul_(unit)
    if isinstance(model, sb3.DQN):
        algo.policy.module.head.epsilon.fill_(model.exploration_rate)
    if isinstance(model, sb3.SAC):
        alpha = model.ent_coef_tensor if model.log_ent_coef is None else model.log_ent_coef.exp()
        algo.temperature.alpha.fill_(max(float(alpha) * unit, 1e-12))
        algo.temperature.log_alpha.copy_(algo.temperature.alpha.log())
    for target in _of_type(algo, Target):
        target.update()


def _of_type(module: nn.Module, kind: type) -> list[Any]:
    return [part for part in module.modules() if isinstance(part, kind)]


def _assign(modules: Iterable[Any], layers: list[Layer]) -> None:
    for ours, (weight, bias) in zip(modules, layers, strict=True):
        ours.weight.copy_(weight)
        ours.bias.copy_(bias)
