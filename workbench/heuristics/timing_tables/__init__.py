"""`Timings`, a table of measured GEMM times, and its readers for CSV files and pandas DataFrames."""
