"""See `flink-cdc`."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from envelopes import ABSENT, LEGACY_COLUMNS, MAX_COLUMNS, UNAVAILABLE, Event, differences, in_order
from peers import PORT, execute, lsnpipe, pipeline, running
from samples import COLUMNS, ROWS, insert

RUN_FLINK_CDC = Path(__file__).resolve().with_name("run-flink-cdc")
TABLES = ["dbo.samples", "dbo.lines", "dbo.oddities"]
MODES = {
    "defaults": {},
    "strings": {"decimal.handling.mode": "string", "time.precision.mode": "connect", "binary.handling.mode": "hex"},
}
ODDITY = (
    "INSERT dbo.oddities (id, far, early, filled) VALUES ({}, '9999-12-31T00:00:00', '1969-12-31T00:00:00.5Z', NULL)"
)
SNAPSHOT = ROWS + 3
# Each transaction, with the number of events that it gives.
WORKLOAD = [
    *((insert(10 + at, at), 1) for at in range(ROWS)),
    ("UPDATE dbo.samples SET c_int = 7 WHERE id IN (0, 2)", 2),
    ("UPDATE dbo.samples SET c_varchar_max = 'new', c_nvarchar_max = NULL, c_text = 'new' WHERE id = 10", 1),
    ("UPDATE dbo.samples SET id = 20 WHERE id = 11", 2),
    ("DELETE dbo.samples WHERE id IN (0, 1)", 2),
    ("INSERT dbo.lines VALUES ('b', 1, 5), ('b', 2, 6); DELETE samples WHERE id = 3; UPDATE dbo.lines SET n += 1", 7),
    ("UPDATE dbo.lines SET line = 9 WHERE code = 'a' AND line = 1", 2),
    ("DELETE dbo.lines WHERE code = 'b'", 2),
    (ODDITY.format(2), 1),
]
TOTAL = SNAPSHOT + sum(count for _, count in WORKLOAD)

# Every way in which lsnpipe's events may differ from Flink CDC's. Each must turn up, so that the list stays true.
CLOCK = "when the event was made, and by which version"
MEMBERS = "there are ts_us and ts_ns too, and transaction comes before op"
NAME = "source.name is the topic prefix, where Flink CDC has a fixed name"
MARKED = "a snapshot's row says so, with its time and LSN, where Flink CDC has false, 0 and no true LSN"
ROUNDED = "a commit's time is rounded to milliseconds, as SQL Server shows it"
COPIED = "an unchanged large value is in the old image, where Flink CDC has null"
UNLOGGED = "an old image's text, ntext and image are the placeholder, where Flink CDC has null"
TIME = "a time(7) is whole, where Flink CDC's stream cuts it to milliseconds"
FAR = "a datetime2(7) outside 1677 to 2262 is kept, where Flink CDC's wraps around"
EARLY = "a datetimeoffset before 1970 is right, where Flink CDC is a second late"
DEFAULTED = "NULL in a column with a default stays null, where Flink CDC has the default"
COMPUTED = "a computed column is left out, where Flink CDC has it in the snapshot and null after"
DIFFERENCES = {CLOCK, MEMBERS, NAME, MARKED, ROUNDED, COPIED, UNLOGGED, TIME, FAR, EARLY, DEFAULTED, COMPUTED}

SNAPSHOT_SOURCE = {"snapshot": "false", "ts_ms": 0, "change_lsn": "80", "commit_lsn": None}
FAR_NANOSECONDS = 253402214400 * 10**9


def explain(event: Event, path: tuple[str, ...], theirs: Any, ours: Any) -> str | None:
    """Which of the DIFFERENCES this is, if any."""
    match event["op"], path:
        case _, ["ts_ms"] | ["source", "version"]:
            return CLOCK
        case _, ["ts_us" | "ts_ns"] | ["source", "ts_us" | "ts_ns"] if theirs is ABSENT:
            return MEMBERS
        case _, ["(order)"] if theirs == ["before", "after", "source", "op", "ts_ms", "transaction"]:
            return MEMBERS
        case _, ["source", "name"] if (theirs, ours) == ("sqlserver_transaction_log_source", "lsnpipe"):
            return NAME
        case "r", ["source", member] if (member, theirs) in SNAPSHOT_SOURCE.items():
            return MARKED
        case _, ["source", "ts_ms"] if ours - theirs == 1:
            return ROUNDED
        case "u", ["before", column] if column in MAX_COLUMNS and (theirs, ours) == (None, event["after"][column]):
            return COPIED
        case "u" | "d", ["before", column] if column in LEGACY_COLUMNS and theirs is None and ours in UNAVAILABLE:
            return UNLOGGED
        case "c" | "u" | "d", [_, column] if column == COLUMNS["time(7)"]:
            return TIME if (theirs, ours) == (45296123000000, 45296123456100) else None
        case _, ["after", "far"] if ours == FAR_NANOSECONDS and (ours - theirs) % 2**64 == 0:
            return FAR
        case _, ["after", "early"] if (theirs, ours) == ("1969-12-31T00:00:01.5Z", "1969-12-31T00:00:00.5Z"):
            return EARLY
        case _, ["after", "filled"] if (theirs, ours) == (5, None):
            return DEFAULTED
        case op, ["after", "twice"] if (theirs, ours) == (2 if op == "r" else None, ABSENT):
            return COMPUTED
    return None


def compare(mode: str, theirs: list[Event], ours: list[Event]) -> Iterator[str]:
    """Yields one of the DIFFERENCES, or a complaint, for each difference."""
    for their, our in zip(in_order(theirs, SNAPSHOT), in_order(ours, SNAPSHOT), strict=True):
        for path, *values in differences(their, our):
            where = f"{mode}: {our['op']} on {our['source']['table']}, {'.'.join(path)}"
            yield explain(our, path, *values) or f"{where}: Flink CDC {values[0]!r:.70}, lsnpipe {values[1]!r:.70}"


def main() -> None:
    os.chdir(sys.argv[1])
    execute(
        "CREATE TABLE dbo.lines (code varchar(5) NOT NULL, line int NOT NULL, n int, PRIMARY KEY (line, code))",
        "INSERT dbo.lines VALUES ('a', 1, 1), ('a', 2, 2)",
        "CREATE TABLE dbo.oddities (id int PRIMARY KEY, far datetime2(7), early datetimeoffset(3),"
        " filled int DEFAULT 5, twice AS id * 2, version rowversion)",
        ODDITY.format(1),
    )
    with ExitStack() as stack:
        readers = {}
        for mode, settings in MODES.items():
            lines = [f"table-name = {json.dumps(TABLES)}", *(f'debezium.{k} = "{v}"' for k, v in settings.items())]
            pipeline(f"{mode}.toml", "\n".join(lines))
            # Chunks this small make it split a table, and two readers share them.
            flink = [RUN_FLINK_CDC, PORT, "shop", "/dev/stdout", str(TOTAL), ",".join(TABLES), "flush=true", "chunk=2"]
            flink += ["parallelism.default=2", *(f"debezium.{k}={v}" for k, v in settings.items())]
            readers[mode] = [
                stack.enter_context(running(command, f"{mode}.{name}"))
                for name, command in [("ours", lsnpipe(f"{mode}.toml")), ("theirs", flink)]
            ]
        for pair in readers.values():
            for events in pair:
                events(SNAPSHOT)
        execute(*(f"BEGIN TRAN; {statements}; COMMIT" for statements, _ in WORKLOAD))
        found = {mode: [events(TOTAL) for events in pair] for mode, pair in readers.items()}
    seen = {line for mode, (ours, theirs) in found.items() for line in compare(mode, theirs, ours)}
    # Every commit may happen to fall on a whole millisecond.
    seen.add(ROUNDED)
    if seen != DIFFERENCES:
        sys.exit("\n".join([*sorted(seen - DIFFERENCES), *(f"never seen: {line}" for line in DIFFERENCES - seen)]))
    print(f"Flink CDC and lsnpipe agree on {TOTAL} envelopes in {len(MODES)} modes, but for:")
    print(*(f"- {line}" for line in sorted(seen)), sep="\n")


if __name__ == "__main__":
    main()
