#!/usr/bin/env python3
"""Puts the benchmark's figures into the manual: the performance page's tables, its chart and the README's rows.

    scripts/figures.py REPORT    takes the tables from REPORT, which holds what `make bench` printed
    scripts/figures.py           only redraws the chart and the README's rows from the page
"""

import re
import sys
from html import escape
from pathlib import Path

ROOT: Path = Path(__file__).resolve().parent.parent
PAGE: Path = ROOT / "docs/reference/performance.md"
README: Path = ROOT / "README.md"

# The chart's layout, in pixels.
LEFT: int = 350
STEP: int = 34
WIDTH: int = 360

Row = dict[str, str]  # Cells by column.
Table = dict[str, Row]  # Rows by title.


def read_table(markdown: str, name: str) -> Table:
    """Reads every table whose first column is called `name`. Of two rows with one title, the later counts."""
    table: Table = {}
    for block in re.findall(r"(?:^\|.*\|$\n?)+", markdown, re.MULTILINE):
        header, *lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in block.splitlines())
        if header[0] == name:
            table.update({cells[0]: dict(zip(header, cells)) for cells in lines[1:]})
    return table


def replace_table(path: Path, name: str, rows: list[Row]) -> None:
    """Replaces all that stands between the markers for the table `name`."""
    columns: list[str] = list(rows[0])
    lines: list[str] = ["| " + " | ".join(cells) + " |" for cells in [columns, *(row.values() for row in rows)]]
    lines.insert(1, "|---" * len(columns) + "|")
    start, end = f"<!-- figures: {name} -->\n", "<!-- end of figures -->\n"
    before, rest = path.read_text(encoding="utf-8").split(start)
    after: str = rest.split(end, 1)[1]
    path.write_text(before + start + "\n" + "\n".join(lines) + "\n\n" + end + after, encoding="utf-8")


def update_page(report: str) -> None:
    page: str = PAGE.read_text(encoding="utf-8")
    measured: dict[str, Table] = {name: read_table(report, name) for name in ("Work", "Simulated load", "Overload")}
    missing: list[str] = [title for name in measured for title in read_table(page, name) if title not in measured[name]]
    if missing:
        sys.exit("\n  ".join(["The report lacks these rows. Run their parts, or delete them from the page:", *missing]))
    for name, table in measured.items():
        replace_table(PAGE, name, list(table.values()))


def update_readme(table: Table) -> None:
    """Refreshes the rows and columns that the README has."""
    quoted: Table = read_table(README.read_text(encoding="utf-8"), "Work")
    replace_table(README, "Work", [{column: table[title][column] for column in row} for title, row in quoted.items()])


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def draw_chart(table: Table) -> None:
    """Draws a bar for each ratio that has a ceiling."""
    bars: list[tuple[Row, float, float]] = []
    for row in table.values():
        if ceiling := re.match(r"at most ([\d.]+)×", row["Budget"]):
            bars.append((row, float(row["Compared"].split("×")[0]), float(ceiling[1])))
    unit: float = WIDTH / max(max(ratio, ceiling) for _, ratio, ceiling in bars)
    height: int = STEP * (len(bars) + 1) + 10
    shapes: list[str] = [text(LEFT, 20, "flagship's cost; lower is better. Dashes: 1×. Solid line: the budget.")]
    for index, (row, ratio, ceiling) in enumerate(bars, 1):
        top: int = STEP * index
        is_met: bool = row["Budget"].endswith(": met")
        colour: str = "#9ecbff" if is_met else "#ffb3ad"
        label: str = row["Compared"] + (", met" if is_met else ", missed")
        shapes += [
            text(LEFT - 10, top + 17, row["Work"], "end"),
            f'<rect x="{LEFT}" y="{top}" width="{ratio * unit:.0f}" height="24" fill="{colour}"/>',
            f'<path d="M{LEFT + ceiling * unit:.0f} {top}v24" stroke="#24292f" stroke-width="2"/>',
            text(LEFT + max(ratio, ceiling) * unit + 8, top + 17, label),
        ]
    shapes.append(f'<path d="M{LEFT + unit:.0f} {STEP - 4}V{height - 14}" stroke="#57606a" stroke-dasharray="4"/>')
    size: str = f'width="{LEFT + WIDTH + 160}" height="{height}"'
    head: str = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    lines: list[str] = [head, f'<rect {size} fill="#fff"/>', *shapes, "</svg>\n"]
    PAGE.with_suffix(".svg").write_text("\n".join(lines), encoding="utf-8")


def main() -> None:
    if len(sys.argv) > 2:
        sys.exit(__doc__)
    if len(sys.argv) == 2:
        update_page(Path(sys.argv[1]).read_text(encoding="utf-8"))
    table: Table = read_table(PAGE.read_text(encoding="utf-8"), "Work")
    update_readme(table)
    draw_chart(table)


if __name__ == "__main__":
    main()
