"""Raw observations to features: the start of every network, and the home of the `network=` contract."""

import copy
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from briskrl import devices, rules, specs, tree
from briskrl.errors import unknown
from briskrl.nn.encoders import Concatenate, Convolutions, encoder
from briskrl.nn.layers import EvalMode, RecurrentCore, mlp
from briskrl.nn.normalizers import ObsNormalizer
from briskrl.spaces import without_keys
from briskrl.tree import Tree

Network: TypeAlias = Callable[[Any, Any], nn.Module]
Precision: TypeAlias = Literal["auto", "float32", "bfloat16"]

_PROBE_ROWS = 3
_LARGE_ENCODER = 500_000  # weights. In a smaller one, converting costs about what bfloat16 saves.


class Trunk(nn.Module):
    """The first part of every network: it normalises raw observations, and encodes them as features.

    Args:
        obs_space: The observation space.
        action_space: The action space, which is only passed on to `network`.
        network: A function `network(obs_space, action_space)` that makes a module, in place of the default encoder. If
            the module returns `[batch, features]`, it is an encoder, and `branch` adds layers to it. If it returns a
            dict, it is a whole network, and `branch` picks an output from it.
        normalize: Whether to standardise observations. Call `normalizer.update(obs)` to update the statistics.
        recurrent: "lstm" or "gru" adds a `RecurrentCore` after the encoder.
        recurrent_size: The width of that core.
        ignored: Keys of a `Dict` observation that the encoder does not see.
        precision: The number format of the encoder, as in the setting of that name. The features are always float32.

    Attributes:
        size: The number of features.
    """

    def __init__(
        self,
        obs_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        network: Network | None = None,
        *,
        normalize: bool = False,
        recurrent: str | None = None,
        recurrent_size: int = 64,
        ignored: Collection[Any] = (),
        precision: Precision = "float32",
    ) -> None:
        super().__init__()
        self.ignored, obs_space = ignored, without_keys(obs_space, ignored)
        for leaf in tree.leaves(specs.of(obs_space)):
            if leaf.dtype.type is np.longdouble:
                raise ValueError(
                    f"{tree.name('obs', leaf.path)} is a Box of long doubles, which torch lacks. Cast it to float64 "
                    "with a wrapper such as gymnasium.wrappers.DtypeObservation."
                )
        # A user's network gets every image as bytes, however small it is.
        self.normalizer = ObsNormalizer(obs_space, normalize, grids=network is None)
        self.encoder = (
            encoder(obs_space, grids=True) if network is None else _build(network, obs_space, action_space)
        )
        output = self._probe(obs_space)
        self._precision = _precision_for(self.encoder, precision, is_default=network is None)
        self._autocast = self._bfloat16_device()
        self.shapes = {name: x.shape for name, x in output.items()} if isinstance(output, dict) else None
        self.unread = set(self.shapes or ())  # the outputs that no `branch` has picked
        self.size = output.shape[1] if self.shapes is None else 0
        if recurrent and self.shapes is not None:
            raise ValueError(
                "recurrent= needs a network that returns features, not a dict of outputs. Return features of shape "
                "[batch, n], or leave recurrent out."
            )
        self.core = RecurrentCore(recurrent, self.size, recurrent_size) if recurrent else None
        if self.core is not None:
            self.size = self.core.size

    def forward(self, obs: Tree, state: Any = None, first: Any = None) -> tuple[Any, Any]:
        """Returns `(features, state)`. `RecurrentCore` explains `state` and `first`."""
        obs = self.normalizer(obs)
        if self._autocast is None or self._has_replaced_encoder():
            features = self.encoder(obs)
        else:
            # With the cache, a CUDA graph would go on using the weights that it was recorded with.
            with torch.autocast(self._autocast, torch.bfloat16, cache_enabled=False):
                features = tree.map(_widened, self.encoder(obs))
        return (features, None) if self.core is None else self.core(features, state, first)

    def _use_float32(self) -> None:
        self._precision, self._autocast = "float32", None

    def _has_replaced_encoder(self) -> bool:
        """Whether "auto" chose bfloat16 for a built-in encoder, and a user's now stands in its place."""
        return self._precision == "auto" and type(self.encoder) not in (Convolutions, Concatenate)

    def _bfloat16_device(self) -> str | None:
        """The type of the encoder's device, if it is to compute in bfloat16 there."""
        if self._precision == "float32" or (weight := next(self.encoder.parameters(), None)) is None:
            return None
        device = weight.device
        return device.type if self._precision == "bfloat16" or devices.has_bfloat16(device) else None

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """Torch calls this to move a module."""
        super()._apply(*args, **kwargs)
        self._autocast = self._bfloat16_device()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickled copy may be on another device or machine, or be older than `precision`."""
        super().__setstate__({"_precision": "float32"} | state)
        self._autocast = self._bfloat16_device()

    def branch(
        self,
        name: str,
        size: int,
        hidden: Sequence[int],
        activation: str,
        gain: float | None = None,
        *,
        layer_norm: bool = False,
    ) -> nn.Module:
        """Makes a module that maps this trunk's features to `[batch, size]` outputs, through the `hidden` layers.

        If the network returns a dict, the module only picks the entry `name` from it.
        """
        if self.shapes is None:
            return mlp(self.size, hidden, size, activation, gain, layer_norm=layer_norm)
        shape = self.shapes.get(name)
        if shape != (_PROBE_ROWS, size) and (size, shape) != (1, (_PROBE_ROWS,)):
            found = "has no such key" if shape is None else f"gave {list(shape)} for a batch of {_PROBE_ROWS}"
            raise ValueError(
                f'This algorithm needs "{name}" of shape [batch, {size}], but the network {found}.'
            )
        self.unread.discard(name)
        return Pick(name, size)

    @torch.no_grad()
    def _probe(self, space: spaces.Space[Any]) -> Any:
        obs = example_obs(space)
        # In eval mode the made-up rows stay out of statistics such as BatchNorm's.
        with EvalMode(self.encoder):
            output = self.encoder(self.normalizer(obs))
        features = isinstance(output, Tensor) and output.ndim == 2 and len(output) == _PROBE_ROWS
        if not features and not isinstance(output, dict):
            found = f"shape {list(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
            raise ValueError(
                f"The network returned {found} for a batch of {_PROBE_ROWS}. Return features, [batch, n], "
                'or a dict of outputs such as {"policy": ..., "value": ...}.'
            )
        return output


def _precision_for(module: nn.Module, precision: Precision, is_default: bool) -> Precision:
    weights = sum(weight.numel() for weight in module.parameters())
    if precision not in get_args(Precision):
        raise unknown("precision", precision, get_args(Precision))
    if precision == "bfloat16" and not weights:
        raise ValueError(
            'precision="bfloat16" applies to the encoder of images or to a network that you pass, and this '
            "observation's encoder has no weights. Leave it out."
        )
    # Only its author knows whether a user's network can do with three digits.
    has_large = any(isinstance(part, Convolutions) and part.large for part in module.modules())
    suits = is_default and has_large and weights >= _LARGE_ENCODER
    is_older = rules.in_force()["precision"] == "float32"
    return "float32" if precision == "auto" and (is_older or not suits) else precision


def _widened(x: Any) -> Any:
    return x.float() if isinstance(x, Tensor) and x.dtype == torch.bfloat16 else x


def with_critic_features(features: Any, critic_trunk: Trunk | None, obs: Tree) -> Any:
    """The actor's `features`, followed by those of the keys that only the critics see, if there are any."""
    return features if critic_trunk is None else torch.cat([features, critic_trunk(obs)[0]], 1)


