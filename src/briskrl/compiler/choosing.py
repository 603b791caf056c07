"""Makes a version of a function from a trial that showed no side effects."""

from collections.abc import Container
from typing import Any

from briskrl.compiler.recording import Refusal
from briskrl.compiler.trial import Trial
from briskrl.compiler.versions import Graph, Native, Version

_ALWAYS_CHANGING = "progress"  # `train` sets this attribute of an algorithm before every round.
# Torch avoids these in a second trial, and a step must not round differently once one of its numbers has changed.
_FUSED = "aten._transformer_encoder_layer_fwd", "aten._native_multi_head_attention"
NO_GRAPHS = Refusal("it", "runs on a GPU, where a step is only compiled with cuda_graphs=True", "")


def off_cpu(trial: Trial, call: tuple[Any, Any], graphs: bool) -> Version:
    if not graphs:
        return Version(trial, NO_GRAPHS)
    if trial.recording.reads_values or trial.recording.literals or trial.arguments.generators:
        line = trial.recording.reads_values or "it"
        return Version(
            trial, Refusal(line, "moves values between Python and the GPU", "Keep them in tensors")
        )
    return Graph(trial, call)


def on_cpu(trial: Trial, call: tuple[Any, Any], given: dict[int, Any], changed: Container[Any]) -> Version:
    """Undoes the trial. A second one, with the numbers whose guards have `changed` as inputs, may do better."""
    numbers = [guard for guard in trial.guards if guard.is_number]
    certain = [guard for guard in numbers if guard.name == _ALWAYS_CHANGING]
    changing = certain + [guard for guard in numbers if guard.place in changed and guard not in certain]
    fused = any(str(operation).startswith(_FUSED) for operation in trial.recording.operations)
    if not (changing or fused or trial.recording.reads_values or trial.unexplained_literals):
        return _lowered(trial)
    trial.undo()
    for sources in [changing, certain] if changing != certain else [certain]:
        second = Trial(trial.function, call, given, False, sources)
        try:
            second.run()
            failed = (
                second.watcher.refusal
                or second.numbers.escaped
                or second.watcher.lines != trial.watcher.lines
            )
        except Exception:
            failed = True
        except BaseException:
            second.undo()
            raise
        if not (failed or second.recording.reads_values or second.unexplained_literals):
            return _lowered(second)
        second.undo()
    for guard in changing:
        del trial.watcher.guards[guard.place]
    if line := second.recording.reads_values:
        refusal = Refusal(
            line, "reads a tensor's value in Python", "Keep it a tensor, and choose with torch.where"
        )
    elif second.watcher.refusal:
        refusal = second.watcher.refusal
    elif failed and certain:
        problem = f"needs {_ALWAYS_CHANGING}, which keeps changing, as a Python number"
        refusal = Refusal(
            second.watcher.last_line(), problem, "Work the result out outside the step, and pass it in"
        )
    else:
        line = second.watcher.last_line() if failed else trial.recording.literal_line
        refusal = Refusal(line, "turns tensors into Python numbers", "Use torch.stack, or keep them tensors")
    return Version(trial, refusal)


def _lowered(trial: Trial) -> Version:
    try:
        return Native(trial)
    except Exception as error:
        trial.undo()
        return Version(
            trial, Refusal("it", f"met an error in the compiler ({error!r})", "Please report this")
        )
