"""Eval mode for a moment."""

from torch import nn


class EvalMode:
    """A `with` block in which dropout and BatchNorm are in eval mode. Each part gets its own mode back."""

    def __init__(self, module: nn.Module) -> None:
        self.training = [part for part in module.modules() if part.training]

    def __enter__(self) -> None:
        for part in self.training:
            part.__dict__["training"] = False  # A module's own assignment takes twenty times as long.

    def __exit__(self, *_: object) -> None:
        for part in self.training:
            part.__dict__["training"] = True
