"""Importing this registers the rules for neural-network layers."""

from shapetrace.patches import (  # noqa: F401
    attention,
    batch_norm,
    convolution,
    distances,
    dropout,
    einsum,
    embedding,
    folding,
    losses,
    normalization,
    overlaps,
    padding,
    pooling,
    products,
    recurrent,
    resampling,
    softmax,
    spectral,
    unrolling,
)
