"""A delimited text file as a grid of cells: its separator, its header, its first row, and the form of its numbers."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raymx.data.files import PathLike, read_text
from raymx.errors import InputError

_SEPARATORS = "\t;|,"  # On a tie the comma loses: beside any of the others it is a decimal comma.
_SNIFFED_ROWS = 200
_LEAST_TELLING_COLUMNS = 3  # A row of 0,1 is too common to be asked about.
_NUMBER = re.compile(r"[-+\u2212]?[\d.,' \u00a0\u202f]*\d[.,]?(e[-+]?\d+)?", re.IGNORECASE)
_GROUPS = {".": ",' \u00a0\u202f", ",": ".' \u00a0\u202f"}  # By decimal point, what may part the thousands.
_MINUS = "\u2212"


@dataclass(frozen=True)
class Grid:
    """A delimited file's column names, and its cells as text."""

    path: PathLike
    separator: str
    names: list[str] | None
    cells: Any  # A DataFrame of stripped text without the empty rows. Its index counts the file's records from 0.
    text: str

    def line_of(self, row: int) -> int:
        """The line on which a row starts. A quoted cell may span several."""
        return next(islice(_records(self.text, self.separator), int(self.cells.index[row]), None))[0]


def _records(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    line = 1
    for cells in reader:
        yield line, [cell.strip() for cell in cells]
        line = reader.line_num + 1


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _usual_width(records: list[list[str]]) -> tuple[int, float]:
    """The commonest number of cells, and the share of the records that have it."""
    widths = Counter(len(cells) for cells in records if any(cells))
    width = max(widths, key=lambda each: (widths[each], each), default=0)
    return width, widths[width] / max(1, widths.total())


def _find_separator(heads: dict[str, list[list[str]]]) -> str:
    widths = {separator: _usual_width(records) for separator, records in heads.items()}
    steady = [each for each in heads if widths[each][0] > 1 and widths[each][1] >= 0.5]
    return steady[0] if steady else ","


def _first_row(records: list[list[str]]) -> int:
    """Skips titles: records that are shorter than the table's, or text in far fewer cells than its rows fill."""
    width = _usual_width(records)[0]
    filled = Counter(_filled(cells) for cells in records if any(cells)).most_common(1)[0][0]
    for at, cells in enumerate(records):
        below = next((each for each in records[at + 1 :] if any(each)), [])
        short = len(cells) < width or _filled(cells) < min(2, filled) or _filled(cells) <= filled / 2
        is_title = (short and not all(_NUMBER.fullmatch(cell) for cell in cells if cell)) or (
            not _has_numbers(cells) and _is_header(below, records[at + 1 :]) and _filled(cells) < _filled(below)
        )
        if any(cells) and not (
            is_title
            and below
            and (_is_header(below, records[at + 1 :]) or _filled(cells) < 2 or not _has_numbers(below))
        ):
            return at
    return 0


def _has_numbers(cells: list[str]) -> bool:
    return any(_NUMBER.fullmatch(cell) for cell in cells)


def _is_header(cells: list[str], below: list[list[str]]) -> bool:
    """Whether this record has text where the rows below have numbers."""
    rows = [each for each in below if any(each) and each is not cells]
    numeric = [
        at
        for at in range(len(cells))
        if sum(at < len(row) and bool(_NUMBER.fullmatch(row[at])) for row in rows) > len(rows) / 2
    ]
    texts = [at for at in numeric if cells[at] and not _NUMBER.fullmatch(cells[at])]
    return len(texts) > len(numeric) / 2 if numeric else any(cells) and not _has_numbers(cells)


def _numbers_its_columns(path: PathLike, cells: list[str], rows: list[list[str]]) -> bool:
    """Whether this record is the 0,1,2,... that pandas writes for columns without names. It may add named ones."""
    places = [at for at, cell in enumerate(cells) if _NUMBER.fullmatch(cell)]
    has_index = cells[0] == "" and [row[0] for row in rows] != [""] * len(rows)
    if len(places) < 2 or [cells[at] for at in places] != list(map(str, range(len(places)))) or not rows:
        return False
    columns = [[row[at] for row in rows if at < len(row) and row[at]] for at in places]
    if has_index or any(column and not any(map(str.isdigit, column)) for column in columns):
        return True
    is_like_rows = all(str(number) in column for number, column in enumerate(columns))
    if is_like_rows and len(places) < _LEAST_TELLING_COLUMNS:
        return False
    raise InputError(
        f"{path} begins with {','.join(cells[:6])}, which may be a row, or the numbers of its columns. Pass "
        "header=True to skip it, or header=False to keep it."
    )


def read_grid(path: PathLike, header: bool | None) -> Grid:
    text = read_text(path)
    if not text.strip():
        raise InputError(f"{path} is empty")
    try:
        declared = re.match(r'"?sep=(.)"?\n', text)
        heads = {
            separator: [cells for _, cells in islice(_records(text[: 1 << 22], separator), _SNIFFED_ROWS)]
            for separator in (declared[1] if declared else _SEPARATORS)
        }
        separator = declared[1] if declared else _find_separator(heads)
        records = heads[separator]
        if declared:
            records[0] = []
        if not any(map(any, records)):
            raise InputError(f"{path} has no cells in its first {_SNIFFED_ROWS} lines")
        first = _first_row(records)
        if header is None:
            top = records[first]
            below = [each for each in records[first + 1 :] if any(each)]
            header = _is_header(top, below) or _numbers_its_columns(path, top, below)
        return _parse(path, text, separator, first, records[first], header)
    except csv.Error as error:
        raise InputError(f"{path} is not a table: {error}. Is a quote left open?") from error


def _parse(path: PathLike, text: str, separator: str, first: int, top: list[str], header: bool) -> Grid:
    pandas = import_module("pandas")
    start = next(islice(_records(text, separator), first, None))[0]
    try:
        cells = pandas.read_csv(
            io.StringIO(text.split("\n", start - 1)[-1]),
            sep=separator,
            names=range(len(top) + 1),  # One to spare, for a separator at the end of each row.
            index_col=False,
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pandas.errors.ParserError as error:
        raise _ragged(path, text, separator, first, len(top), str(error).strip()) from error
    cells = pandas.DataFrame({at: cells[at].str.strip().to_numpy() for at in cells}, cells.index + first, dtype=object)
    if (cells.pop(len(top)) != "").any():
        raise _ragged(path, text, separator, first, len(top), "a row is too long")
    cells = cells.iloc[int(header) :]
    cells = cells[(cells != "").any(axis=1)]
    if cells.empty:
        raise InputError(f"{path} has a header but no rows")
    kept = [at for at in cells if (header and top[at]) or (cells[at] != "").any()]
    return Grid(
        path,
        separator,
        [top[at] for at in kept] if header else None,
        cells[kept].set_axis(range(len(kept)), axis=1),
        text,
    )


def _ragged(path: PathLike, text: str, separator: str, first: int, width: int, otherwise: str) -> InputError:
    for line, cells in islice(_records(text, separator), first, None):
        if len(cells) > width + 1 or any(cells[width:]):
            return InputError(
                f"{path}, line {line}: it has {len(cells)} cells, but the table has {width} columns. "
                f"Put quotes round any cell that holds a {separator!r}."
            )
    return InputError(f"{path} is not a table: {otherwise}")


def _pattern(point: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{_GROUPS[point]}]\d{{3}})+)"
    return rf"^[-+{_MINUS}]?({whole}([{point}]\d*)?|[{point}]\d+)([eE][-+]?\d+)?$"


def are_numbers(cells: Any, point: str) -> np.ndarray:
    return pc.match_substring_regex(pa.array(cells, pa.string()), _pattern(point)).to_numpy(zero_copy_only=False)


def parse_numbers(cells: Any, point: str) -> np.ndarray:
    """All of the cells must be numbers."""
    text = pc.replace_substring_regex(pa.array(cells, pa.string()), f"^[+]|[{_GROUPS[point]}]", "")
    text = pc.replace_substring(pc.replace_substring(text, _MINUS, "-"), point, ".")
    return pc.cast(text, pa.float64()).to_numpy()
