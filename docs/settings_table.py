"""Writes the table of settings in spaces.md from the catalog: python docs/settings_table.py"""

import re
from pathlib import Path

from tuner._space.catalog import CATALOG

PAGE = Path(__file__).with_name("spaces.md")


def with_current_table(text):
    rows = "".join(f"| `{name}` | {setting.parse} | {setting.help}. |\n" for name, setting in CATALOG.items())
    return re.sub(
        r"(\| Setting \| Values \| Effect \|\n\|---\|---\|---\|\n)(\|.*\n)*", lambda found: found[1] + rows, text
    )


if __name__ == "__main__":
    PAGE.write_text(with_current_table(PAGE.read_text()))
