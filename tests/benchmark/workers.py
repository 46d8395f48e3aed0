"""What a second worker adds with a slow plugin. Each is kept to one core, which stands for its machine."""

import json
import os
import statistics
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import workloads
from rig import LSNPIPE, RUNS, cpu_of, enable, heading, row, sqlsim, started, wait_for

BROKERS, POSTGRES = os.environ["LSNPIPE_TEST_KAFKA"], os.environ["LSNPIPE_TEST_POSTGRES"]
PARTITIONS = 4
SLOW = """import { onChange } from "lsnpipe";
onChange(({ after }) => {
  let hash = after.id;
  for (let round = 0; round < 10000; round++) hash = (hash * 31 + round) % 1000003;
  after.qty = hash;
});
"""


def status(state: Path) -> Any:
    wait_for((state / "admin-address").exists)
    url = f"http://{(state / 'admin-address').read_text()}/status"
    request = urllib.request.Request(url, headers={"authorization": f"Bearer {(state / 'admin-token').read_text()}"})
    return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))


def reading(state: Path) -> int:
    return sum(unit["source"]["phase"] == "stream" for unit in status(state)["units"])


def delivered(states: list[Path]) -> int:
    time.sleep(0.2)
    return sum(sink["events"] for state in states for sink in status(state)["sinks"])


def megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def measure(name: str, workers: int, count: int) -> tuple[float, float, float]:
    """Rows a second, the cores that the workers used, and the largest one's megabytes."""
    Path("slow.js").write_text(SLOW)
    Path("worker.toml").write_text(
        f"[source]\nconnector = 'kafka'\nbrokers = '{BROKERS}'\ngroup = '{name}'\ntopics = '{name}'\n"
        f"[[plugin]]\nuse = 'slow.js'\n[[sink]]\nuse = 'sql'\nallow.sql = '{POSTGRES}'\nconfig.schema = '{name}'\n"
    )
    sink = f"type-headers = true\n[[sink]]\nname = '{name}'\nuse = 'kafka'\nallow.kafka = '{BROKERS}'\n"
    table = [f"CREATE TABLE people ({workloads.COLUMNS})", "INSERT people (id) VALUES (0)", enable("people")]
    states, cores = [Path(f"{name}-{at}") for at in range(workers)], sorted(os.sched_getaffinity(0))
    with sqlsim(table) as server, ExitStack() as stack:
        # The first row makes the topic, so that the group has settled before the others come.
        server.pipeline(["people"], f"{sink}config = {{ topic = '{name}', create.partitions = {PARTITIONS} }}")
        write = [LSNPIPE, "run", "p.toml", "--until-caught-up", "--log-level", "error"]
        subprocess.run(write, check=True)
        subprocess.run([LSNPIPE, "check", "worker.toml"], check=True, stdout=subprocess.DEVNULL)
        run = [LSNPIPE, "run", "worker.toml", "--log-level", "error", "--set"]
        commands = [["taskset", "-c", str(cores[at]), *run, f"state-dir={state}"] for at, state in enumerate(states)]
        pids = [stack.enter_context(started(command)).pid for command in commands]
        wait_for(lambda: all(reading(state) == PARTITIONS // workers for state in states))
        server.cursor.execute(workloads.fill("people", count))
        # The source's one transaction is one of Kafka's, so no worker sees a row before the writer is done.
        subprocess.run(write, check=True)
        began, cpu = time.monotonic(), sum(map(cpu_of, pids))
        query = ["psql", "-Atd", POSTGRES, "-c", f"SELECT count(*) FROM {name}.people"]
        wait_for(lambda: delivered(states) >= count)
        seconds = time.monotonic() - began
        wait_for(lambda: int(subprocess.check_output(query)) == count + 1)
        return count / seconds, (sum(map(cpu_of, pids)) - cpu) / seconds, max(map(megabytes, pids))


def main(count: int) -> None:
    heading("Workers", "Rows a second", "Against one", "Cores used", "Peak MB of a worker")
    rounds = [[measure(f"run{at}of{workers}", workers, count) for workers in (1, 2)] for at in range(RUNS)]
    medians = [[statistics.median(figures) for figures in zip(*runs)] for runs in zip(*rounds)]
    for workers, (rate, cores, peak) in enumerate(medians, 1):
        row(workers, f"{rate:,.0f}", f"{rate / medians[0][0]:.2f}", f"{cores:.2f}", f"{peak:.0f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 30_000)
