"""The graph follows the data: past calls that return their input, and through writes in place."""

import copy
import json
import pickle

import networkx
import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn

from shapetrace import spec, trace
from shapetrace.capture.graph.aliases import Aliases
from support.wiring import Inside

both_engines = pytest.mark.parametrize("live", [False, True], ids=["fast", "live"])


def traced(model, live=False, axes="batch=3 8", **options):
    if live:
        options |= {"backward": True, "loss": lambda out: sum(each.sum() for each in as_list(out))}
    return trace(model, spec(axes, requires_grad=live), **options)


def as_list(value):
    return list(value) if isinstance(value, (tuple, list)) else [value]


def name(node):
    return str(getattr(node.target, "__name__", node.target)).rpartition(".")[2].strip("_")


def expression(value):
    """The calls behind a node, as text. Weights and other arguments are left out."""
    if isinstance(value, (tuple, list)):
        return ", ".join(filter(None, map(expression, value)))
    if not isinstance(value, fx.Node) or value.op == "get_attr":
        return ""
    operands = expression([*value.args, *value.kwargs.values()])
    return "x" if value.op == "placeholder" else operands if value.op == "output" else f"{name(value)}({operands})"


def result(graph):
    return expression(next(iter(reversed(graph.nodes))))


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.linear, self.drop, self.same = body, nn.Linear(8, 8), nn.Dropout(), nn.Identity()
        self.block = nn.Sequential(nn.Dropout(), nn.Identity(), nn.Dropout(), nn.Linear(8, 8))
        self.tail = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Identity())
        self.register_buffer("cache", torch.zeros(16, 8))
        self.eval()

    def forward(self, x):
        return self.body(self, x)


# ---- Calls that return their input


def cast(tensor):
    return tensor.float()


def both(first, second):
    return first.sin() - second.cos()


def pair(tensor):
    return tensor, tensor.contiguous()


def forwarded(function, *args, **kwargs):
    return function(*args, **kwargs)


def two_variables(m, x):
    y = x.float()
    return x.sin() + y.cos() + x * y, y - x


def rebound(m, x):
    residual = x
    x = m.drop(x)
    x = m.same(x)
    x = m.linear(x.contiguous())
    return residual + x


def swapped(m, x):
    a, b = x, x.float()
    a, b = b, a
    return torch.cat([a, b]), torch.add(b, other=a)


def through_helpers(m, x):
    old, new = pair(x)
    return both(cast(x), x), both(second=new, first=old), forwarded(both, x, new), pair(new)[0].exp()


def skips(m, x):
    kept = []
    for _ in range(2):
        x = m.linear(x)
        kept.append(x)
        x = m.block(x)
    return x + kept.pop() + kept.pop()


def kept_results(m, x):
    kept, table = (), {}
    for _ in range(2):
        x = m.tail(x)
        kept += (x,)
    table["last"] = kept[-1]
    return torch.stack(kept), table["last"].sin()


def in_a_loop(m, x):
    y = x
    for _ in range(3):
        y = cast(y)
    return x + y


def in_a_closure(m, x):
    y = x.float()
    return [y * k + x for k in (1, 2)]


def on_a_branch(m, x):
    h = m.drop(x)
    shortcut = m.linear(h) if m.training else x
    return shortcut + h.relu()


def in_blocks(m, x):
    with torch.enable_grad():
        try:
            y = x.float()
            raise KeyError
        except KeyError:
            y = x.contiguous()
    return y.sin() + x


def in_an_attribute(m, x):
    m.body.held = x.float()
    y = m.body.held.sin() + x
    del m.body.held
    return y


AS_IN_FX = [
    *(two_variables, rebound, swapped, through_helpers, skips, kept_results, in_a_loop, in_a_closure, on_a_branch),
    *(in_blocks, in_an_attribute),
    lambda m, x: x + m.block(x),
    lambda m, x: m.drop(x) + x,
    lambda m, x: (m.drop(x), x, m.tail(x)),
    lambda m, x: x.to(torch.float32).type_as(x).cpu().flatten(1).sin() + x,
    lambda m, x: F.relu(x.float()) + F.softmax(x, -1) + F.layer_norm(F.dropout(x, 0.0), (8,)),
    lambda m, x: 2 - x.float() + x.float().T.T + x.float()[:] + x,
]


@both_engines
@pytest.mark.parametrize("body", AS_IN_FX)
def test_edges_are_those_of_fx(body, live):
    model = Net(body)
    t = traced(model, live)
    assert result(t.graph).replace("rsub", "sub") == result(Inside().trace(model))
    x = torch.randn(5, 8)
    torch.testing.assert_close(t.module(x), model(x))


