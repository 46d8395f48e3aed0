"""Prints each benchmark's figures as a Markdown table."""

import json
import os
import re
import statistics
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import workloads
from databases import databases
from instructions import instructions
from lake import lake
from peers import peers
from rig import (
    FILE_SINK,
    LSNPIPE,
    Cost,
    admin,
    cpu_of,
    heading,
    host,
    lines,
    medians,
    row,
    sqlsim,
    template,
    three_plugins,
    wait_for,
)


def counted(server, tables, rest, count, holding=b""):
    cost = server.catch_up(tables, rest + FILE_SINK)
    assert sum(holding in line for line in lines()) == count
    return cost


SCRIPTS = {
    "js": 'import { onRow } from "lsnpipe";\nonRow((row) => row.qty >= 0 && row.name !== "LABEL");\n',
    "ts": 'import { onRow } from "lsnpipe";\nonRow((row): boolean => row.qty >= 0 && row.name !== "LABEL");\n',
    "py": 'import lsnpipe\nlsnpipe.on_row(lambda row: row["qty"] >= 0 and row["name"] != "LABEL")\n',
}


def script(language, label=""):
    path = Path(f"reads.{language}").absolute()
    path.write_text(SCRIPTS[language].replace("LABEL", label))
    return str(path)


def plugins():
    heading("Language", "CPU added, ns an event", "Peak MB")
    count = 500_000
    # Ten copies lift a fast plugin's cost above the noise.
    cases = [
        ("Rust, text unchanged", template("rust", without=".to_uppercase()"), 10, b"Customer number"),
        ("Rust", template("rust"), 10, b"CUSTOMER NUMBER"),
        ("C", template("c"), 10, b"CUSTOMER NUMBER"),
        ("Go", template("go"), 1, b"CUSTOMER NUMBER"),
        ("Python", template("python"), 1, b"CUSTOMER NUMBER"),
        ("JavaScript", template("js"), 1, b"CUSTOMER NUMBER"),
        *((f"{language} script, reading two columns", script(language), 1, b"Customer number") for language in SCRIPTS),
    ]
    with sqlsim(workloads.snapshot("people", count)) as server:

        def run(plugin, copies, expected):
            chain = "".join(f"[[plugin]]\nname = 'p{at}'\nuse = '{plugin}'\n" for at in range(copies))
            return counted(server, ["people"], chain, count, expected)

        bare, *costs = medians(partial(run, None, 0, b""), *(partial(run, *case[1:]) for case in cases))
    for (name, _, copies, _), cost in zip(cases, costs):
        row(name, f"{(cost.cpu - bare.cpu) / count / copies * 1e9:,.0f}", f"{cost.megabytes:.0f}")


def memory():
    heading("Workload", "Rows", "Seconds", "CPU seconds", "Peak MB")
    for name, data, capture_ms in (
        ("one transaction", workloads.transaction, 50),
        ("snapshot, 5 s capture", workloads.snapshot, 5000),
    ):
        for count in 200_000, 2_000_000:
            with sqlsim(data("people", count), capture_ms) as server:
                start = server.from_first_change("people") if data is workloads.transaction else ""
                [cost] = medians(partial(counted, server, ["people"], start + three_plugins(), count))
            row(name, f"{count:,}", f"{cost.seconds:.2f}", f"{cost.cpu:.2f}", f"{cost.megabytes:.0f}")


def resync():
    heading("Target", "Rows", "First load, seconds", "Resync, seconds", "Ratio", "Resync's peak MB")
    postgres = os.environ["LSNPIPE_TEST_POSTGRES"]
    again = LSNPIPE, "run", "p.toml", "--until-caught-up", "--log-level", "error"

    def first(server):
        reset = "SET client_min_messages = error; DROP SCHEMA public CASCADE; CREATE SCHEMA public"
        subprocess.run(["psql", "-qd", postgres, "-c", reset], check=True)
        return server.catch_up(["people"], f"[[sink]]\nuse = 'sql'\nallow.sql = '{postgres}'")

    def second(server, count):
        def ask(query):
            return subprocess.check_output(["psql", "-Atd", postgres, "-c", query], text=True).strip()

        ask("UPDATE people SET id = -id WHERE id <= 1000")
        subprocess.run([again[0], "resync", "p.toml"], check=True, stdout=subprocess.DEVNULL)
        cost = server.measure(*again)
        assert ask("SELECT count(*), min(id) > 0 FROM people") == f"{count}|t"
        return cost

    for count in 200_000, 2_000_000:
        with sqlsim(workloads.snapshot("people", count)) as server:
            load, mend = medians(partial(first, server), partial(second, server, count))
        seconds = (f"{figure:.2f}" for figure in (load.seconds, mend.seconds, mend.seconds / load.seconds))
        row("PostgreSQL", f"{count:,}", *seconds, f"{mend.megabytes:.0f}")


