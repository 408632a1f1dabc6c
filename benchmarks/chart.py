"""Draws a benchmark's times as an SVG: for each workload, how near each contender comes to the hardware's floor."""

import argparse
from pathlib import Path
from typing import NamedTuple

LAUNCH_US = 1.6  # The smallest node of a CUDA graph.
COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#999999"]
LEFT, WIDTH, TOP, PITCH = 190, 500, 70, 20


class Row(NamedTuple):
    name: str
    flops: float
    bytes: float
    microseconds: dict[str, float]  # By contender, with atomattn first.


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="also draws the results")
    parser.add_argument("--tflops", type=float, default=835, help="the floor's TFLOP/s; the default is an H100's best")
    parser.add_argument("--tbs", type=float, default=3.11, help="the floor's TB/s; the default is an H100's best")


def draw(options: argparse.Namespace, title: str, rows: list[Row]) -> None:
    """Does nothing without --chart. A bar is atomattn, and a dot is a peer."""
    if not options.chart:
        return
    names = list(dict.fromkeys(name for row in rows for name in row.microseconds))
    colours, bottom = dict(zip(names, COLOURS, strict=False)), TOP + PITCH * len(rows)
    shapes = [_text(10, 22, f"{title}: the floor's time as a share of each contender's", "start")]
    for index, (name, colour) in enumerate(colours.items()):
        shapes += [_dot(LEFT + 110 * index, 44, colour), _text(LEFT + 110 * index + 10, 48, name, "start")]
    for percent in range(0, 101, 20):
        x = LEFT + WIDTH * percent / 100
        shapes.append(f'<path d="M{x} {TOP - 10}V{bottom - 10}" stroke="{"#000" if percent == 100 else "#ddd"}"/>')
        shapes.append(_text(x, bottom + 6, "the floor" if percent == 100 else f"{percent}%", "middle"))

    for index, row in enumerate(rows):
        y, floor = TOP + PITCH * index, LAUNCH_US + max(row.flops / options.tflops, row.bytes / options.tbs) / 1e6
        shapes.append(_text(LEFT - 8, y + 4, row.name, "end"))
        for name, microseconds in row.microseconds.items():
            length = WIDTH * floor / microseconds
            bar = f'<path d="M{LEFT} {y}h{length:.0f}" stroke="{colours[name]}" stroke-width="12"/>'
            shapes.append(bar if name == names[0] else _dot(LEFT + length, y, colours[name]))

    size = f'width="{LEFT + WIDTH + 50}" height="{bottom + 20}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    options.chart.write_text("\n".join([head, f'<rect {size} fill="#fff"/>', *shapes, "</svg>\n"]))


def _dot(x: float, y: float, colour: str) -> str:
    return f'<circle cx="{x:.0f}" cy="{y}" r="5" fill="{colour}" stroke="#fff"/>'


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{text}</text>'