@both_engines
def test_a_leaf_or_a_patched_module_may_return_its_input(live):
    model = Net(lambda m, x: m.linear(m.same(m.drop(x))) + x)
    for options in (
        {"leaves": [nn.Dropout, nn.Identity]},
        {"patches": {nn.Dropout: lambda x: x, nn.Identity: lambda x: x}},
    ):
        assert result(traced(model, live, **options).graph) == "add(linear(same(drop(x))), x)"


@both_engines
def test_the_result_is_still_the_input(live):
    def body(m, x):
        y, weight = m.drop(x.float()), m.linear.weight
        assert y is x and {id(x): 1}[id(y)] and weight.float() is weight and weight.contiguous().is_leaf
        return F.linear(y, weight.float()) + F.linear(x, weight)

    t = traced(Net(body), live)
    assert result(t.graph) == "add(linear(dropout(float(x)), float()), linear(x))"
    assert not live or "linear.weight" in t.grads


@both_engines
def test_a_write_through_either_name_reaches_both(live):
    def body(m, x):
        x = x.clone()
        y = x.float()
        y.unsqueeze_(0)
        x.mul_(2)
        return x.sin(), y.cos()

    written = "mul(unsqueeze(float(clone(x))))"
    t = traced(Net(body), live)
    assert result(t.graph) == f"sin({written}), cos({written})"
    assert [each.shape for each in t.outputs] == [(1, "batch", 8)] * 2


def test_a_call_that_returns_its_input_keeps_nothing_alive():
    def peak(same):
        def layer(x):
            y = same(x.sin())
            return same(y).cos() + y

        return trace(lambda x: layer(layer(layer(x))), spec("n 8")).cost.peak_bytes

    assert peak(cast) == peak(lambda x: x)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out = torch.empty_like(x.contiguous())
        out[:] = x
        return out.contiguous()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@both_engines
def test_the_module_keeps_the_backward_of_a_function_that_writes(live):
    module = traced(Net(lambda m, x: Reversed.apply(m.linear(x).float()).sin()), live).module
    module.graph.eliminate_dead_code()
    module.recompile()
    x, linear = torch.randn(2, 8, requires_grad=True), module.linear
    (wanted,) = torch.autograd.grad(-F.linear(x, linear.weight, linear.bias).sin().sum(), x)
    torch.testing.assert_close(torch.autograd.grad(module(x).sum(), x)[0], wanted)


# ---- Writes in place. Each program writes ``tanh`` into what it returns.


def assigned(m, x):
    y = x.clone()
    y[:, :4] = x.tanh()[:, 4:]
    y[0] = 1
    return y.relu()


def copied_into_a_view(m, x):
    y = x.clone()
    y.view(-1)[:8].copy_(x.tanh()[0])
    return y


def through_the_base(m, x):
    y = x.clone()
    view = y[:, 2:]
    y += x.tanh()
    return view * 2


def through_out(m, x):
    y = torch.zeros(x.shape[0], 16)
    torch.add(x.detach().tanh(), 1, out=y[:, 8:])
    return y * x.sum()


def through_foreach(m, x):
    y, z = x.clone(), x.clone()
    torch._foreach_add_([y, z], [x, x.tanh()])
    return z * 2


def through_data(m, x):
    y = x.clone()
    y.data.mul_(x.tanh().detach())
    return y + 1


def into_a_buffer(m, x):
    m.cache[: x.shape[0]] = x.tanh().detach()
    return m.cache.sum(0) + x


def into_rows(m, x):
    y = torch.zeros(70, 8)
    for at, row in enumerate(y.unbind()):
        row.copy_((x.tanh() if at == 3 else x)[0].detach())
    return y * x.sum()


def read_as_a_number(m, x):
    y = torch.zeros(1)
    y[0] = x.tanh().sum().detach()
    return x * y.item()


WRITES = [
    *(assigned, copied_into_a_view, through_the_base, through_out, through_foreach, through_data, into_a_buffer),
    *(into_rows, read_as_a_number),
]


def leads_out(graph, start):
    edges = networkx.DiGraph((each, node) for node in graph.nodes for each in node.all_input_nodes)
    return any(
        node.op == "output" for each in edges if name(each) == start for node in networkx.descendants(edges, each)
    )


@both_engines
@pytest.mark.parametrize("body", WRITES)
def test_a_write_leads_to_the_output(body, live):
    model = Net(body)
    t = traced(model, live)
    loaded = pickle.loads(pickle.dumps(t))  # it travels as its dump
    for each in (t, t.at(batch=2), loaded):
        each.graph.lint()
        assert leads_out(each.graph, "tanh") and networkx.has_path(each.to_networkx(), "tanh", "output")
    assert "after_writes" not in str(t) + str(loaded)
    module, x = pickle.loads(pickle.dumps(t.module)), torch.randn(5, 8)
    module.graph.eliminate_dead_code()
    module.recompile()
    torch.testing.assert_close(module(x), model(x))


