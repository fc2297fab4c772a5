"""Stores a benchmark's results, and writes the tables of docs/benchmarks.md from what is stored.

python -m benchmarks.tables
"""

import json
import re
from pathlib import Path

RESULTS = Path(__file__).with_name("results")
PAGE = Path(__file__).parents[1] / "docs/benchmarks.md"


def store(name, where, header, rows):
    """`where` is a sentence that names the CPU and the versions of the run."""
    RESULTS.mkdir(exist_ok=True)
    table = {"where": where, "header": header, "rows": rows}
    (RESULTS / f"{name}.json").write_text(json.dumps(table, indent=1) + "\n")
    print(markdown(name))
    PAGE.write_text(with_current_tables(PAGE.read_text()))


def markdown(name):
    table = json.loads((RESULTS / f"{name}.json").read_text())
    lines = [table["header"], ["---"] * len(table["header"]), *table["rows"]]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{table['where']}\n"


def with_current_tables(page):
    def filled(found):
        is_stored = (RESULTS / f"{found[1]}.json").exists()
        return f"<!-- table: {found[1]} -->\n{markdown(found[1]) if is_stored else ''}<!-- end -->"

    return re.sub(r"<!-- table: (\w+) -->.*?<!-- end -->", filled, page, flags=re.DOTALL)


def this_machine(*distributions):
    from importlib.metadata import version

    from tuner._host.detect import detect

    versions = ", ".join(f"{name} {version(name)}" for name in distributions)
    return f"Measured on {detect().describe()}" + (f", with {versions}." if versions else ".")


if __name__ == "__main__":
    PAGE.write_text(with_current_tables(PAGE.read_text()))
