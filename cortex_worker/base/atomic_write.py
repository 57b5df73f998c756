"""Atomic file replacement: a crash leaves the old or the new content, never a partial file."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_PRIVATE_MODE = 0o600


@contextmanager
def replace_atomically(path: Path, is_private: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` if the block succeeds.

    The new file has mode 0600 if `is_private`, and otherwise keeps the mode of the existing file.
    If `path` is a symbolic link, its target is replaced.
    """
    target = path.resolve()
    temporary_path = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
    should_copy_mode = target.exists() and not is_private
    temporary_path.touch(_PRIVATE_MODE if is_private or should_copy_mode else 0o666, exist_ok=False)
    try:
        yield temporary_path
        with temporary_path.open("rb") as temporary_file:
            os.fsync(temporary_file)
        if should_copy_mode:
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)
