"""`python -m convolt`."""

from convolt.cli import main

if __name__ == "__main__":  # the processes that compile kernels import this module again
    main()
