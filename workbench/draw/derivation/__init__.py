"""Pictures and tables of derivations: steps, formula diffs, iteration spaces and the trace of one element."""
