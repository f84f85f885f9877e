"""The `%%gpuwhy` magic.

A cell magic that runs its body itself changes how the cell behaves: `await` at the top level fails,
and tracebacks and line numbers differ. So the magic's line is rewritten to a call that only starts
gpuwhy, IPython runs the rest as any other cell, and the report follows when it has finished.
"""

from __future__ import annotations

import ast
import html
import itertools
import linecache
import re
import shlex
import sys
from typing import Any

from ._profiler import Failure, Profiler, Report

# How IPython writes a cell that starts with the magic. The flags and the body follow.
CALL = "get_ipython().run_cell_magic('gpuwhy', "
# The page keeps its styles to itself, and runs no script. The notebook fits the frame to it.
FRAME = (
    '<iframe title="gpuwhy report" style="width: 100%; height: 32rem; border: 0"'
    ' sandbox="allow-same-origin allow-popups allow-popups-to-escape-sandbox"'
    " onload=\"const height = this.contentDocument?.documentElement.offsetHeight;"
    " if (height) this.style.height = height + 1 + 'px'\""
    ' srcdoc="{}"></iframe>'
)


class Magic:
    """Adds the magic to a shell."""

    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.profiler: Profiler | None = None
        # How many cells run inside the profiled one, as under `%%capture` or `%run`.
        self.depth = 0
        shell.register_magic_function(self.gpuwhy, "cell")
        shell.input_transformers_post.insert(0, self.unwrap)
        shell.events.register("pre_execute", self.before_cell)
        shell.events.register("post_execute", self.after_cell)

    def remove(self) -> None:
        self.finish()
        del self.shell.magics_manager.magics["cell"]["gpuwhy"]
        self.shell.input_transformers_post.remove(self.unwrap)
        self.shell.events.unregister("pre_execute", self.before_cell)
        self.shell.events.unregister("post_execute", self.after_cell)

    def unwrap(self, lines: list[str]) -> list[str]:
        """Puts the body below the magic's call, each line with the number that it has in the cell."""
        if len(lines) != 1 or not lines[0].startswith(CALL):
            return lines
        try:
            flags, body = ast.literal_eval("(" + lines[0][len(CALL) :])
        except (SyntaxError, TypeError, ValueError):
            return lines
        if not body.strip():
            return lines
        # IPython drops these.
        blank = list(itertools.takewhile(str.isspace, body.splitlines(keepends=True)))
        code = self.shell.input_transformer_manager.transform_cell(body)
        return [f"{CALL}{flags!r}, ' ')\n", *blank, *code.splitlines(keepends=True)]

    def gpuwhy(self, flags: str, body: str) -> None:
        """Run the cell, and show below it why it is slow.

        Usage: %%gpuwhy [FLAGS]

        The flags are those of `gpuwhy run --pid`, such as `--report cell.json` or `--ignore ID`.
        """
        is_outermost = self.profiler is None
        if is_outermost:
            try:
                self.profiler, self.depth = Profiler(shlex.split(flags)), 0
            except (Failure, OSError, ValueError) as error:
                complain(f"this cell is not profiled: {error}")
        # There is a body only when code calls the magic, as an exported notebook does.
        if body.strip():
            try:
                self.shell.run_cell(body).raise_error()
            finally:
                if is_outermost:
                    self.finish()

    def before_cell(self) -> None:
        self.depth += 1

    def after_cell(self) -> None:
        self.depth -= 1
        if self.depth < 0:
            self.finish()

    def finish(self) -> None:
        profiler, self.profiler = self.profiler, None
        if profiler is None:
            return
        try:
            with profiler:
                report = profiler.stop(cells(self.shell))
        except (Failure, OSError) as error:
            complain(f"there is no report: {error}")
        except KeyboardInterrupt:
            complain("there is no report: interrupted")
        else:
            self.show(report)

    def show(self, report: Report) -> None:
        for message in report.messages:
            complain(message)
        # A cited site would refuse to open inside the frame.
        page = report.page.replace('<a href="http', '<a target="_blank" href="http')
        self.shell.display_pub.publish({"text/html": FRAME.format(html.escape(page)), "text/plain": report.text})


def cells(shell: Any) -> dict[str, dict[str, str]]:
    """The name and text of each cell so far, by the file name that its code has."""
    numbers = getattr(shell.compile, "_filename_map", {})
    found = {}
    for file in list(linecache.cache):
        # Older releases of IPython have the number only in the name.
        named = re.match(r"<ipython-input-(\d+)-", file)
        number = numbers.get(file, named and named[1])
        if number is not None:
            found[file] = {"name": f"In[{number}]", "text": "".join(linecache.getlines(file))}
    return found


def complain(message: str) -> None:
    print(f"gpuwhy: {message}", file=sys.stderr)
