"""Animations of strided copies and their fusion, with the address arithmetic that explains them."""
