"""Line and scatter charts as SVG. Labels are text elements, so the browser's fonts render any script."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from xml.etree.ElementTree import Element, SubElement, tostring

type Point = tuple[float, float]

_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333", "#8c564b")
# In SVG pixels: the size of the chart without its legend, and the edges of the plot area.
_WIDTH, _HEIGHT = 480, 280
_LEFT, _TOP, _RIGHT, _BOTTOM = 56, 30, _WIDTH - 16, _HEIGHT - 42
_LEGEND_COLUMN_WIDTH, _LEGEND_ROW_HEIGHT = 205, 17
# Within these bounds, axis arithmetic neither overflows nor underflows.
_MAX_AXIS_MAGNITUDE, _MIN_AXIS_SPAN, _MIN_RELATIVE_AXIS_SPAN = 1e300, 1e-300, 1e-12


@dataclass(frozen=True)
class ChartLine:
    """A data series. A single point is drawn as a marker, and an empty `label` has no legend entry."""

    label: str
    points: Sequence[Point]
    color_index: int
    dashed: bool = False


def _compute_axis_ticks(values: Sequence[float], from_zero: bool) -> list[float]:
    """Returns ticks that span `values`, at a step of 1, 2 or 5 times a power of ten."""
    low, high = min(*values, 0 if from_zero else math.inf), max(values)
    span = high - low
    if span <= max(_MIN_AXIS_SPAN, _MIN_RELATIVE_AXIS_SPAN * abs(high)):  # too small to resolve in float64
        span = abs(high) if abs(high) > _MIN_AXIS_SPAN else 1
    unit = 10 ** math.floor(math.log10(span / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if span / (unit * factor) <= 7)
    first_index = math.floor(low / step + 1e-9)
    last_index = max(first_index + 1, math.ceil(high / step - 1e-9))
    return [index * step for index in range(first_index, last_index + 1)]


def _drop_unplottable_points(line: ChartLine) -> ChartLine:
    """Returns `line` without the points that have a NaN, infinite or nearly infinite coordinate."""
    points = [(x, y) for x, y in line.points if abs(x) < _MAX_AXIS_MAGNITUDE and abs(y) < _MAX_AXIS_MAGNITUDE]
    return replace(line, points=points)


def _add_element(svg: Element, tag: str, text: str | None = None, **attributes: object) -> None:
    """Appends an element to `svg`. Underscores in the names of `attributes` become hyphens."""
    element = SubElement(svg, tag)
    element.text = text
    for name, value in attributes.items():
        element.set(name.replace("_", "-"), f"{value:.1f}" if isinstance(value, float) else str(value))


def _draw_line(svg: Element, line: ChartLine, pixels: Sequence[Point]) -> None:
    """Draws the SVG coordinates `pixels` in the style of `line`."""
    color = _COLORS[line.color_index % len(_COLORS)]
    if len(line.points) == 1:
        x, y = pixels[-1]
        _add_element(svg, "circle", cx=x, cy=y, r=4, stroke=color, fill="white" if line.dashed else color)
    else:
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in pixels)
        style = {"stroke": color, "stroke_width": "2", "stroke_dasharray": "5 3" if line.dashed else "none"}
        _add_element(svg, "polyline", points=points, fill="none", **style)


def _draw_legend(svg: Element, lines: Sequence[ChartLine]) -> None:
    for index, line in enumerate(lines):
        row, column = divmod(index, 2)
        x, y = _LEFT + column * _LEGEND_COLUMN_WIDTH, _HEIGHT + row * _LEGEND_ROW_HEIGHT + 4
        _draw_line(svg, line, [(x, y), (x + 18, y)])
        _add_element(svg, "text", line.label, x=x + 26, y=y + 4)


def render_chart(title: str, x_label: str, lines: Sequence[ChartLine], from_zero: bool = True) -> str:
    """Returns the SVG markup of a chart, or "" if it has no points. With `from_zero`, the y axis includes 0."""
    lines = [line for line in map(_drop_unplottable_points, lines) if line.points]
    if not lines:
        return ""
    x_ticks = _compute_axis_ticks([x for line in lines for x, _ in line.points], from_zero=True)
    y_ticks = _compute_axis_ticks([y for line in lines for _, y in line.points], from_zero)

    def to_pixel_x(x: float) -> float:
        return _LEFT + (x - x_ticks[0]) / (x_ticks[-1] - x_ticks[0]) * (_RIGHT - _LEFT)

    def to_pixel_y(y: float) -> float:
        return _BOTTOM - (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]) * (_BOTTOM - _TOP)

    legend_lines = [line for line in lines if line.label]
    height = _HEIGHT + _LEGEND_ROW_HEIGHT * math.ceil(len(legend_lines) / 2)
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {_WIDTH} {height}", role="img")
    svg.attrib |= {"font-family": "system-ui, sans-serif", "font-size": "12"}
    _add_element(svg, "rect", width=_WIDTH, height=height, fill="white")
    _add_element(svg, "text", title, x=_LEFT, y=17, font_weight=600, font_size=14)
    x_axis_style = {"text_anchor": "middle", "fill": "#555"}
    _add_element(svg, "text", x_label, x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 10, **x_axis_style)
    for tick in y_ticks:
        y = to_pixel_y(tick)
        _add_element(svg, "line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y, stroke="#e3e3e3")
        _add_element(svg, "text", f"{tick:,.6g}", x=_LEFT - 6, y=y + 4, text_anchor="end", fill="#555")
    for tick in x_ticks:
        _add_element(svg, "text", f"{tick:,.6g}", x=to_pixel_x(tick), y=_BOTTOM + 16, **x_axis_style)
    for line in lines:
        _draw_line(svg, line, [(to_pixel_x(x), to_pixel_y(y)) for x, y in line.points])
    _draw_legend(svg, legend_lines)
    return tostring(svg, encoding="unicode")
