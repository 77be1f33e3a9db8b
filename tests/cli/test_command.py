import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import shapetrace
from shapetrace import load
from shapetrace.cli.arguments import Input, parse, parse_input

NET = ("net.py:Net", "--input", "batch 4")


def dumped(result):
    assert result.status == 0, result.err
    return json.loads(result.out)


@pytest.mark.parametrize(
    ("argv", "shape"),
    [
        (NET, ["batch", 2]),
        (("net:Net", "-i", "batch 4"), ["batch", 2]),
        (("net.py:built", "-i", "x: batch 4"), ["batch", 2]),
        (("net.py:with_inputs",), ["rows", 2]),
        (("net.py:halves", "-i", "n=4"), [2, "n//2"]),
        (("torch.nn:Linear(4, 3, bias=False)", "-i", "batch 4", "--meta"), ["batch", 3]),
        ((*NET, "--arg", "flat=True"), ["2*batch"]),
        ((*NET, "-i", "scale: k 1 1"), ["k", "batch", 2]),
        ((*NET, "--at", "batch=8"), [8, 2]),
        (("net.py:branches", "-i", "n 4", "--assume", "net.py:branches=False"), ["n", 1]),
    ],
)
def test_models_and_inputs_in_every_form(run, argv, shape):
    assert dumped(run(*argv, "--json", "-"))["outputs"][0]["shape"] == shape


def test_a_file_in_a_package_may_import_its_neighbours(run):
    Path("zoo").mkdir()
    Path("zoo/__init__.py").touch()
    Path("zoo/parts.py").write_text("from torch.nn import ReLU")
    Path("zoo/random.py").write_text("from .parts import ReLU")
    assert dumped(run("zoo/random.py:ReLU", "-i", "n", "--json", "-"))["name"] == "ReLU"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("batch=2 3 h=224", Input(None, "batch=2 3 h=224")),
        ("x: batch, 3", Input("x", "batch, 3")),
        ("float16[batch 3]", Input(None, "batch 3", "float16")),
        ("ids=long[batch seq=8]", Input("ids", "batch seq=8", "long")),
        ("positions: torch.int64[1, seq] arange", Input("positions", "1, seq", "torch.int64", "arange")),
        ("t: float32[]", Input("t", "", "float32")),
    ],
)
def test_an_input_may_have_a_name_a_dtype_and_values(text, expected):
    assert parse_input(text) == expected


def test_the_table_is_plain_text_in_a_pipe_and_follows_depth_and_width(run, monkeypatch):
    result = run(*NET)
    assert result.status == 0 and "Dropout" in result.out and "\x1b" not in result.out
    assert "running" in result.err and "running" not in result.out
    assert "Dropout" not in run(*NET, "--depth", "1").out
    assert "linear net.py:" in run(*NET, "--depth", "all").out
    monkeypatch.setenv("COLUMNS", "40")
    assert max(map(len, run(*NET).out.splitlines())) <= 40


@pytest.mark.parametrize(
    ("flags", "training"),
    [((), False), (("--train",), True), (("--backward",), True), (("--backward", "--eval"), False)],
)
def test_the_mode_follows_backward_unless_chosen(run, flags, training):
    assert f"training is {training}" in run(*NET, *flags).err


def test_tracing_options_reach_the_trace(run):
    document = dumped(run(*NET, "--optimizer", "adamw", "--device", "cuda", "--autocast", "bf16", "--json", "-"))
    assert [document[key] for key in ("optimizer", "device", "autocast")] == ["AdamW", "cuda", "bfloat16"]
    assert len(document["backward"]["grads"]) == 4
    document = dumped(run(*NET, "--dtype", "float16", "--leaf", "body", "--json", "-"))
    assert document["outputs"][0]["dtype"] == "float16"
    assert [node["target"] for node in document["nodes"] if node["op"] == "call_module"] == ["body"]


def test_a_saved_trace_is_a_model_too(run):
    first = run(*NET, "--json", "t.json", "--html", "t.html")
    assert run("t.json").out == first.out
    assert run("t.json", "--html", "-").out == Path("t.html").read_text()
    assert "[5, 2]" in run("t.json", "--at", "batch=5").out
    for argv in (("--backward",), ("--validate",), ("--json", "./t.json")):
        assert run("t.json", *argv).status == 2