class Pick(nn.Module):
    def __init__(self, name: str, size: int) -> None:
        super().__init__()
        self.name, self.size = name, size

    def forward(self, outputs: dict[str, Tensor]) -> Tensor:
        return outputs[self.name].reshape(-1, self.size)


def example_obs(space: spaces.Space[Any]) -> Tree:
    """A few made-up observations as a batch of tensors, which are always the same."""
    space = copy.deepcopy(space)
    for leaf in tree.leaves(specs.of(space)):
        if isinstance(box := leaf.space, spaces.Box) and leaf.dtype.itemsize == 8:
            # Gymnasium cannot draw from the widest ranges of these dtypes.
            most = 1e30 if leaf.dtype.kind == "f" else 2**53
            least = 0 if leaf.dtype.kind == "u" else -most
            box.low, box.high = (np.asarray(x.clip(least, most)) for x in (box.low, box.high))
    space.seed(0)
    rows = [space.sample() for _ in range(_PROBE_ROWS)]
    return devices.to_torch(tree.map(_stack, specs.of(space), *rows))


def _stack(leaf: specs.Leaf, *values: Any) -> np.ndarray:
    """A batch of one leaf, from its value in each row."""
    return np.array(values, leaf.dtype) if leaf.numeric else specs.objects(values)


def _build(network: Network, obs_space: spaces.Space[Any], action_space: spaces.Space[Any]) -> nn.Module:
    module = (
        None if isinstance(network, nn.Module) or not callable(network) else network(obs_space, action_space)
    )
    if not isinstance(module, nn.Module):
        raise ValueError(
            "network= must be a function or class that makes a torch module from the spaces, such as "
            "`lambda obs_space, action_space: MyNet()`."
        )
    return module


def has_convolution(module: nn.Module) -> bool:
    return any(isinstance(part, nn.Conv1d | nn.Conv2d | nn.Conv3d) for part in module.modules())


def is_small(module: nn.Module, limit: int) -> bool:
    """Whether `module` has no convolution and fewer than `limit` trained weights."""
    trained = sum(weight.numel() for weight in module.parameters() if weight.requires_grad)
    return trained < limit and not has_convolution(module)


def choose_device(device: str, module: nn.Module) -> torch.device:
    """Returns the torch device for the setting `device`.

    "auto" gives the CPU for a `module` with no convolution and under 500,000 trained weights, where a GPU would spend
    its time launching kernels. Otherwise it gives CUDA, if that is available.
    """
    return devices.resolve("cpu" if device == "auto" and is_small(module, 500_000) else device)
