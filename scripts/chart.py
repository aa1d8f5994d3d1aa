#!/usr/bin/env python3
"""Draws docs/reference/performance.svg from the ratios in docs/reference/performance.md that have a budget."""

import re
from html import escape
from pathlib import Path

DOCS: Path = Path(__file__).resolve().parent.parent / "docs" / "reference"
ROW: re.Pattern[str] = re.compile(r"^\| (.+?) *\|.*\| ([\d.]+)× (\w+) *\| ≤ ([\d.]+)×", re.MULTILINE)
LEFT: int = 330
STEP: int = 34
WIDTH: int = 360


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def main() -> None:
    rows: list[tuple[str, str, str, str]] = ROW.findall((DOCS / "performance.md").read_text(encoding="utf-8"))
    unit: float = WIDTH / max(max(float(ratio), float(budget)) for _, ratio, _, budget in rows)
    height: int = STEP * (len(rows) + 1) + 10
    shapes: list[str] = [text(LEFT, 20, "flagship's cost; lower is better. Dashes: 1×. Red: the budget.")]
    for index, (work, ratio, floor, budget) in enumerate(rows, 1):
        top: int = STEP * index
        shapes += [
            text(LEFT - 10, top + 17, work, "end"),
            f'<rect x="{LEFT}" y="{top}" width="{float(ratio) * unit:.0f}" height="24" fill="#9ecbff"/>',
            text(LEFT + 8, top + 17, f"{ratio}× {floor}"),
            f'<path d="M{LEFT + float(budget) * unit:.0f} {top}v24" stroke="#cf222e" stroke-width="2"/>',
        ]
    shapes.append(f'<path d="M{LEFT + unit:.0f} {STEP - 4}V{height - 14}" stroke="#57606a" stroke-dasharray="4"/>')
    size: str = f'width="{LEFT + WIDTH + 50}" height="{height}"'
    head: str = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    lines: list[str] = [head, f'<rect {size} fill="#fff"/>', *shapes, "</svg>\n"]
    (DOCS / "performance.svg").write_text("\n".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