def tables():
    heading("Tables of 100 rows", "Seconds", "CPU seconds", "Peak MB")
    for count in 100, 1000:
        names = [f"t{number}" for number in range(count)]
        with sqlsim(batch for name in names for batch in workloads.snapshot(name, 100)) as server:
            [cost] = medians(partial(counted, server, names, three_plugins(), count * 100))
        row(count, f"{cost.seconds:.2f}", f"{cost.cpu:.2f}", f"{cost.megabytes:.0f}")


@contextmanager
def writing(server):
    """Commits 1,000 rows a second, one at a time. Yields the ids written."""
    stop, ids = threading.Event(), []

    def write():
        began = time.monotonic()
        while not stop.wait(began + len(ids) / 1000 - time.monotonic()):
            ids.extend(range(len(ids) + 1, len(ids) + 6))
            server.cursor.execute("".join(f"INSERT people VALUES {workloads.values(n)}\n" for n in ids[-5:]))

    thread = threading.Thread(target=write)
    thread.start()
    yield ids
    stop.set()
    thread.join()


@contextmanager
def streaming(server, rest, **options):
    server.pipeline(["people"], "poll-interval = '50ms'\n" + three_plugins() + rest)
    with host(**options) as process:
        wait_for(lambda: admin("/status")["source"]["phase"] == "stream")
        yield process


def percentile(samples, rank):
    return f"{statistics.quantiles(samples, n=100)[rank - 1]:.1f}"


def swaps():
    heading("Swaps", "Median pause, ms", "99th percentile", "Resident MB")
    # A custom section makes a second build of the same plugin.
    Path("other.wasm").write_bytes(Path(template("rust")).read_bytes() + b"\0\2\1x")
    files, pauses = [str(Path("other.wasm").absolute()), template("rust")], []
    with (
        sqlsim(workloads.transaction("people", 1)[:2], capture_ms=1) as server,
        streaming(server, FILE_SINK) as process,
    ):
        with writing(server) as ids:
            for swap in range(1, 1001):
                pauses.append(
                    admin("/control", {"swap": {"name": "name", "code": {"file": files[swap % 2]}}})["pause_ms"]
                )
                if swap in (100, 1000):
                    resident = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) * os.sysconf(
                        "SC_PAGESIZE"
                    )
                    row(swap, percentile(pauses, 50), percentile(pauses, 99), f"{resident / 1e6:.0f}")
        wait_for(lambda: admin("/status")["sinks"][0]["events"] >= len(ids))
        assert [json.loads(line)["after"]["id"] for line in lines()] == ids


SOURCES = {"rust": "src/lib.rs", "go": "plugin.go", "c": "plugin.c"}


def edited(language, label):
    """A plugin's file, with this label in its code."""
    if language in SCRIPTS:
        return script(language, label)
    folder = Path(f"{language}-edited").absolute()
    if not folder.exists():
        subprocess.run([LSNPIPE, "plugin", "new", folder, "--lang", language], check=True, capture_output=True)
    source = folder / SOURCES[language]
    # It goes in the default column's name, which the others' configuration overrides and C ends at a NUL.
    end = r"\\0" * (language == "c")
    source.write_text(re.sub(r'"name(\\0)?( \d+)?"', f'"name{end} {label}"', source.read_text()))
    subprocess.run([LSNPIPE, "plugin", "build", folder], check=True, capture_output=True)
    return str(folder / f"{folder.name}.wasm")


def edits():
    heading("Language", "Median ms from an edit to its being live")
    with sqlsim(workloads.transaction("people", 1)[:2], capture_ms=1) as server:
        for language in [*SCRIPTS, *SOURCES]:
            plugin = f"[[plugin]]\nname = 'edited'\nuse = '{edited(language, '0')}'\n"
            config, times = "config.column = 'name'\n" * (language in ("rust", "go")), []
            with streaming(server, plugin + config + FILE_SINK):
                for _ in range(3):
                    # A label that no earlier run has left in the cache of compiled plugins.
                    label, began = str(time.time_ns()), time.monotonic()
                    admin("/control", {"swap": {"name": "edited", "code": {"file": edited(language, label)}}})
                    times.append(time.monotonic() - began)
            row(language, f"{statistics.median(times) * 1000:.0f}")


