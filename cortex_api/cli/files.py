"""File input and output for commands. An output path that ends in .gz is compressed."""

import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TextIO

from cortex_worker.base.atomic_write import replace_atomically
from cortex_worker.base.errors import InvalidRequest

MAX_LINE_CHARS = 2**30  # PostgreSQL's maximum row size.
_GZIP_MAGIC = b"\x1f\x8b"


@contextmanager
def translate_file_errors(name: object = None) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        file_name, cause = name or getattr(error, "filename", ""), getattr(error, "strerror", None)
        raise InvalidRequest(f"{file_name}: {cause or error}") from None


@contextmanager
def open_atomic_output(path: Path | None, private: bool = False) -> Iterator[TextIO]:
    """Yield a file that replaces `path` atomically, or standard output if `path` is None."""
    if path is None:
        sys.stdout.reconfigure(encoding="utf-8", newline="")  # type: ignore[union-attr]
        yield sys.stdout
        return
    # A special file, such as a pipe, must not be replaced by a regular file.
    is_special_file = path.exists() and not path.is_file()
    with (
        translate_file_errors(path),
        nullcontext(path) if is_special_file else replace_atomically(path, private) as target,
        gzip.open(target, "wt", 3, "utf-8", newline="")
        if path.suffix == ".gz"
        else target.open("w", encoding="utf-8", newline="") as file,
    ):
        yield file


@contextmanager
def open_input_lines(path: Path) -> Iterator[Iterator[str]]:
    """Yield an iterator over the lines of `path`.

    Compression is detected from the content, because a pipe has no file extension.
    """
    with translate_file_errors(path), path.open("rb") as file:
        content = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
        with io.TextIOWrapper(content, "utf-8-sig") as text_file:
            yield _read_lines(text_file, path)


def _read_lines(text_file: TextIO, path: Path) -> Iterator[str]:
    for line_number, line in enumerate(
        iter(partial(text_file.readline, MAX_LINE_CHARS + 1), ""), start=1
    ):
        if len(line) > MAX_LINE_CHARS:
            limit = f"the limit of {MAX_LINE_CHARS:,} characters"
            raise InvalidRequest(f"{path}:{line_number}: the line is over {limit}")
        yield line
