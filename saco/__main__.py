"""The entry point of `python -m saco`."""

from saco.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
