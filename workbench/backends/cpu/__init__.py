"""The CPU backend: prints a plan as LLVM IR, compiles it for the host and runs it on a thread pool."""
