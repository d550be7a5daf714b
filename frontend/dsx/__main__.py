"""`python -m dsx`, which is how torchrun starts the `dsx` command."""

from dsx.cli import main

main()
