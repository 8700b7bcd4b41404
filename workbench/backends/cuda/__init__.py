"""Prints a plan as CUDA C and runs it through CuPy."""
