"""Time the README's planning commands from a cold start, beside a process that only imports the same libraries.

python tests/benchmarks/commands.py [--repeats 3]
"""

import argparse
import compileall
import resource
import shlex
import subprocess
import sys
from pathlib import Path

import shapetrace.patches

ROOT = Path(__file__).parents[2]
LLAMA = "import torch, rich.console, transformers.models.llama.modeling_llama"
COMMANDS = {
    "QLoRA": (
        "--gpu 'RTX 4090' --quantize nf4 --lora 16 --checkpoint --optimizer 'AdamW(fused=True)' --at seq=2048",
        f"{LLAMA}, peft, bitsandbytes",
    ),
    "FSDP": (
        "--gpu H100 --mesh fsdp=8 --checkpoint --optimizer AdamW --at seq=8192",
        f"{LLAMA}, torch.distributed.fsdp",
    ),
}


def seconds(*arguments: str) -> float:
    """The CPU time of a new Python process."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, check=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    for package in (shapetrace, shapetrace.patches):
        compileall.compile_dir(Path(package.__file__).parent, quiet=1)  # as pip does for a wheel
    for name, (options, imports) in COMMANDS.items():
        runs = [
            ("-m", "shapetrace", "hf:examples/llama-3-8b", *shlex.split(options), "--fit", "--quiet"),
            ("-c", imports),
            ("-c", f"import gc; gc.disable(); {imports}; gc.freeze()"),  # what the command itself does
        ]
        rounds = [[seconds(*run) for run in runs] for _ in range(repeats)]
        ours, plain, least = map(min, zip(*rounds))
        print(f"{name}: {ours:.1f} s; the imports {plain:.1f} s, ratio {ours / plain:.2f}", end="; ")
        print(f"without the cycle collector {least:.1f} s, ratio {ours / least:.2f}")


if __name__ == "__main__":
    main()
