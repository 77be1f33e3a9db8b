"""The user's objects are as they were after a trace, and the model cannot tell that it is being traced."""

import collections
import copy
import dataclasses
import importlib
import itertools
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shapetrace import TraceError, spec, trace


class Meter:
    made = 0

    def __init__(self):
        self.sum, self.window = 0.0, collections.deque(maxlen=5)

    def update(self, value):
        self.sum = self.sum + value
        self.window.append(value)
        Meter.made += 1


@dataclasses.dataclass(slots=True)
class State:
    step: int = 0
    smooth: object = 0.0


METER, STATE, SPACE = Meter(), State(), types.SimpleNamespace(seen=set(), meters={"loss": [Meter()]})
HISTORY, TOTAL = np.zeros(4), 0


def record(loss):
    global TOTAL, LAST
    METER.update(loss.item())
    STATE.step, STATE.smooth = STATE.step + 1, 0.9 * STATE.smooth + loss.detach()
    SPACE.seen.add(STATE.step)
    SPACE.meters["loss"][0].update(loss.detach())
    SPACE.newest = loss
    HISTORY[STATE.step % 4] += 1
    TOTAL, LAST = TOTAL + loss.detach(), loss
    record.calls = getattr(record, "calls", 0) + 1


def everything():
    meter = SPACE.meters["loss"][0]
    return repr(
        (vars(METER), Meter.made, STATE, SPACE.seen, vars(meter), list(vars(SPACE)), HISTORY, TOTAL, vars(record))
    ), "LAST" in globals()


@pytest.mark.parametrize("ending", [None, ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("kind", ["forward", "backward", "optimizer"])
def test_meters_counters_and_run_state_are_put_back(kind, ending):
    model, count = nn.Linear(4, 2), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1) if kind == "optimizer" else None

    def step(x):
        nonlocal count
        loss = model(x).square().mean()
        count += 1
        record(loss)
        if kind != "forward":
            loss.backward()
        if optimizer:
            optimizer.step()
        if ending:
            raise ending

    before = everything()
    if ending:
        with pytest.raises((TraceError, KeyboardInterrupt)):
            trace(step, spec("batch 4"))
    else:
        trace(step, spec("batch 4"))
    assert everything() == before and count == 0
    ending = None
    step(torch.ones(3, 4))
    assert type(STATE.smooth) is torch.Tensor and count == 1


def test_a_hook_collects_plain_values_and_no_stand_ins():
    model, shapes, outputs = nn.Linear(4, 2), [], {"old": 1}

    def hook(module, args, output):
        shapes.append(output.shape)
        outputs.update(old=output, new=[output], loss=output.sum().item(), name="linear")

    model.register_forward_hook(hook)
    trace(model, spec("batch=3 4"))
    assert shapes == [(3, 2)] and outputs == {"old": 1, "name": "linear"}


@pytest.fixture
def module_of(tmp_path, monkeypatch):
    def write(source, name="users_code", below="."):
        (tmp_path / below).mkdir(exist_ok=True)
        (tmp_path / below / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path / below)
        monkeypatch.setitem(sys.modules, name, None)
        del sys.modules[name]
        return name

    return write


def test_the_variables_of_another_module(module_of):
    utils = importlib.import_module(module_of("step, stats = 0, {'loss': []}"))

    def model(x):
        utils.step += 1
        utils.stats["loss"].append(x)

    trace(model, spec("n"))
    assert (utils.step, utils.stats) == (0, {"loss": []})


def test_what_an_import_registers_stays(module_of):
    registry = importlib.import_module(module_of("TABLE = {}", "registry"))
    name = module_of("import registry\nregistry.TABLE['wide'] = 3", "plugin")
    traced = trace(lambda x: importlib.import_module(name) and x.repeat(registry.TABLE["wide"]), spec("n"))
    assert traced.outputs[0].shape == ("3*n",) and registry.TABLE == {"wide": 3}


def test_what_another_thread_adds_stays():
    store, go, done = types.SimpleNamespace(items=[]), threading.Event(), threading.Event()

    def model(x):
        store.items.append(x)
        go.set()
        done.wait()

    threading.Thread(target=lambda: (go.wait(), store.items.append("theirs"), done.set())).start()
    trace(model, spec("n"))
    assert store.items == ["theirs"]


def test_a_mapped_file_is_not_written(tmp_path):
    features = np.memmap(tmp_path / "features", dtype="float32", mode="w+", shape=4)
    with pytest.raises(TraceError, match="read-only"):
        trace(lambda x: features.fill(1), spec("n"))
    assert not features.any() and features.flags.writeable


INSTALLED = """
import torch

class Meter:
    count = 0

model, meter = torch.nn.Linear(16, 16), Meter()
optimizer = torch.optim.AdamW(model.parameters())

def learn(x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()

def step(x):
    meter.count += 1
    learn(x)
"""


def test_a_step_of_an_installed_package(module_of):
    installed = importlib.import_module(module_of(INSTALLED, "installed", "site-packages"))
    own = importlib.import_module(module_of(INSTALLED, "own"))
    wanted, step = trace(own.step, spec("batch 16")).cost.peak_bytes, installed.step
    for function in (step, lambda x: step(x)):
        assert trace(function, spec("batch 16")).cost.peak_bytes == wanted
    assert installed.meter.count == 0 and not installed.optimizer.state


def build():
    return nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 4))


