"""Timing and tuning. `timing` has the interleaved timing loop, which `paired_timing` and `gemm_timing` use.

`tune` fits decision trees to a `sweep`, which times each shape of a `search_space` and appends the results to
a `store`. Two timings are comparable only if their `conditions` are equal."""
