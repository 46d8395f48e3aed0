"""Starts sqlsim and lsnpipe, and measures whole processes."""

import json
import os
import shutil
import socket
import statistics
import subprocess
import time
import urllib.request
from collections import namedtuple
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pymssql

LSNPIPE, SQLSIM = os.environ["LSNPIPE"], os.environ["SQLSIM"]
RUNS = int(os.environ.get("BENCHMARK_RUNS", "3"))
FILE_SINK = "[[sink]]\nuse = 'file'\nallow.dir = 'out'\n"
Cost = namedtuple("Cost", "cpu seconds megabytes server_cpu")


def cpu_of(pid):
    return sum(int(task.read_text().split()[0]) for task in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def wait_for(holds):
    deadline = time.monotonic() + 600
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Server:
    def __init__(self, port, pid):
        self.port, self.pid = port, pid
        self.cursor = pymssql.connect("127.0.0.1", "sa", "Password!", "shop", port=str(port), autocommit=True).cursor()

    def scalar(self, query):
        self.cursor.execute(query)
        return self.cursor.fetchone()[0]

    def cpu(self):
        ticks = Path(f"/proc/{self.pid}/stat").read_text().split()[13:15]
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

    def measure(self, *command, stdin=None):
        before, began = self.cpu(), time.monotonic()
        timed = ["/usr/bin/time", "-o", "time", "-f", "%U %S %M", *map(str, command)]
        subprocess.run(timed, check=True, stdin=stdin, stdout=subprocess.DEVNULL)
        user, system, kilobytes = map(float, Path("time").read_text().split())
        return Cost(user + system, time.monotonic() - began, kilobytes * 1024 / 1e6, self.cpu() - before)

    def pipeline(self, tables, rest):
        for folder in ("p.state", "out", "lake"):
            shutil.rmtree(folder, ignore_errors=True)
        Path("p.toml").write_text(
            f"[source]\nhostname = '127.0.0.1'\nport = {self.port}\nusername = 'sa'\npassword = 'Password!'\n"
            f"database-name = 'shop'\nencrypt = false\ntable-name = {tables}\n{rest}"
        )

    def catch_up(self, tables, rest):
        """From a new state folder, with the plugins already compiled."""
        self.pipeline(tables, rest)
        subprocess.run([LSNPIPE, "check", "p.toml"], stdout=subprocess.DEVNULL, check=True)
        return self.measure(LSNPIPE, "run", "p.toml", "--until-caught-up", "--log-level", "error")

    def from_first_change(self, table):
        """Waits until all is captured, and returns the settings that start at the table's first change."""
        self.cursor.execute("INSERT lsnpipe_marker SELECT 'benchmark', COUNT(*) FROM lsnpipe_marker")
        written = self.scalar("SELECT COUNT(*) FROM lsnpipe_marker")
        wait_for(
            lambda: self.scalar("SELECT COUNT(*) FROM cdc.dbo_lsnpipe_marker_CT WHERE run = 'benchmark'") == written
        )
        first = int.from_bytes(self.scalar(f"SELECT TOP (1) __$start_lsn FROM cdc.dbo_{table}_CT ORDER BY 1"))
        return f"scan.startup.mode = 'specific-offset'\nscan.startup.specific-offset.lsn = '{first - 1:020x}'\n"


@contextmanager
def sqlsim(batches, capture_ms=50):
    with open("load.sql", "w") as script:
        script.write("CREATE DATABASE shop\nGO\nUSE shop\nEXEC sys.sp_cdc_enable_db\n")
        script.write("CREATE TABLE lsnpipe_marker (run nvarchar(32), number bigint, PRIMARY KEY (run, number))\n")
        script.write(enable("lsnpipe_marker"))
        script.writelines(f"\nGO\n{batch}" for batch in batches)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [SQLSIM, "--port", str(port), "--script", "load.sql", "--capture-interval-ms", str(capture_ms)]
    with started(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        yield Server(port, process.pid)


@contextmanager
def started(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def host(**options):
    return started([LSNPIPE, "run", "p.toml", "--log-level", "error"], **options)


def admin(route, body=None, folder="p.state"):
    state = Path(folder)
    wait_for((state / "admin-address").exists)
    headers = {"authorization": f"Bearer {(state / 'admin-token').read_text()}", "content-type": "application/json"}
    url = f"http://{(state / 'admin-address').read_text()}{route}"
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
    return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))


def enable(table):
    return f"EXEC sys.sp_cdc_enable_table 'dbo', '{table}', @role_name = NULL, @supports_net_changes = 0"


@cache
def template(language, without=""):
    """The plugin that `plugin new` writes, which puts one column in upper case. `without` is Rust to take out."""
    name = language + "-less" * bool(without)
    subprocess.run([LSNPIPE, "plugin", "new", name, "--lang", language], check=True, capture_output=True)
    if without:
        source = Path(name, "src/lib.rs")
        source.write_text(source.read_text().replace(without, ""))
    subprocess.run([LSNPIPE, "plugin", "build", name], check=True, capture_output=True)
    return str(Path(name, f"{name}.wasm").absolute())


def three_plugins():
    shouts = (
        f"name = '{column}'\nuse = '{template('rust')}'\nconfig.column = '{column}'" for column in ("name", "city")
    )
    return "".join(f"[[plugin]]\n{plugin}\n" for plugin in ["use = 'where'\nconfig.condition = 'id > 0'", *shouts])


def medians(*runs):
    """They take turns, so that a machine whose speed drifts treats them alike."""
    rounds = [[run() for run in runs] for _ in range(RUNS)]
    return [Cost(*map(statistics.median, zip(*costs))) for costs in zip(*rounds)]


def lines(*paths):
    for path in paths or sorted(Path("out").glob("*.jsonl")):
        with open(path, "rb") as file:
            yield from file


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))
