"""What a compiled function may use: the lists, and the reading of bytecode against them."""

import builtins
import dis
import enum
import functools
import operator
import re
import sys
import types
import weakref
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

NEWEST_PYTHON = 3, 15  # whose bytecode this module can read

# Code whose only effects are on tensors and on the objects that it is given.
_TRUSTED = re.compile(
    r"(torch\.(nn|optim|autograd|distributions|amp|functional|overrides|_tensor|_VF|_jit_internal|_compile|_ops"
    r"|_dynamo\.eval_frame|utils\._contextlib|utils\._foreach_utils|jit\._trace|compiler)"
    r"|numpy\._core\.(fromnumeric|_methods)"
    r"|abc|_collections_abc|collections|contextlib|dataclasses|enum|functools|typing|typing_extensions)(\.|$)"
)
_BUILTINS = (
    "abs all any bool callable dict divmod enumerate filter float format frozenset getattr hasattr id int isinstance "
    "issubclass iter len list map max min next object pow range repr reversed round set setattr slice sorted str "
    "sum super tuple type vars zip"
)
_TORCH_QUESTIONS = "get_default_dtype is_grad_enabled is_inference_mode_enabled finfo iinfo"
# Compiled code never runs under a caller's autocast, so these can only see one that the function itself began.
_TORCH_QUESTIONS += " is_autocast_enabled get_autocast_dtype"
_OTHERS = [
    functools.partial,
    functools.reduce,
    object.__new__,
    tuple.__new__,
    OrderedDict,
    defaultdict,
    types.SimpleNamespace,
    weakref.ref,  # TorchRL puts a function that makes one into torch's distributions.
    np.clip,
    np.prod,
    np.ndarray,
    torch.Size,
    torch.device,
    torch.dtype,
    torch._C.TensorBase,
    torch._C._FunctionBase,
    types.UnionType,
]
_PURE = {
    *map(id, (getattr(builtins, name) for name in _BUILTINS.split())),
    *map(id, (getattr(torch, name) for name in _TORCH_QUESTIONS.split())),
    *map(id, _OTHERS),
}
_PURE_MODULES = {
    "math",
    "itertools",
    "_operator",
    "torch._C._nn",
    "torch._C._linalg",
    "torch._C._special",
    "torch._C._fft",
}
# Objects that never change, and lead to nothing that does.
CONSTANTS: tuple[type, ...] = (
    type(None),
    type(...),
    type(NotImplemented),
    range,
    slice,
    enum.Enum,
    types.UnionType,
    types.GenericAlias,
    np.dtype,
    np.ufunc,
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
    torch.finfo,
    torch.iinfo,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.GetSetDescriptorType,
    operator.itemgetter,
    types.ClassMethodDescriptorType,
    types.MemberDescriptorType,
    type(dis.Positions.lineno),
    torch._ops.OpOverload,
    torch._ops.OpOverloadPacket,
)

# Methods that get at a tensor's values, or a generator's state, without any operator that a recording would see.
_HIDDEN_READS = {"tolist", "numpy", "data_ptr", "untyped_storage", "storage", "_version", "apply_", "map_"}
_HIDDEN_READS |= {"storage_offset", "tensor_split", "pack_padded_sequence", "PackedSequence", "pack_sequence"}
_RESEEDING = {"manual_seed", "set_state", "get_state"}
HIDDEN_TENSOR_METHODS = {"__array__", "__dlpack__", "__deepcopy__", "__reduce_ex__", "__repr__", "__format__"}
# The words that get at attributes by their names, each with the number of values that come before the name.
_NAME_AFTER = {"getattr": 1, "hasattr": 1, "setattr": 1, "vars": 1}
_NAME_AFTER |= dict.fromkeys(("__dict__", "__getattribute__", "__getattr__", "__setattr__"), 0)
BY_NAME = getattr, hasattr, setattr, vars
_NAMED = re.compile("LOAD_ATTR|LOAD_METHOD|LOAD_SUPER_ATTR|(STORE|DELETE)_ATTR|(LOAD|STORE|DELETE)_DEREF")
_ATTRIBUTE = re.compile("LOAD_ATTR|LOAD_METHOD|(STORE|DELETE)_ATTR")
_GLOBAL = re.compile("(LOAD|STORE|DELETE)_(GLOBAL|NAME)")


def is_trusted(module: str, caller_is_trusted: bool) -> bool:
    if _TRUSTED.match(module):
        return True
    return caller_is_trusted and module.partition(".")[0] in {"torch", *sys.stdlib_module_names}


def is_pure(value: Any) -> bool:
    """For a function or class that is not written in Python."""
    if id(value) in _PURE or getattr(value, "__module__", None) in _PURE_MODULES:
        return value not in (operator.attrgetter, operator.methodcaller)
    if isinstance(value, type):
        return issubclass(value, BaseException | np.generic)
    name = getattr(value, "__name__", "")
    # With torch 2.6, importing tensordict wraps these methods of every tensor. They do the same for ordinary ones.
    if name in ("split", "expand", "index") and hasattr(value, "__func__"):
        wrappers = getattr(sys.modules.get("functorch._C"), "dim", None)
        return value.__func__ is getattr(wrappers, name, None)
    return getattr(torch._C._VariableFunctions, name, None) is value


