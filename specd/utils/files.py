"""Paths and text files that users provide."""

import io
import os
from pathlib import Path
from typing import BinaryIO

from specd.errors import Error


def expand_user(path: str | os.PathLike[str]) -> Path:
    """Return `path` with a leading ~ expanded. As in a shell, a ~ that names no home directory is left unchanged."""
    return Path(os.path.expanduser(path))  # noqa: PTH111  (Path.expanduser raises in that case)


def read_text_file(source: Path | BinaryIO, description: str, max_characters: int, error_class: type[Error]) -> str:
    """Return the UTF-8 text of `source`. Raise `error_class` if it is unreadable, binary or too long.

    `description` names the file in messages, and begins in lowercase, as in "the config file x".
    """
    subject = description[0].upper() + description[1:]
    try:
        binary_stream = source.open("rb") if isinstance(source, Path) else source
        with io.TextIOWrapper(binary_stream, "utf-8-sig") as stream:
            text = stream.read(max_characters + 1)
    except OSError as error:
        raise error_class(f"Cannot read {description}: {error.strerror}.") from error
    except UnicodeError as error:
        raise error_class(f"{subject} is not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise error_class(f"{subject} contains NUL bytes, so it is UTF-16 or not text. Save it as UTF-8.")
    if len(text) > max_characters:
        raise error_class(f"{subject} has more than {max_characters:,} characters, which is the limit.")
    return text
