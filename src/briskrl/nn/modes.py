"""Ways of running a module: in eval mode for a moment, or compiled."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

_PLAIN = {
    *(nn.Conv2d, nn.Flatten, nn.GRUCell, nn.Identity, nn.Linear, nn.LSTMCell),
    *(nn.ELU, nn.ReLU, nn.SiLU, nn.Tanh, nn.ModuleDict, nn.ModuleList, nn.Sequential),
}
_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{kind}") for kind in _HOOKS]


def is_plain(module: nn.Module) -> bool:
    """Whether `module` itself is known to have no mode, and no state but its tensors. A subclass is not."""
    return type(module) in _PLAIN or type(module).__module__.startswith("briskrl.")


def hooks(module: nn.Module) -> list[dict[int, Any]]:
    """The tables themselves, which show later hooks too."""
    return [getattr(module, kind) for kind in _HOOKS]


class EvalMode:
    """A reusable `with` block in which dropout and BatchNorm are in eval mode. Each part gets its own mode back.

    Unlike `module.eval()`, it costs nothing for the built-in networks, so it can stand around every step.
    """

    def __init__(self, module: nn.Module) -> None:
        self.parts = [part for part in module.modules() if not is_plain(part)]

    def __enter__(self) -> None:
        self.modes = [part.training for part in self.parts]
        for part in self.parts:
            part.training = False

    def __exit__(self, *_: object) -> None:
        for part, mode in zip(self.parts, self.modes, strict=True):
            part.training = mode


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, options=compiler_options())


def compiler_options(**more: bool) -> dict[str, Any]:
    """Those of the options that this version of torch has."""
    from torch._inductor import list_options

    # The default tanh of compiled CPU code is slower than the eager one.
    options, known = {"cpp.use_decompose_tanh": True, **more}, list_options()
    return {name: value for name, value in options.items() if name in known}
