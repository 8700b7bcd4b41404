"""The `.mlgo` text format of Arm Compute Library: its lexer, parser and writer."""
