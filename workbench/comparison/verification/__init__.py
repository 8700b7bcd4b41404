"""`verify`: whether a rewritten graph or a compiled program computes the same values as its source.

`checker` compares two graphs on inputs from `input_generation`. `sampling` limits the cost for huge tensors, and
`rounding` distinguishes rounding error from a wrong result."""

from workbench.comparison.verification.api import verify, verify_steps
from workbench.comparison.verification.result import Verification

__all__ = ["Verification", "verify", "verify_steps"]
