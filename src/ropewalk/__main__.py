"""`python -m ropewalk`, which is how `torchrun` starts the command."""

from ropewalk.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
