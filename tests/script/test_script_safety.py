"""A script changes none of the user's files and reaches no server, and each way that it fails has a short message."""

import os
import signal
import socket
import subprocess
import sys
import time

import pytest

from shapetrace import TraceError, trace_script
from shapetrace.cli import main
from shapetrace.cli.arguments import parse
from shapetrace.record.specs import SpecError
from shapetrace.script import fence, launch

needs_fence = pytest.mark.skipif(not fence.is_available(), reason="the kernel has no Landlock")
LOOP = """
    import torch
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(2):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
"""


def contents(folder):
    return {
        path: (path.stat().st_mode, path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in folder.rglob("*")
    }


@needs_fence
def test_no_writer_changes_a_file_and_no_server_is_reached(script, folder):
    (folder / "helper.py").write_text("open('kept.txt', 'a').write('by an import')\n")
    (folder / "kept.txt").write_text("the user's")
    with socket.create_server(("127.0.0.1", 0)) as server:
        path = script(
            f"""
            import ctypes, os, shutil, socket, tempfile, torch, helper
            assert open("kept.txt").read() == "the user'sby an import"
            libc = ctypes.CDLL(None)
            libc.truncate(b"kept.txt", 0), libc.chmod(b"kept.txt", 0), libc.utime(b"kept.txt", None)
            libc.rename(b"kept.txt", b"moved.txt"), libc.mkdir(b"new", 0o777), libc.unlink(b"kept.txt")
            os.system("chmod 0 kept.txt; touch kept.txt; echo > kept.txt; rm kept.txt")
            shutil.rmtree(tempfile.mkdtemp())
            os.remove("helper.py")
            torch.save({{"step": torch.tensor(3)}}, "kept.txt")
            assert torch.load("kept.txt")["step"] == 3
            assert socket.socket().connect_ex({server.getsockname()})
            """,
            LOOP,
        )
        before = contents(folder)
        t = trace_script(path)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert contents(folder) == before and not any((folder.parent / "scratch").iterdir())
    assert "This is step 2" in " ".join(t.cost.notes) and "helper.py, kept.txt" in t.cost.notes[-1]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("raise KeyError('no such split')", r"script raised KeyError: 'no such split'\n  at train\.py:2: raise"),
        ("input('Sure? ')", r"waits for input.*\n  at train\.py:2: input"),
        ("argparse.ArgumentParser().parse_args()", r"(?s)status 2\n  at train\.py:2.*unrecognized arguments: --gpu 2"),
        ("pass", "ended without a step"),
    ],
    ids=["raises", "waits", "arguments", "no step"],
)
def test_a_script_that_gives_no_step(script, line, expected):
    with pytest.raises(TraceError, match=expected):
        trace_script(script("import argparse", line), ["--gpu", 2])


@pytest.mark.skipif(sys.platform == "win32", reason="it sends a signal")
def test_ctrl_c_ends_the_child_and_leaves_no_scratch_folder(script, folder):
    path = script("import os, time", "print('asleep', os.getpid(), flush=True)", "time.sleep(60)")
    scratch = folder.parent / "scratch"
    # A process that a shell has started in the background ignores Ctrl-C, and so would this one.
    code = "import runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    code += "runpy.run_module('shapetrace', {}, '__main__')"
    command = [sys.executable, "-c", code, "run", path]
    with subprocess.Popen(command, env={**os.environ, "TMPDIR": str(scratch)}) as process:
        while "asleep" not in (said := "".join(each.read_text() for each in scratch.glob("*/output.txt"))):
            assert process.poll() is None
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert not list(scratch.glob("shapetrace-*"))
    with pytest.raises(ProcessLookupError):
        os.kill(int(said.split()[-1]), 0)


def test_without_a_fence_the_user_is_asked_first(script, monkeypatch, capsys):
    monkeypatch.setattr(fence, "is_available", lambda: False)
    with socket.create_server(("127.0.0.1", 0)) as server:
        path = script(f"""
            import http.client, os
            open("new.txt", "w").close()
            try:
                http.client.HTTPConnection(*{server.getsockname()}).connect()
            except OSError:
                os.system("touch other.txt")
        """)
        with pytest.raises(TraceError, match=r"(?s)no other program is started.*asked for 127\.0\.0\.1"):
            trace_script(path)
    assert os.listdir() == ["train.py"]
    monkeypatch.delenv(launch.CONSENT)
    with pytest.raises(TraceError, match="cannot fence"):
        trace_script(path)
    assert main(["run", path]) == 2 and launch.CONSENT in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "fit", "its"),
    [
        ("--gpu H100 --fit train.py --gpu 2 -q", "", ["--gpu", "2", "-q"]),
        ("--fit 24GiB --gpu=H100 train.py", "24GiB", []),
        ("--gpu H100 --fit -m train.py -m x", "", ["-m", "x"]),
        ("--gpu H100 --listing -- train.py -- x", None, ["--", "x"]),
    ],
)
def test_what_follows_the_script_is_its_own(words, fit, its):
    options = parse(["run", *words.split()])
    assert (options.model, options.gpu, options.fit, options.script_args) == ("train.py", "H100", fit, its)


def test_bad_arguments_are_named():
    for arguments, message in ((("none.py",), "no script none.py"), ((".",), "is a folder"), (("a", "-x 1"), "a list")):
        with pytest.raises(SpecError, match=message):
            trace_script(*arguments)
    with pytest.raises(SpecError, match="ranks must be"):
        trace_script("a.py", ranks=0)


def test_a_script_may_import_the_libraries_whose_savers_are_diverted(script, folder):
    pytest.importorskip("datasets"), pytest.importorskip("cv2")
    path = script(
        """
        import cv2, datasets, pyarrow.parquet
        class Writer(cv2.VideoWriter):
            pass
        pyarrow.parquet.write_table(pyarrow.table({"loss": [1.0]}), "losses.parquet")
        """,
        LOOP,
    )
    before = contents(folder)
    assert any("losses.parquet" in note for note in trace_script(path).cost.notes)
    assert contents(folder) == before


def test_a_script_that_ignores_the_card_gets_no_answer_about_it(script):
    with pytest.raises(TraceError, match="computes nothing on the card"):
        trace_script(script(LOOP), gpu="T4")
