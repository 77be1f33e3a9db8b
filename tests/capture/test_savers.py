"""Libraries that write files from C leave the user's files as they were too. A case skips without its library."""

import queue
import sqlite3
from contextlib import closing
from pathlib import Path
from sqlite3 import connect
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from test_files import contents, folder, listed, step_that  # noqa: F401
from torch import nn

from shapetrace import TraceError, spec, trace

IMAGE = np.zeros((16, 16, 3), np.uint8)


def table():
    return pytest.importorskip("pyarrow").table({"loss": [1.0, 2.0]})


def frame(pandas):
    return pandas.DataFrame({"loss": [1.0, 2.0]})


def parquet_and_back(parquet):
    parquet.write_table(table(), "out")
    assert parquet.read_table("out").num_rows == 2


def to_arrow_file(pyarrow, sink):
    with pyarrow.ipc.new_file(sink, table().schema) as writer:
        writer.write(table())


def to_hdf5(h5py):
    with h5py.File("out.h5", "a") as file:
        file.attrs["step"] = 3
    with h5py.File("out.h5") as file:
        assert file.attrs["step"] == 3


def image_and_back(cv2):
    assert cv2.imwrite("out.png", IMAGE) and cv2.imread("out.png").shape == IMAGE.shape


def to_video(cv2):
    writer = cv2.VideoWriter("out.avi", cv2.VideoWriter.fourcc(*"MJPG"), 5, (16, 16))
    assert isinstance(writer, cv2.VideoWriter)
    writer.write(IMAGE)
    writer.release()


def to_board(board):
    with board.SummaryWriter("old") as writer:
        writer.add_scalar("loss", 1.0, 3)


def to_package(package):
    with package.PackageExporter("out") as exporter:
        exporter.save_text("notes", "step", "3")


def with_a_profile(profiler):
    with profiler.profile() as profile:
        pass
    profile.export_chrome_trace("out")


