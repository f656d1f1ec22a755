"""The output file of a batch. It is modified in place, so it keeps its owner, group, mode, ACL and links."""

import fcntl
import itertools
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from specd.errors import SettingError

BLOCK_BYTES = 1 << 20


class OutputFile:
    """An open, locked output file.

    A rewrite saves the new content in a journal, empties the file, and copies the journal into it.
    Whenever the process dies, the file has either its old content, or a prefix of a complete journal.
    """

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self._file = file
        self._journal_path = path.with_name(f".{path.name}.journal")

    def read_rows(self) -> Iterator[bytes]:
        self._file.seek(0)
        return iter(self._file)

    def append(self, row: bytes) -> None:
        self._validate_path()
        self._file.write(row)
        self._file.flush()

    def rewrite(self, rows: Collection[bytes]) -> None:
        self._validate_path()
        if all(old == new for old, new in itertools.zip_longest(self.read_rows(), rows)):
            os.fsync(self._file.fileno())
            return
        self._write_journal(rows)
        self._file.truncate(0)
        self.replay_journal()

    def replay_journal(self) -> None:
        """Complete the rewrite that is in progress, if there is one, and delete its journal."""
        try:
            journal = self._journal_path.open("rb")
        except FileNotFoundError:
            return
        with journal:
            if os.fstat(journal.fileno()).st_uid != os.geteuid():
                raise SettingError(f"{self._journal_path} is from another user's batch. Let that user resume it.")
            if self._is_prefix_of(journal):
                shutil.copyfileobj(journal, self._file)
                self._file.flush()
                os.fsync(self._file.fileno())
        self.delete_journal()

    def delete_journal(self) -> None:
        self._journal_path.unlink(missing_ok=True)

    def _write_journal(self, rows: Collection[bytes]) -> None:
        descriptor = os.open(self._journal_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            with os.fdopen(descriptor, "wb") as journal:
                journal.writelines(rows)
                journal.flush()
                os.fsync(descriptor)
        except BaseException:
            self.delete_journal()
            raise
        with suppress(OSError):  # some file systems cannot sync a directory
            directory_descriptor = os.open(self.path.parent, os.O_RDONLY)
            try:
                os.fsync(directory_descriptor)
            finally:
                os.close(directory_descriptor)

    def _is_prefix_of(self, journal: BinaryIO) -> bool:
        """Return whether the file is a prefix of `journal`. If it is, `journal` is positioned after that prefix."""
        self._file.seek(0)
        while block := self._file.read(BLOCK_BYTES):
            if journal.read(len(block)) != block:
                return False
        return True

    def _validate_path(self) -> None:
        if not (self.path.exists() and os.path.samestat(self.path.stat(), os.fstat(self._file.fileno()))):
            raise SettingError(f"{self.path} was deleted or replaced during the batch. Run the same command again.")


@contextmanager
def open_output_file(path: Path, input_stat: os.stat_result) -> Iterator[OutputFile]:
    """Create or open the output, and lock it against other batches."""
    is_new = not path.exists()
    if not is_new and not path.is_file():
        raise SettingError(f"--output is {path}, but must be a regular file, or - for standard output.")
    if not is_new and os.path.samestat(path.stat(), input_stat):
        raise SettingError(f"--output is {path}, which is the input. Choose another --output.")
    path = path.resolve()
    with ExitStack() as stack:
        try:
            file = stack.enter_context(path.open("a+b"))
        except OSError as error:
            raise SettingError(f"Cannot write {path}: {error.strerror}.") from error
        if not os.access(path.parent, os.W_OK):
            raise SettingError(f"Cannot sort {path}, which needs a temporary file: {path.parent} is not writable.")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SettingError(f"Another batch is writing {path}.") from None
        output_file = OutputFile(path, file)
        if is_new:
            output_file.delete_journal()
        output_file.replay_journal()
        stack.callback(output_file.replay_journal)  # a signal can interrupt a rewrite
        yield output_file