def step_on_a_new_model(x):
    build()(x).sum().backward()


@pytest.mark.parametrize(
    "options", [{}, {"backward": True, "optimizer": torch.optim.AdamW}], ids=["forward", "trained"]
)
def test_a_model_that_is_built_inside_the_call_has_parameters(options):
    inside, outside = (trace(each, spec("batch 8"), **options) for each in (lambda x: build()(x), build()))
    assert inside.cost.params == outside.cost.params == 836
    assert list(inside.grads.values()) == list(outside.grads.values())
    kinds = [each.at(batch=3).cost.peak_by_kind for each in (inside, outside)]
    assert kinds[0].get("optimizer") == kinds[1].get("optimizer") and kinds[0]["parameter"] == 4 * 836
    assert "836" in str(inside) and '"params": 836' in inside.to_json()
    assert trace(step_on_a_new_model, spec("batch 8")).cost.params == 836


# ---- Identity


class Config:
    def __init__(self):
        self.width = 3


DEFAULT, WIDTHS, BY_ID, WEAK, SLIM = Config(), {}, {}, weakref.WeakKeyDictionary(), []


class Asks(nn.Module):
    FALLBACK = Config()

    def __init__(self, question):
        super().__init__()
        self.question, self.config, self.fallback, self.linear = question, DEFAULT, Asks.FALLBACK, nn.Linear(8, 8)

    def forward(self, x):
        self.last = x
        return self.linear(x)[:, : 2 if self.question(self) else 5]


@pytest.mark.parametrize(
    "question",
    [
        lambda self: self.config is DEFAULT,
        lambda self, config=DEFAULT: self.config is config,
        lambda self: self.fallback is self.FALLBACK,
        lambda self: self in WIDTHS,
        lambda self: self in WEAK,
        lambda self: self.linear in SLIM,
        lambda self: BY_ID.get(id(self)),
    ],
)
@pytest.mark.parametrize("options", [{}, {"backward": True}], ids=str)
def test_an_object_is_itself(question, options):
    model = nn.Sequential(Asks(question))
    WIDTHS[model[0]] = WEAK[model[0]] = BY_ID[id(model[0])] = True
    SLIM.append(model[0].linear)
    before = dict(vars(model[0])), model[0].linear.weight
    traced = trace(model, spec("batch 8"), **options)
    assert vars(model[0]) == before[0] and model[0].linear.weight is before[1] and before[1].grad is None
    assert traced.outputs[0].shape == ("batch", 2) and traced.cost.params == 72
    torch.testing.assert_close(traced.module(torch.ones(3, 8)), model(torch.ones(3, 8)))
    assert trace(copy.deepcopy(model), spec("batch 8")).outputs[0].shape == ("batch", 5)


