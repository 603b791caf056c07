"""How every benchmark here measures: interleaved repeats, their median, and the machine that they ran on."""

import importlib.metadata
import platform
import sys
from pathlib import Path

from briskrl.diagnostics.speed import interleave, rate
from briskrl.machine import usable_cores

__all__ = ["hardware", "interleave", "machine", "rate", "table", "versions"]


def table(header, rows):
    """A Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def hardware():
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next(
        (line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine()
    )
    cpu += " with bfloat16" * any("avx512_bf16" in line for line in lines)
    torch = sys.modules.get("torch")
    gpu = f"an {torch.cuda.get_device_name()} with " if torch and torch.cuda.is_initialized() else ""
    return f"{gpu}{usable_cores()} cores of {cpu}, {platform.system()}, Python {platform.python_version()}"


def versions(*packages):
    return [f"{name} {importlib.metadata.version(name)}" for name in packages]


def machine(*packages):
    """One line on the hardware, and the versions of `packages`."""
    return ", ".join([hardware(), *versions(*packages)])