def test_fit_prints_the_largest_size(run):
    result = run("net.py:Net", "-i", "batch seq=7 4", "--backward", "--json", "t.json", "--fit", "1MiB")
    t = load("t.json")
    assert f"Largest batch that fits in 1MiB at seq=7: {t.largest('batch', memory=2**20, seq=7)}," in result.out
    assert "example for seq" in result.out
    result = run("t.json", "-q", "--at", "batch=3", "--fit", "1MiB")
    assert result.out.startswith(f"Largest seq that fits in 1MiB at batch=3: {t.largest('seq', memory=2**20, batch=3)}")
    assert "Largest seq" in run("t.json", "--fit", "seq=1MiB").out
    assert run("t.json", "--fit", "10B").status == 1
    assert run("t.json", "--fit", "plenty").status == 2


def test_fit_without_the_table_says_what_the_cost_leaves_out(run):
    document = dumped(run(*NET, "--json", "-"))
    document["cost"]["notes"] = ["Buckets are left out."]
    Path("t.json").write_text(json.dumps(document))
    for flags in ((), ("--quiet",)):
        assert run("t.json", "--fit", "1MiB", *flags).out.count("Buckets are left out.") == 1


def test_fit_says_when_a_guard_is_the_limit(run):
    result = run("torch.nn:Linear(4, 2)", "-i", "n=4", "--fit", "1MiB")
    assert "Largest n that fits in 1MiB: 4," in result.out
    assert "n=5 would fit, but breaks n == 4" in result.out


def test_validation_sets_the_exit_status(run):
    assert run(*NET, "--report", "report.json").status == 0
    assert json.loads(Path("report.json").read_text())["ok"] is True
    assert run(*NET, "--validate", "--device", "cuda").status == (0 if torch.cuda.is_available() else 1)


def test_a_failed_trace_shows_the_graph_so_far_and_replaces_no_file(run):
    Path("good.json").write_text("good")
    result = run("net.py:Net", "-i", "batch 5", "--json", "good.json", "--html", "partial.html")
    assert result.status == 1 and "failed here" in result.out
    assert "ShapeError" in result.err and "net.py:15" in result.err
    assert Path("good.json").read_text() == "good" and Path("partial.html").exists()


def test_a_pinned_size_is_reported_even_without_the_table(run):
    for flags in (("-q",), ("--json", "-")):
        assert "n is pinned" in run("net.py:counts", "-i", "n=3", *flags).err


@pytest.mark.parametrize(
    ("argv", "status", "message"),
    [
        (("resnet50",), 2, "MODEL is package.module:factory"),
        (("net.py",), 2, "as in net.py:Net"),
        (("absent.py:Net",), 2, "no file absent.py"),
        (("absent.module:Net",), 2, "no module 'absent.module'"),
        (("absent.json",), 2, "absent.json: No such file"),
        (("net.py:Nett",), 2, "did you mean Net"),
        (("net.py:number",), 2, "of type int"),
        (("torch.nn:ReLU",), 2, "needs inputs"),
        (("torch.nn:Linear", "-i", "n"), 2, "Linear needs arguments"),
        (("net.py:Net(exit())",), 2, "must be Python literals"),
        (("net.py:broken",), 2, r"KeyError: '[red]\x1b'" + "\n  at net.py:"),
        (("net.py:branches", "-i", "n 4"), 1, "--assume net.py:branches="),
        (("net.py:crashes", "-i", "n"), 1, "ZeroDivisionError"),
        (("net.py:Net", "-i", "batch 4:long"), 2, "ids: int64[batch seq]"),
        (("net.py:Net", "-i", "batch ?"), 2, "--input"),
        (("net.py:Net", "-i", "flaot32[n]"), 2, "did you mean float32"),
        (("net.py:Net", "-i", "x: n", "-i", "x: m"), 2, "gives x twice"),
        ((*NET, "--at", "batch=many"), 2, "whole numbers"),
        ((*NET, "--at", "batch=1,batch=2"), 2, "gives batch twice"),
        ((*NET, "--at", "bach=2"), 2, "no size 'bach'; it has batch"),
        (("net.py:halves", "-i", "n=4", "--at", "n=5"), 1, "n % 2 == 0"),
        ((*NET, "--depth", "-1"), 2, "whole number"),
        ((*NET, "--optimizer", "Adamm"), 2, "did you mean Adam"),
        ((*NET, "--train", "--eval"), 2, "exclude each other"),
        ((*NET, "--json", "absent/t.json"), 2, "no folder absent"),
        ((*NET, "--json", "net.py"), 2, "both name net.py"),
        ((*NET, "--json", "-", "--html", "-"), 2, "both name -"),
        ((*NET, "--fit", "1GiB", "--at", "batch=2"), 2, "a size to vary"),
        ((*NET, "--leaf", "tail"), 2, "'tail'"),
        ((*NET, "--max-nodes", "2"), 1, "net.py:"),
        ((*NET, "--colour"), 2, "unrecognized arguments"),
    ],
)
def test_a_mistake_gets_a_message_and_a_status(run, argv, status, message):
    result = run(*argv)
    assert message in result.err
    assert result.status == status


