"""The loop IR: loop nests, the schedule primitives that transform them, and the passes that prepare them for emission.

A `LoopNest` is a computation and its scheduling decisions. `builder` turns it into a tree of `nodes`, which
`printer` shows and `verifier` checks. `passes` expand that tree until a code generator only has to print it."""
