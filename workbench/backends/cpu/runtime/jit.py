"""Compiles LLVM IR text to machine code and loads it into this process. Object code is cached on disk."""

import threading
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any

from llvmlite import binding as llvm

from workbench.schedule.machine import get_host_features
from workbench.support import cache as disk
from workbench.support.errors import WorkbenchError

_lock = threading.Lock()  # a target machine compiles one module at a time


def is_x86() -> bool:
    return bool(llvm.get_process_triple().startswith("x86"))


@cache
def _detect_host() -> tuple[str, str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.FeatureMap(get_host_features())
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features.flatten()


def create_target_machine(triple: str, cpu: str = "", features: str = "") -> Any:
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=2, jit=True)


@cache
def _get_host_target_machine() -> Any:
    return create_target_machine(*_detect_host())


@lru_cache(maxsize=2048)
def compile_object(source: str) -> bytes:
    """Return the object code of `source`. Equal sources are compiled once, across programs and processes."""
    if " half" in source and is_x86() and "+f16c" not in _detect_host()[2]:
        raise WorkbenchError("This processor cannot convert float16. Use backend='onnxruntime'.")
    source_digest = disk.compute_source_digest("backends/cpu/runtime/jit.py")
    key = f"{_detect_host()} {llvm.llvm_version_info} {source_digest}\n{source}"
    if (code := disk.load_entry("kernels", key)) is not None:
        return code
    with _lock, llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple = _detect_host()[0]
        module.verify()
        code = bytes(_get_host_target_machine().emit_object(module))
    disk.store_entry("kernels", key, code)
    return code


def emit_assembly(source: str) -> str:
    """Return the host's assembly for the LLVM IR `source`."""
    with _lock, llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple = _detect_host()[0]
        return str(_get_host_target_machine().emit_assembly(module))


class JitLibrary:
    """Compiled functions by name. Their code is freed with this object."""

    def __init__(self, objects: Iterable[bytes]) -> None:
        target_machine = create_target_machine(*_detect_host())
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine)
        for code in objects:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def get_address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))
