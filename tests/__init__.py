"""The tests. Their directories mirror the package."""
