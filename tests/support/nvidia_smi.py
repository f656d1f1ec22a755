"""A stand-in for nvidia-smi, which answers the queries of planning."""

from typing import NamedTuple


class Gpu(NamedTuple):
    free_mib: int
    name: str = "NVIDIA H100 80GB HBM3"
    capability: str = "9.0"


def write_nvidia_smi(directory, gpus):
    """Write the program into `directory`, and return that. The UUID of GPU 2 starts with GPU-2222."""
    rows_by_fields = {
        "uuid,memory.free": [f"GPU-{str(index) * 4}-a, {gpu.free_mib}" for index, gpu in enumerate(gpus)],
        "name,compute_cap": [f"{gpu.name}, {gpu.capability}" for gpu in gpus],
    }
    lines = ["#!/bin/sh", 'case "$*" in']
    for fields, rows in rows_by_fields.items():
        output = "\n".join(f"{index}, {row}" for index, row in enumerate(rows))
        lines.append(f'"--query-gpu=index,{fields} --format=csv,noheader,nounits") echo "{output}";;')
    path = directory / "nvidia-smi"
    path.write_text("\n".join([*lines, "*) exit 2;;", "esac"]))
    path.chmod(0o755)
    return directory
