"""Line charts as inline SVG, so that the report needs no plotting library and no script."""

import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

import numpy as np

from slurm_colo.placement.arrays import Floats

_WIDTH, _HEIGHT = 860, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 20, 12, 46


class Line(NamedTuple):
    name: str
    colour: str
    x: Floats
    y: Floats


def chart(
    lines: Sequence[Line], x_label: str, y_label: str, mark: tuple[float, str] | None = None
) -> str:
    """`mark` is a labelled upright line. The y axis starts at zero."""
    left = min(float(line.x.min()) for line in lines)
    right = max(float(line.x.max()) for line in lines)
    highest = max(float(line.y.max()) for line in lines)
    y_step = max(_round_step(highest), 1)
    top = max(math.ceil(highest / y_step), 1) * y_step

    def across(x: Floats | float) -> Floats:
        return np.asarray(np.interp(x, [left, right], [_LEFT, _WIDTH - _RIGHT]))

    def up(y: Floats | float) -> Floats:
        return np.asarray(np.interp(y, [0, top], [_HEIGHT - _BOTTOM, _TOP]))

    parts = []
    for y in _ticks(0, top, y_step):
        parts.append(f'<path class="grid" d="M{_LEFT} {up(y):.1f}H{_WIDTH - _RIGHT}"/>')
        parts.append(_text(_LEFT - 8, float(up(y)) + 4, f"{y:,g}", 'text-anchor="end"'))
    for x in _ticks(left, right, _round_step(right - left)):
        parts.append(_text(float(across(x)), _HEIGHT - _BOTTOM + 18, f"{x:,g}"))
    parts.append(_text((_LEFT + _WIDTH - _RIGHT) / 2, _HEIGHT - 6, x_label))
    parts.append(_text((_BOTTOM - _HEIGHT) / 2, 14, y_label, 'transform="rotate(-90)"'))
    if mark:
        at = float(across(mark[0]))
        parts.append(f'<path class="mark" d="M{at:.1f} {_TOP}V{_HEIGHT - _BOTTOM}"/>')
        parts.append(_text(at + 6, _TOP + 14, mark[1], 'text-anchor="start"'))
    for line in lines:
        points = " ".join(
            f"{x:.1f},{y:.1f}" for x, y in zip(across(line.x), up(line.y), strict=True)
        )
        parts.append(
            f'<polyline stroke="{line.colour}" points="{points}">'
            f"<title>{escape(line.name)}</title></polyline>"
        )
    legend = "".join(
        f'<li><i style="background:{line.colour}"></i>{escape(line.name)}</li>' for line in lines
    )
    return (
        f'<ul class="legend">{legend}</ul><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'text-anchor="middle" aria-label="{escape(y_label)} by {escape(x_label)}">'
        f"{''.join(parts)}</svg>"
    )


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(text)}</text>'


def _round_step(span: float) -> float:
    """1, 2 or 5 times a power of ten, giving at most seven steps."""
    rough = max(span, 1e-6) / 7
    power = 10.0 ** math.floor(math.log10(rough))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)


def _ticks(low: float, high: float, step: float) -> list[float]:
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]
