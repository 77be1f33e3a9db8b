"""A C++ extension that runs real kernels behind checked arguments. It is compiled on first use."""

if __name__ == "kernels":
    # Python was started in the checkout, where this folder hides the package of that name that transformers imports.
    import os
    import sys
    from importlib import machinery, util

    _root = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
    _hidden = machinery.PathFinder.find_spec(__name__, [path for path in sys.path if os.path.realpath(path) != _root])
    if _hidden is not None and _hidden.loader is not None:
        sys.modules[__name__] = util.module_from_spec(_hidden)
        _hidden.loader.exec_module(sys.modules[__name__])
else:
    from shapetrace.kernels.loader import BuildError, load, op_names

    __all__ = ["BuildError", "load", "op_names"]
