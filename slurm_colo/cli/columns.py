"""Draws a plain table.

rich's own tables cut cells to fit the terminal, and take half a second for each thousand rows.
"""

from collections.abc import Sequence

from rich.cells import cell_len

from slurm_colo.model import printable


def format_table(rows: Sequence[Sequence[str]], figures: bool = True) -> str:
    """With `figures`, every column but the first is aligned to the right."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def pad(at: int, cell: str) -> str:
        gap = " " * (widths[at] - cell_len(cell))
        return gap + cell if figures and at else cell + gap

    return "\n".join("  ".join(pad(*each) for each in enumerate(row)).rstrip() for row in rows)
