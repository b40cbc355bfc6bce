"""`python -m convolt`."""

from convolt.cli import main

if __name__ == "__main__":
    main()
