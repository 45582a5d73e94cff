"""Tables in delimited text files, as spreadsheets and people save them."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from types import EllipsisType
from typing import Any

import numpy as np

from raymx.data.cells import Grid, are_numbers, parse_numbers, read_grid
from raymx.data.files import PathLike
from raymx.data.source import Loaded, Schema
from raymx.errors import InputError, suggest
from raymx.settings import check_choice

Column = str | int
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-"}


def read_csv(
    path: PathLike,
    label: Column | EllipsisType | None = ...,
    features: Sequence[Column] | None = None,
    *,
    fill: float | None = None,
    header: bool | None = None,
    decimal: str | None = None,
) -> Loaded:
    """A table of numeric features and a label, which may be text.

    Args:
        path: The file.
        label: Its column, by name or position. By default `label`, or else the last. None if there is none.
        features: Their columns. By default all the others.
        fill: The number that stands in for blank cells.
        header: Whether the first line names the columns, if the file leaves that open.
        decimal: `"."` or `","`, likewise.
    """
    return table_of(read_grid(path, header), label, features, fill, decimal)


def table_of(
    grid: Grid,
    label: Column | EllipsisType | None,
    features: Sequence[Column] | None,
    fill: float | None = None,
    decimal: str | None = None,
) -> Loaded:
    if decimal is not None:
        check_choice("decimal", decimal, [".", ","])
    if label is ...:
        label = "label" if "label" in map(plain_name, grid.names or ()) else -1
    target = None if label is None else _find(grid, label)
    if features is None:
        unnamed = [at for at, name in enumerate(grid.names or ()) if not name]  # The index that pandas and R write.
        places = [at for at in grid.cells if at != target and at not in unnamed[:1] * (unnamed[:1] == [0])]
    else:
        places = [_find(grid, column) for column in ([features] if isinstance(features, str) else features)]
    if not places or target in places:
        problem = "its label is among its features" if places else "it has no column besides the label"
        raise InputError(f"{grid.path}: {problem}. Columns are parted by commas, semicolons, tabs or bars.")
    point = decimal or _decimal_point(grid, places if target is None else [*places, target])
    X = np.stack([_numbers(grid, at, point, fill) for at in places], axis=1)
    names = tuple(grid.names[at] for at in places) if grid.names else None
    if target is None:
        return _Table(X, None, Schema(features=names, fill=fill))
    return _Table(
        X,
        _labels(grid, target, point),
        Schema(features=names, label=_name(grid, target), width=len(places), label_place=target, fill=fill),
    )


class _Table(Loaded):
    """The rows of a delimited file, as numbers."""

    def features_for(self, trained: Schema) -> Any:
        return self.X[:, order] if (order := column_order(self.schema.features, trained.features)) else self.X


def plain_name(name: object) -> str:
    return " ".join(unicodedata.normalize("NFC", str(name)).replace("_", " ").split()).casefold()


def column_order(have: Sequence[str] | None, want: Sequence[str] | None) -> list[int] | None:
    """Where the columns that a model was trained on are, if both sides have names and they differ."""
    if not have or not want or tuple(have) == tuple(want):
        return None
    places = {plain_name(name): at for at, name in enumerate(have)}
    for name in want:
        if plain_name(name) not in places:
            raise InputError(
                f"the model was trained on a column {name!r}, which these data lack. {suggest(name, have)}"
            )
    return [places[plain_name(name)] for name in want]


def _name(grid: Grid, at: int) -> str:
    return grid.names[at] if grid.names else str(at)


def _find(grid: Grid, column: Column) -> int:
    names = grid.names or []
    width = len(grid.cells.columns)
    if isinstance(column, str):
        matches = [at for at, name in enumerate(names) if name == column]
        matches = matches or [at for at, name in enumerate(names) if plain_name(name) == plain_name(column)]
        if len(matches) > 1:
            raise InputError(f"{grid.path} has {len(matches)} columns named {column!r}. Give the position of one.")
        if matches:
            return matches[0]
        if not re.fullmatch(r"-?\d+", column):
            hint = suggest(column, names) if names else "It has no header, so give a position, from 0."
            raise InputError(f"{grid.path} has no column {column!r}. {hint}")
    if not -width <= int(column) < width:
        raise InputError(f"{grid.path} has {width} columns, counted from 0, so none is number {column}")
    return int(column) % width


def _decimal_point(grid: Grid, places: Iterable[int]) -> str:
    """Most cells can be read one way only, and they decide. "1,234" alone does not."""
    doubtful = None
    for at in places:
        cells = grid.cells[at]
        with_point = are_numbers(cells, ".")
        with_comma = are_numbers(cells, ",")
        if (deciding := with_point != with_comma).any():
            return "." if with_point[deciding.argmax()] else ","
        is_doubtful = with_point & cells.str.contains("." if grid.separator == ";" else ",", regex=False).to_numpy()
        if is_doubtful.any() and not doubtful:
            row = int(is_doubtful.argmax())
            doubtful = (row, at, cells.iloc[row])
    if doubtful:
        raise InputError(
            f"{_where(grid, *doubtful[:2])}: {doubtful[2]!r} may hold a decimal point or a thousands separator. "
            'Pass decimal="." or decimal=",".'
        )
    return "," if grid.separator == ";" else "."


def _where(grid: Grid, row: int, at: int) -> str:
    return f"{grid.path}, line {grid.line_of(row)}, column {_name(grid, at)!r}"


def _numbers(grid: Grid, at: int, point: str, fill: float | None, what: str = "feature") -> np.ndarray:
    cells = grid.cells[at]
    is_number = are_numbers(cells, point)
    numbers = np.full(len(cells), fill, np.float64)
    numbers[is_number] = parse_numbers(cells[is_number], point)
    is_bad = ~is_number
    if fill is not None:
        is_bad[~is_number] = ~cells[~is_number].str.lower().isin(_MISSING)
    if not is_bad.any():
        return numbers
    row = int(is_bad.argmax())
    cell = cells.iloc[row]
    where = _where(grid, row, at)
    if what == "label":
        raise InputError(f"{where}: the label {cell[:40]!r} is no number, as most are. Mend or drop the row.")
    if cell.lower() in _MISSING:
        raise InputError(
            f"{where}: the cell is {repr(cell) if cell else 'blank'}. Pass fill= a number to stand in for such cells, "
            "or leave the column out of features=."
        )
    raise InputError(
        f"{where}: {cell[:40]!r} is not a number with the decimal point {point!r}. Encode the column as numbers, or "
        "leave it out of features=."
    )


def _labels(grid: Grid, at: int, point: str) -> np.ndarray:
    cells = grid.cells[at]
    if are_numbers(cells, point).mean() > 0.5:
        return _numbers(grid, at, point, None, "label")
    if (is_blank := (cells == "").to_numpy()).any():
        raise InputError(
            f"{_where(grid, int(is_blank.argmax()), at)}: the label is blank. Fill it in, or drop the row."
        )
    return cells.str.normalize("NFC").to_numpy(object)
