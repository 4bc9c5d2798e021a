"""Terminal output. Results go to stdout and progress to stderr; no text is read as markup."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from genai_ops.bench import figures
from genai_ops.runtime.backends import LIBRARIES


class _Stdout(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # Rich would exit with 1, which from `compare` means a regression.


def show(*renderables: object) -> None:
    width = None if sys.stdout.isatty() else 200
    _Stdout(markup=False, emoji=False, highlight=False, width=width).print(*renderables)


def complain(message: str) -> None:
    print(f"genai-ops: {message}", file=sys.stderr)


def cpu_is_usable() -> bool:
    """Says why, if it is not."""
    loaded = LIBRARIES["cpu"].loaded
    if isinstance(loaded, str):
        complain(f"the cpu back end is unavailable: {loaded}")
    return not isinstance(loaded, str)


def new_table(*headers: str, numeric: tuple[str, ...] = ()) -> Table:
    table = Table(box=box.MARKDOWN)
    for header in headers:
        table.add_column(header, justify="right" if header in numeric else "left", overflow="fold")
    return table


def show_table(rows: list[dict[str, str]]) -> None:
    headers, cells = figures.table_of(rows)
    table = new_table(*headers, numeric=tuple(set(headers) - set(figures.TEXT_COLUMNS)))
    for row in cells:
        table.add_row(*row)
    if rows:
        show(table)


class Steps:
    """A progress bar, or a line for each stage where stderr is not a terminal.

    It draws only when told to, so that no background thread disturbs a timing.
    """

    def __init__(self, stage: str, total: int) -> None:
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            disable=not sys.stderr.isatty(),
        )
        self._task = self._bar.add_task(stage, total=total)

    def __enter__(self) -> "Steps":
        if self._bar.disable:
            print(f"{self._bar.tasks[0].description} ", end="", file=sys.stderr, flush=True)
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar.disable:
            print(file=sys.stderr)
        else:
            self._bar.stop()

    def advance(self) -> None:
        self._bar.update(self._task, advance=1, refresh=True)
        task = self._bar.tasks[0]
        if self._bar.disable and task.completed % max((task.total or 0) // 20, 1) == 0:
            print(".", end="", file=sys.stderr, flush=True)


@contextmanager
def progress(stage: str) -> Iterator[Callable[[int, int], None]]:
    """As Steps, for work that says how much is done of how much."""
    with ExitStack() as stack:
        steps, shown = None, 0

        def update(done: int, total: int) -> None:
            nonlocal steps, shown
            steps = steps or stack.enter_context(Steps(stage, 100))  # Other stages may come first.
            while shown < 100 * done // total:
                shown += 1
                steps.advance()

        yield update
