"""See `parquet`."""

import os
import re
import subprocess
import sys
from collections import Counter
from datetime import datetime
from pathlib import Path
from typing import Any

import duckdb
import pyarrow.fs
import pyarrow.parquet
from peers import LSNPIPE, connect, execute, lsnpipe, pipeline
from samples import COLUMNS, ROWS, insert, row

ENDPOINT = os.environ["LSNPIPE_TEST_S3"]
LOGIN = f'endpoint = "{ENDPOINT}", access-key-id = "app", secret-access-key = "app-secret"'
[QUERY] = re.findall(r"(?s)```sql\n(.*?)```", (Path(__file__).parents[2] / "docs/lake.md").read_text())
CHINOOK_KEYS = {
    name: f"{name}Id"
    for name in [
        "Album",
        "Artist",
        "Customer",
        "Employee",
        "Genre",
        "Invoice",
        "InvoiceLine",
        "MediaType",
        "Playlist",
        "Track",
    ]
} | {"PlaylistTrack": "PlaylistId, TrackId"}
CHINOOK_CHANGES = """
    UPDATE Track SET UnitPrice = UnitPrice + 0.1, Composer = NULL WHERE GenreId = 1
    DELETE PlaylistTrack WHERE PlaylistId = 8
    UPDATE PlaylistTrack SET PlaylistId = 2 WHERE PlaylistId = 17
    INSERT Genre (GenreId, Name) VALUES (26, N'Música 語')
    DELETE InvoiceLine WHERE InvoiceId % 7 = 0"""

Row = dict[str, Any]

duck = duckdb.connect(config={"autoinstall_known_extensions": False})
duck.load_extension(sys.argv[1])
duck.execute(
    "CREATE SECRET (TYPE s3, KEY_ID 'app', SECRET 'app-secret', REGION 'us-east-1', "
    f"ENDPOINT '{ENDPOINT.removeprefix('http://')}', URL_STYLE 'path', USE_SSL false)"
)


def sinks(folder: str, config: str = "") -> str:
    grants = {"local": f'"{folder}"', "s3": f'{{ url = "s3://lake/{folder}", {LOGIN} }}'}
    sink = '[[sink]]\nuse = "parquet"\nname = "{}-{}"\nallow.objects = {}\n{}\n'
    return "".join(sink.format(folder, name, grant, config) for name, grant in grants.items())


def places(folder: str) -> list[str]:
    return [folder, f"s3://lake/{folder}"]


def catch_up(path: str) -> None:
    subprocess.run(lsnpipe(path, "--until-caught-up"), check=True, timeout=300)


def by_pyarrow(place: str) -> list[Row]:
    s3 = pyarrow.fs.S3FileSystem(
        access_key="app", secret_key="app-secret", region="us-east-1", endpoint_override=ENDPOINT
    )
    files = s3 if place.startswith("s3://") else pyarrow.fs.LocalFileSystem()
    table = pyarrow.parquet.read_table(place.removeprefix("s3://"), filesystem=files)
    return sorted(table.to_pylist(), key=lambda line: line["_seq"])


def by_duckdb(place: str) -> list[Row]:
    found = duck.execute(f"FROM '{place}/*/*.parquet' ORDER BY _seq")
    return [dict(zip((column[0] for column in found.description), line)) for line in found.fetchall()]


def expected(kind: str, sample: tuple[str, Any, str], is_exact: bool) -> Any:
    literal, value, _ = sample
    is_text = is_exact and value is not None and (kind.endswith("(7)") or kind.startswith("datetimeoffset"))
    return literal.strip("'") if is_text else value


def types() -> None:
    pipeline("types.toml", 'table-name = "dbo.samples"\n' + sinks("native") + sinks("exact", 'config.times = "exact"'))
    catch_up("types.toml")
    execute(*(insert(10 + at, at) for at in range(ROWS)))
    catch_up("types.toml")
    for folder in "native", "exact":
        for place, read in ((place, read) for place in places(folder) for read in (by_pyarrow, by_duckdb)):
            lines = read(f"{place}/dbo.samples")
            assert [line["_op"] for line in lines] == ["read"] * ROWS + ["insert"] * ROWS, lines
            assert isinstance(lines[-1]["_commit_time"], datetime)
            for line in lines:
                for (kind, name), sample in zip(COLUMNS.items(), row(line["id"] % 10), strict=True):
                    found, wanted = line[name], expected(kind, sample, folder == "exact")
                    assert found == wanted and type(found) is type(wanted), (place, read, kind, found, wanted)
    wrong = "sink.native-s3.allow.objects.secret-access-key=wrong"
    checked = subprocess.run(
        [LSNPIPE, "check", "types.toml", "--set", wrong], check=False, capture_output=True, text=True
    )
    assert checked.returncode == 1 and "Check the credentials of allow.objects" in checked.stdout, checked


def chinook() -> None:
    def compare(source: Any) -> int:
        count = 0
        for table, key in CHINOOK_KEYS.items():
            source.execute(f"SELECT * FROM {table}")
            rows = Counter(source.fetchall())
            for place in places("chinook"):
                query = QUERY.replace("lake/dbo.orders", f"{place}/dbo.{table}").replace("BY id", f"BY {key}")
                assert Counter(duck.execute(query).fetchall()) == rows, f"{table} differs in {place}"
            count += rows.total()
        return count

    pipeline("chinook.toml", f"table-name = {list(CHINOOK_KEYS)}\n{sinks('chinook')}", "Chinook")
    with connect(autocommit=True) as connection:
        source = connection.cursor()
        source.execute("USE Chinook")
        catch_up("chinook.toml")
        assert compare(source) == 15_607
        source.execute(CHINOOK_CHANGES)
        catch_up("chinook.toml")
        compare(source)
        # The log never has this delete, so only the resync's truncate can remove these rows.
        source.execute("EXEC sys.sp_cdc_disable_table 'dbo', 'Album', 'all'; DELETE Album WHERE AlbumId > 300")
        for command in ["setup", "chinook.toml", "--apply"], ["resync", "chinook.toml", "dbo.Album"]:
            subprocess.run([LSNPIPE, *command], check=True, stdout=subprocess.DEVNULL)
        catch_up("chinook.toml")
        print(f"DuckDB rebuilds Chinook from a folder and from S3: {compare(source)} rows after changes and a resync")


types()
print("pyarrow and DuckDB read every type from a folder and from S3")
if Path(sys.argv[2]).exists():
    chinook()
