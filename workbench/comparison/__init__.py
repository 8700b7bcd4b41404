"""Comparison of graphs by the values that they compute.

`verification` checks a rewrite or a compiled program against its source, and `model_diff` matches the nodes of
any two models. Both use the definition of equality in `arrays`."""
