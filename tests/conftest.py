import sys
from pathlib import Path

import torch

# Run from the checkout, Python would take our folder ``kernels`` for the package of that name that transformers uses.
ROOT = Path(__file__).parent.parent
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != ROOT.resolve()]

torch.set_num_threads(1)
