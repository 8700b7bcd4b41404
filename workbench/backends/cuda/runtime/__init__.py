"""Runs CUDA kernels through CuPy."""
