"""What the Python halves of the checks share: connections to sqlsim, and programs that write JSON lines."""

import json
import os
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pymssql

PORT = os.environ["SQLSIM_PORT"]
PASSWORD = "Password!"
LSNPIPE = os.path.abspath(os.environ["LSNPIPE"])


def connect(port=PORT, **options):
    return pymssql.connect("127.0.0.1", "sa", PASSWORD, "shop", port=str(port), **options)


def execute(*batches):
    with connect(autocommit=True) as connection:
        for batch in batches:
            connection.cursor().execute(batch)


def pipeline(path, rest, database="shop"):
    """Writes a pipeline file, whose [source] section `rest` continues, and enables CDC for it."""
    Path(path).write_text(
        f'[source]\nhostname = "127.0.0.1"\nport = {PORT}\nusername = "sa"\npassword = "{PASSWORD}"\n'
        f'database-name = "{database}"\ntrust-server-certificate = true\n{rest}\n'
    )
    subprocess.run([LSNPIPE, "setup", path, "--apply"], check=True, stdout=subprocess.DEVNULL)


def lsnpipe(path, *arguments):
    return [LSNPIPE, "run", path, "--log-level", "warn", *arguments]


@contextmanager
def running(command, output):
    """Runs a command with its stdout in a file. Yields a function that waits for so many events, and returns all."""

    def events(count):
        deadline = time.monotonic() + 180
        while True:
            ended = process.poll() is not None
            lines = Path(output).read_bytes().split(b"\n")[:-1]
            if len(lines) >= count:
                return [json.loads(line) for line in lines]
            assert not ended and time.monotonic() < deadline, f"{command[0]} wrote {len(lines)} of {count} events"
            time.sleep(0.1)

    with open(output, "wb") as file, subprocess.Popen(command, stdout=file) as process:
        try:
            yield events
        finally:
            process.terminate()
