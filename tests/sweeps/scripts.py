"""Compare ``trace_script`` with real CPU runs of training scripts: python tests/sweeps/scripts.py [PART_OF_A_NAME ...]

Each script is traced once, at its own sizes. Its peak must be within 1% of a real fourth step at each batch listed.
It is also traced on an H100, where there is nothing to compare with. It needs lightning, accelerate, TRL and PEFT.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from shapetrace import GuardError, TraceError, trace_script
from support.real_script import real_peak

SCRIPTS = Path(__file__).parent.parent / "support" / "scripts"
# For each: its ranks, whether it takes a checkpoint, and the batches to compare at.
CASES = {
    "plain_loop": (1, False, (16, 48)),
    "early_autocast": (1, False, (4,)),
    "two_players": (1, False, (6, 12)),
    "hf_trainer": (1, False, (4, 12)),
    "lightning_trainer": (1, False, (32, 96)),
    "accelerate_loop": (1, True, (4, 12)),
    "trl_sft": (1, True, (4, 12)),
    "torchrun_loop": (2, False, (8, 24)),
    "sharded_loop": (2, False, (8, 24)),
}


def save_checkpoint(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    words = ["<unk>", "<pad>", "</s>", *(f"w{number}" for number in range(1000))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"unk_token": "<unk>", "pad_token": "<pad>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    sizes = {"hidden_size": 256, "intermediate_size": 1200, "num_hidden_layers": 2, "num_attention_heads": 4}
    LlamaForCausalLM(LlamaConfig(vocab_size=1024, pad_token_id=1, **sizes)).save_pretrained(folder)
    texts = (" ".join(random.Random(seed).choices(words[3:], k=63)) for seed in range(400))
    Path(folder, "data.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def compare(name, checkpoint):
    ranks, takes_checkpoint, batches = CASES[name]
    path, args = SCRIPTS / f"{name}.py", ["--model", checkpoint] * takes_checkpoint
    if takes_checkpoint and not any(Path(checkpoint).iterdir()):
        save_checkpoint(checkpoint)
    t, ok = trace_script(path, args, ranks=ranks), True
    for batch in batches:
        sizes = {name: each.example for name, each in t.symbols.items() if each.origin == "input"}
        try:
            traced = t.at(sizes and sizes | {"batch": batch}).cost.peak_bytes
        except GuardError:
            print(f"{name} pins its batch, and is traced again", flush=True)
            traced = trace_script(path, [*args, "--batch-size", batch]).at(sizes | {"batch": batch}).cost.peak_bytes
        real = real_peak(path, *args, "--batch-size", batch, ranks=ranks if ranks > 1 else None)
        print(f"{name} at batch {batch}: {traced:,} bytes, really {real:,} ({traced / real - 1:+.2%})", flush=True)
        ok &= abs(traced / real - 1) < 0.01
    if name != "two_players":  # it stays on the CPU
        print(f"{name} on an H100: {trace_script(path, args, gpu='H100', ranks=ranks).cost.peak_bytes}", flush=True)
    return ok


def main(parts):
    failed = []
    with tempfile.TemporaryDirectory() as checkpoint:
        for name in (each for each in CASES if not parts or any(part in each for part in parts)):
            try:
                failed += [] if compare(name, checkpoint) else [name]
            except TraceError as error:
                print(f"{name}: {error}", flush=True)
                failed.append(name)
    print("Failed: " + ", ".join(failed) if failed else "All are within 1%.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
