"""What the command prints. Results go to stdout or a file; all else goes to stderr."""

import contextlib
import io
import logging
import os
import re
import shutil
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TextIO

from fxhlo_tools.errors import CommandError

BOLD, DIM, RED, GREEN, YELLOW, BLUE, MAGENTA, CYAN = "1", "2", "1;31", "32", "33", "34", "35", "36"

_SECONDS_BETWEEN_NOTES = 10

# Pattern to style. Where two match at one place the first wins. They run on megabytes, so each is linear.
Styles = Mapping[str, str]
MLIR: Styles = {
    r'(?<== )"[a-z_]+\.[\w.]+"': BLUE,
    r'"(?:[^"\\\n]|\\.)*"': GREEN,
    r"\bloc\(#loc\d*\)|^#loc.*": DIM,
    r"\b(?:tensor<|(?<=!)torch\.)(?:[^<>\s,():]|<[^<>]*>)*>?": CYAN,
    r"%[\w#]+": YELLOW,
    r"@[\w.]+": MAGENTA,
    r"\b(?:stablehlo|func|linalg|arith|math|tensor|scf|torch)\.[\w.]+|\b(?:module|return)\b": BLUE,
}


class Terminal:
    """The streams as they were when the command began, whatever is redirected later."""

    def __init__(self, debug: bool = False) -> None:
        self.out, self.err, self.debug = sys.stdout, sys.stderr, debug

    def print(self, text: str, styles: Styles | None = None) -> None:
        """Write a result to stdout."""
        self.write(_paint(self.out, _with_newline(text), styles))

    def write(self, text: str) -> None:
        """Part of a result, at once."""
        try:
            self.out.write(text)
            self.out.flush()
        except OSError as error:
            # Python flushes again at exit, and would report the same error there.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.out.fileno())
            if not isinstance(error, BrokenPipeError):  # `head` has simply seen enough
                raise CommandError(f"cannot write the output: {error.strerror}") from error

    def note(self, text: str) -> None:
        print(_paint(self.err, text, {r"(?s:.+)": DIM}), file=self.err)

    def error(self, text: str) -> None:
        print(_paint(self.err, "fxhlo: error:", {".+": RED}), text, file=self.err)

    @property
    def shows_progress(self) -> bool:
        return self.err.isatty() and not self.debug

    @contextlib.contextmanager
    def progress(self, description: str) -> Iterator[None]:
        """Show a spinner and a clock while the block runs, and leave no trace of them."""
        if not self.shows_progress:
            yield
            return
        from rich.console import Console
        from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
        with Progress(*columns, console=Console(file=self.err), transient=True) as progress:
            progress.add_task(description, total=None)
            yield

    @contextlib.contextmanager
    def counting(self, description: str, total: int) -> Iterator[Callable[[str], None]]:
        """Gives a function to call after each step, with a remark. A log gets a line now and then, and no bar."""
        if self.shows_progress:
            from rich.console import Console
            from rich.progress import MofNCompleteColumn, Progress

            columns = *Progress.get_default_columns(), MofNCompleteColumn()
            with Progress(*columns, console=Console(file=self.err), transient=True) as progress:
                task = progress.add_task(description, total=total)
                yield lambda remark: progress.update(task, advance=1, description=f"{description}: {remark}")
            return
        done, noted = 0, time.monotonic()

        def advance(remark: str) -> None:
            nonlocal done, noted
            done += 1
            if time.monotonic() - noted > _SECONDS_BETWEEN_NOTES:
                self.note(f"{description}: {done} of {total}, {remark}")
                noted = time.monotonic()

        yield advance

    @contextlib.contextmanager
    def tracing(self, description: str) -> Iterator[None]:
        """Like `progress`, for work that calls torch.export."""
        with self.progress(description), self.without_partial_graphs():
            yield

    def without_partial_graphs(self) -> contextlib.AbstractContextManager[object]:
        """torch.export prints the whole of one when it fails."""
        return contextlib.redirect_stderr(sys.stderr if self.debug else io.StringIO())

    @contextlib.contextmanager
    def quiet(self) -> Iterator[None]:
        """Keep a model's `print` out of the results, and libraries' logs and warnings off the screen."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(contextlib.redirect_stdout(self.err))
            if not self.debug:
                stack.enter_context(warnings.catch_warnings(action="ignore"))
                stack.callback(logging.disable, logging.root.manager.disable)
                logging.disable(logging.CRITICAL)
            yield


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def write_file(path: Path, content: str | bytes) -> None:
    """Replace the file in one step, so that a failure leaves the old one whole."""
    data = content if isinstance(content, bytes) else _with_newline(content).encode()
    try:
        if path.exists() and not path.is_file():  # a device or a named pipe cannot be replaced
            path.write_bytes(data)
            return
        target = path.resolve()
        draft = target.with_name(f".fxhlo-{os.getpid()}.tmp")
        try:
            draft.write_bytes(data)
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from error


def _with_newline(text: str) -> str:
    return text if text.endswith("\n") else text + "\n"


def _paint(stream: TextIO, text: str, styles: Styles | None) -> str:
    if not styles or not stream.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return text
    codes = {f"style{index}": code for index, code in enumerate(styles.values())}
    pattern = "|".join(f"(?P<{name}>{part})" for name, part in zip(codes, styles))
    return re.sub(pattern, lambda match: f"\x1b[{codes[str(match.lastgroup)]}m{match[0]}\x1b[0m", text, flags=re.M)
