"""Kernels as LLVM text, and their way to machine code.

A kernel is a function `i64 kernel(i64* words)`. It reads its addresses and sizes from `words`, so one kernel serves
every shape, and returns 0 unless it fails. Values are explicit vectors: LLVM neither vectorises nor reorders anything.
"""

import struct
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import llvmlite.binding as binding
import torch

# A function that writes a kernel, and the arguments that it takes after the `Code`. Equal recipes share machine code.
Recipe: TypeAlias = tuple[Any, ...]

TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "i8",
    torch.bool: "i1",
}


class NoLowering(Exception):
    """These operands have no native code, so the operator calls torch."""


def needs(condition: Any) -> None:
    """Leaves the present operator to torch unless `condition` holds."""
    if not condition:
        raise NoLowering


class Processor:
    """A kind of CPU, and the kernels that have been compiled for it. They live as long as the process."""

    def __init__(self, name: str, features: str, lanes: int | None = None) -> None:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        has = set(features.split(","))
        # The number of float32s in a register.
        self.lanes = lanes or (16 if "+avx512f" in has else 8 if "+avx" in has else 4)
        self.registers = 16 if _is_x86() and self.lanes < 16 else 32
        target = binding.Target.from_triple(binding.get_process_triple())
        self._machine = target.create_target_machine(name, features, opt=2, jit=True)
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), self._machine)
        self._addresses: dict[Recipe, int] = {}
        self._written: dict[Recipe, Code] = {}
        self.sources: dict[Recipe, tuple[bytes, str]] = {}  # each kernel's object file, and its name there

    def write(self, recipe: Recipe) -> None:
        """Raises `NoLowering` if there can be no such kernel."""
        if recipe not in self._addresses and recipe not in self._written:
            recipe[0](code := Code(), *recipe[1:])
            self._written[recipe] = code

    def compile(self, recipes: Iterable[Recipe]) -> dict[Recipe, int]:
        """The address of each kernel."""
        # Numba shares LLVM's state with us.
        numba = sys.modules.get("numba.core.compiler_lock")
        with _CREATING, numba.global_compiler_lock if numba else nullcontext():
            missing = [recipe for recipe in dict.fromkeys(recipes) if recipe not in self._addresses]
            if missing:
                names = {recipe: f"kernel{len(self._addresses) + i}" for i, recipe in enumerate(missing)}
                for recipe in missing:
                    self.write(recipe)
                file = self._load({name: self._written.pop(recipe) for recipe, name in names.items()})
                for recipe, name in names.items():
                    self.sources[recipe] = file, name
                    self._addresses[recipe] = self._engine.get_function_address(name)
        return self._addresses

    def _load(self, kernels: dict[str, "Code"]) -> bytes:
        declarations = set().union(*(code.declarations for code in kernels.values()))
        module = binding.parse_assembly(
            "\n".join([*sorted(declarations), *(code.text(name) for name, code in kernels.items())])
        )
        module.triple, module.data_layout = self._machine.triple, str(self._machine.target_data)
        module.verify()
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()  # which moves variables into registers
        passes.run(module, binding.create_pass_builder(self._machine, binding.PipelineTuningOptions()))
        self._engine.add_object_file(
            binding.ObjectFileRef.from_data(file := self._machine.emit_object(module))
        )
        self._engine.finalize_object()
        return file


_CREATING = threading.Lock()


def _is_x86() -> bool:
    return binding.get_process_triple().startswith("x86")


def host() -> Processor:
    with _CREATING:
        return _host()


@cache
def _host() -> Processor:
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system, and the CPU's name implies most.
        features = ""
    return Processor(binding.get_host_cpu_name(), features)


