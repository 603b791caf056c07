"""The ways in which a function can run, and the choice among them. Each holds for as long as its guards do."""

from collections.abc import Callable, Container, Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from briskrl import tree
from briskrl.compiler.calling import Arguments, Copies, Source, maker, members_of, parts_of
from briskrl.compiler.graphs import Graphed
from briskrl.compiler.guards import Guards, TensorState, layout_check
from briskrl.compiler.numbers import Number
from briskrl.compiler.portable import Portable, Recorded, portable
from briskrl.compiler.program import Program, bind
from briskrl.compiler.recording import Refusal, memory_of
from briskrl.compiler.repeating import Repeater
from briskrl.compiler.trial import Trial

_ALWAYS_CHANGING = "progress"  # `train` sets this attribute of an algorithm before every round.
# Torch avoids these in a second trial, and a step must not round differently once one of its numbers has changed.
_FUSED = "aten._transformer_encoder_layer_fwd", "aten._native_multi_head_attention"
_MOST_KEPT_BYTES = 2**21  # of a recording's tensors, for `portable`
NO_GRAPHS = Refusal("it", "runs on a GPU, where a function is compiled only with cuda_graphs=True", "")


class Version:
    """By itself, plain torch."""

    def __init__(
        self, trial: Trial, refusal: Refusal | None = None, tensors: Sequence[TensorState] = ()
    ) -> None:
        self.refusal = refusal
        self.guards = Guards(trial.guards, tensors)
        self.takes = layout_check(trial.arguments.tensors)
        self._objects = trial.arguments.objects  # alive, since the key has only their identities
        self.shapes = ", ".join(str(list(x.shape)) for x in trial.arguments.tensors) or "no tensors"

    def holds(self) -> bool:
        return self.guards.hold()

    def run(self, arguments: Arguments, as_arrays: bool) -> Any:
        raise NotImplementedError

    def how(self) -> str:
        return f"plain torch, because {self.refusal}"


class _Gradients:
    """What a trial needed of its weights' `.grad`, and what it left there. Made before the trial is undone."""

    def __init__(self, trial: Trial) -> None:
        states, used = trial.watcher.tensors, set(map(memory_of, trial.recording.outside()))
        # A gradient that is read must stay the same tensor. One that is only replaced may be any.
        kept = [x for x in states if x.grad is not None and memory_of(x.grad) in used]
        # An optimiser steps a frozen weight too, if that has a gradient.
        touched = [x for x in states if trial.watcher.uses_grad and x.tensor.is_leaf and _may_have_grad(x)]
        self.read = [TensorState.of(x.grad, "grad") for x in kept if x.grad is not None]
        self.before = [
            (x.tensor, x.grad if x.grad is None or any(x is y for y in kept) else True) for x in touched
        ]
        self.after = [(x.tensor, x.tensor.grad) for x in touched if x.tensor.grad is not x.grad]


def _are_as_before(grads: list[tuple[Tensor, Any]]) -> bool:
    return all(tensor.grad is not None if grad is True else tensor.grad is grad for tensor, grad in grads)


class Graph(Version):
    """A CUDA graph."""

    def __init__(self, trial: Trial, call: tuple[Any, Any]) -> None:
        grads = _Gradients(trial)
        super().__init__(trial, tensors=[*trial.watcher.tensors, *grads.read])
        self._grads, self._weights = grads.before, [weight for weight, _ in grads.after]
        function, weights = trial.function, self._weights

        def of_tensors(*tensors: Tensor) -> Any:
            remaining = iter(tensors)
            args, kwargs = Copies(call, lambda x: next(remaining) if type(x) is Tensor else x).data
            return function(*args, **kwargs), tuple(weight.grad for weight in weights)

        self._graphed = Graphed(of_tensors, [x for x in trial.watcher.generators if x.device.type == "cuda"])

    def holds(self) -> bool:
        return self.guards.hold() and _are_as_before(self._grads)

    def run(self, arguments: Arguments, as_arrays: bool) -> Any:
        result, grads = self._graphed(*arguments.tensors, *map(torch.tensor, arguments.arrays))
        for weight, grad in zip(self._weights, grads, strict=True):
            weight.grad = grad
        return to_arrays(result) if as_arrays else result

    def how(self) -> str:
        return "a CUDA graph."


