"""The graph IR: immutable graphs, their algorithms and history, the builder, and the operator definitions."""
