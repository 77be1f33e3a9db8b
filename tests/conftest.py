import gc
import importlib
import os
import sys
from pathlib import Path

import pytest
import torch

# Run from the checkout, Python would take our folder ``kernels`` for the package of that name that transformers uses.
ROOT = Path(__file__).parent.parent
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != ROOT.resolve()]

torch.set_num_threads(1)
# With the model libraries imported, a full collection walks millions of objects. Young ones are collected as usual.
gc.set_threshold(*gc.get_threshold()[:2], 200)

IN_CI = os.environ.get("CI") == "true"
if IN_CI:
    # CI installs every package that a test needs, so one that does not import is a failure, and no reason to skip.
    pytest.importorskip = lambda name, **_: importlib.import_module(name)


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Keep what earlier files have left out of the collections that the measurements of memory make."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """PyPI has no torchvision for a CPU build of torch, and timm needs it."""
    try:
        return (yield)
    except ModuleNotFoundError as error:
        if error.name in ("torchvision", "timm"):
            pytest.importorskip(error.name)
        raise


@pytest.fixture
def monai():
    try:
        return pytest.importorskip("monai")
    except AttributeError as error:
        if IN_CI:
            raise
        pytest.skip(f"this release of MONAI does not import with this release of torch: {error}")
