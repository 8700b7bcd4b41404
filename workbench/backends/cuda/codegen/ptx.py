"""Compiles CUDA C to PTX with NVRTC, which needs no GPU. NVIDIA's bindings and CuPy both expose it."""

from importlib import import_module

from workbench.support.errors import WorkbenchError

# Each operation rounds as in the reference. Sums request their own multiply-adds.
COMPILE_OPTIONS = ("--fmad=false",)
_PTX_OPTIONS = (
    *COMPILE_OPTIONS,
    "-ftz=true",
    "-arch=compute_90",
)  # CuPy adds -ftz to the kernels that it runs


def compile_to_ptx(source: str) -> str:
    causes = []
    for compile_source in (_compile_with_bindings, _compile_with_cupy):
        try:
            return compile_source(source).rstrip(b"\0").decode()
        except (ImportError, RuntimeError) as error:
            causes.append(str(error).strip().partition("\n")[0])
    raise WorkbenchError(
        f"PTX needs NVRTC, which is not available ({'; '.join(causes)}). Install this package with the extra "
        "[cuda12-ctk] or [cuda13-ctk], or install cuda-bindings and nvidia-cuda-nvrtc. The CUDA C is in `source`."
    )


def _compile_with_bindings(source: str) -> bytes:
    nvrtc = import_module("cuda.bindings.nvrtc")
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(_PTX_OPTIONS), [x.encode() for x in _PTX_OPTIONS])
        if status:
            raise WorkbenchError(f"NVRTC failed to compile a kernel: {status.name}.")
        ptx = bytes(nvrtc.nvrtcGetPTXSize(program)[1])
        nvrtc.nvrtcGetPTX(program, ptx)
        return ptx
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _compile_with_cupy(source: str) -> bytes:
    nvrtc = import_module("cupy_backends.cuda.libs.nvrtc")
    program = nvrtc.createProgram(source, "kernels.cu", [], [])
    try:
        nvrtc.compileProgram(program, list(_PTX_OPTIONS))
        return bytes(nvrtc.getPTX(program))
    finally:
        nvrtc.destroyProgram(program)
