"""Which trees and leaves of a valid `.mlgo` file Arm Compute Library's GPU operators use.

Each rule names the file of Compute Library that it describes."""

from collections.abc import Iterator, Sequence

from workbench.heuristics.leaves import (
    Config,
    GemmType,
    NativeConfig,
    ReshapedConfig,
    ReshapedOnlyRhsConfig,
    Value,
    validate_choice,
)
from workbench.heuristics.tree import DTYPES, Key
from workbench.support.formatting import format_suggestion

# GPUTarget.cpp. Its remaining name, "5th Gen", starts with a digit and so is not a valid token.
GPU_TARGETS = (
    *("midgard", "t600", "t700", "t800"),
    *("bifrost", "g31", "g51", "g51big", "g51lit", "g52", "g52lit", "g71", "g72", "g76"),
    *("valhall", "g57", "g68", "g77", "g78", "g78ae", "g310", "g510", "g610", "g615", "g710", "g715"),
    *("g620", "g720"),
)
_VECTOR_WIDTHS = (1, 2, 3, 4, 8, 16)


def get_unsupported_type(dtype: str) -> GemmType:
    """The GEMM type that Arm discards as an answer for `dtype`, and whose tree it never queries.

    See `validate_gemm_kernel` in ClGemm.cpp and ClGemmLowpMatrixMultiplyCore.cpp."""
    return (
        GemmType.RESHAPED if validate_choice("a data type", dtype, DTYPES) == "qasymm8" else GemmType.NATIVE
    )


def explain_unknown_target(target: str) -> str | None:
    """Why no query of Arm's matches `target`, or None if one can."""
    if target in GPU_TARGETS:
        return None
    name = target.lower().removeprefix("mali").removeprefix("immortalis").lstrip("-_ ")
    return f"Arm never queries the target {target!r}. {format_suggestion(name, GPU_TARGETS)}"


def explain_unqueried_kind(key: Key) -> str | None:
    """Why Arm never queries `key.kind` for `key.dtype`, or None if it does."""
    if key.kind == get_unsupported_type(key.dtype).config_kind:
        return f"Arm never queries {key.kind} for {key.dtype}."
    return None


def gpu_objection(value: Value, dtype: str | None = None) -> str | None:
    """Why Arm's GPU operators would not use the leaf `value` for `dtype`, or None if they would.

    Without `dtype`, a configuration is checked for floats, and every GEMM type is accepted."""
    unsupported_type = None if dtype is None else get_unsupported_type(dtype)
    if isinstance(value, str):
        return f"{value} is not a valid answer for {dtype}" if value == unsupported_type else None
    return "; ".join(_find_violations(value, is_quantized=dtype == "qasymm8")) or None


def fails_assertion(value: Value) -> bool:
    """Whether `value` has v0 = 0, on which ClGemmHelpers.cpp asserts. Builds without assertions use 1."""
    return isinstance(value, ReshapedConfig) and value.v0 == 0


def is_usable(config: Config, dtype: str) -> bool:
    """Whether Arm runs `config` unchanged when the trees for `dtype` select it."""
    return not (
        gpu_objection(config.gemm_type, dtype) or gpu_objection(config, dtype) or fails_assertion(config)
    )


def _find_violations(config: Config, is_quantized: bool) -> Iterator[str]:
    """The failed checks of `validate_arguments` in the ClGemm*Kernel.cpp files that `config` selects."""
    min_m0 = 2 if isinstance(config, ReshapedConfig) else 1
    if not min_m0 <= config.m0 <= 8:
        yield f"m0 is {config.m0}, not {min_m0} to 8"
    elif isinstance(config, ReshapedConfig) and not config.transpose_rhs and 4 < config.m0 < 8:
        # CLGEMMAutoHeuristics.cpp transposes the left operand if and only if the right is not transposed.
        yield f"m0 is {config.m0}, not 2, 3, 4 or 8 as required without transpose_rhs"
    # Only the floating-point reshaped-only-rhs kernel has a lower bound of 2.
    has_scalar_form = is_quantized or not isinstance(config, ReshapedOnlyRhsConfig)
    widths = _VECTOR_WIDTHS if has_scalar_form else _VECTOR_WIDTHS[1:]
    for name, width in ("n0", config.n0), ("k0", config.k0):
        if width not in widths:
            yield f"{name} is {width}, not {_format_choices(widths)}"
    if isinstance(config, NativeConfig):
        return
    if has_scalar_form and config.k0 == 1 and config.transpose_rhs:
        yield "k0 is 1, and transpose_rhs needs at least 2"
    if config.export_cl_image:
        # ClGemmHelpers.cpp restricts only the dimension that is contiguous after packing.
        name, width = ("k0", config.k0) if config.transpose_rhs else ("n0", config.n0)
        if is_quantized:
            yield "export_cl_image is not supported for qasymm8"
        elif width in (2, 3):
            yield f"{name} is {width}, and export_cl_image needs 4, 8 or 16"


def _format_choices(values: Sequence[int]) -> str:
    return f"{', '.join(map(str, values[:-1]))} or {values[-1]}"
