"""`python -m convolt`."""

from convolt.tools.cli import main

if __name__ == "__main__":
    main()
