"""Describing devices; compiling and launching kernels."""

import os

IMPORTING_PROCESS = os.getpid()  # here, since a module that loads late could miss a fork