class Code:
    """The instructions of one kernel. Plain strings are 64-bit integers, such as sizes and addresses."""

    def __init__(self) -> None:
        self.parameters = "ptr %words"
        self.declarations: set[str] = set()
        self._start: list[str] = []
        self._lines: list[str] = []
        self._names = self._words = 0

    def text(self, name: str) -> str:
        head = f'define i64 @{name}({self.parameters}) nounwind "min-legal-vector-width"="512" {{'
        return "\n".join([head, *self._start, *self._lines, "ret i64 0", "}"])

    def emit(self, instruction: str) -> str:
        """Adds an instruction, and returns the name of its result."""
        self._lines.append(f"%{(name := self._name())} = {instruction}")
        return f"%{name}"

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def call(self, function: str, result: str, *arguments: tuple[str, str]) -> str:
        """Calls one of LLVM's intrinsics. Each argument is a type and a value."""
        self.declarations.add(f"declare {result} @{function}({', '.join(kind for kind, _ in arguments)})")
        instruction = f"call {result} @{function}({', '.join(map(' '.join, arguments))})"
        if result != "void":
            return self.emit(instruction)
        self.do(instruction)
        return ""

    def call_address(self, address: str, *words: str, result: str = "i64") -> str:
        arguments = ", ".join(f"i64 {word}" for word in words)
        return self.emit(f"call {result} {self.pointer(address)}({arguments})")

    def words(self, count: int) -> list[str]:
        """The kernel's next arguments."""
        first, self._words = self._words, self._words + count
        places = [self.emit(f"getelementptr i64, ptr %words, i64 {i}") for i in range(first, self._words)]
        return [self.emit(f"load i64, ptr {place}") for place in places]

    def pointer(self, address: str) -> str:
        return self.emit(f"inttoptr i64 {address} to ptr")

    def offset(self, address: str, index: str | int, stride: str | int = 1) -> str:
        return self.emit(f"add i64 {address}, {self.emit(f'mul i64 {index}, {stride}')}")

    def read_words(self, address: str, count: int) -> list[str]:
        return [self.emit(f"load i64, ptr {self.pointer(self.offset(address, 8 * i))}") for i in range(count)]

    @contextmanager
    def loop(self, stop: str, step: int | str = 1, start: int | str = 0) -> Iterator[str]:
        before, test, body, again, end, following = (self._name() for _ in range(6))
        self._lines += [f"br label %{before}", f"{before}:", f"br label %{test}", f"{test}:"]
        index = self.emit(f"phi i64 [{start}, %{before}], [%{following}, %{again}]")
        goes_on = self.emit(f"icmp slt i64 {index}, {stop}")
        self._lines += [f"br i1 {goes_on}, label %{body}, label %{end}", f"{body}:"]
        yield index
        self._lines += [f"br label %{again}", f"{again}:", f"%{following} = add nsw i64 {index}, {step}"]
        self._lines += [f"br label %{test}", f"{end}:"]

    @contextmanager
    def when(self, comparison: str) -> Iterator[None]:
        body, end = self._name(), self._name()
        self._lines += [f"br i1 {self.emit(comparison)}, label %{body}, label %{end}", f"{body}:"]
        yield
        self._lines += [f"br label %{end}", f"{end}:"]

    def load_shared(self, address: str) -> str:
        """A word that other threads write."""
        return self.emit(f"load atomic i64, ptr {self.pointer(address)} acquire, align 8")

    def wait_for(self, address: str) -> None:
        """Spins until another thread has written something other than 0 there."""
        test, again, end = (self._name() for _ in range(3))
        self._lines += [f"br label %{test}", f"{test}:"]
        goes_on = self.emit(f"icmp eq i64 {self.load_shared(address)}, 0")
        self._lines += [f"br i1 {goes_on}, label %{again}, label %{end}", f"{again}:"]
        if _is_x86():
            self.call("llvm.x86.sse2.pause", "void")
        self._lines += [f"br label %{test}", f"{end}:"]

    def fail_if(self, comparison: str, status: str) -> None:
        with self.when(comparison):
            self._lines += [f"ret i64 {status}", f"{self._name()}:"]

    def variable(self, value: "Vector") -> "Variable":
        self._start.append(f"%{(name := self._name())} = alloca {value.type}")
        (variable := Variable(f"%{name}", value)).set(value)
        return variable

    def constant(self, number: float, dtype: torch.dtype, lanes: int) -> "Vector":
        if dtype == torch.float32:
            (number,) = struct.unpack("f", struct.pack("f", number))
        text = f"0x{struct.pack('>d', number).hex()}" if dtype.is_floating_point else str(int(number))
        return Vector(self, f"<{', '.join([f'{TYPES[dtype]} {text}'] * lanes)}>", dtype, lanes)

    def integers(self, numbers: Iterable[int], dtype: torch.dtype = torch.int32) -> "Vector":
        lanes = [f"{TYPES[dtype]} {number}" for number in numbers]
        return Vector(self, f"<{', '.join(lanes)}>", dtype, len(lanes))

    def splat(self, scalar: str, dtype: torch.dtype, lanes: int) -> "Vector":
        kind = f"<1 x {TYPES[dtype]}>"
        one = self.emit(f"insertelement {kind} poison, {TYPES[dtype]} {scalar}, i32 0")
        return Vector(self, one, dtype, 1).shuffle([0] * lanes)

    def _name(self) -> str:
        self._names += 1
        return f"v{self._names}"


@dataclass
class Variable:
    place: str
    like: "Vector"

    def get(self) -> "Vector":
        return self.like.derive(f"load {self.like.type}, ptr {self.place}")

    def set(self, value: "Vector") -> None:
        value.code.do(f"store {value}, ptr {self.place}")


