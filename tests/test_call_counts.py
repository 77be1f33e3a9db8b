"""The work that an answer takes, in Python calls, which no load on the machine changes.

Each limit is a tenth above the count when it was last set. A change that lowers a count should lower its limit. In the
whole suite a count is about 800 higher than alone, since a trace diverts the savers of every imported library.
"""

import cProfile
import pstats
from pathlib import Path

import pytest
import torch
from torch import nn

import shapetrace.patches
from shapetrace import spec, trace
from shapetrace.meta.registry import RULES
from support.ranks import Gpt, Layer

OURS = tuple(str(Path(path).parent) for path in (shapetrace.__file__, shapetrace.patches.__file__))
IDS = {"input_ids": spec("batch seq", torch.long), "labels": spec("batch seq", torch.long)}
STEP = {"backward": True, "optimizer": torch.optim.AdamW}
WORK = {
    "trace": (lambda model: trace(model, IDS), 11_800),
    "printed": (lambda model: str(trace(model, IDS)), 26_900),
    "step": (lambda model: trace(model, IDS, **STEP).cost.peak_bytes, 250_000),
    "mesh": (lambda model: trace(model, IDS, **STEP, mesh={"fsdp": 2, "tp": 2}).cost.peak_bytes, 1_080_000),
}


def calls(work, layers):
    with torch.device("meta"):
        model = Gpt()
        model.layers = nn.ModuleList(Layer() for _ in range(layers))
    profile = cProfile.Profile(builtins=False)
    profile.runcall(work, model)
    return sum(row[1] for (file, _, _), row in pstats.Stats(profile).stats.items() if file.startswith(OURS))


@pytest.mark.parametrize("name", WORK)
def test_the_work_is_small_and_grows_in_line_with_the_graph(name, monkeypatch):
    for key in [key for key, rule in RULES.items() if rule.by_user]:
        monkeypatch.delitem(RULES, key)  # other tests' rules that state a cost make every call run down to ATen
    work, limit = WORK[name]
    calls(work, 2)  # fills the caches
    few, some, many = (calls(work, layers) for layers in (2, 5, 11))
    assert many <= limit
    assert many - some <= 2.1 * (some - few)
