"""Graphs and models that both tests and benchmarks run."""
