"""`python -m avu`."""

from avu.cli.main import main

main()
