"""Time a first trace beside its peers, in one run.

    python tests/benchmarks/speed.py            # against torch.export, MemTracker and make_fx
    python tests/benchmarks/speed.py --bound    # also with each model's repeated blocks taken out, for us alone
    python tests/benchmarks/speed.py --peers    # also against the tools that know one size only

Imports are warm and caches cold: every measurement is the first of its model, in a fork of a process that has only
run each tool on one small convolution. Each figure is the least of --repeats forks.
"""

import argparse
import contextlib
import gc
import io
import multiprocessing
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from models import IMAGE, MODELS, TOKENS, dynamic_dims, llama, on_meta, specs, tensors
from rich.console import Console
from rich.table import Table
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.shape_prop import ShapeProp

from shapetrace import trace


def ours(model: Any, inputs: dict[str, str], **options: Any) -> Callable[[], Any]:
    return lambda: trace(model, specs(inputs), **options)


def printed(model: Any, inputs: dict[str, str]) -> Callable[[], Any]:
    return lambda: str(trace(model, specs(inputs)))


def without_repeats(prepare: Any) -> Any:
    """Drop each block that is built like an earlier one of its list. No skipping of blocks could save more."""

    def on_fewer(model: Any, inputs: dict[str, str]) -> Callable[[], Any]:
        for blocks in [each for each in model.modules() if isinstance(each, (nn.Sequential, nn.ModuleList))]:
            built = {name: repr(each) for name, each in blocks.named_children() if list(each.children())}
            for at, (name, text) in enumerate(built.items()):
                if text in list(built.values())[:at]:
                    delattr(blocks, name)
        return prepare(model, inputs)

    return on_fewer


def step_peak(model: Any, inputs: dict[str, str]) -> Callable[[], Any]:
    return lambda: trace(model, specs(inputs), backward=True, optimizer=torch.optim.AdamW).cost.peak_bytes


