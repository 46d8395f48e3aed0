"""The status page, as an operator uses it. Runs in an empty folder."""

import copy
import re
import shutil
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from peers import LSNPIPE, execute, pipeline
from playwright.sync_api import Browser, Locator, Page, Route, expect, sync_playwright

SHOTS = Path(sys.argv[1])
DEMO = Path(LSNPIPE).parent / "examples/demo"
MARKUP = "<script>alert(1)</script>"
PRIVATE = "<img src=x onerror=alert(2)>"
MASK = 'import { onRow } from "lsnpipe";\nonRow((row) => { %s; row.email = "***"; });\n'
PIPELINE = f"""table-name = ["dbo.customers", "dbo.orders", "dbo.[{MARKUP}]"]
[[plugin]]
use = "hide-email.js"
tables = ["dbo.customers"]
[[plugin]]
name = "large-orders"
use = "where"
tables = ["dbo.orders"]
config.condition = "1000 / total < 100"
on-error = "dead-letter"
[[sink]]
name = "warehouse"
use = "sql"
allow.sql = "sqlite://warehouse.db"
[[sink]]
name = "search"
use = "sql"
allow.sql = "sqlite://search.db"
"""


def command(*arguments: str) -> str:
    return subprocess.run([LSNPIPE, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def warehouse(statement: str) -> list[tuple[object, ...]]:
    with closing(sqlite3.connect("warehouse.db", timeout=60, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def wait_for(what: str, holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + 180
    while not holds():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)


@contextmanager
def host(*arguments: str | Path) -> Iterator[subprocess.Popen[bytes]]:
    log = Path("host.log")
    with log.open("wb") as file, subprocess.Popen(arguments, stdout=file, stderr=file) as process:
        try:
            wait_for("the host", lambda: "for the status page" in log.read_text() or process.poll() is not None)
            yield process
        except BaseException:
            print(log.read_text()[-4000:], file=sys.stderr)
            raise
        finally:
            process.terminate()


@contextmanager
def tab(browser: Browser, address: str) -> Iterator[Page]:
    """Fails on an exception, an alert, a breach of the page's policy, or a request to anywhere else."""
    faults: list[object] = []
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog))
        page.on("console", lambda line: faults.extend(re.findall(r".*Content Security Policy.*", line.text)))
        page.on("request", lambda sent: faults.extend([] if sent.url.startswith("http://127.0.0.1:") else [sent.url]))
        page.goto(address)
        try:
            yield page
        except BaseException:
            print(faults, page.locator("body").inner_text(), file=sys.stderr)
            raise
    assert not faults, faults


def address(file: str = "shop.toml") -> str:
    return command("open", file, "--no-browser").strip()


def problem(page: Page, title: str) -> Locator:
    card = page.locator("article").filter(has=page.get_by_role("heading", name=re.compile(title)))
    expect(card).to_be_visible()
    return card


def all_is_well(page: Page) -> None:
    problem(page, "Up to date|Changes are flowing")


def confirm(page: Page, within: Locator, label: str) -> None:
    within.get_by_role("button", name=label, exact=True).click()
    page.get_by_role("dialog").get_by_role("button", name=label, exact=True).click()
    expect(page.get_by_role("dialog")).to_be_hidden()


def shoot(page: Page, name: str) -> None:
    """Also on a phone in the dark, where nothing may stick out sideways."""
    page.screenshot(path=SHOTS / f"{name}.png", full_page=True)
    page.set_viewport_size({"width": 360, "height": 740})
    page.emulate_media(color_scheme="dark")
    page.screenshot(path=SHOTS / f"{name}-phone.png", full_page=True)
    assert page.evaluate("() => document.documentElement.scrollWidth") == 360
    page.set_viewport_size({"width": 1280, "height": 800})
    page.emulate_media(color_scheme="light")


def table_named_like_a_script_is_text(page: Page) -> None:
    all_is_well(page)
    expect(page.get_by_role("region", name="Copies").get_by_text(MARKUP)).to_have_count(2)
    assert page.locator("body script").count() == 0


def paused_sink_shows_its_cause_and_is_resumed_by_keyboard(page: Page) -> None:
    warehouse("CREATE UNIQUE INDEX one_each ON customers (name)")
    execute("INSERT customers VALUES (777123, 'Ada', 'second@example.com')")
    card = problem(page, "The sink warehouse is paused")
    expect(card).to_contain_text("Its target rejected a row")
    expect(card).to_contain_text("lsnpipe resume shop.toml warehouse")
    assert "777123" not in page.content() and "Needs you" in page.title()
    shoot(page, "paused")
    card.get_by_role("button", name="Show the whole error").click()
    expect(card).to_contain_text("777123")

    warehouse("DROP INDEX one_each")
    sent: list[str] = []
    page.on("request", lambda request: sent.extend([request.url] if request.method == "POST" else []))
    for keys in ["Tab", "Enter", "Enter"], ["Enter", "Tab", "Enter"]:
        assert not sent, "the first answer, Cancel, must send nothing"
        for key in keys:
            page.keyboard.press(key)
    all_is_well(page)
    wait_for("the row", lambda: warehouse("SELECT 1 FROM customers WHERE id = 777123"))


def failing_plugin_is_rolled_back_and_its_copies_resynced(page: Page) -> None:
    Path("second.js").write_text(MASK % 'if (row.id === 3) throw new Error("unlucky"); row.name += "!"')
    command("plugin", "swap", "shop.toml", "hide-email", "second.js")
    execute("INSERT customers VALUES (2, 'Bao', 'bao@example.com')")
    wait_for("the new version", lambda: warehouse("SELECT 1 FROM customers WHERE name = 'Bao!'"))
    execute("INSERT customers VALUES (3, 'Chidi', 'chidi@example.com')")
    card = problem(page, "The plugin hide-email is paused")
    shoot(page, "plugin")
    confirm(page, card, "Roll back")
    expect(card).to_be_hidden()
    confirm(page, problem(page, "2 copies are stale"), "Resync")
    all_is_well(page)
    assert warehouse("SELECT name, email FROM customers WHERE id IN (2, 3)") == [("Bao", "***"), ("Chidi", "***")]


def dead_letter_shows_its_row_only_when_asked(page: Page) -> None:
    execute(f"INSERT orders VALUES (9007199254740993, '{PRIVATE}', 0)")
    card, letters = problem(page, "1 event has been set aside"), page.get_by_role("region", name="Dead letters")
    expect(letters).to_contain_text("large-orders")
    assert "onerror" not in page.content()
    letters.get_by_role("button", name="Show the row").click()
    expect(letters).to_contain_text(f'"item": "{PRIVATE}"')
    expect(letters).to_contain_text('"id": 9007199254740993')
    shoot(page, "letters")
    execute("UPDATE orders SET total = 50 WHERE total = 0")
    problem(page, "2 events have been set aside")
    confirm(page, page.locator("article"), "Replay all")
    expect(card).to_be_hidden()
    all_is_well(page)


def paused_table_is_resynced_and_shows_its_progress(page: Page) -> None:
    file = Path("shop.toml")
    slow = "scan.incremental.snapshot = { max-rows-per-second = 10, chunk.size = 10 }\ntable-name"
    file.write_text(file.read_text().replace("table-name", slow))
    command("reload", "shop.toml")
    execute("EXEC sys.sp_cdc_disable_table 'dbo', 'orders', 'all'")
    card = problem(page, "The table dbo.orders is paused")
    execute("EXEC sys.sp_cdc_enable_table 'dbo', 'orders', @role_name = NULL")
    confirm(page, card, "Resync")
    expect(page.get_by_role("region", name="Snapshots")).to_contain_text(re.compile(r"dbo\.orders.*about .* left"))
    shoot(page, "snapshot")


def many_databases_that_fail_alike_are_one_problem(page: Page) -> None:
    """The host's own answer, with its database multiplied."""

    def multiply(route: Route) -> None:
        overview = route.fetch().json()
        parts, readings = overview["status"]["parts"], overview["readings"]
        part, reading = (next(one for one in found if one["kind"] == "database") for found in (parts, readings))
        for name in (f"tenant_{number}" for number in range(1, 200)):
            why = f"can't reach {name}"
            down = {"state": "retrying", "cause": why, "summary": why} if name.endswith("7") else {}
            parts.append(copy.copy(part) | {"name": name} | down)
            readings.append(reading | {"name": name})
        route.fulfill(json=overview)

    page.route("**/page/overview", multiply)
    problem(page, "20 databases are retrying")
    rows = page.get_by_role("list", name="Databases, worst first").get_by_role("listitem")
    expect(rows).to_have_text([re.compile("retrying")] * 6)
    shoot(page, "databases")
    page.get_by_label("Find a database").press_sequentially("_150")
    expect(rows).to_have_text([re.compile("tenant_150")])
    page.unroute_all(behavior="ignoreErrors")


def address_works_once_and_the_token_is_kept_nowhere_else(browser: Browser, page: Page, used: str) -> None:
    token = Path("shop.state/admin-token").read_text()
    assert "#" not in page.url and not page.context.cookies() and token not in Path("host.log").read_text()
    page.reload()
    all_is_well(page)
    with tab(browser, used) as other:
        expect(other.get_by_role("alert").first).to_contain_text("That no longer works")
        assert "warehouse" not in other.content()
        other.get_by_label("Or paste the address").fill(address())
        other.keyboard.press("Enter")
        all_is_well(other)


def another_origin_can_neither_frame_it_nor_drive_it(page: Page, own: str) -> None:
    """The host's open route, by another name, stands for that origin."""
    base = own.partition("#")[0]
    with page.context.new_page() as other:
        other.goto(base.replace("127.0.0.1", "localhost") + "live")
        with other.expect_response(base + "control") as answer:
            post = "to => fetch(to, {method: 'POST', mode: 'no-cors', credentials: 'include', body: '{}'})"
            other.evaluate(post, base + "control")
        assert answer.value.status == 401
        with other.expect_console_message(lambda line: "frame-ancestors" in line.text):
            other.evaluate("src => document.body.append(Object.assign(document.createElement('iframe'), {src}))", base)


def shop(browser: Browser) -> None:
    orders = ", ".join(f"({number}, 'kettle', 25)" for number in range(1, 1000))
    execute(
        "CREATE TABLE customers (id int PRIMARY KEY, name nvarchar(50), email varchar(100))",
        "CREATE TABLE orders (id bigint PRIMARY KEY, item nvarchar(50), total int)",
        f"CREATE TABLE [{MARKUP}] (id int PRIMARY KEY)",
        f"INSERT customers VALUES (1, 'Ada', 'ada@example.com'); INSERT orders VALUES {orders}",
    )
    Path("hide-email.js").write_text(MASK % "")
    pipeline("shop.toml", PIPELINE)
    with host(LSNPIPE, "run", "shop.toml", "--set", "on-failure=pause") as process:
        first = address()
        with tab(browser, first) as page:
            table_named_like_a_script_is_text(page)
            address_works_once_and_the_token_is_kept_nowhere_else(browser, page, first)
            another_origin_can_neither_frame_it_nor_drive_it(page, first)
            paused_sink_shows_its_cause_and_is_resumed_by_keyboard(page)
            failing_plugin_is_rolled_back_and_its_copies_resynced(page)
            dead_letter_shows_its_row_only_when_asked(page)
            paused_table_is_resynced_and_shows_its_progress(page)
            many_databases_that_fail_alike_are_one_problem(page)
            process.kill()
            problem(page, "The host has gone")
            expect(page.get_by_role("button", name="Roll back")).to_be_disabled()
            shoot(page, "gone")


def one_of_many_databases_is_opened_and_mended(browser: Browser) -> None:
    for name in ("north", "south"):
        execute(f"CREATE DATABASE {name}", f"USE {name}", "CREATE TABLE item (id int PRIMARY KEY, qty int)")
    source = Path("shop.toml").read_text().partition("database-name")[0]
    Path("many.toml").write_text(
        f"on-failure = 'pause'\n{source}database-name = ['north', 'south']\ntrust-server-certificate = true\n"
        "table-name = 'item'\n[[sink]]\nname = 'warehouse'\nuse = 'sql'\nallow.sql = 'sqlite://warehouse.db'\n"
        "config.schema = '{database}'\n"
    )
    command("setup", "many.toml", "--apply")
    warehouse("CREATE TABLE south_item (id int PRIMARY KEY, qty int)")
    warehouse("CREATE TRIGGER refuse BEFORE INSERT ON south_item BEGIN SELECT RAISE(ABORT, 'too many'); END")
    with host(LSNPIPE, "run", "many.toml"), tab(browser, address("many.toml")) as page:
        all_is_well(page)
        execute("USE south", "INSERT item VALUES (1, 9)")
        card = problem(page, "The database south has a problem")
        shoot(page, "tenants")
        card.get_by_role("button", name="south").click()
        card = problem(page, "The sink warehouse is paused")
        warehouse("DROP TRIGGER refuse")
        confirm(page, card, "Resume")
        wait_for("the row", lambda: warehouse("SELECT * FROM south_item") == [(1, 9)])
        page.get_by_role("button", name="All databases").click()
        expect(page.get_by_role("region", name="Databases").get_by_role("row")).to_have_count(3)
        all_is_well(page)


def live_demo_follows_its_script(browser: Browser) -> None:
    log, script = Path("host.log"), Path("target/demo/hide-email.js")
    with host(DEMO, "--live"), tab(browser, address("target/demo/demo.toml")) as page:
        problem(page, "Changes are flowing")
        wait_for("a masked row", lambda: '"email":"***@example.com"' in log.read_text())
        script.write_text(script.read_text().replace("***@", "hidden@"))
        wait_for("the edit", lambda: '"email":"hidden@example.com"' in log.read_text())
        problem(page, "2 copies are stale")
        shoot(page, "demo")


expect.set_options(timeout=120_000)
with sync_playwright() as playwright, playwright.chromium.launch(executable_path=shutil.which("chromium")) as chromium:
    shop(chromium)
    one_of_many_databases_is_opened_and_mended(chromium)
    live_demo_follows_its_script(chromium)
print("the status page passes")