def latency():
    heading("Measure", "Figure")
    with sqlsim(workloads.transaction("people", 1)[:2], capture_ms=1) as server:
        with streaming(server, "", stdout=subprocess.PIPE) as process:
            with writing(server):
                arrivals = [(process.stdout.readline(), time.time()) for _ in range(20_000)]
            delays = [at * 1000 - json.loads(line)["source"]["ts_ms"] for line, at in arrivals]
            row(
                "Commit to sink, median and 99th percentile",
                f"{percentile(delays, 50)} ms, {percentile(delays, 99)} ms",
            )
            threading.Thread(target=process.stdout.read, daemon=True).start()
            time.sleep(2)
            before = cpu_of(process.pid)
            time.sleep(20)
            row("Idle", f"{(cpu_of(process.pid) - before) / 20:.2%} of a core")
        starts = []
        for _ in range(9):
            server.cursor.execute("UPDATE people SET qty = qty + 1 WHERE id = 1")
            began = time.monotonic()
            with host(stdout=subprocess.PIPE) as process:
                assert process.stdout.readline()
                starts.append(time.monotonic() - began)
                process.terminate()
                process.wait()
        row("First event after a warm start", f"{statistics.median(starts) * 1000:.0f} ms")


def sql():
    heading("Target", "lsnpipe, events a second", "Its own client, rows a second", "Ratio")
    count, columns = 300_000, workloads.COLUMNS
    for theirs, ours in {
        "nvarchar": "varchar",
        "float": "double precision",
        "bit": "smallint",
        "datetime2": "timestamp",
        "uniqueidentifier": "char(36)",
    }.items():
        columns = columns.replace(theirs, ours)
    with open("rows.sql", "w") as script:
        script.write(
            "BEGIN;" + "".join(f"CREATE TABLE {table} ({columns});\n" for table in workloads.STREAM_TABLES) + "BEGIN;"
        )
        for first in range(0, count // 5, 1000):
            rows = ",".join(workloads.values(n) for n in range(first, first + 1000))
            script.writelines(f"INSERT INTO {table} VALUES {rows};\n" for table in workloads.STREAM_TABLES)
        script.write("COMMIT;")
    mysql, postgres = os.environ["LSNPIPE_TEST_MYSQL"], os.environ["LSNPIPE_TEST_POSTGRES"]
    port = mysql.rsplit(":", 1)[1].split("/")[0]
    clients = {
        "MariaDB": (mysql, ["mariadb", "--no-defaults", "-h127.0.0.1", f"-P{port}", "-uapp", "-papp-secret", "mysql"]),
        "PostgreSQL": (
            postgres,
            ["psql", "-qv", "ON_ERROR_STOP=1", "-d", f"{postgres}?options=-cclient_min_messages%3Derror"],
        ),
    }

    def emptied(client, run):
        drop = f"DROP TABLE IF EXISTS lsnpipe_receipts, lsnpipe_tables, {', '.join(workloads.STREAM_TABLES)}"
        subprocess.run(client, input=drop, text=True, check=True)
        return run()

    def load(client):
        with open("rows.sql") as script:
            return server.measure(*client, stdin=script)

    with sqlsim(workloads.stream(count)) as server:
        start = server.from_first_change("s0")
        for name, (url, client) in clients.items():
            rest = f"{start}[[sink]]\nuse = 'sql'\nallow.sql = '{url}'"
            runs = partial(load, client), partial(server.catch_up, workloads.STREAM_TABLES, rest)
            own, sink = medians(*(partial(emptied, client, run) for run in runs))
            server.measure(LSNPIPE, "verify", "p.toml")
            row(
                name, f"{count / sink.seconds:,.0f}", f"{count / own.seconds:,.0f}", f"{own.seconds / sink.seconds:.2f}"
            )


def copy() -> None:
    heading("lsnpipe's snapshot, rows a second", "psql's \\copy, rows a second", "Ratio")
    count, url = 1_000_000, os.environ["LSNPIPE_TEST_POSTGRES"]
    psql = ["psql", "-qv", "ON_ERROR_STOP=1", "-d", f"{url}?options=-cclient_min_messages%3Derror", "-c"]

    def snapshot() -> Cost:
        subprocess.run([*psql, "DROP TABLE IF EXISTS lsnpipe_receipts, lsnpipe_tables, people"], check=True)
        return server.catch_up(["people"], f"[[sink]]\nuse = 'sql'\nallow.sql = '{url}'")

    def load() -> Cost:
        """The very rows that the sink wrote, into the table that it made."""
        subprocess.run([*psql, "\\copy people TO 'people.tsv'", "-c", "TRUNCATE people"], check=True)
        return server.measure(*psql, "\\copy people FROM 'people.tsv'")

    with sqlsim(workloads.snapshot("people", count)) as server:
        sink, own = medians(snapshot, load)
        server.measure(LSNPIPE, "verify", "p.toml")
        row(f"{count / sink.seconds:,.0f}", f"{count / own.seconds:,.0f}", f"{own.seconds / sink.seconds:.2f}")


if __name__ == "__main__":
    runs = (peers, instructions, plugins, memory, resync, tables, swaps, edits, latency, sql, copy, databases, lake)
    benchmarks = {run.__name__: run for run in runs}
    for run in [benchmarks[name] for name in sys.argv[1:] or benchmarks]:
        run()
