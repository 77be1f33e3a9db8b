"""The build and its cache. A script stands in for the compiler: the other tests use the real one."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from shapetrace.kernels import BuildError, loader


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    def install(body):
        script = tmp_path / "compiler"
        script.write_text(f'#!/bin/sh\nfor out in "$@"; do :; done\n{body}\n')
        script.chmod(0o755)
        monkeypatch.setenv("CXX", str(script))

    return install


@pytest.fixture
def cache(tmp_path, monkeypatch):
    folder = tmp_path / "my cache"
    folder.mkdir()
    monkeypatch.setenv("SHAPETRACE_CACHE", str(folder))
    return folder


@pytest.fixture(scope="module")
def real_library():
    loader.load()
    return next(path for path in torch.ops.loaded_libraries if Path(path).name.startswith("kernels-"))


def test_a_build_shows_progress_and_is_kept(compiler, cache, capsys):
    compiler('echo library > "$out"')
    assert loader._cached(cache) is None
    library = loader.build(cache)
    assert list(cache.iterdir()) == [library] == [loader._cached(cache)]
    out, err = capsys.readouterr()
    assert not out and "compiling kernels for torch" in err and "done in" in err


def test_another_torch_or_source_needs_a_new_build(compiler, cache, monkeypatch, tmp_path):
    compiler('echo library > "$out"')
    library = loader.build(cache)
    with monkeypatch.context() as changed:
        changed.setattr(torch, "__version__", "9.0.0")
        assert loader._cached(cache) is None
    for name in ("kernels.cpp", "checks.h"):
        (tmp_path / name).write_bytes(loader._SOURCE.with_name(name).read_bytes())
    monkeypatch.setattr(loader, "_SOURCE", tmp_path / "kernels.cpp")
    assert loader._cached(cache) == library
    (tmp_path / "checks.h").write_text("// changed")
    assert loader._cached(cache) is None


def test_a_damaged_library_is_not_loaded(compiler, cache):
    compiler('echo library > "$out"')
    loader.build(cache).write_text("libr")
    assert loader._cached(cache) is None
    assert loader.build(cache).read_text() == "library\n"


def test_two_builds_run_at_once(compiler, cache, tmp_path):
    # Each compiler waits for the other, so builds that took turns would fail.
    started = f'"{tmp_path}"/started'
    wait = f'for i in $(seq 600); do [ "$(ls {started}* | wc -l)" -eq 2 ] && break; sleep 0.1; done; [ $i -lt 600 ]'
    compiler(f'touch {started}$$; {wait} && echo library > "$out"')
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(loader.build, [cache, cache])
    assert list(cache.iterdir()) == [first] == [second]


def test_a_killed_build_does_not_hold_up_the_next(real_library, compiler, cache):
    code = "from shapetrace import kernels; import torch; print(kernels.load().hardswish_backward(*torch.ones(2) * 4))"
    compiler('echo half > "$out"; sleep 60')
    build = subprocess.Popen([sys.executable, "-c", code], start_new_session=True, stderr=subprocess.DEVNULL)
    try:
        while build.poll() is None and not list(cache.glob("*/kernels.so")):
            time.sleep(0.05)
    finally:
        os.killpg(build.pid, signal.SIGKILL)
        build.wait()
    (abandoned,) = cache.iterdir()
    os.utime(abandoned, (0, 0))

    compiler(f'cp "{real_library}" "$out"')
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert done.stdout == "tensor(4.)\n", done.stderr
    assert [path.suffix for path in cache.iterdir()] == [".so"]


def test_a_cache_that_cannot_be_written_gives_way_to_a_temporary_folder(tmp_path, capsys):
    (tmp_path / "file").touch()
    with contextlib.ExitStack() as cleanup:
        folder = loader._writable(tmp_path / "file" / "cache", cleanup)
        assert folder.is_dir()
    assert not folder.exists() and "set SHAPETRACE_CACHE" in capsys.readouterr().err


def test_no_compiler_says_what_to_install(cache, monkeypatch):
    monkeypatch.setenv("PATH", str(cache))
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(BuildError, match=r"no C\+\+ compiler was found.*apt install g\+\+"):
        loader.build(cache)
    monkeypatch.setenv("CXX", "absent-compiler -v")
    with pytest.raises(BuildError, match="CXX names absent-compiler, which was not found"):
        loader.build(cache)


def test_a_failed_build_quotes_the_compiler_and_leaves_nothing(compiler, cache):
    compiler("echo note; echo 'error: unknown option -std=c++20'; exit 1")
    with pytest.raises(BuildError, match=r"error: unknown option -std=c\+\+20.*install a C\+\+20 compiler"):
        loader.build(cache)
    assert not list(cache.iterdir())


def test_the_folder_does_not_hide_another_package_of_its_name(tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels/__init__.py").write_text("from .inner import name")
    (tmp_path / "kernels/inner.py").write_text("name = 'the other one'")
    command = [sys.executable, "-c", "from kernels import name; print(name)"]
    options = {"cwd": Path(__file__).parents[2], "env": {**os.environ, "PYTHONPATH": str(tmp_path)}}
    assert subprocess.check_output(command, text=True, **options) == "the other one\n"
