"""Drawing primitives that all views share: markup, the palette, pictures, diagrams, array grids and formulas."""