class Native(Version):
    """Machine code, which calls torch for the operators that have no lowering. Making it undoes the trial."""

    def __init__(self, trial: Trial) -> None:
        recording, grads = trial.recording, _Gradients(trial)
        trial.undo()
        super().__init__(trial, tensors=[*trial.watcher.tensors, *grads.read])
        self._grads, after = grads.before, grads.after
        outputs = [*recording.returned, *(grad for _, grad in after if grad is not None)]
        fixed = [*trial.fixed, *(x.tensor for x in grads.read)]
        self._program = Program(recording.operations, trial.inputs, outputs, fixed)
        places = dict(zip(map(id, outputs), map(_Result, self._program.results), strict=True))
        self._result = Copies(trial.result, lambda x: places.get(id(x), x)).data
        self._new_grads = [(tensor, places.get(id(grad))) for tensor, grad in after]
        self._numbers = trial.numbers if trial.numbers.sources else None
        written = {memory_of(x) for operation in recording.operations for x in operation.changed}
        self._written = [x for x in fixed if memory_of(x) in written]
        self._written_inputs = [i for i, x in enumerate(trial.inputs) if memory_of(x) in written]
        self._runs: dict[bool, Callable[[Any], Any]] = {}
        self._entry: Callable[[Any], Any] | None = None
        self._repeater: Repeater | Literal[False] | None = None
        self.recorded = None
        has_effects = self._written or self._written_inputs or self._grads or after
        if not has_effects and recording.nbytes < _MOST_KEPT_BYTES:
            self.recorded = Recorded(recording.operations, trial.inputs, outputs, fixed, trial.result)

    @cached_property
    def portable(self) -> Portable | None:
        """The same program for other processes, if it has no effects and can run there."""
        return self.recorded and portable(self.recorded)

    def holds(self) -> bool:
        if not self.guards.hold() or (self._numbers and not self._numbers.update()):
            return False
        return not self._grads or _are_as_before(self._grads)

    def run(self, arguments: Arguments, as_arrays: bool) -> Any:
        leaves = arguments.arrays or arguments.tensors
        if (copies := bool(arguments.arrays)) not in self._runs:
            names = (source := Source()).unpack("args", len(leaves) + len(arguments.generators))
            source.leaves, source.generators = names[: len(leaves)], names[len(leaves) :]
            self._runs[copies] = self._written_out(source, arguments.arrays, as_arrays)
        return self._runs[copies]([*leaves, *arguments.generators])

    def entry(self, args: tuple[Any, ...], as_arrays: bool, questions: Sequence[Callable[[], Any]]) -> Any:
        """A function that runs on arguments like `args` while torch answers `questions` as now, and else gives MISS."""
        if self._entry is None:
            (source := Source()).match("args", args)
            source.require(" and ".join(f"{source.name(ask)}() == {source.name(ask())}" for ask in questions))
            if not as_arrays:
                source.require(f"{source.name(self.takes)}({', '.join(source.leaves)})")
            is_enough = self.guards.check_is_enough and not (self._numbers or self._grads)
            source.require(
                f"not {source.name(self.guards.check)}() or " * is_enough + f"{source.name(self.holds)}()"
            )
            self._entry = self._written_out(source, Arguments(args, {}).arrays, as_arrays)
        return self._entry

    def repeat(self, times: int, args: tuple[Any, ...], arguments: Arguments) -> tuple[Any, Any] | None:
        """What `Step._repeat` needs, or None if this version's results cannot simply be its next arguments."""
        if self._repeater is None:
            carried, rows = Copies(self._result, lambda x: x.place if type(x) is _Result else x).data
            following = Arguments((carried, *args[1:]), {})
            results = [x for x in tree.leaves(carried) if x is not None] + tree.leaves(rows)
            self._repeater = (
                not (self._written or self._written_inputs or self._new_grads)
                and all(type(x) is Tensor and x.is_contiguous() for x in results)
                and following.key == arguments.key
                and self.takes(*following.tensors)
                and Repeater(self._program, carried, rows)
            )
        return self._repeater(times, arguments.tensors, arguments.generators) if self._repeater else None

    def _written_out(self, source: Source, arrays: list[np.ndarray], as_arrays: bool) -> Callable[[Any], Any]:
        tensors, addresses = source.leaves, [f"{x}.data_ptr()" for x in source.leaves]
        if arrays:  # Copying an array into a tensor that exists is quicker than making a tensor of it.
            places = [np.array(array, order="C") for array in arrays]
            source.lines += [
                f"{source.name(x)}[...] = {name}" for x, name in zip(places, tensors, strict=True)
            ]
            tensors = [source.name(torch.from_numpy(x)) for x in places]
            addresses = [str(x.ctypes.data) for x in places]
        source.lines.append(f"inputs = [{', '.join([*tensors, *source.generators])}]")
        if self._written or self._written_inputs:
            # Autograd then refuses a backward pass that needs their old values, as it does after torch's writes.
            written = source.name(self._written) + "".join(f" + [{tensors[i]}]" for i in self._written_inputs)
            source.lines.append(f"{source.name(torch._C._increment_version)}({written})")
        self._program.write_run(source, addresses)
        for tensor, grad in self._new_grads:
            source.lines.append(f"{source.name(tensor)}.grad = {_fresh(source, grad, False)}")
        source.lines.append(f"return {_fresh(source, self._result, as_arrays)}")
        return source.function()

    def how(self) -> str:
        native, in_torch = self._program.native, self._program.in_torch
        calls = ", ".join(f"{name} ({count})" for name, count in in_torch.most_common())
        return f"native code for {native.total()} operations" + (
            f", and torch for {calls}." if calls else "."
        )


