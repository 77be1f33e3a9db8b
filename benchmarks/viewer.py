"""Times the viewer in headless Chromium: opening a page, a fold, and one step of a slider.

    python benchmarks/viewer.py

Each time is the median of five fresh pages, and runs until the frame that shows the result has been drawn. The exit
status is 1 if any is over its limit.
"""

from __future__ import annotations

import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from playwright.sync_api import Browser, sync_playwright
from rich.console import Console
from rich.table import Table
from transformers import LlamaConfig, LlamaForCausalLM

from shapetrace import Trace, spec, trace

RUNS = 5
ANSWER_LIMIT = 200  # ms

# The second callback comes once the frame that the first belongs to has been drawn.
DRAWN = "await new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"
WATCH_OPENING = f"""window.opened = new Promise((resolve) => addEventListener("DOMContentLoaded", async () => {{
  {DRAWN};
  resolve(performance.now());
}}))"""
TIMED = f"""async (element, type) => {{
  if (type === "input") element.stepUp();
  const start = performance.now();
  element.dispatchEvent(new Event(type));
  {DRAWN};
  return performance.now() - start;
}}"""


def llama(layers: int, backward: bool) -> Trace:
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, use_cache=False))
    ids = spec("batch seq=512", torch.long)
    inputs = {"input_ids": ids, "labels" if backward else "attention_mask": ids}
    return trace(model, inputs, backward=backward, optimizer=torch.optim.AdamW if backward else None)


def flat(x: torch.Tensor) -> torch.Tensor:
    """10,000 ops, with no module to fold them by and no repeat to find."""
    for _ in range(2500):
        x = x + x.sin() * x.cos()
    return x


def measure(browser: Browser, path: Path) -> tuple[float, float, float]:
    """The time to open, the slowest of three folds that each open a closed box, and a slider's step."""
    page = browser.new_page(viewport={"width": 1280, "height": 860})
    page.add_init_script(WATCH_OPENING)
    page.goto(path.as_uri())
    opening = page.evaluate("window.opened")
    folds = []
    for _ in range(3):
        closed = page.locator(".closed .chevron")
        folds.append(closed.nth(closed.count() * 2 // 3).evaluate(TIMED, "click"))
    slider = page.get_by_role("slider").first.evaluate(TIMED, "input")
    page.close()
    return opening, max(folds), slider


def main() -> int:
    cases = [
        ("Llama-7B", lambda: llama(32, backward=False), 1000),
        ("Llama-7B, training", lambda: llama(32, backward=True), 1000),
        ("Llama, 140 layers", lambda: llama(140, backward=False), 2000),
        ("Flat function", lambda: trace(flat, spec("batch 8")), 2000),
    ]
    table = Table("Trace", "Nodes", "Page (MB)", "Open (ms)", "Fold (ms)", "Slider (ms)")
    within = True
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        for name, make, opening_limit in cases:
            t, path = make(), Path(folder, "trace.html")
            t.to_html(path)
            times = [statistics.median(runs) for runs in zip(*(measure(browser, path) for _ in range(RUNS)))]
            within &= times[0] < opening_limit and max(times[1:]) < ANSWER_LIMIT
            size = f"{path.stat().st_size / 1e6:.1f}"
            table.add_row(name, f"{len(t.graph.nodes):,}", size, *(f"{time:.0f}" for time in times))
        table.caption = f"Chromium {browser.version}"
        browser.close()
    Console().print(table)
    return 0 if within else 1


if __name__ == "__main__":
    sys.exit(main())
