"""Pictures and tables of decision trees: the tree layout, the map of leaves over shapes, and status cards."""
