"""See `debezium`."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from confluent_kafka import Consumer, Producer, TopicPartition
from envelopes import ABSENT, LEGACY_COLUMNS, MAX_COLUMNS, UNAVAILABLE, differences, in_order
from peers import PORT, execute, lsnpipe, pipeline, running
from samples import COLUMNS, ROWS, insert

RUN_DEBEZIUM = Path(__file__).resolve().with_name("run-debezium")
TABLES = ["samples", "lines", "notes", "oddities"]
MODES = {
    "defaults": {},
    "strings": {"decimal.handling.mode": "string", "time.precision.mode": "isostring", "binary.handling.mode": "hex"},
    "connect": {"decimal.handling.mode": "double", "time.precision.mode": "connect"},
    "schemas": {"converter.schemas.enable": "true"},
}
ODDITY = "INSERT dbo.oddities (id, far, early) VALUES ({}, '9999-12-31T00:00:00', '1969-12-31T00:00:00.5Z')"
SNAPSHOT = ROWS + 4
# Each transaction, with the number of events that it gives.
WORKLOAD = [
    *((insert(10 + at, at), 1) for at in range(ROWS)),
    ("UPDATE dbo.samples SET c_int = 7 WHERE id IN (0, 2)", 2),
    ("UPDATE dbo.samples SET c_varchar_max = 'new', c_nvarchar_max = NULL, c_text = 'new' WHERE id = 10", 1),
    ("DELETE dbo.samples WHERE id IN (0, 1)", 2),
    (
        "INSERT dbo.lines VALUES ('b', 1, 5), ('b', 2, 6); INSERT notes VALUES ('new'); UPDATE dbo.lines SET n += 1",
        7,
    ),
    ("UPDATE dbo.lines SET line = 9 WHERE code = 'a' AND line = 1", 2),
    ("UPDATE dbo.notes SET note = 'changed' WHERE note = 'old'; DELETE dbo.notes WHERE note = 'new'", 2),
    ("DELETE dbo.lines WHERE code = 'b'", 2),
    (ODDITY.format(2), 1),
]
TOTAL = SNAPSHOT + sum(count for _, count in WORKLOAD)

A_MILLISECOND = {"ts_ms": 1, "ts_us": 1000, "ts_ns": 1_000_000}

# Every way in which lsnpipe's events may differ from Debezium's. Each must turn up, so that the list stays true.
CLOCK = "when the event was made and by which version, and when and at which LSN the snapshot was taken"
ROUNDED = "a commit's time is rounded to milliseconds, as SQL Server shows it"
COPIED = "an unchanged large value is in the old image, where Debezium has null or the placeholder"
REAL_NULL = "a NULL xml, text, ntext or image stays null, where Debezium has the placeholder"
UNLOGGED = "a deleted row's text, ntext and image are the placeholder, where Debezium has null"
FAR = "a datetime2(7) outside 1677 to 2262 is kept, where Debezium has null"
EARLY = "a datetimeoffset before 1970 is right, where Debezium is a second late"
COMPUTED = "a computed column is left out, where Debezium has it in the snapshot and null after"
DIFFERENCES = {CLOCK, ROUNDED, COPIED, REAL_NULL, UNLOGGED, FAR, EARLY, COMPUTED}


def explain(event, path, theirs, ours):
    """Which of the DIFFERENCES this is, if any."""
    match event["op"], path:
        case _, ["ts_ms" | "ts_us" | "ts_ns"] | ["source", "version"]:
            return CLOCK
        case "r", ["source", "ts_ms" | "ts_us" | "ts_ns" | "commit_lsn"]:
            return CLOCK
        case _, ["source", unit] if unit in A_MILLISECOND and abs(theirs - ours) <= A_MILLISECOND[unit]:
            return ROUNDED
        case "u", ["before", column] if column in MAX_COLUMNS and ours == event["after"][column]:
            return COPIED if theirs in [None, *UNAVAILABLE] else None
        case "u", ["after", column] if column in [COLUMNS["xml"], *LEGACY_COLUMNS] and ours is None:
            return REAL_NULL if theirs in UNAVAILABLE else None
        case "d", ["before", column] if column in LEGACY_COLUMNS and ours in UNAVAILABLE:
            return UNLOGGED if theirs is None else None
        case _, ["after", "far"] if (theirs, ours) == (None, 253402214400 * 10**9):
            return FAR
        case _, ["after", "early"] if (theirs, ours) == ("1969-12-31T00:00:01.5Z", "1969-12-31T00:00:00.5Z"):
            return EARLY
        case _, [*_, "twice"] if ours is ABSENT:
            return COMPUTED
    return None


def compare(mode, theirs, ours):
    """Yields one of the DIFFERENCES, or a complaint, for each difference."""
    for their, our in zip(in_order(theirs, SNAPSHOT), in_order(ours, SNAPSHOT), strict=True):
        for path, *values in differences(their, our):
            where = f"{mode}: {our['op']} on {our['source']['table']}, {'.'.join(path)}"
            yield explain(our, path, *values) or f"{where}: Debezium {values[0]!r:.70}, lsnpipe {values[1]!r:.70}"


def kafka_keys(brokers):
    """Standard output has no keys, so they come from a Kafka sink."""
    consumer = Consumer({"bootstrap.servers": brokers, "group.id": "check", "isolation.level": "read_uncommitted"})
    keys, deadline = [], time.monotonic() + 120
    consumer.assign([TopicPartition("events", partition, 0) for partition in range(4)])
    while len(keys) < TOTAL:
        assert time.monotonic() < deadline, f"Kafka has {len(keys)} of {TOTAL} events"
        message = consumer.poll(0.1)
        if message is not None and not message.error() and message.value():
            keys.append(keyed(json.loads(message.value()), (message.key() or b"null").decode()))
    consumer.close()
    return sorted(keys)


def keyed(event, key):
    return event["source"]["table"], event["op"], event["source"]["change_lsn"] or "", key


def main():
    os.chdir(sys.argv[1])
    execute(
        "CREATE TABLE dbo.lines (code varchar(5) NOT NULL, line int NOT NULL, n int, PRIMARY KEY (line, code))",
        "CREATE TABLE dbo.notes (note nvarchar(20))",
        "INSERT dbo.lines VALUES ('a', 1, 1), ('a', 2, 2); INSERT dbo.notes VALUES ('old')",
        "CREATE TABLE dbo.oddities (id int PRIMARY KEY, far datetime2(7), early datetimeoffset(3),"
        " twice AS id * 2, version rowversion)",
        ODDITY.format(1),
    )
    names = [f"dbo.{table}" for table in TABLES]
    cluster = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    (broker,) = cluster.list_topics("events", timeout=60).brokers.values()
    cluster.list_topics("lsnpipe-receipts", timeout=60)
    brokers, selection = f"{broker.host}:{broker.port}", f"table-name = {json.dumps(names)}"
    sink = f'[[sink]]\nuse = "kafka"\nallow.kafka = "{brokers}"\nconfig = {{ topic = "events" }}'
    pipeline("kafka.toml", f"{selection}\n{sink}")
    to_kafka = lsnpipe("kafka.toml", "--until-caught-up")
    subprocess.run(to_kafka, check=True, timeout=180)
    with ExitStack() as stack:
        readers = {}
        for mode, settings in MODES.items():
            settings = {"topic.prefix": "shop", "snapshot.max.threads": 1, **settings}
            # Which table is marked as the first follows the order of reading.
            in_turn = f"snapshot-first = {json.dumps(names)}"
            lines = [selection, in_turn, *(f'debezium.{k} = "{v}"' for k, v in settings.items())]
            pipeline(f"{mode}.toml", "\n".join(lines))
            debezium = [RUN_DEBEZIUM, PORT, "shop", "/dev/stdout", str(TOTAL), "flush=true", f"keys={mode}.keys"]
            debezium += [f"table.include.list={','.join(names)}", *(f"{k}={v}" for k, v in settings.items())]
            readers[mode] = [
                stack.enter_context(running(command, f"{mode}.{name}"))
                for name, command in [("theirs", debezium), ("ours", lsnpipe(f"{mode}.toml"))]
            ]
            for events in readers[mode]:
                events(SNAPSHOT)
        execute(*(f"BEGIN TRAN; {statements}; COMMIT" for statements, _ in WORKLOAD))
        found = {mode: [events(TOTAL) for events in pair] for mode, pair in readers.items()}
    seen = {line for mode, (theirs, ours) in found.items() for line in compare(mode, theirs, ours)}
    # Every commit may happen to fall on a whole millisecond.
    seen.add(ROUNDED)
    if seen != DIFFERENCES:
        sys.exit("\n".join([*sorted(seen - DIFFERENCES), *(f"never seen: {line}" for line in DIFFERENCES - seen)]))
    subprocess.run(to_kafka, check=True, timeout=180)
    theirs = sorted(map(keyed, found["defaults"][0], Path("defaults.keys").read_text().splitlines()))
    ours = kafka_keys(brokers)
    assert theirs == ours, [pair for pair in zip(theirs, ours, strict=False) if pair[0] != pair[1]]
    print(f"Debezium and lsnpipe agree on {TOTAL} keys, and on {TOTAL} envelopes in {len(MODES)} modes, but for:")
    print(*(f"- {line}" for line in sorted(seen)), sep="\n")


main()
