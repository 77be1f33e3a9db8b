"""Lint agrees with jaxtyping itself on which annotations hold."""

# ruff: noqa: F722, F821

import pytest
import torch
from beartype import beartype
from jaxtyping import Float, Int, Shaped, jaxtyped
from torch import Tensor, nn

from shapetrace import spec, trace

X = spec("batch seq 8")


def pooling(argument="batch seq 8", inner="batch seq d", result="batch 4", kind=Float):
    def pool(h: Float[Tensor, inner]) -> Float[Tensor, "batch d"]:
        return h.mean(1)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.project, self.width = nn.Linear(8, 4), 4

        def forward(self, x: Float[Tensor, argument]) -> kind[Tensor, result]:
            return pool(self.project(x))

    return Net(), pool


def jaxtyping_accepts(model, pool):
    x = torch.randn(3, 5, 8)
    try:
        jaxtyped(type(model).forward, typechecker=beartype)(model, x)
        jaxtyped(pool, typechecker=beartype)(model.project(x))
    except TypeError:
        return False
    return True


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({}, None),
        ({"argument": "b n d", "result": "b d//2"}, None),
        ({"argument": "*lead 8", "inner": "batch ... d", "result": "_ classes"}, None),
        ({"argument": "#batch seq width=8", "kind": Shaped, "result": "batch {self.width}"}, None),
        ({"result": "batch 8"}, "axis 1 is 4, not 8"),
        ({"result": "batch {self.width}+1"}, "axis 1 is 4, not 4+1"),
        ({"result": "seq 4"}, "axis 0 is batch, not seq"),
        ({"result": "batch seq 4"}, "it has 2 axes, not 3"),
        ({"kind": Int}, "float32 is no Int"),
        ({"argument": "batch seq seq"}, "axis 2 is 8, not seq"),
        ({"argument": "*lead 8", "result": "*lead 4"}, "the axes from 0 on are [batch], not lead"),
        ({"inner": "batch d seq"}, "axis 1 is 4, not d, which is seq in this call"),
    ],
    ids=str,
)
def test_a_wrong_annotation_is_found(changes, fault):
    model, pool = pooling(**changes)
    found = trace(model, X).lint()
    assert jaxtyping_accepts(model, pool) == (fault is None)
    assert [(fault in each.message, each.source.text[:4]) for each in found] == [(True, "def ")] * bool(fault), found


def test_sizes_that_are_equal_by_chance_do_not_agree():
    def turned(x: Float[Tensor, "rows columns"]) -> Float[Tensor, "rows columns"]:
        return x.T

    t = trace(turned, spec("a=4 b=4"))
    assert "only by chance" in t.lint()[0].message and t.guards == []
    assert trace(turned, spec("a a")).lint() == []


def test_annotations_as_text_in_tuples_and_unions_are_checked_and_can_be_silenced():
    def both(x: "Float[Tensor, 'n 8'] | None") -> "tuple[Float[Tensor, 'n 8'], Float[Tensor, 'n']]":
        return x, x.sum(0)

    def quiet(x):
        return both(x)  # shapetrace: ignore[wrong-annotation]

    assert [each.code for each in trace(both, spec("batch 8")).lint()] == ["wrong-annotation"]
    assert trace(quiet, spec("batch 8")).lint() == []


def test_a_checked_function_keeps_its_sizes_and_shows_only_its_own_lines():
    @jaxtyped(typechecker=beartype)
    def flat(x: Float[Tensor, "b n d"]) -> Float[Tensor, "b n*d"]:
        return x.reshape(len(x), -1)

    t = trace(flat, X)
    assert t.lint() == [] and t.outputs[0].shape == ("batch", "8*seq")
    assert [each.function for each in t.graph.find_nodes(op="call_method", target="reshape")[0].meta["callers"]] == []


@pytest.mark.parametrize(("axes", "count"), [("b d", 0), ("b n", 1)])
def test_a_function_that_is_defined_during_the_call_is_checked(axes, count):
    class Net(nn.Module):
        def forward(self, x: Float[Tensor, "batch seq 8"]):
            def pool(h: Float[Tensor, "b n d"], axis=1) -> Float[Tensor, axes]:
                return h.mean(axis).reshape(len(h), -1)

            @jaxtyped(typechecker=beartype)
            def double(h: Float[Tensor, "b n d"]) -> Float[Tensor, "b n d"]:
                return 2 * h

            return pool(double(x))

    code = Net.forward.__code__
    for _ in range(2):  # the second trace finds the function lifted already
        t = trace(Net(), X)
        assert [each.source.text[:8] for each in t.lint()] == ["def pool"] * count
        assert t.outputs[0].shape == ("batch", 8) and Net.forward.__code__ is code
