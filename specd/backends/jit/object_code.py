"""Stores a kernel's machine code in a file, and links it into the process without importing Numba.

Numba's own cache needs its import and its typing context, which take longer than the rest of a worker's start-up.
"""

from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import NamedTuple

import xxhash
from llvmlite import binding


class ObjectCode(NamedTuple):
    symbols: tuple[str, ...]  # of the entry points
    content: bytes  # a relocatable ELF file


def write_object_code(path: Path, object_code: ObjectCode) -> None:
    """Write a line with the checksum of the rest, a line with the symbols, and the content."""
    payload = " ".join(object_code.symbols).encode() + b"\n" + object_code.content
    path.write_bytes(_compute_checksum(payload) + b"\n" + payload)


def read_object_code(path: Path) -> ObjectCode | None:
    """Return the object code in `path`, or None if the file is unreadable, damaged or still being written."""
    try:
        checksum, _, payload = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    if checksum != _compute_checksum(payload):
        return None
    symbols, _, content = payload.partition(b"\n")
    return ObjectCode(tuple(symbols.decode().split()), content)


def link_object_code(object_code: ObjectCode) -> list[int]:
    """Return the address of each entry point, which is valid until the process exits."""
    _initialize_linker()
    target_machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine)
    engine.add_object_file(binding.ObjectFileRef.from_data(object_code.content))
    engine.finalize_object()
    addresses = [engine.get_function_address(symbol) for symbol in object_code.symbols]
    engine.detach()  # otherwise collecting it would unmap the code
    return addresses


@cache
def _initialize_linker() -> None:
    """Define the symbols of Numba's C runtime, with which an entry point reports an exception."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    package_spec = find_spec("numba")
    runtime_spec = package_spec and PathFinder.find_spec("_helperlib", package_spec.submodule_search_locations)
    if runtime_spec is None:  # the ordinary import reports what is wrong with the installation
        from numba import _helperlib as runtime
    else:
        runtime = module_from_spec(runtime_spec)
    for name, address in runtime.c_helpers.items():
        binding.add_symbol(f"numba_{name}", address)


def _compute_checksum(payload: bytes) -> bytes:
    return xxhash.xxh3_64_hexdigest(payload).encode()