def off_cpu(trial: Trial, call: tuple[Any, Any], graphs: bool) -> Version:
    if not graphs:
        return Version(trial, NO_GRAPHS)
    refusal = _unfit_for_graph(trial)
    return Version(trial, refusal) if refusal else Graph(trial, call)


def _unfit_for_graph(trial: Trial) -> Refusal | None:
    """A graph repeats only what the GPU did, and does that to copies of the arguments."""
    recording, given = trial.recording, set(map(memory_of, trial.inputs))
    if any(guard.key == "capturable" and guard.expected is False for guard in trial.guards):
        return Refusal(
            "it",
            "steps an optimiser that a CUDA graph cannot record",
            "Create the optimiser with capturable=True",
        )
    if recording.reads_values or recording.literals or trial.arguments.generators:
        line = recording.reads_values or recording.literal_line or "it"
        return Refusal(line, "moves values between Python and the GPU", "Keep them in tensors on the GPU")
    on_host = [each for each in recording.operations if all(x.is_cpu for x in each.writes)]
    if any(x.is_cpu for x in recording.outside()) or any(
        torch.Tag.nondeterministic_seeded in each.operator.tags or not all(x.is_cpu for x in each.reads)
        for each in on_host
        if each.writes
    ):
        return Refusal("it", "uses tensors on the CPU and on the GPU", "Keep them all on the GPU")
    if any(memory_of(x) in given for each in recording.operations for x in each.changed):
        return Refusal("it", "writes into a tensor that it is given", "Work on a copy, and return that")
    return None


def on_cpu(trial: Trial, call: tuple[Any, Any], given: dict[int, Any], changed: Container[Any]) -> Version:
    """Undoes the trial. A second one, with the numbers whose guards have `changed` as inputs, may do better."""
    numbers = [guard for guard in trial.guards if guard.is_number]
    certain = [guard for guard in numbers if guard.name == _ALWAYS_CHANGING]
    changing = certain + [guard for guard in numbers if guard.place in changed and guard not in certain]
    fused = any(str(operation).startswith(_FUSED) for operation in trial.recording.operations)
    if not (changing or fused or trial.recording.reads_values or trial.unexplained_literals):
        return _lowered(trial)
    trial.undo()
    # An optimiser's rate is likely to follow a schedule. As an input now, it spares a third trial later.
    rates = [guard for guard in numbers if guard.key == "lr" and guard not in changing]
    choices = [changing, certain] if changing != certain else [certain]
    for sources in [changing + rates, *choices] if rates else choices:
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
            line,
            "reads a tensor's value in Python",
            "Keep it a tensor: return a metric without .item(), and replace an `if` by torch.where",
        )
    elif second.watcher.refusal:
        refusal = second.watcher.refusal
    elif failed and certain:
        problem = f"needs {_ALWAYS_CHANGING}, which keeps changing, as a Python number"
        refusal = Refusal(
            second.watcher.last_line(),
            problem,
            "Compute the result outside the compiled function, and pass it in",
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


def _may_have_grad(state: TensorState) -> bool:
    tensor = state.tensor
    has_one = state.grad is not None or tensor.grad is not None
    return has_one or tensor.requires_grad or type(tensor) is torch.nn.Parameter


class _Result:
    """A tensor that a program leaves at `place`."""

    def __init__(self, place: Any) -> None:
        self.place = place


def _fresh(source: Source, result: Any, as_arrays: bool) -> str:
    """An expression for a new copy of `result`."""
    if (members := members_of(result)) is not None:
        parts = [_fresh(source, part, as_arrays) + "," for part in parts_of(result)]
        if type(result) is dict:
            return "{" + "".join(f"{source.name(k)}: {x}" for k, x in zip(members, parts, strict=True)) + "}"
        return (
            f"({''.join(parts)})"
            if type(result) is tuple
            else f"{source.name(maker(result))}([{''.join(parts)}])"
        )
    if type(result) is not _Result:
        return f"{source.name(result.compute)}()" if type(result) is Number else source.name(result)
    if not isinstance(place := result.place, Tensor) or _unknown_to_numpy(place.dtype):
        return f"{source.name(bind)}({source.name(place)}, inputs).clone()" + ".numpy()" * as_arrays
    # After `.numpy()`, a user's tensor could never be resized.
    copy = source.name(np.from_dlpack(place).copy)
    return f"{copy}()" if as_arrays else f"{source.name(torch.from_numpy)}({copy}('K'))"


def _unknown_to_numpy(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype not in (torch.float16, torch.float32, torch.float64)


def to_arrays(result: Any) -> Any:
    return Copies(result, lambda x: x.numpy(force=True) if isinstance(x, Tensor) else x).data