def test_a_traceback_can_be_asked_for(run):
    assert "in broken" in run("net.py:broken", "--traceback").err


def test_the_examples_in_the_help_and_the_manual_parse(run):
    manual = (Path(__file__).parents[2] / "docs" / "command.md").read_text()
    lines = re.findall(r"(?:^ *|\| `)shapetrace ([^`\n]*)", run("--help").out.partition("examples:")[2] + manual, re.M)
    assert len([parse(shlex.split(line, comments=True)) for line in lines]) > 6
    assert all(f"`{flag}" in manual for flag in re.findall(r"--[a-z]+", run("--help").out))


def test_version(run):
    assert run("--version").out == f"shapetrace {shapetrace.__version__}\n"


def test_help_does_not_import_torch():
    result = subprocess.run([sys.executable, "-X", "importtime", "-m", "shapetrace", "--help"], capture_output=True)
    assert result.returncode == 0 and b"examples:" in result.stdout
    assert b"torch" not in result.stderr


def test_a_plain_command_imports_nothing_for_dumps_pages_scripts_or_meshes(run):
    command = [sys.executable, "-X", "importtime", "-m", "shapetrace", "net.py:Net", "-i", "batch 4"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = set(re.findall(r"\| +(\S+)$", result.stderr, re.MULTILINE))
    ours = {f"shapetrace.{name}" for name in ("views.dump", "views.page", "validation", "script", "capture.mesh")}
    assert "shapetrace.views.terminal.table" in imported
    assert not imported & {*ours, "networkx", "sympy", "jsonschema_rs", "transformers", "torch._dynamo"}


def test_a_file_that_the_model_leaves_open_is_flushed_at_exit(run, tmp_path):
    source = "log = open('log.txt', 'w')\nlog.write('built')\ndef double(x):\n    return 2 * x\n"
    (tmp_path / "logs.py").write_text(source)
    subprocess.run([sys.executable, "-m", "shapetrace", "logs.py:double", "-i", "n", "--quiet"], check=True)
    assert (tmp_path / "log.txt").read_text() == "built"


def test_a_closed_pipe_ends_quietly_with_the_files_saved(run):
    command = [sys.executable, "-m", "shapetrace", "net.py:halves", "-i", "n=4", "--json", "t.json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
    assert load("t.json").guards == ["n % 2 == 0"]


def test_the_answer_comes_first_with_memory_by_kind_under_it(run):
    job = ("net.py:Net(4096)", "-i", "batch 4", "--optimizer", "AdamW(fused=True, lr=1e-4)", "--gpu", "rtx4090")
    out = run(*job, "--fit", "1GiB").out
    places = [out.index(words) for words in ("Largest batch", "optimizer state", "Reserved", "Capacity", "Module ")]
    assert places[0] == 0 and places == sorted(places) and out.count("Alive at the peak") == 1
    assert run(*job, "--at", "batch=8").out.startswith("Fits on NVIDIA GeForce RTX 4090 at batch=8: ")
    assert run(*job, "--at", "batch=800000").out.startswith("Does not fit on")
    result = run(*job, "--fit", "1KiB", "-q")
    assert result.status == 1 and "No batch fits" in result.out and "parameters" in result.out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--optimizer", "AdamW(fussed=True)"), "did you mean fused"),
        (("--optimizer", "AdamW(fused=yes)"), "literal keywords"),
        (("--optimizer", "AdamW(0.1)"), "literal keywords"),
        (("--gpu", "H9000"), "the known ones are"),
        (("--fit",), "needs an amount"),
    ],
)
def test_a_mistake_in_a_plan_is_named(run, flags, message):
    result = run(*NET, *flags)
    assert result.status == 2 and message in result.err


