"""The same snapshot into JSON files and into Parquet, with no plugins."""

from functools import partial
from pathlib import Path

import pyarrow.parquet
import workloads
from rig import FILE_SINK, Cost, Server, heading, lines, medians, row, sqlsim

PARQUET_SINK = "[[sink]]\nuse = 'parquet'\nallow.objects = 'lake'\n"


def into_json(server: Server, tables: list[str], count: int) -> Cost:
    cost = server.catch_up(tables, FILE_SINK)
    assert sum(1 for _ in lines()) == count
    return cost


def into_parquet(server: Server, tables: list[str], count: int) -> Cost:
    cost = server.catch_up(tables, PARQUET_SINK)
    assert sum(pyarrow.parquet.read_metadata(file).num_rows for file in Path("lake").rglob("*.parquet")) == count
    return cost


def lake() -> None:
    heading("Snapshot", "JSON, CPU µs a row", "Parquet, CPU µs a row", "Ratio", "JSON, peak MB", "Parquet, peak MB")
    count = 1_000_000
    for name, tables in ("One table", ["people"]), ("1,000 tables", [f"t{number}" for number in range(1000)]):
        with sqlsim(batch for table in tables for batch in workloads.snapshot(table, count // len(tables))) as server:
            costs = medians(*(partial(run, server, tables, count) for run in (into_json, into_parquet)))
        micros, ratio = (f"{cost.cpu / count * 1e6:.2f}" for cost in costs), costs[1].cpu / costs[0].cpu
        row(name, *micros, f"{ratio:.2f}", *(f"{cost.megabytes:.0f}" for cost in costs))
