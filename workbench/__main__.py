"""`python -m workbench`, for where the `workbench` script is not on the path."""

from workbench.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
