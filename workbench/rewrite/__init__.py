"""The rule engine, which records every step, and the rules and passes that `optimize` runs on it.

`optimize` runs `cleanup`, `layout/`, `folding` and `raster`, and then `search/` evaluates candidates from
`derivation/` and `horizontal_fusion`. `user_rules/` defines, applies and checks rules written in a notebook."""
