"""Makes Python numbers that keep changing, such as a run's progress, into inputs of a program.

A function that is known to have no side effects is recorded a second time, with a `Number` in the place of each.
That recording also avoids the places where torch's own Python reads a tensor's value without need.
"""

import operator
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from briskrl.compiler.guards import Guard
from briskrl.compiler.recording import Recording, tensors_in
from briskrl.compiler.watching import Transparent

# Functions that round the same whether they get a number or a tensor that holds it.
_OPERATORS = (
    "add sub mul div truediv true_divide lt le gt ge eq ne clamp clamp_min clamp_max clip lerp fill where"
)
_TAKE_TENSORS = {f"{prefix}{name}" for name in _OPERATORS.split() for prefix in ("", "r", "i")} | {
    "masked_fill"
}
_SCALED: dict[str, Callable[..., Tensor]] = {
    "add": lambda scale, y: y * scale,
    "sub": lambda scale, y: y * scale,
    "addcmul": lambda scale, a, b: scale * a * b,
    "addcdiv": lambda scale, a, b: scale * a / b,
}


class Numbers:
    """The `sources` of the numbers, the tensors that follow them, and the comparisons that chose a path."""

    def __init__(self, sources: Sequence[Guard]) -> None:
        self.sources = sources
        self.slots: list[tuple[Tensor, Number]] = []
        self.conditions: list[tuple[Callable[[], bool], bool]] = []
        self.escaped = False  # Some code needed a real number, even if it caught the error.
        self._kinds = [type(source.read()) for source in sources]
        self.values = [source.read() for source in sources]
        self._hold = False
        self.thread: int | None = None  # the one that is recording

    def __enter__(self) -> None:
        self.thread = threading.get_ident()
        for i, source in enumerate(self.sources):
            source.write(Number(self, lambda i=i: self.values[i]))  # type: ignore[misc]

    def __exit__(self, *_: object) -> None:
        for source, value in zip(self.sources, self.values, strict=True):
            if type(source.read()) is Number:  # Else another thread has changed it meanwhile.
                source.write(value)
        self.thread = None

    def escape(self) -> NoReturn:
        self.escaped = True
        raise TypeError("This needs a real number.")

    def update(self) -> bool:
        """Takes the sources' present values. False if the function would now take another path."""
        values = [source.read() for source in self.sources]
        if self._hold and all(map(operator.is_, values, self.values)):
            return True
        self.values, self._hold = values, False
        try:
            if list(map(type, values)) == self._kinds and all(test() == was for test, was in self.conditions):
                for slot, number in self.slots:
                    slot.fill_(number.compute())
                self._hold = True
        except (ArithmeticError, RuntimeError):  # which the function itself will raise
            pass
        return self._hold


def _constantly(value: Any) -> Callable[[], Any]:
    return lambda: value


def _arithmetic(function: Callable[..., Any], flip: bool = False) -> Callable[..., Any]:
    def apply(self: "Number", *others: Any) -> Any:
        if not all(isinstance(other, int | float) for other in others):
            return NotImplemented
        parts = [x.compute if type(x) is Number else _constantly(x) for x in (self, *others)]
        if flip:
            parts.reverse()

        def compute() -> Any:
            return function(*[part() for part in parts])

        if type(result := compute()) is not bool:
            return Number(self.numbers, compute)
        self.numbers.conditions.append((compute, result))
        return result

    return apply


def _conversion(function: Callable[..., Any]) -> Callable[..., Any]:
    def convert(self: "Number", *args: Any, **kwargs: Any) -> Any:
        # Another thread may come upon a `Number` where it expects the real one.
        if self.numbers.thread == threading.get_ident():
            self.numbers.escape()
        return function(self.compute(), *args, **kwargs)

    return convert


