"""A C++ extension that runs real kernels behind checked arguments. It is compiled on first use."""

from shapetrace.kernels.loader import BuildError, load, op_names

__all__ = ["BuildError", "load", "op_names"]
