"""The front end of `b.formula`: the parser, extent inference and type promotion."""
