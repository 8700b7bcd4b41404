"""Fit decision trees to timings, through a smooth surrogate model, and score them by regret."""