# Each with the module that it needs, and the path that it changes.
WRITERS = {
    "to_csv": ("pandas", lambda pandas: frame(pandas).to_csv("out"), "out"),
    "to_parquet": ("pandas", lambda pandas: frame(pandas).to_parquet("out"), "out"),
    "to_feather": ("pandas", lambda pandas: frame(pandas).to_feather("out"), "out"),
    "partitions": ("pandas", lambda pandas: frame(pandas).to_parquet("old", partition_cols=["loss"]), "old"),
    "write_table": ("pyarrow.parquet", parquet_and_back, "out"),
    "write_feather": ("pyarrow.feather", lambda feather: feather.write_feather(table(), "out"), "out"),
    "write_csv": ("pyarrow.csv", lambda csv: csv.write_csv(table(), output_file="out"), "out"),
    "new_file": ("pyarrow", lambda pyarrow: to_arrow_file(pyarrow, "out"), "out"),
    "OSFile": ("pyarrow", lambda pyarrow: to_arrow_file(pyarrow, pyarrow.OSFile("out", "wb")), "out"),
    "PIL": ("PIL.Image", lambda image: image.fromarray(IMAGE).save("out.png"), "out.png"),
    "savefig": ("matplotlib.figure", lambda figure: figure.Figure((1, 1)).savefig("out.png"), "out.png"),
    "imwrite": ("cv2", image_and_back, "out.png"),
    "VideoWriter": ("cv2", to_video, "out.avi"),
    "h5py": ("h5py", to_hdf5, "out.h5"),
    "tensorboard": ("torch.utils.tensorboard", to_board, "old"),
    "tensorboardX": ("tensorboardX", to_board, "old"),
    "tokenizer": ("tokenizers", lambda each: each.Tokenizer(each.models.BPE()).save("out"), "out"),
    "vocabulary": ("tokenizers", lambda each: each.models.BPE().save("old"), "old"),
    "package": ("torch.package", to_package, "out"),
    "profile": ("torch.profiler", with_a_profile, "out"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_library_changes_nothing(name, folder):  # noqa: F811
    module, write, path = WRITERS[name]
    library = pytest.importorskip(module, exc_type=ImportError)
    Path("out").write_text("the user's")
    before = contents(folder / "work")  # a library's thread may keep the scratch folder a little longer
    traced = trace(step_that(lambda *_: write(library)), spec("batch 4"))
    assert contents(folder / "work") == before
    assert any(each.startswith(path) for each in listed(traced))
    write(library)
    assert contents(folder / "work") != before, "a real step writes again"


def doubled(x):
    return x * 2


def scripted(thing):
    script = torch.jit.script(thing)
    return lambda _: torch.jit.save(script, "last.pt")


def exported():
    programs = queue.SimpleQueue()  # a trace cannot copy a program, and leaves a queue alone
    for program in [torch.export.export(nn.ReLU(), (torch.ones(2),))] * 9:
        programs.put(program)
    return lambda _: torch.export.save(programs.get(), "last.pt")


EXPORTS = {
    "a scripted module": lambda: scripted(nn.Linear(2, 2)),
    "a scripted function": lambda: scripted(doubled),
    "an exported program": exported,
    "write_png": lambda: (
        lambda _: pytest.importorskip("torchvision.io").write_png(torch.zeros(3, 4, 4).byte(), "last.pt")
    ),
    "write_file": lambda: lambda _: pytest.importorskip("torchvision.io").write_file("last.pt", torch.zeros(3).byte()),
    "save_image": lambda: lambda _: pytest.importorskip("torchvision.utils").save_image(torch.zeros(3, 4, 4), "a.png"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_changes_nothing(name, folder):  # noqa: F811
    export, before = EXPORTS[name](), contents(folder / "work")
    traced = trace(step_that(lambda model, *_: export(model)), spec("batch 4"))
    assert contents(folder / "work") == before and listed(traced)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export_is_refused_before_it_writes(dynamo, folder):  # noqa: F811
    before = contents(folder / "work")
    with pytest.raises(TraceError):
        trace(lambda x: torch.onnx.export(nn.Linear(4, 2), (x,), "last.pt", dynamo=dynamo), spec("2 4"))
    assert contents(folder / "work") == before


def test_a_builtin_saver_under_a_name_of_the_users(folder):  # noqa: F811
    traced = trace(lambda x: connect("runs.db").execute("create table losses (loss)").connection.close(), spec("n"))
    assert listed(traced) == ["runs.db"] and not Path("runs.db").exists()


def test_an_hdf5_file_that_is_open_already(folder):  # noqa: F811
    h5py = pytest.importorskip("h5py")
    with h5py.File("out.h5", "w") as file:
        losses = file.create_dataset("losses", data=[5.0], maxshape=(None,))

        def log(model, optimizer, loss):
            losses.resize((len(losses) + 1,))
            losses[-1] = loss.item()
            file.require_group("steps").create_dataset(str(len(losses)), data=[1])
            file.attrs["step"] = len(file["steps"])

        assert listed(trace(step_that(log), spec("batch 4"))) == ["out.h5"]
        assert (list(file), list(losses), dict(file.attrs)) == (["losses"], [5.0], {})


@pytest.mark.parametrize("module", ["torch.utils.tensorboard", "tensorboardX"])
def test_a_board_that_is_open_already(module, folder):  # noqa: F811
    with pytest.importorskip(module, exc_type=ImportError).SummaryWriter("runs") as writer:
        writer.flush()
        before = contents(folder)
        traced = trace(step_that(lambda *given: writer.add_scalar("loss", given[2], 3)), spec("batch 4"))
    assert contents(folder) == before and listed(traced) == ["runs"]


def test_a_parquet_writer_that_is_open_already(folder):  # noqa: F811
    parquet = pytest.importorskip("pyarrow.parquet")
    with parquet.ParquetWriter("out", table().schema) as writer:
        assert listed(trace(step_that(lambda *_: writer.write_table(table())), spec("batch 4"))) == ["out"]
        writer.write_table(table())
    assert parquet.read_table("out").num_rows == 2


@pytest.mark.parametrize("through", [lambda database: database, sqlite3.Connection.cursor])
def test_a_database_that_is_open_already_can_only_be_read(through, folder):  # noqa: F811
    with closing(sqlite3.connect("runs.db")) as database:
        database.execute("create table losses (loss)")
        run, before = SimpleNamespace(log=through(database)), contents(folder)
        trace(step_that(lambda *_: run.log.execute("select * from losses").fetchall()), spec("batch 4"))
        with pytest.raises(TraceError, match=r"(?s)database that was open before the trace.*test_savers\.py"):
            trace(step_that(lambda *_: run.log.execute("insert into losses values (1)")), spec("batch 4"))
        database.commit()
        assert contents(folder) == before
        assert run.log.execute("insert into losses values (1)").rowcount == 1
