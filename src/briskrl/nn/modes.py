"""Ways of running a module: in eval mode for a moment, or compiled."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

_MODELESS = (nn.Conv2d, nn.Flatten, nn.Identity, nn.Linear, nn.ModuleList, nn.ReLU, nn.Sequential, nn.Tanh)


class EvalMode:
    """A reusable `with` block in which dropout and BatchNorm are in eval mode. Each part gets its own mode back.

    Unlike `module.eval()`, it costs nothing for the built-in networks, so it can stand around every step.
    """

    def __init__(self, module: nn.Module) -> None:
        self.parts = [
            part
            for part in module.modules()
            if type(part) not in _MODELESS and not type(part).__module__.startswith("briskrl.")
        ]

    def __enter__(self) -> None:
        self.modes = [part.training for part in self.parts]
        for part in self.parts:
            part.training = False

    def __exit__(self, *_: object) -> None:
        for part, mode in zip(self.parts, self.modes, strict=True):
            part.training = mode


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    from torch._inductor import list_options

    # The default tanh of compiled CPU code is slower than the eager one.
    options = {"cpp.use_decompose_tanh"} & set(list_options())
    return torch.compile(function, options=dict.fromkeys(options, True))
