"""Index algebra, scalar expressions and stages: the language in which every operator is defined."""
