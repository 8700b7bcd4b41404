"""Compiles LLVM IR and runs it on a thread pool."""
