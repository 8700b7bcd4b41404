"""Pictures and tables of graphs: diagrams, folding, node cards, costs, broadcasting and the changes of a rewrite."""
