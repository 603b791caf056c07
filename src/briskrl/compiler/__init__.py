"""The compiled step: plain torch, recorded once, and run as native code on the CPU or as a graph on CUDA.

`docs/architecture.md` follows a function through these modules. Torch's private functions are used here alone.
"""

from briskrl.compiler.graphs import graphed
from briskrl.compiler.step import Attempt, Mode, Quiet, Step, is_recording, jit, run_settings
from briskrl.compiler.trial import draw

__all__ = ["Attempt", "Mode", "Quiet", "Step", "draw", "graphed", "is_recording", "jit", "run_settings"]
