"""Plots how the error grows by layer, as an SVG that loads nothing and runs nothing."""

import math
from collections.abc import Sequence

import jinja2

from ..logs import one_line
from .comparison import Comparison
from .report import steepest

LEFT = 64
RIGHT = 690
TOP = 84
BOTTOM = 330
MOST_LABELS = 9  # of stages

_PLOT = """<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 740 390" font-size="12"
 font-family="system-ui, sans-serif" role="img">
<title>Relative error by layer</title>
<rect width="740" height="390" fill="white"/>
<text x="{{ left }}" y="22" font-size="15" font-weight="600">Relative error by layer</text>
{% for side in sides %}
<text x="{{ left }}" y="{{ 24 + 16 * loop.index }}" fill="#555">{{ side }}</text>
{% endfor %}
{% for y, label in levels %}
<path d="M{{ left }} {{ y }}H{{ right }}" stroke="#ddd"/>
<text x="{{ left - 8 }}" y="{{ y + 4 }}" text-anchor="end">{{ label }}</text>
{% endfor %}
{% for x, label in stages %}
<text x="{{ x }}" y="{{ bottom + 20 }}" text-anchor="middle">{{ label }}</text>
{% endfor %}
{% for name, colour, points in lines %}
<polyline fill="none" stroke="{{ colour }}" stroke-width="2"
 points="{% for x, y in points %}{{ x }},{{ y }} {% endfor %}"/>
<text x="{{ right - 70 * loop.index0 }}" y="22" text-anchor="end"
 fill="{{ colour }}">{{ name }}</text>
{% endfor %}
{% if mark %}
<circle cx="{{ mark.x }}" cy="{{ mark.y }}" r="5" fill="none" stroke="black" stroke-width="2"/>
<text x="{{ left }}" y="378">The error grows most in: {{ mark.stage }} (ringed).</text>
{% endif %}
</svg>
"""


def as_svg(comparison: Comparison, sides: Sequence[str] = ()) -> str:
    """Plot on a log scale. Zero lies on the lowest line, and what is not finite on the highest."""
    growth = comparison.growth
    errors = [error for item in growth for error in item[1:] if 0 < error < math.inf] or [1.0]
    lowest = math.floor(math.log10(min(errors))) - 1
    highest = math.ceil(math.log10(max(errors)))

    def x_of(index: int) -> float:
        return round(LEFT + (RIGHT - LEFT) * index / (len(growth) - 1), 1)

    def y_of(error: float) -> float:
        power = min(math.log10(error), highest) if error else lowest
        return round(BOTTOM - (BOTTOM - TOP) * (power - lowest) / (highest - lowest), 1)

    def points(errors: list[float]) -> list[tuple[float, float]]:
        return [(x_of(index), y_of(error)) for index, error in enumerate(errors)]

    powers = range(highest, lowest, -math.ceil((highest - lowest) / 12))
    spacing = math.ceil(len(growth) / MOST_LABELS)
    labelled = [*range(0, len(growth) - spacing, spacing), len(growth) - 1]
    mark = None
    if item := steepest(growth):
        mark = {"x": x_of(growth.index(item)), "y": y_of(item.median), "stage": item.stage}
    environment = jinja2.Environment(autoescape=True, trim_blocks=True)
    return environment.from_string(_PLOT).render(
        left=LEFT,
        right=RIGHT,
        bottom=BOTTOM,
        sides=[one_line(f"{name}: {side}") for name, side in zip("AB", sides, strict=False)],
        levels=[(BOTTOM, "0"), *((y_of(10.0**power), f"1e{power}") for power in powers)],
        stages=[(x_of(index), growth[index].stage) for index in labelled],
        lines=[
            ("largest", "#c25e00", points([item.largest for item in growth])),
            ("median", "#0066cc", points([item.median for item in growth])),
        ],
        mark=mark,
    )
