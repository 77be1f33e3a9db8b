"""Every hard case traces and computes what the model computes. At other sizes it is right, or refuses."""

import pytest
import torch

from shapetrace import GuardError, ShapeTracer, trace
from shapetrace.capture.settings import Depth
from shapetrace.meta import metas_in
from support.eager import DataSizes, assert_meta, assert_same_values, symbolic_inputs, tensors_in
from support.hard_cases import CASES

REFUSES_SECOND_SIZES = {
    "shape_branch",
    "range_over_size",
    "squeeze_changes_rank",
}
if torch.__version__ < "2.13":
    REFUSES_SECOND_SIZES.add("vmap_inside_forward")  # there matmul takes the value of each size
BREAKS_AN_ASSUMPTION = {"expert_routing"}  # an expert that had no token gets one


def build(name):
    torch.manual_seed(0)
    return CASES[name]()


def run(model, make, sizes):
    torch.manual_seed(1)
    args, kwargs = make(**sizes)
    return model(*args, **kwargs)


@pytest.mark.parametrize("name", CASES)
def test_an_explored_hard_case_answers_at_its_second_size_and_at_one(name):
    model, make, dims = build(name)
    example, second = ({symbol: values[which] for symbol, values in dims.items()} for which in (0, 1))
    torch.manual_seed(1)
    traced = trace(model, *symbolic_inputs(make, example), explore=True)
    for sizes in (second, *({**example, symbol: 1} for symbol in ("batch", "seq") if symbol in dims)):
        try:
            wanted = run(build(name)[0], make, sizes)
        except (RuntimeError, ValueError, IndexError, AssertionError):
            if not traced.assumptions:  # else it may be the data that fails
                with pytest.raises(GuardError):
                    traced.at(sizes)
            continue
        for meta, real in zip(traced.at(sizes).outputs, tensors_in(wanted), strict=True):
            assert (meta.ndim, meta.dtype) == (real.dim(), real.dtype)
            assert all(type(size) is not int or size == true for size, true in zip(meta.shape, real.shape))


@pytest.mark.parametrize("which", [0, 1], ids=["example", "second"])
@pytest.mark.parametrize("name", CASES)
def test_hard_case(name, which):
    model, make, dims = build(name)
    sizes = {symbol: values[which] for symbol, values in dims.items()}
    torch.manual_seed(1)
    example = {symbol: values[0] for symbol, values in dims.items()}
    traced = trace(model, *symbolic_inputs(make, example))
    if which and name in REFUSES_SECOND_SIZES:
        with pytest.raises(GuardError):
            traced.at(sizes)
    if which and name in REFUSES_SECOND_SIZES | BREAKS_AN_ASSUMPTION:
        with pytest.raises(GuardError):
            run(traced.module, make, sizes)
        return
    wanted = run(build(name)[0], make, sizes)
    data_sizes = DataSizes(there := traced.at(sizes))
    for meta, real in zip(there.outputs, tensors_in(wanted), strict=True):
        assert_meta(meta, real, data_sizes)
        assert meta.requires_grad == real.requires_grad
    assert_same_values(run(traced.module, make, sizes), wanted)
    assert "peak" in repr(traced).lower()


@pytest.mark.parametrize("name", CASES)
def test_the_two_engines_agree_node_by_node(name):
    def nodes(least):
        class Forced(ShapeTracer):
            def _run_once(self, given, options, depth):
                return super()._run_once(given, options, max(depth, least))

        model, make, dims = build(name)
        example = {symbol: values[0] for symbol, values in dims.items()}
        traced = trace(model, *symbolic_inputs(make, example), tracer=Forced).at(example)
        order = {node: index for index, node in enumerate(traced.graph.nodes)}
        return [
            (
                (node.op, str(node.target).partition(" at 0x")[0], [order[each] for each in node.all_input_nodes]),
                [(meta.shape, meta.dtype, meta.requires_grad) for meta in metas_in(node.meta.get("tensor_meta"))],
            )
            for node in order
        ]

    assert nodes(Depth.FORWARD) == nodes(Depth.AUTOGRAD)
