"""Memory that is cleared at each episode's start."""

import torch
from torch import Tensor, nn


class RecurrentCore(nn.Module):
    """An LSTM or GRU cell. Its state is one tensor, `[batch, state_size]`: an LSTM's is h, then c."""

    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self.cell = {"lstm": nn.LSTMCell, "gru": nn.GRUCell}[kind](inputs, size)
        self.size = size
        self.state_size = 2 * size if kind == "lstm" else size

    def forward(self, x: Tensor, state: Tensor, first: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """One step, or with `first` of shape `[steps, batch]` that many, for `x` of `steps * batch` rows.

        Returns an output for each row of `x`, and the last state.
        """
        if first is not None and first.ndim == 2:
            outputs = []
            for step, starts in zip(x.unflatten(0, first.shape), first, strict=True):
                output, state = self.forward(step, state, starts)
                outputs.append(output)
            return torch.cat(outputs), state
        if first is not None:
            state = torch.where(first[:, None], 0, state)
        if self.state_size == self.size:
            state = self.cell(x, state)
            return state, state
        output, memory = self.cell(x, (state[:, : self.size], state[:, self.size :]))
        return output, torch.cat([output, memory], 1)
