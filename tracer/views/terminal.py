"""Text that is safe to print. The command imports this before it needs torch."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.text import Text

TIMES = "\N{MULTIPLICATION SIGN}"
_ASCII = str.maketrans(f"{TIMES}≈├└│─…✗", "x~|`|-~X")


def escaped(text: str) -> str:
    """One line, with control characters written out: a name must not move the cursor or reorder the line."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or unicodedata.category(char) == "Zs" else ascii(char)[1:-1] for char in text
    )


def plain(text: str, style: str = "") -> Text:
    """Text that is never read as markup."""
    return Text(escaped(text), style)


def paragraph(text: str, style: str = "") -> Text:
    """The same for a message with several lines."""
    return Text("\n".join(map(escaped, text.split("\n"))), style)


@dataclass
class Tidy:
    """Prints without trailing spaces, and in ASCII where the terminal has nothing else."""

    content: RenderableType

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        for line in console.render_lines(self.content, options.update(height=None), pad=False):
            while line and not line[-1].text.strip():
                line.pop()
            if line:
                line[-1] = Segment(line[-1].text.rstrip(), line[-1].style)
            for segment in line:
                text = segment.text
                if options.ascii_only:
                    text = text.translate(_ASCII).encode("ascii", "replace").decode()
                yield Segment(text, segment.style)
            yield Segment.line()
