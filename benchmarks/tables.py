"""Stores each benchmark's table in `benchmarks/results`, and renders the stored tables into the docs.

python -m benchmarks.tables
"""

import re
from importlib.metadata import version
from pathlib import Path

from nnunet_mlm.io.files import read_json, write_json

ROOT = Path(__file__).parents[1]
RESULTS_DIRECTORY = ROOT / "benchmarks" / "results"
PAGES = (ROOT / "README.md", ROOT / "docs" / "benchmarks.md", ROOT / "docs" / "speed.md")
_TABLE_BLOCK = re.compile(r"(<!-- table: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def format_table(name):
    """Return the stored table `name` as Markdown."""
    if not (path := RESULTS_DIRECTORY / f"{name}.json").exists():
        return "**Not measured.**\n"
    table = read_json(path)
    lines = [table["columns"], ["---"] * len(table["columns"]), *table["rows"]]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines) + f"\n{table['provenance']}\n"


def store_table(name, columns, rows):
    """Store and print a table. A float cell gets three decimals, and None is empty."""
    rows = [[f"{cell:.3f}" if isinstance(cell, float) else str(cell or "") for cell in row] for row in rows]
    provenance = f"Measured with version {version('nnunet-mlm')}."
    write_json(RESULTS_DIRECTORY / f"{name}.json", {"provenance": provenance, "columns": list(columns), "rows": rows})
    print(format_table(name), flush=True)


def render_page(path):
    """Return the page's text with each marked block replaced by its stored table."""
    return _TABLE_BLOCK.sub(lambda match: match[1] + format_table(match[2]) + match[3], path.read_text())


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(render_page(page))
