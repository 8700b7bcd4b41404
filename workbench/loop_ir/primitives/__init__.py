"""The schedule primitives. Each takes a nest and returns a new one that computes the same values.

A stage has no loop-carried dependence except its reduction, so the legality rules are short."""
