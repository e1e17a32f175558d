"""Rows of measurements, and the JSON file in which they accumulate by suite."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

FILE = Path(__file__).with_name("results.json")
_UNITS = {
    "seconds": (("s", 1), ("ms", 1e-3), ("µs", 1e-6)),
    "bytes": (("GB", 1e9), ("MB", 1e6)),
    "number": (("", 1),),
}


@dataclass
class Row:
    workload: str
    #: By engine, with ours first; less is better. A text stands for a figure that is missing, and says why.
    figures: dict[str, float | str]
    unit: str = "seconds"
    #: Further columns.
    notes: dict[str, str] = field(default_factory=dict)

    @property
    def failed(self):
        return isinstance(next(iter(self.figures.values())), str)

    @property
    def ratio(self):
        """The best peer's figure over ours: above 1, Sardonyx wins."""
        ours, *peers = self.figures.values()
        peers = [figure for figure in peers if not isinstance(figure, str)]
        return min(peers) / ours if peers and not self.failed and ours > 0 else None

    def cells(self):
        figures = {engine: self._format(figure) for engine, figure in self.figures.items()}
        ratio = "" if self.ratio is None else f"{self.ratio:.2f}x" + " (loss)" * (self.ratio < 1)
        return {"workload": self.workload, **figures, "ratio": ratio, **self.notes}

    def _format(self, figure):
        if isinstance(figure, str):
            return figure
        units = _UNITS[self.unit]
        name, scale = next((unit for unit in units if figure >= 0.9995 * unit[1]), units[-1])
        return f"{figure / scale:.3g} {name}".rstrip()


@dataclass
class Table:
    title: str
    command: str
    hardware: str
    versions: str
    rows: list[Row]


def read(path):
    tables = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    return {name: Table(**table | {"rows": [Row(**row) for row in table["rows"]]}) for name, table in tables.items()}


def record(path, name, table):
    """Put `table` in place of the suite's last one. Workloads that it left out stay, if measured the same way."""
    tables = read(path)
    if name in tables and (tables[name].command, tables[name].versions) == (table.command, table.versions):
        table.rows = list({row.workload: row for row in (*tables[name].rows, *table.rows)}.values())
    tables[name] = table
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({key: asdict(each) for key, each in tables.items()}, indent=1) + "\n", encoding="utf-8")
