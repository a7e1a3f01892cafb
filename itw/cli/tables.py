"""Plain tables, which read the same in a terminal and in a batch job's log."""

from collections.abc import Sequence

from itw.units import size as size


def table(rows: Sequence[Sequence[object]]) -> str:
    """The rows as text, in left-aligned columns."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
