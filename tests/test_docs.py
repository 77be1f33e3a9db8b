"""The manual's examples and commands print what it shows. ``make docs`` checks its links.

A ``text`` block straight after a ``python`` or ``sh`` block is that block's output, or a run of whole lines from it.
``...`` stands for the rest of a line.
"""

import re
import shlex
from pathlib import Path

import pytest

import shapetrace.patches  # noqa: F401  (the rules to put back must include ours)
from shapetrace.cli import main
from shapetrace.meta.registry import RULES

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    """Each block of code in this language, with the output that is shown for it or an empty string."""
    return re.findall(rf"```{language}\n(.*?)```\n(?:\n```text\n(.*?)```)?", page.read_text(), re.DOTALL)


# A command that stands on several pages runs once.
COMMANDS = {}
for page in PAGES:
    for script, shown in blocks(page, "sh"):
        if shown:
            COMMANDS.setdefault(script, {}).setdefault(page.name, []).append(shown)


def assert_printed(shown, printed):
    pattern = ".*".join(map(re.escape, shown.split("...")))
    assert re.search(f"^{pattern}", printed, re.MULTILINE), f"the page shows\n{shown}\nbut the output is\n{printed}"


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """A folder like a reader's clone, and a terminal as wide as the manual's blocks."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # puts back what the command adds
    monkeypatch.setenv("COLUMNS", "100")
    rules = dict(RULES)
    yield tmp_path
    RULES.clear()
    RULES.update(rules)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_examples_print_what_is_shown(page, reader, capsys):
    scope = {"__name__": "example"}
    for number, (source, shown) in enumerate(blocks(page, "python")):
        file = reader / str(number) / "example.py"  # listings and messages quote the file
        file.parent.mkdir()
        file.write_text(source)
        exec(compile(source, file, "exec"), scope)
        assert_printed(shown, capsys.readouterr().out)
    assert len(scope) > 2


@pytest.mark.parametrize("script", COMMANDS, ids=["+".join(pages) for pages in COMMANDS.values()])
def test_commands_print_what_is_shown(script, reader, capsys):
    for line in script.replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line, comments=True)
        assert program == "shapetrace"
        assert main(arguments) == (1 if arguments[0] == "diff" else 0)
    printed = capsys.readouterr().out
    for outputs in COMMANDS[script].values():
        for shown in outputs:
            assert_printed(shown, printed)


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []
