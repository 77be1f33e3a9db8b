"""Lint every model of the library sweep, and list each finding so that it can be judged.

python tests/sweeps/lint_noise.py                   # everything; a second run goes on where the first stopped
python tests/sweeps/lint_noise.py timm --only 'vit*' --fresh
python tests/sweeps/lint_noise.py --probe --every 4 --start 1 --results sweep-results/probe.jsonl

Each model is traced with backward where that works, so that every pass runs. With --probe it is traced forward only.
"""

import argparse
import json
import multiprocessing
import random
import resource
import statistics
import time
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path
from typing import Any

from catalog import LIBRARIES, specs

from shapetrace import TraceError, spec, trace

BUILDERS: dict[str, Any] = {}  # a forked worker finds its model here, as builders do not pickle


def examine(name: str, probe: bool) -> dict[str, Any] | None:
    """The findings and what the probe left out, or None for a model that does not build or trace."""
    warnings.simplefilter("ignore")
    try:
        case = BUILDERS[name]()
    except Exception:
        return None
    for backward in (False,) if case.real or probe else (True, False):
        try:
            t = trace(case.model, specs(case), backward=backward)
        except TraceError:
            continue
        start, held = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        with warnings.catch_warnings(record=True) as notes:
            warnings.simplefilter("always")
            found = t.lint(probe=probe)
        return {
            "findings": [{"code": x.code, "text": str(x), "line": x.source.text if x.source else ""} for x in found],
            "notes": [str(each.message) for each in notes],
            "seconds": round(time.process_time() - start, 2),
            "GiB": round((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - held) / 2**20, 2),  # more at the peak
            "parameters": sum(each.numel() for each in case.model.parameters()),
        }
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("libraries", nargs="*", help=", ".join(LIBRARIES))
    parser.add_argument("--only", default="*", help="a glob over model names")
    parser.add_argument("--fresh", action="store_true", help="lint models again that have a result")
    parser.add_argument("--probe", action="store_true", help="run the probe too")
    parser.add_argument("--every", type=int, default=1, help="take a sample: every so many models of each library")
    parser.add_argument("--start", type=int, default=0, help="the first model of that sample")
    parser.add_argument("--results", type=Path, default=Path("sweep-results/lint.jsonl"))
    options = parser.parse_args()
    options.results.parent.mkdir(exist_ok=True)
    import torch._dynamo  # once here is quicker than once a model

    trace(torch.nn.Linear(2, 2), spec("n 2"), backward=True)
    results = dict(map(json.loads, options.results.read_text().splitlines())) if options.results.exists() else {}
    for library in options.libraries or LIBRARIES:
        entries = islice(LIBRARIES[library](), options.start, None, options.every)
        BUILDERS.update({f"{library}/{model}": build for model, build in entries if fnmatch(model, options.only)})
    for name in random.Random(0).sample(sorted(BUILDERS), len(BUILDERS)):  # a run that is cut short is a fair sample
        if options.fresh or name not in results:
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as worker:
                try:
                    results[name] = worker.submit(examine, name, options.probe).result()
                except Exception as error:  # a fault of ours, which must not end the sweep
                    results[name] = {"findings": [], "notes": [f"CRASHED: {error!r}"], "seconds": 0, "GiB": 0}
            with options.results.open("a") as file:
                print(json.dumps([name, results[name]]), file=file)

    traced = {name: result for name, result in results.items() if result is not None}
    for name, result in traced.items():
        for text in (*(f"{each['text']}\n    {each['line']}" for each in result["findings"]), *result["notes"]):
            print(f"{name}: {text}")
    found = [result["findings"] for result in traced.values()]
    codes = Counter(code for findings in found for code in {each["code"] for each in findings})
    print(f"{len(traced)} models, {sum(map(bool, found))} with a finding: {dict(codes)}")
    if options.probe and traced:
        print(Counter(note.partition(":")[0] for result in traced.values() for note in result["notes"]))
        for unit in ("seconds", "GiB"):
            values = [result[unit] for result in traced.values()]
            print(f"{unit}: median {statistics.median(values)}, most {max(values)}")


if __name__ == "__main__":
    main()
