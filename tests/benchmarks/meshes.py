"""Time a training step on a mesh, with its cost: Llama 3 8B beside torch's ``FSDPMemTracker``, and 70B beside 8B.

python tests/benchmarks/meshes.py
"""

import warnings
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from models import llama, on_meta, specs
from speed import in_a_fork
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from shapetrace import shard, trace

TOKENS = {"input_ids": "batch=2 seq=32", "labels": "batch=2 seq=32"}
COMMON = {"vocab_size": 128256, "num_key_value_heads": 8}
LLAMA_8B = partial(llama, intermediate_size=14336, **COMMON)
LLAMA_70B = partial(
    llama, hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64, **COMMON
)
MIXED = shard(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)


def ours(mesh: dict[str, int], **options: Any) -> Any:
    def prepare(model: Any, inputs: dict[str, str]) -> Any:
        spread = {"mesh": mesh if inputs is TOKENS else {"fsdp": 2}, "parallelize": MIXED, **options}
        return lambda: trace(model, specs(inputs), backward=True, optimizer=torch.optim.AdamW, **spread).cost.peak_bytes

    return prepare


def tracker(model: Any, inputs: dict[str, str]) -> Any:
    def step() -> Any:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
        mesh = init_device_mesh("cpu", (8,), mesh_dim_names=("fsdp",))
        with FakeTensorMode(allow_non_fake_inputs=True):
            sharded = MIXED(type(model)(model.config), mesh)
            optimizer, ids = torch.optim.AdamW(sharded.parameters()), torch.ones(2, 32, dtype=torch.long)
            memory = FSDPMemTracker(sharded, optimizer)
            memory.track_inputs((ids,))
            with memory:
                for _ in range(2):  # its manual's loop: the second step has the optimizer's state
                    memory.reset_mod_stats()
                    sharded(input_ids=ids, labels=ids).loss.backward()
                    optimizer.step()
                    optimizer.zero_grad()
        return memory.get_tracker_snapshot("peak")

    return step if inputs is TOKENS else lambda: None


def main() -> None:
    warnings.simplefilter("ignore")
    small, large = on_meta(LLAMA_8B), on_meta(LLAMA_70B)
    mine, theirs = (in_a_fork(prepare, small, TOKENS) for prepare in (ours({"fsdp": 8}), tracker))
    print(f"Llama 3 8B on 8 ranks: {mine:.1f} s, FSDPMemTracker {theirs:.1f} s, ratio {theirs / mine:.1f}")
    on_64 = ours({"fsdp": 8, "tp": 8}, gpu="H100")
    few, many = map(min, zip(*([in_a_fork(on_64, model, TOKENS) for model in (small, large)] for _ in range(3))))
    print(f"On 8 x 8 H100s: Llama 3 8B {few:.1f} s, 70B {many:.1f} s, ratio {many / few:.2f}")


if __name__ == "__main__":
    main()
