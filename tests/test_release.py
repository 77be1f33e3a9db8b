"""Installed outside the checkout from a built wheel, the package traces, validates and draws."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
PROGRAM = """
import sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
import torch, shapetrace
t = shapetrace.trace(torch.nn.LayerNorm(4), shapetrace.spec("n 4"), backward=True)
report = shapetrace.validate(t)
t.to_json("t.json")
print(report.ok, "extension" in {each.route for each in report.checked}, "dagre" in shapetrace.load("t.json").to_html())
print(all("installed" in module.__file__ for name, module in sys.modules.items() if name.startswith("shapetrace")))
"""


def test_the_wheel_works_alone(tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    for folder in ("tracer", "patches", "kernels"):
        shutil.copytree(ROOT / folder, source / folder)
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", installed, *tmp_path.glob("*.whl")], check=True)
    assert {each.name.partition("-")[0] for each in installed.iterdir()} == {"shapetrace", "bin"}
    environment = {**os.environ, "PYTHONPATH": str(installed)}
    run = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.stdout.split() == ["True"] * 4, run.stderr
