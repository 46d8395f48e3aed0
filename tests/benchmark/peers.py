"""lsnpipe with three plugins, Debezium, Flink CDC, and tiberius alone, on the same data."""

import json
import os
from functools import partial
from pathlib import Path

import workloads
from rig import FILE_SINK, SQLSIM, heading, lines, medians, row, sqlsim, three_plugins

EVENTS = int(os.environ.get("BENCHMARK_EVENTS", "1000000"))
DEBEZIUM = Path(__file__).parent.parent / "outside/run-debezium"
NO_LOCKS = "snapshot.isolation.mode=read_committed"
DEBEZIUM_SETTINGS = [
    ["max.batch.size=2048", "max.queue.size=8192", "max.iteration.transactions=500", NO_LOCKS],
    ["max.batch.size=8192", "max.queue.size=32768", "max.iteration.transactions=0", NO_LOCKS],
]
FLINK_CDC = DEBEZIUM.with_name("run-flink-cdc")
TWO_READERS = ["parallelism.default=2", "debezium.max.batch.size=8192", "debezium.max.queue.size=32768"]
FLINK_CDC_SETTINGS = {
    "snapshot": [*TWO_READERS, "chunk=50000"],
    # One task reads the log whatever the parallelism, and larger batches didn't help it.
    "stream": ["after=start"],
    # Larger chunks of these took more memory and no less CPU.
    "wide rows": TWO_READERS,
}


def digest(events, shout):
    """Of every row, in any order. With `shout`, as the two transforms would leave it."""
    count = total = 0
    for event in map(json.loads, events):
        images = [image for image in (event["before"], event["after"]) if image]
        for image in images if shout else []:
            image.update(name=image["name"].upper(), city=image["city"].upper())
        count, total = (
            count + 1,
            total + hash((event["source"]["table"], event["op"], *(tuple(i.items()) for i in images))),
        )
    return count, total


def compare(name, data, tables, streams):
    with sqlsim(data) as server:
        start = server.from_first_change(tables[0]) if streams else ""
        names = ",".join(f"dbo.{table}" for table in tables)

        def debezium(settings):
            selection = f"table.include.list={names}"
            return server.measure(
                DEBEZIUM, server.port, "shop", "theirs", EVENTS, selection, *settings, *["after=start"] * streams
            )

        best = min(DEBEZIUM_SETTINGS, key=debezium)
        query = "; ".join(f"SELECT * FROM {f'cdc.dbo_{table}_CT' if streams else table}" for table in tables)
        ours, theirs, flink, floor = medians(
            partial(server.catch_up, tables, start + three_plugins() + FILE_SINK),
            partial(debezium, best),
            partial(server.measure, FLINK_CDC, server.port, "shop", "flink", EVENTS, names, *FLINK_CDC_SETTINGS[name]),
            partial(server.measure, Path(SQLSIM).with_name("drain"), server.port, "shop", query),
        )
        expected = digest(lines(), shout=False)
        assert digest(lines("theirs"), shout=True) == expected, "Debezium's output differs"
        assert digest(lines("flink"), shout=True) == expected, "Flink CDC's output differs"
    readers = {"lsnpipe": ours, f"Debezium, {best[0]}": theirs, "Flink CDC": flink, "tiberius alone": floor}
    for reader, cost in readers.items():
        micros, server_micros = (f"{cpu / EVENTS * 1e6:.2f}" for cpu in (cost.cpu, cost.server_cpu))
        row(name, reader, micros, f"{EVENTS / cost.seconds:,.0f}", f"{cost.megabytes:.0f}", server_micros)
    for peer, cost in ("Debezium", theirs), ("Flink CDC", flink):
        row(name, f"{peer} against lsnpipe", *(f"{b / a:.1f}×" for a, b in zip(ours[:3], cost[:3])), "")


def peers():
    heading("Workload", "Reader", "CPU, µs an event", "Events a second", "Peak MB", "sqlsim's CPU, µs an event")
    compare("snapshot", workloads.snapshot("people", EVENTS), ["people"], streams=False)
    compare("stream", workloads.stream(EVENTS), workloads.STREAM_TABLES, streams=True)
    compare("wide rows", workloads.wide("wide", EVENTS), ["wide"], streams=False)
