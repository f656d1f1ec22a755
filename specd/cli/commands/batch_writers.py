"""The destinations of the rows of `specd batch`: a resumable file, or standard output."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from specd.batch.lines import InputLine
from specd.batch.output_file import OutputFile, open_output_file
from specd.batch.resume import PreviousOutput, read_previous_output
from specd.batch.rows import RowFormat
from specd.cli.inputs import STANDARD_STREAM
from specd.cli.output import write_stdout


class FileRowWriter:
    """Appends rows as they finish, so that a batch can resume from them, and sorts them at the end."""

    def __init__(self, file: OutputFile, lines: Sequence[InputLine], row_format: RowFormat) -> None:
        self.previous_output = read_previous_output(file.read_rows(), lines, row_format, str(file.path))
        self._file = file
        completed_rows = self.previous_output.completed_rows
        self._rows = {
            line.number: row_format.format_row(line, completed_rows[line.number].payload).encode()
            for line in lines
            if line.number in completed_rows
        }

    def add_row(self, line_number: int, row: str) -> None:
        self._rows[line_number] = row.encode()
        self._file.append(self._rows[line_number])

    def sort_rows(self) -> None:
        self._file.rewrite([self._rows[number] for number in sorted(self._rows)])


class StdoutRowWriter:
    """Writes each row as soon as the rows of all earlier lines are written."""

    def __init__(self, lines: Sequence[InputLine]) -> None:
        self.previous_output = PreviousOutput("standard output", completed_rows={}, outdated_count=0)
        self._unwritten_numbers = deque(line.number for line in lines)
        self._buffered_rows: dict[int, str] = {}

    def add_row(self, line_number: int, row: str) -> None:
        self._buffered_rows[line_number] = row
        while self._unwritten_numbers and self._unwritten_numbers[0] in self._buffered_rows:
            next_number = self._unwritten_numbers.popleft()
            write_stdout(self._buffered_rows.pop(next_number))

    def sort_rows(self) -> None:
        """Do nothing, since the rows are written in order."""


RowWriter = FileRowWriter | StdoutRowWriter


@contextmanager
def open_row_writer(
    output_path: str, input_stat: os.stat_result, lines: Sequence[InputLine], row_format: RowFormat
) -> Iterator[RowWriter]:
    """Yield the writer for `output_path`, which must not be the input file that `input_stat` identifies."""
    if output_path == STANDARD_STREAM:
        yield StdoutRowWriter(lines)
        return
    with open_output_file(Path(output_path), input_stat) as file:
        yield FileRowWriter(file, lines, row_format)
