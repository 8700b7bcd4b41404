"""The GPU's automatic scheduler, which emits traces of schedule primitives, and the plan of a schedule's launches."""
