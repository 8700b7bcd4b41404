"""The heuristics view, with its controls, panels and edit history."""