def mem_tracker(model: Any, inputs: dict[str, str]) -> Callable[[], Any]:
    """One step on fake tensors. Making them is no part of the work."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    with mode:
        fake = type(model)(model.config) if hasattr(model, "config") else Small(3, 5, 1)
        given = {name: torch.ones(each.shape, dtype=each.dtype) for name, each in tensors(inputs).items()}

    def step() -> Any:
        optimizer, tracker = torch.optim.AdamW(fake.parameters()), MemTracker()
        tracker.track_external(fake, optimizer)
        with mode, tracker:
            output = fake(**given)
            getattr(output, "logits", output).sum().backward()
            optimizer.step()
        return tracker.get_tracker_snapshot("peak")

    return step


def export(model: Any, inputs: dict[str, str]) -> Callable[[], Any]:
    return partial(torch.export.export, model, (), tensors(inputs), dynamic_shapes=dynamic_dims(inputs), strict=False)


def symbolic_make_fx(model: Any, inputs: dict[str, str]) -> Callable[[], Any]:
    def step(parameters: Any, buffers: Any, given: Any) -> Any:
        output = torch.func.functional_call(model, (parameters, buffers), (), given)
        output = getattr(output, "logits", output)
        return torch.autograd.grad(output, list(parameters.values()), torch.ones_like(output))

    arguments = dict(model.named_parameters()), dict(model.named_buffers()), tensors(inputs)
    return partial(make_fx(step, tracing_mode="symbolic"), *arguments)


def one_size(tool: Callable[[Any, torch.Tensor], Any]) -> Any:
    def prepare(model: Any, inputs: dict[str, str]) -> Callable[[], Any]:
        # These tools cannot read a mask or positions on meta, so they get the call in which the model reads neither.
        if hasattr(model, "config"):
            model.config.use_cache = True
        return partial(tool, model, next(iter(tensors(inputs).values())))

    return prepare


def peers() -> dict[str, Any]:
    import torchinfo
    import torchlens
    import torchview

    def lens(model: Any, given: Any) -> Any:
        return torchlens.trace(model, given, capture=torchlens.options.CaptureOptions(structure_only=True))

    tools = {
        "meta forward": lambda model, given: model(given),
        "fx + ShapeProp": lambda model, given: ShapeProp(torch.fx.symbolic_trace(model)).propagate(given),
        "torchinfo": lambda model, given: torchinfo.summary(model, input_data=given, device="meta", verbose=0),
        "torchview": lambda model, given: torchview.draw_graph(model, input_data=given, device="meta"),
        "torchlens": lens,
    }
    return {name: one_size(tool) for name, tool in tools.items()}


def seconds(prepare: Any, model: Any, inputs: dict[str, str]) -> float:
    """The CPU time of one run."""
    with contextlib.redirect_stderr(io.StringIO()):
        warm_up(prepare)
        work = prepare(model, inputs)
        gc.collect()  # also copies the pages that a fork shares, which is no part of the work
        start = time.process_time()
        work()
        return time.process_time() - start


def in_a_fork(prepare: Any, model: Any, inputs: dict[str, str]) -> float | None:
    """None if the tool fails on this model."""

    def measure() -> None:
        torch.set_num_threads(1)  # a fork needs a new thread pool, and autograd's threads would race to make it
        with contextlib.suppress(Exception):
            sender.send(seconds(prepare, model, inputs))

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=measure)
    process.start()
    sender.close()
    process.join()
    try:
        return receiver.recv()
    except EOFError:
        return None


def torchlens_apart(name: str) -> float | None:
    """torchlens works only in a main process, so it gets an interpreter of its own."""
    done = subprocess.run([sys.executable, __file__, "--torchlens", name], capture_output=True, text=True)
    return None if done.returncode else float(done.stdout.split()[-1])


class Small(torch.nn.Conv2d):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x)


def warm_up(prepare: Any) -> None:
    prepare(on_meta(lambda: Small(3, 5, 1)), {"x": "n=3 3 a=9 b=11"})()


def compare(title: str, models: dict[str, Any], tools: dict[str, Any], repeats: int, own: int = 1) -> None:
    """The first ``own`` tools are ours, and the next is the one that the ratios are to."""
    table = Table("model", *tools, *["ratio"] * own, title=title)
    ratios = []
    for name, (build, inputs) in models.items():
        model = on_meta(build)
        runs = [partial(in_a_fork, prepare, model, inputs) for prepare in tools.values()]
        if "torchlens" in tools:
            runs[list(tools).index("torchlens")] = partial(torchlens_apart, name)
        # The tools take turns, so that a slow spell of the machine falls on all of them.
        rounds = [[run() for run in runs] for _ in range(repeats)]
        times = [None if None in each else min(each) for each in zip(*rounds)]
        row = [times[own] / each for each in times[:own]] if all(times[: own + 1]) else []
        ratios += [row] if row else []
        cells = ["fails" if each is None else f"{each * 1000:,.1f} ms" for each in times]
        table.add_row(name, *cells, *(f"{each:.0f}x" for each in row))
    table.caption = "geometric mean " + ", ".join(f"{statistics.geometric_mean(each):.0f}x" for each in zip(*ratios))
    Console(width=170).print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peers", action="store_true", help="needs the bench extra")
    parser.add_argument("--bound", action="store_true")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", choices=["forward", "backward", "step"])
    parser.add_argument("--torchlens", help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if options.torchlens:
        build, inputs = MODELS[options.torchlens]
        return print(seconds(peers()["torchlens"], on_meta(build), inputs))
    warm_up(printed)
    warm_up(export)  # the other tools warm up in their forks: autograd does not survive one
    own = {"trace": ours, "printed": printed}
    own |= {f"{name}, no repeats": without_repeats(each) for name, each in own.items() if options.bound}
    tools = {**own, "torch.export": export, **(peers() if options.peers else {})}
    if options.only in (None, "forward"):
        compare("First trace", MODELS, tools, options.repeats, own=len(own))
    if options.only in (None, "step"):
        tools = {"shapetrace": step_peak, "MemTracker": mem_tracker}
        compare("A step with AdamW, and its peak", {"Llama-7B": MODELS["Llama-7B"]}, tools, options.repeats)
    trained = {
        "ResNet-50": (MODELS["ResNet-50"][0], IMAGE),
        "Llama, 8 layers": (partial(llama, num_hidden_layers=8), TOKENS),
    }
    tools = {"shapetrace": partial(ours, backward=True), "make_fx": symbolic_make_fx}
    if options.only in (None, "backward"):
        compare("Forward and backward", trained, tools, options.repeats)


if __name__ == "__main__":
    main()
