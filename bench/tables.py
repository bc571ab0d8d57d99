"""Makes Markdown tables from the JSON files of run.py. A later file's row replaces an earlier one's."""

import argparse
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

Row = dict[str, Any]
"""machine, table, workload and contender; then figures, or why there are none: absent, refused or failed."""


class Table(NamedTuple):
    unit: str  # the row of each workload that the others are divided by
    columns: list[str]


TABLES = {
    "loss": Table("floor", ["ms", "ratio", "mib"]),
    "variants": Table("regular", ["ratio"]),
    "joiner": Table("G", ["ms", "ratio", "mib", "computed"]),
    "trained": Table("G", ["ms", "ratio", "mib", "computed"]),
    "hard": Table("G", ["ms", "ratio", "mib", "computed"]),
    "recordings": Table("", ["ms", "mib"]),
    "layouts": Table("floor", ["ms", "ratio", "mib"]),
    "pruned": Table("k2 pruned", ["ms", "ratio", "mib"]),
    "host": Table("control", ["ms", "ratio", "mib"]),
    "error": Table("", ["gradient_error"]),
}
SHARES_ROWS = {"layouts": "loss", "pruned": "joiner"}  # a row that both tables have gets the second's figure
COLUMNS = {  # the heading and the format of each figure
    "ms": ("ms", ".3f"),
    "ratio": ("x {unit}", ".2f"),
    "mib": ("MiB", ",.0f"),
    "computed": ("cells computed", ".1%"),
    "gradient_error": ("relative L2 error of the float32 gradient", ".1e"),
}


def load(paths: Iterable[Path]) -> list[Row]:
    groups: dict[tuple[str, str], dict[str, Row]] = {}
    for path in paths:
        try:
            for row in json.loads(path.read_bytes()):
                if "absent" not in row:
                    groups.setdefault((row["table"], row["workload"]), {})[row["contender"]] = row
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SystemExit(f"{path}: not a file of run.py --json: {error!r}") from None
    for (table, workload), group in groups.items():
        for contender, row in groups.get((SHARES_ROWS.get(table, ""), workload), {}).items():
            if contender in group:
                group[contender] = row | {"table": table}
        if table in SHARES_ROWS and (unit := group.get(TABLES[table].unit, {}).get("ms")):
            for row in group.values():
                if "ms" in row:
                    row["ratio"] = row["ms"] / unit
    return [row for group in groups.values() for row in group.values()]


def markdown(name: str, rows: list[Row]) -> str:
    table = TABLES[name]
    lines = [["workload", "contender", *(COLUMNS[c][0].format(unit=table.unit) for c in table.columns)]]
    for row in rows:
        # A joiner's unit shows in the ratios, and needs no row of its own.
        if row["table"] == name and "absent" not in row and row["contender"] != "G":
            cells = [format(row[c], COLUMNS[c][1]) if c in row else "" for c in table.columns]
            if "failed" in row:
                cells[0] = "failed: " + row["failed"].replace("|", r"\|")
            lines.append([row["workload"], row["contender"], row.get("refused", cells[0]), *cells[1:]])
    heading, *body = ("| " + " | ".join(line) + " |" for line in lines)
    return "\n".join([heading, "|---" * len(lines[0]) + "|", *body])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--into", type=Path, help="a page: replace the table under each <!-- table: NAME -->")
    args = parser.parse_args()
    rows = load(args.results)
    small = {row["workload"].split()[0] for row in rows if row["table"] == "host"}  # given there only
    rows = [row for row in rows if row["table"] == "host" or row["workload"].split()[0] not in small]
    tables = {name: markdown(name, rows) for name in TABLES if any(row["table"] == name for row in rows)}
    print(*dict.fromkeys(row["machine"] for row in rows), *tables.values(), sep="\n\n")
    if args.into:
        page = re.sub(
            r"(<!-- table: (\w+) -->\n)(?:\|.*\n)*",
            lambda old: f"{old[1]}{tables[old[2]]}\n" if old[2] in tables else old[0],
            args.into.read_text(encoding="utf-8"),
        )
        args.into.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