def test_a_module_with_writes_exports():
    model, x = Net(assigned), torch.randn(5, 8)
    t = traced(model)
    exported = torch.export.export(t.module, (torch.randn(3, 8),), dynamic_shapes=t.dynamic_shapes())
    torch.testing.assert_close(exported.module()(x), model(x))


def test_dead_code_elimination_keeps_a_write_that_only_the_next_call_reads():
    def body(m, x):
        m.cache[:3].add_(x)
        return x * 2

    model = Net(body)
    module = copy.deepcopy(traced(model, axes="3 8").module)
    module.graph.eliminate_dead_code()
    module.recompile()
    module(torch.ones(3, 8))
    assert module.cache.sum() == 24


@both_engines
@pytest.mark.parametrize("axis", [0, 1])
def test_a_write_does_not_lead_to_another_part_of_the_memory(axis, live):
    def body(m, x):
        y = torch.cat([x, x], axis)
        size = x.shape[axis]
        first, second = y.narrow(axis, 0, size), y.narrow(axis, size, size)
        first.add_(x.tanh())
        y.view(-1).unsqueeze_(0)
        return second * 2

    assert not leads_out(traced(Net(body), live).graph, "tanh")


class Fill(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(8))

    def forward(self, target, source):
        target[:, :2] = source[:, :2]
        self.total += source.detach().sum(0)
        return source + self.total


@both_engines
@pytest.mark.parametrize(
    "read", [lambda m, x, y: y * 2, lambda m, x, y: x * m.fill.total, lambda m, x, y: m.fill(x * 1, x)]
)
def test_a_write_inside_a_leaf_leads_on(read, live):
    def body(m, x):
        y = x.clone()
        m.fill(y, x.tanh())
        return read(m, x, y)

    model = Net(body)
    model.fill = Fill()
    assert leads_out(traced(model, live, leaves=[Fill]).graph, "tanh")


@both_engines
def test_batch_norm_writes_its_statistics(live):
    def body(m, x):
        m.norm(x.tanh())
        return x * m.norm.running_mean

    model = Net(body)
    model.norm = nn.BatchNorm1d(8)
    assert leads_out(traced(model, live).graph, "tanh")
    assert not leads_out(traced(model.eval(), live).graph, "tanh")


def test_a_value_is_computed_again_through_a_write():
    def body(x):
        marks = torch.zeros(x.shape[0], dtype=torch.long)
        marks[::2] = 1
        return x[marks.nonzero()]

    t = trace(body, spec("n=4 8"))
    assert [t.at(n=n).outputs[0].shape[0] for n in (4, 9)] == [2, 5]


def test_the_backward_graph_follows_its_writes():
    graph = traced(Net(assigned), live=True).backward_graph
    writes = [node for node in graph.nodes if str(node.target).startswith(("aten.copy_", "aten.zero_"))]
    assert writes and all(node.users for node in writes)


def test_a_long_run_of_writes_adds_few_edges():
    def body(x):
        y = torch.zeros(300, 8)
        for at in range(300):
            y[at] = x[0]
        return y

    edges = json.loads(trace(body, spec("n 8")).to_json())["edges"]
    assert len(edges) < 6 * 300


class Choosing(nn.Module):
    def __init__(self, converted):
        super().__init__()
        self.converted = converted

    def forward(self, x):
        y = x.float()
        return y.sin() if self.converted else x.cos()


def test_repeated_blocks_share_the_search_and_keep_their_own_edges(monkeypatch):
    searches, follow = [], Aliases._follow
    monkeypatch.setattr(Aliases, "_follow", lambda *args: searches.append(1) or follow(*args))
    counts = []
    for repeats in (3, 12):
        searches.clear()
        graph = traced(nn.Sequential(*(Choosing(at % 2) for at in range(2 * repeats)))).graph
        assert expression(graph.output_node()) == "sin(float(cos(" * repeats + "x" + ")))" * repeats
        counts.append(len(searches))
    assert counts[0] == counts[1]


class Wrapping(nn.Module):
    def forward(self, x, as_dict=True):
        y = nn.functional.dropout(x.relu(), training=False)
        if not as_dict:
            return tuple(each for each in [y, None] if each is not None)
        return dict(result=y)  # noqa: C408


class Unwrapping(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Wrapping()

    def forward(self, x):
        return self.inner(x)["result"].sin()


def test_a_result_is_followed_through_either_of_two_calls_that_wrap_it():
    (last,) = trace(Unwrapping(), spec("n")).graph.find_nodes(op="call_method", target="sin")
    assert last.args[0].name == "dropout"
