"""What a compiled function may use: the lists, and the reading of bytecode against them."""

import builtins
import dis
import enum
import functools
import operator
import re
import sys
import types
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import torch

# Code whose only effects are on tensors and on the objects that it is given.
_TRUSTED = re.compile(
    r"(torch\.(nn|optim|autograd|distributions|amp|functional|overrides|_tensor|_VF|_jit_internal|_compile|_ops"
    r"|_dynamo\.eval_frame|utils\._contextlib|utils\._foreach_utils|jit\._trace|compiler)"
    r"|abc|_collections_abc|collections|contextlib|dataclasses|enum|functools|typing)(\.|$)"
)
_BUILTINS = (
    "abs all any bool callable dict divmod enumerate filter float format frozenset getattr hasattr id int isinstance "
    "issubclass iter len list map max min next object pow range repr reversed round set setattr slice sorted str "
    "sum super tuple type vars zip"
)
_TORCH_QUESTIONS = "get_default_dtype is_grad_enabled is_inference_mode_enabled finfo iinfo"
_OTHERS = [
    functools.partial,
    functools.reduce,
    OrderedDict,
    defaultdict,
    types.SimpleNamespace,
    np.prod,
    np.ndarray,
]
_TORCH_TYPES = [torch.Size, torch.device, torch.dtype, torch._C.TensorBase, torch._C._FunctionBase]
_PURE = {
    *map(id, (getattr(builtins, name) for name in _BUILTINS.split())),
    *map(id, (getattr(torch, name) for name in _TORCH_QUESTIONS.split())),
    *map(id, [*_OTHERS, *_TORCH_TYPES, types.UnionType]),
}
_PURE_MODULES = {"math", "itertools", "_operator", "torch._C._nn", "torch._C._linalg", "torch._C._special"}
_PURE_MODULES |= {"torch._C._fft"}
# Objects that never change, and lead to nothing that does.
CONSTANTS: tuple[type, ...] = (
    *(
        type(None),
        type(...),
        type(NotImplemented),
        range,
        slice,
        enum.Enum,
        types.UnionType,
        types.GenericAlias,
    ),
    *(
        np.dtype,
        np.ufunc,
        torch.dtype,
        torch.device,
        torch.layout,
        torch.memory_format,
        torch.finfo,
        torch.iinfo,
    ),
    *(
        types.MethodDescriptorType,
        types.WrapperDescriptorType,
        types.GetSetDescriptorType,
        operator.itemgetter,
    ),
    *(types.ClassMethodDescriptorType, types.MemberDescriptorType, type(dis.Positions.lineno)),
    *(torch._ops.OpOverload, torch._ops.OpOverloadPacket),
)

# Methods that get at a tensor's values, or a generator's state, without any operator that a recording would see.
_HIDDEN_READS = {"tolist", "numpy", "data_ptr", "untyped_storage", "storage", "_version", "apply_", "map_"}
_HIDDEN_READS |= {"tensor_split", "pack_padded_sequence", "PackedSequence", "pack_sequence"}
_RESEEDING = {"manual_seed", "set_state", "get_state"}
HIDDEN_TENSOR_METHODS = {"__array__", "__dlpack__", "__deepcopy__", "__reduce_ex__", "__repr__", "__format__"}
_BY_NAME = {
    "getattr",
    "hasattr",
    "setattr",
    "vars",
    "__dict__",
    "__getattribute__",
    "__getattr__",
    "__setattr__",
}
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
    return getattr(torch._C._VariableFunctions, name, None) is value  # type: ignore[attr-defined]


@dataclass
class Line:
    """What one line of source mentions."""

    attributes: set[str] = field(default_factory=set)  # with the variables of enclosing functions
    globals: set[str] = field(default_factory=set)
    stores: set[str] = field(default_factory=set)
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
        if instruction.opname == "IMPORT_NAME":
            line.problem = "imports a module", "Import it at the top of the file"
        elif _GLOBAL.fullmatch(instruction.opname):
            line.globals.add(name)
        elif _NAMED.fullmatch(instruction.opname):
            line.attributes.add(name)
        else:
            continue
        following = instructions[i + 1]
        line.pairs.add((name, following.argval if _ATTRIBUTE.fullmatch(following.opname) else None))
        if not instruction.opname.startswith("LOAD"):
            line.stores.add(name)
        # Unless it is the function torch.autograd.grad.
        line.uses_grad |= name == "grad" and instructions[i - 1].argval != "autograd"
        if name in _HIDDEN_READS and "ATTR" in instruction.opname.replace("METHOD", "ATTR"):
            line.problem = f"reads a tensor's values in Python, through {name}", "Keep them in tensors"
        elif name in _RESEEDING:
            line.problem = f"uses a generator's state, through {name}", "Do that outside the step"
        elif name in _BY_NAME and (literal := _literal_name(instructions[i + 1 :])):
            line.attributes.add(literal)
            line.pairs.add((literal, None))
        elif name in _BY_NAME:
            line.problem = (
                f"uses {name} with a name that it computes",
                "Use a dict, a ModuleDict or a ModuleList",
            )
    return lines


def _literal_name(following: list[dis.Instruction]) -> str | None:
    """The "b" of `getattr(x.a, "b")` or `x.__dict__["b"]`, given what follows the first word's instruction."""
    for instruction, after in pairwise(following):
        if instruction.opname == "LOAD_CONST":
            is_whole = re.match("PRECALL|CALL$|LOAD_CONST|BINARY_SUBSCR|STORE_SUBSCR", after.opname)
            return (
                instruction.argval
                if type(instruction.argval) is str and (is_whole or after.argrepr == "[]")
                else None
            )
        if not re.fullmatch("LOAD_(FAST(_BORROW|_CHECK)?|DEREF|GLOBAL|ATTR)", instruction.opname):
            break
    return None
