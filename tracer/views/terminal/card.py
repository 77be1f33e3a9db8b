"""Work out and print how much of a GPU's memory a step takes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from rich.text import Text

from shapetrace.analysis.allocator import Memory, memory_on
from shapetrace.analysis.cost import Cost
from shapetrace.meta.gpus import Gpu
from shapetrace.views.amounts import bytes_text, value_at


def memory_at(cost: Cost, gpu: Gpu, sizes: Mapping[str, int]) -> Memory | None:
    """None where a size is unknown."""
    values = {nbytes: value_at(nbytes, sizes) for nbytes in cost.byte_counts()}
    return None if None in values.values() else memory_on(cost, gpu, values)


def card_rows(memory: Memory, gpu: Gpu) -> Iterator[tuple[Text, Text, Text]]:
    """A name, an amount and a remark for each figure."""
    yield Text("Allocated"), Text(bytes_text(memory.allocated)), Text("tensors and kernels' scratch memory", "dim")
    yield Text("Reserved"), Text(bytes_text(memory.reserved)), Text("held by PyTorch's allocator", "dim")
    verdict = Text("fits", "bold green") if memory.fits else Text("does not fit", "bold red")
    context = Text(f"; CUDA itself takes about {bytes_text(gpu.context_bytes)}", "dim")
    yield Text("Capacity"), Text(bytes_text(gpu.memory)), Text.assemble(verdict, context)
