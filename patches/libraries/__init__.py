"""What the tracer knows of other libraries. None of them is imported here: a model that uses one has done so."""

from shapetrace.patches.libraries import encoder, flash, flex, transformers, triton  # noqa: F401
from shapetrace.patches.libraries.bitsandbytes import as_placed, parameter_count, prepare_optimizer

__all__ = ["as_placed", "parameter_count", "prepare_optimizer"]