def test_the_command_explores_when_asked_about_other_sizes(run):
    model = ("net.py:windowed", "-i", "n=4 2")
    assert "Paths" not in run(*model).out
    assert "float32[8, 2]" in run(*model, "--at", "n=100").out
    assert "float32[50, 2]" in run("net.py:counts", "-i", "n=4 2", "--at", "n=50").out
    failed = run(*model, "--at", "n=1")
    assert failed.status == 1 and "needs two rows" in failed.err
    assert run(*model, "--fit", "8KiB").out.startswith("Largest n that fits in 8KiB: 1024,")
    out = run(*model, "--explore", "--json", "t.json").out
    assert re.search(r"n == 1 +fails: .*needs two rows", out) and re.search(r"n >= 9 +1 op, out float32\[8, 2\]", out)
    assert re.search(r"Sizes that work\n  n  2, 3, ", out)
    assert "float32[8, 2]" in run("t.json", "--at", "n=100").out


def test_diff_compares_every_path(run):
    run("net.py:windowed", "-i", "n=4 2", "--explore", "--json", "old.json")
    Path("new.py").write_text(Path("net.py").read_text().replace("x[-8:]", "x[-6:]"))
    run("new.py:windowed", "-i", "n=4 2", "--explore", "--json", "new.json")
    result = run("diff", "old.json", "new.json")
    assert result.status == 1 and "Outputs, where n >= 9" in result.out


def test_fit_with_no_amount_is_what_runs_on_the_card(run):
    out = run("net.py:Net(4096)", "-i", "batch 4", "--backward", "--gpu", "T4", "--fit", "--json", "t.json").out
    assert out.startswith(f"Largest batch that fits on Tesla T4: {load('t.json').largest('batch')},")
    assert run("t.json", "--fit", "batch").out == out


def test_lint_sets_the_exit_status(run):
    mistaken = ("torch.nn:Softmax(0)", "-i", "batch 4")
    assert run(*mistaken).status == 0
    for flags in ((), ("-q",), ("--listing",), ("--at", "batch=3")):
        result = run(*mistaken, "--lint", *flags)
        assert result.status == 1 and result.out.count("softmax runs along batch") == 1 and "1 finding." in result.out
    result = run(*NET, "--lint", "--backward", "-q")
    assert (result.status, result.out) == (0, "No findings.\n")


def test_listing_stands_in_place_of_the_table(run):
    result = run(*NET, "--listing")
    assert re.search(r"y = self.head\(self.body\(x\)\) +\[batch, 2\]", result.out) and "Params" not in result.out
    assert "did you mean head" in run(*NET, "--listing", "haed").err
    failed = run("net.py:halves", "-i", "n=3", "--listing")
    assert failed.status == 1 and re.search(r"return x.view\(2, -1\)\n +✗", failed.out)


def test_an_answer_at_one_point_traces_only_the_paths_that_it_needs(run):
    assert run("net.py:Net", "-i", "batch 4", "--fit", "1MiB", "-q").err.count("running") == 1
    for example in ("n=4 2", "n=99 2"):
        assert "fits in 1KiB: 128," in run("net.py:windowed", "-i", example, "--fit", "1KiB").out
        assert "fits in 100B: 12," in run("net.py:windowed", "-i", example, "--fit", "100B").out
        assert "fits in 80B: 10," in run("net.py:windowed", "-i", example, "--fit", "80B").out
