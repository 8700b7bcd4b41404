"""The CPU's automatic scheduler and its cost model."""
