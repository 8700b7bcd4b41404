"""Prints loop nests as LLVM IR."""