def test_an_object_is_itself_on_every_path():
    model = Asks(lambda self: self.config is DEFAULT and self in WIDTHS)
    WIDTHS[model] = True
    traced = trace(lambda x: model(x if len(x) < 5 else x[:1]), spec("batch=2 8"), explore=True)
    assert traced.at(batch=9).outputs[0].shape == (1, 2)


def test_an_argument_is_itself():
    assert trace(lambda x, config: x[: 2 if config is DEFAULT else 5], (spec("8"), DEFAULT)).outputs[0].shape == (2,)


def test_a_module_that_must_run_as_itself_is_not_taken_from_another_thread():
    model, done = Asks(lambda self: self in WIDTHS), threading.Event()
    WIDTHS[model] = True
    threading.Thread(target=lambda: (done.wait(), model)).start()
    try:
        with pytest.raises(TraceError, match="another thread is using it"):
            trace(model, spec("batch 8"))
    finally:
        done.set()


# ---- Types


def pair(size):
    return (size, size) if type(size) is int else size


class Marked(torch.Tensor):
    pass


WEIGHT = nn.Parameter(torch.ones(2))
TYPES = {
    "a size": lambda x: F.adaptive_avg_pool1d(x, pair(x.shape[-1] // 2)[0]),
    "a float": lambda x: x[: 1 + (type(x.shape[0] / 2) in (float, complex))],
    "a tensor": lambda x: x.relu() if type(x.relu()) == torch.Tensor else x[0],  # noqa: E721
    "a name": lambda x: x[: len(type(x).__name__) - 5],
    "a parameter": lambda x: x[: 1 + (type(nn.Linear(2, 2).weight) is nn.Parameter)],
    "a subclass": lambda x: x[: 1 + (type(x.as_subclass(Marked)) is Marked)],
    "a class": lambda x: x[
        : isinstance(int, type) + (type(int) is type) + (type("A", (), {}).__class__ is int.__class__)
    ],
    "no source": eval("lambda x: x[: 1 + (type(x.shape[0]) is int)]"),
}


@pytest.mark.parametrize("name", TYPES)
def test_type_says_what_it_says_outside_a_trace(name):
    traced = trace(TYPES[name], spec("rows=4 n=8"))
    for rows, n in ((4, 8), (7, 12)):
        assert traced.at(rows=rows, n=n).outputs[0].shape == TYPES[name](torch.ones(rows, n)).shape
    assert "type" not in globals()


def test_type_in_a_librarys_module(module_of):
    source = "from torch import nn\nclass Net(nn.Module):\n    forward = lambda _, x: x[: 1 + (type(len(x)) is int)]"
    library = importlib.import_module(module_of(source, "library", "site-packages"))
    assert trace(library.Net(), spec("n=5")).at(n=7).outputs[0].shape == (2,)


ITERATORS = {
    "count": lambda: itertools.count(3, 2),
    "list": lambda: iter([4]),
    "enumerate": lambda: enumerate(zip(range(9), reversed("abcdefghi")), 1),
    "cycle": lambda: itertools.cycle([1, 2, 3]),
}


@pytest.mark.parametrize("name", ITERATORS)
def test_an_iterator_keeps_its_place(name):
    if name == "cycle" and sys.version_info >= (3, 14):
        pytest.skip("Python no longer tells its state")
    make, seen = ITERATORS[name], []
    in_a_cell, in_a_dict, fresh = make(), {"batches": make()}, make()

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.own = make()

        def forward(self, x):
            seen.append([next(each) for each in (self.own, in_a_cell, in_a_dict["batches"])])
            return x

    trace(model := Model(), spec("n"))
    wanted = list(itertools.islice(fresh, 7))
    assert seen == [wanted[:1] * 3]
    for each in (model.own, in_a_cell, in_a_dict["batches"]):
        assert list(itertools.islice(each, 7)) == wanted
