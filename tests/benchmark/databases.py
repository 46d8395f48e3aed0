"""Many databases in one host, as in examples/pipelines/tenants.toml: what they cost to load, idle and take over."""

import os
import shutil
import time
from pathlib import Path

from rig import LSNPIPE, Server, admin, cpu_of, enable, heading, host, row, sqlsim, started, wait_for

TABLES, ROWS = 10, 100
COUNTS = [int(count) for count in os.environ.get("BENCHMARK_DATABASES", "20,100,200").split(",")]
# By then polls are as far apart as they get.
SETTLING_SECONDS = 25


def tenant(number: int) -> list[str]:
    values = ", ".join(f"({key}, 'Customer number {key}', {key})" for key in range(ROWS))
    batches = [
        f"CREATE DATABASE tenant_{number}",
        f"USE tenant_{number}\nEXEC sys.sp_cdc_enable_db",
        "CREATE TABLE lsnpipe_marker (run nvarchar(32), number bigint, PRIMARY KEY (run, number))",
        enable("lsnpipe_marker"),
    ]
    for table in range(TABLES):
        create = f"CREATE TABLE t{table} (id int PRIMARY KEY, name nvarchar(100), qty int)"
        batches += [create, f"INSERT t{table} VALUES {values}", enable(f"t{table}")]
    return batches


def write_pipeline(server: Server) -> None:
    """Each run has a name and a schema of its own in the target."""
    shutil.rmtree("p.state", ignore_errors=True)
    name = f"run{time.time_ns()}"
    target = os.environ.get("LSNPIPE_TEST_POSTGRES", f"sqlite://{name}.db")
    Path("p.toml").write_text(
        f"name = '{name}'\nstandby.database = 'shop'\n"
        f"[source]\nhostname = '127.0.0.1'\nport = {server.port}\nusername = 'sa'\n"
        "password = 'Password!'\nencrypt = false\ndatabase-pattern = 'tenant_\\d+'\ntable-pattern = 'dbo.t\\d+'\n"
        "[[plugin]]\nuse = 'metadata'\nconfig.named = { tenant = 'database_name' }\n"
        "[[plugin]]\nuse = 'columns'\nconfig.key = ['tenant', 'id']\n"
        f"[[sink]]\nuse = 'sql'\nallow.sql = '{target}'\nconfig.schema = '{name}'\n"
    )


def megabytes(pid: int, field: str) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) * 1024 // 10**6


def seconds_until_delivered(count: int, events: int, folder: str = "p.state") -> float:
    def is_delivered() -> bool:
        # An answer costs more with each database, and must not take an ever larger share of the machine.
        time.sleep(max(0.2, count / 100))
        return sum(sink["events"] for sink in admin("/status", folder=folder)["sinks"]) >= events

    began = time.monotonic()
    wait_for(is_delivered)
    return time.monotonic() - began


def change_each(server: Server, count: int) -> None:
    for number in range(count):
        server.cursor.execute(f"USE tenant_{number}; UPDATE t0 SET qty = qty - 1 WHERE id = 0")


def takeover(server: Server, count: int) -> float:
    """From the death of a host until a standby with an empty folder has delivered a change of every database."""
    command = [LSNPIPE, "run", "p.toml", "--standby", "--log-level", "error"]
    Path("p.state").rename("first.state")
    Path("first.state/admin-address").unlink()
    with started([*command, "--set", "state-dir=first.state"]):
        change_each(server, count)
        seconds_until_delivered(count, count, "first.state")
    shutil.rmtree("first.state")
    with started(command):
        change_each(server, count)
        return seconds_until_delivered(count, count)


def databases() -> None:
    measures = "Snapshot, s", "Its CPU, s", "Idle, % of a core", "Idle MB", "Peak MB", "A change in each, s"
    heading("Databases", *measures, "Takeover, s")
    for count in COUNTS:
        with sqlsim([batch for number in range(count) for batch in tenant(number)], capture_ms=1000) as server:
            write_pipeline(server)
            with host() as process:
                loading, cpu = seconds_until_delivered(count, count * TABLES * ROWS), cpu_of(process.pid)
                time.sleep(SETTLING_SECONDS)
                before = cpu_of(process.pid)
                # Long enough for the sink to look for each of its tables once.
                seconds = max(60, 0.3 * TABLES * count)
                time.sleep(seconds)
                idle, resting = (cpu_of(process.pid) - before) / seconds, megabytes(process.pid, "VmRSS")
                change_each(server, count)
                changing = seconds_until_delivered(count, count * (TABLES * ROWS + 1))
                assert admin("/status")["sinks"][0]["events"] == count * (TABLES * ROWS + 1)
                peak = megabytes(process.pid, "VmHWM")
            figures = f"{loading:.0f}", f"{cpu:.1f}", f"{idle * 100:.1f}", resting, peak, f"{changing:.1f}"
            row(count, *figures, f"{takeover(server, count):.0f}")
