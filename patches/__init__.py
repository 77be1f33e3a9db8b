"""The built-in rules, a file for each family of ops. Importing this package registers them."""

from shapetrace.patches import (  # noqa: F401
    activations,
    blends,
    composites,
    copies,
    data_sized,
    draws,
    factories,
    gathers,
    indexing,
    joins,
    layers,
    matrices,
    pointwise,
    reductions,
    reshapes,
    sorting,
    splits,
    views,
)