@dataclass
class Line:
    """What one line of source mentions."""

    attributes: set[str] = field(default_factory=set)  # with the variables of enclosing functions
    globals: set[str] = field(default_factory=set)
    stores: set[str] = field(default_factory=set)
    literals: set[str] = field(default_factory=set)  # the names that it gives to `getattr` and its kin
    # Each of those names with the attribute that is taken of it at once, or with None if it is used in another way.
    pairs: set[tuple[str, str | None]] = field(default_factory=set)
    uses_grad: bool = False
    problem: tuple[str, str] | None = None  # and its remedy


@functools.lru_cache(4096)
def lines_of(code: types.CodeType) -> dict[int | None, Line]:
    lines: dict[int | None, Line] = defaultdict(Line)
    instructions = [x for x in dis.get_instructions(code) if x.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    for i, instruction in enumerate(instructions):
        line, name = lines[instruction.positions and instruction.positions.lineno], instruction.argval
        if instruction.opname == "MATCH_CLASS":
            line.attributes.update(keywords := instructions[i - 1].argval)
            line.pairs.update((keyword, None) for keyword in keywords)
            if instruction.arg:
                line.problem = (
                    "has a `case` pattern that matches attributes by position",
                    "Name them in the pattern",
                )
            continue
        if _GLOBAL.fullmatch(instruction.opname):
            line.globals.add(name)
        elif _NAMED.fullmatch(instruction.opname):
            line.attributes.add(name)
        else:
            if instruction.opname.startswith("IMPORT"):
                line.problem = "imports a module", "Import it at the top of the file"
            elif instruction.opcode in dis.hasname or instruction.opname == "LOAD_BUILD_CLASS":
                line.problem = (
                    f"uses Python syntax that cannot be compiled ({instruction.opname})",
                    "Do that outside the compiled function",
                )
            continue
        following = instructions[i + 1]
        line.pairs.add((name, following.argval if _ATTRIBUTE.fullmatch(following.opname) else None))
        if not instruction.opname.startswith("LOAD"):
            line.stores.add(name)
        # Unless it is the function torch.autograd.grad.
        line.uses_grad |= name == "grad" and instructions[i - 1].argval != "autograd"
        if name in _HIDDEN_READS and "ATTR" in instruction.opname.replace("METHOD", "ATTR"):
            line.problem = f"reads a tensor's values in Python, through {name}", "Keep them as tensors"
        elif name in _RESEEDING:
            line.problem = (
                f"seeds a random generator or uses its state, through {name}",
                "Do that outside the compiled function",
            )
        elif name in _NAME_AFTER and (literal := _literal_name(instructions, i)):
            line.attributes.add(literal)
            line.literals.add(literal)
            line.pairs.add((literal, None))
        elif name in _NAME_AFTER:
            line.problem = (
                f"uses {name} with a computed attribute name",
                "Use a dict, a ModuleDict or a ModuleList",
            )
    return lines


def _literal_name(instructions: list[dis.Instruction], word: int) -> str | None:
    """The "b" of `getattr(x.a, "b")` or `x.__dict__["b"]`, given the place of the first word's instruction."""
    values = _NAME_AFTER[instructions[word].argval]
    if not values and instructions[word - 1].argval in ("object", "__dataclass_builtins_object__"):
        values = 1  # Called on the class, the method gets the instance first.
    for i, instruction in enumerate(instructions[word + 1 :], word + 1):
        if re.fullmatch("LOAD_(FAST(_BORROW|_CHECK)?|DEREF|GLOBAL)", instruction.opname):
            values -= 1
        elif instruction.opname != "LOAD_ATTR" or i == word + 1:
            break
    if values or instruction.opname != "LOAD_CONST" or type(instruction.argval) is not str:
        return None
    # One more plain value may follow, but nothing that would make the text part of a larger expression.
    after = instructions[i + 1 : i + 3]
    if instructions[word].argval == "__dict__":
        return instruction.argval if "SUBSCR" in after[0].opname or after[0].argrepr == "[]" else None
    ends = [x.opname in ("PRECALL", "CALL") for x in after]
    return instruction.argval if ends[0] or (after[0].opname.startswith("LOAD") and ends[1]) else None


@functools.lru_cache(4096)
def tried(code: types.CodeType) -> list[range]:
    """The offsets of the instructions whose errors the function may catch."""
    names = " ".join(x.opname for x in dis.get_instructions(code))
    if not re.search("CHECK_E(XC|G)_MATCH|PUSH_EXC_INFO POP_TOP", names):
        return []
    return [range(x.start, x.end) for x in dis.Bytecode(code).exception_entries]  # type: ignore[attr-defined]
