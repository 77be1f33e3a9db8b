"""A Griffe extension that shows the ``>>>`` examples of docstrings as code. Markdown would take them for quotations."""

import re
from typing import Any

import griffe


class FenceExamples(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            text = re.sub(r" *# doctest:.*", "", obj.docstring.value)
            obj.docstring.value = re.sub(r"^>>>.*(\n.+)*", r"```pycon\n\g<0>\n```", text, flags=re.MULTILINE)
