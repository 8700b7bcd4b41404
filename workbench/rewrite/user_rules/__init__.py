"""Rules that users write in a notebook: `definition` turns a function into a rule, `application` applies rules and
verifies each step, and `counterexample` minimizes a step that changes a value."""