def _operator(floats: str, integers: str = "", flip: bool = False) -> Callable[["Vector", Any], "Vector"]:
    def apply(self: "Vector", other: Any) -> "Vector":
        a, b = (self.like(other), self) if flip else (self, self.like(other))
        instruction = floats if self.dtype.is_floating_point else integers
        compares = "cmp" in instruction
        needs(instruction and not (self.dtype == torch.bool and instruction in ("add", "sub")))
        if compares and self.dtype in (torch.uint8, torch.bool):
            instruction = instruction.replace(" s", " u")
        return self.derive(f"{instruction} {a}, {b.name}", torch.bool if compares else self.dtype)

    return apply


@dataclass(eq=False)
class Vector:
    """`lanes` numbers in a kernel, on which Python's operators write instructions."""

    code: Code
    name: str
    dtype: torch.dtype
    lanes: int

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", flip=True)
    __truediv__, __rtruediv__ = _operator("fdiv"), _operator("fdiv", flip=True)
    __and__, __or__, __xor__ = _operator("", "and"), _operator("", "or"), _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "ashr")
    __lt__, __le__ = _operator("fcmp olt", "icmp slt"), _operator("fcmp ole", "icmp sle")
    __gt__, __ge__ = _operator("fcmp ogt", "icmp sgt"), _operator("fcmp oge", "icmp sge")
    equals, differs = _operator("fcmp oeq", "icmp eq"), _operator("fcmp une", "icmp ne")

    def __neg__(self) -> "Vector":
        return self.derive(f"fneg {self}") if self.dtype.is_floating_point else 0 - self

    def __invert__(self) -> "Vector":
        return self ^ (1 if self.dtype == torch.bool else -1)

    def __abs__(self) -> "Vector":
        return self.intrinsic("fabs") if self.dtype.is_floating_point else (self < 0).select(-self, self)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {TYPES[self.dtype]}>"

    @property
    def suffix(self) -> str:
        """The type, as the names of intrinsics spell it."""
        return f"v{self.lanes}" + {"float": "f32", "double": "f64"}.get(kind := TYPES[self.dtype], kind)

    def derive(self, instruction: str, dtype: torch.dtype | None = None) -> "Vector":
        return Vector(self.code, self.code.emit(instruction), dtype or self.dtype, self.lanes)

    def like(self, other: Any) -> "Vector":
        return other if isinstance(other, Vector) else self.code.constant(other, self.dtype, self.lanes)

    def select(self, if_true: Any, if_false: Any) -> "Vector":
        model = if_true if isinstance(if_true, Vector) else if_false
        return model.derive(f"select {self}, {model.like(if_true)}, {model.like(if_false)}")

    def intrinsic(self, name: str, *others: Any) -> "Vector":
        needs(self.dtype.is_floating_point)
        arguments = [(self.type, self.like(x).name) for x in (self, *others)]
        result = self.code.call(f"llvm.{name}.{self.suffix}", self.type, *arguments)
        return Vector(self.code, result, self.dtype, self.lanes)

    def shuffle(self, picks: Iterable[int], other: "Vector | None" = None) -> "Vector":
        """The lanes `picks` of this vector followed by `other`."""
        order = self.code.integers(picks)
        name = self.code.emit(f"shufflevector {self}, {other or self}, {order}")
        return Vector(self.code, name, self.dtype, order.lanes)

    def bits_as(self, dtype: torch.dtype) -> "Vector":
        return self.derive(f"bitcast {self} to <{self.lanes} x {TYPES[dtype]}>", dtype)

    def to(self, dtype: torch.dtype) -> "Vector":
        if dtype == self.dtype:
            return self
        if dtype == torch.bool:
            return self.differs(0)
        signed, grows = self.dtype.is_signed, dtype.itemsize > self.dtype.itemsize or self.dtype == torch.bool
        if self.dtype.is_floating_point and not dtype.is_floating_point:
            # Frozen, since LLVM otherwise takes the result for NaN to be impossible, and drops checks on it.
            wide = torch.int64 if dtype in (torch.int64, torch.uint8) else torch.int32  # as in torch
            whole = self.derive(f"fptosi {self} to <{self.lanes} x {TYPES[wide]}>", wide)
            return whole.derive(f"freeze {whole}").to(dtype)
        if self.dtype.is_floating_point:
            how = "fpext" if grows else "fptrunc"
        elif dtype.is_floating_point:
            how = "sitofp" if signed else "uitofp"
        else:
            shrinks = dtype.itemsize < self.dtype.itemsize
            how = ("sext" if signed else "zext") if grows else "trunc" if shrinks else "bitcast"
        return self.derive(f"{how} {self} to <{self.lanes} x {TYPES[dtype]}>", dtype)
