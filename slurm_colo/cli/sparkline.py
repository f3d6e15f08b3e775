"""A series as a row of bars. colo-status loads this, so it imports nothing heavy."""

from collections.abc import Sequence

from slurm_colo.history.series import shorten

_BARS = "▁▂▃▄▅▆▇█"
_ASCII_BARS = "_.-:=+*#"
_SPARK_WIDTH = 32


def sparkline(series: Sequence[float | None], ascii_only: bool = False) -> str:
    """Utilization from 0 to 100%, with ? where it is unknown."""
    bars = _ASCII_BARS if ascii_only else _BARS
    return "".join(
        "?" if value is None else bars[min(int(value / 100 * len(bars)), len(bars) - 1)]
        for value in shorten(series, _SPARK_WIDTH)
    )
