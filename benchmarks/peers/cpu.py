"""CPU feature detection, so that the peers use bfloat16 wherever the hardware supports it."""

from pathlib import Path


def has_bfloat16() -> bool:
    cpu_info = Path("/proc/cpuinfo")
    return cpu_info.exists() and "_bf16" in cpu_info.read_text()