class Number(Transparent):
    """Stands for a number, and remembers how it follows from the sources."""

    def __init__(self, numbers: Numbers, compute: Callable[[], Any]) -> None:
        self.numbers, self.compute = numbers, compute

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.compute())  # for `isinstance`

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented  # Having this method lets torch pass a `Number` on to `Substitutions`.


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Number, f"__r{_name}__", _arithmetic(getattr(operator, _name), flip=True))
    setattr(Number, f"__{_name}__", _arithmetic(getattr(operator, _name)))
for _name in ("neg", "pos", "abs", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Number, f"__{_name}__", _arithmetic(getattr(operator, _name)))
for _function in (float, int, operator.index, hash, repr, format, round, np.array):
    setattr(Number, f"__{_function.__name__}__", _conversion(_function))
Number.__bool__ = _arithmetic(bool)  # type: ignore[attr-defined]


class Substitutions(TorchFunctionMode):
    def __init__(self, numbers: Numbers, recording: Recording) -> None:
        super().__init__()
        self.numbers, self.recording = numbers, recording
        self.explained_literals = 0  # those that are known to hold no tensor's value

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "").strip("_")
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if name == "item" and caller.startswith("torch.optim."):
            return args[0].double()  # a count of steps, from which it works out the step's size
        # Older versions of torch check a distribution's arguments with `all`.
        if name in ("is_all_true", "all") and caller == "torch.distributions.distribution":
            self.recording.call_python(_check_distribution, args, None)
            return True
        if name == "one_hot" and (classes := (*args, *kwargs.values(), -1)[1]) > 0:
            return args[0].new_zeros(*args[0].shape, classes).scatter_(-1, args[0][..., None], 1)
        scale = kwargs.get("alpha", kwargs.get("value"))
        if name in _SCALED and (type(scale) is Number or isinstance(scale, Tensor)) and len(kwargs) == 1:
            term = _SCALED[name](self._as_tensor(scale, args[0]), *args[1:])
            return getattr(
                args[0], ("sub" if name == "sub" else "add") + "_" * function.__name__.endswith("_")
            )(term)
        if any(type(x) is Number for x in (*args, *kwargs.values())):
            return self._with_tensors(name, function, args, kwargs)
        before = len(self.recording.literals)
        result = function(*args, **kwargs)
        # Torch reads the tensors in a list of numbers unseen. An index is a tuple even where it lists nothing.
        lists = (
            args[1]
            if name in ("getitem", "setitem") and type(args[1]) is tuple
            else (*args, *kwargs.values())
        )
        if not tensors_in([x for x in lists if isinstance(x, list | tuple)]):
            self.explained_literals += len(self.recording.literals) - before
        return result

    def _with_tensors(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in ("tensor", "as_tensor") and type(args[0].compute()) is float:
            options: dict[str, Any] = {"dtype": torch.get_default_dtype()} | kwargs
            return self._slot(args[0]).to(copy=True, **options)
        floats = [x for x in tensors_in(args) if x.is_floating_point()]
        if name not in _TAKE_TENSORS or not floats:
            self.numbers.escape()

        def convert(x: Any) -> Any:
            return self._as_tensor(x, floats[0]) if isinstance(x, int | float) else x

        return function(*map(convert, args), **{key: convert(x) for key, x in kwargs.items()})

    def _as_tensor(self, number: Any, like: Tensor) -> Tensor:
        if like.dtype not in (torch.float32, torch.float64):
            self.numbers.escape()  # Torch keeps more digits of a number than such a tensor would.
        if type(number) is Number:
            return self._slot(number).to(like.dtype)
        return number.to(like.dtype) if isinstance(number, Tensor) else like.new_full((), number)

    def _slot(self, number: Number) -> Tensor:
        with self.recording.unseen():
            slot = torch.tensor(number.compute(), dtype=torch.float64)
        self.numbers.slots.append((slot, number))
        return slot


def _check_distribution(_: Any, valid: Tensor) -> None:
    if not valid.all():
        raise ValueError(
            "A torch distribution got a parameter or a value outside its constraints, such as NaN. "
            "Run with BRISKRL_JIT=0 to see which."
        )
