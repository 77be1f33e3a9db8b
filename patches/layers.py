"""Importing this registers the rules for neural-network layers."""

from shapetrace.patches import (  # noqa: F401
    attention,
    convolution,
    dropout,
    embedding,
    losses,
    normalization,
    padding,
    pooling,
    products,
    softmax,
)
