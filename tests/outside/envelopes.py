"""Compares another program's envelopes with lsnpipe's."""

import json
from base64 import b64encode
from collections.abc import Iterator
from typing import Any

from samples import COLUMNS

Event = dict[str, Any]
ABSENT = object()
PLACEHOLDER = b"__debezium_unavailable_value"
UNAVAILABLE = [PLACEHOLDER.decode(), PLACEHOLDER.hex(), b64encode(PLACEHOLDER).decode()]
MAX_COLUMNS = [COLUMNS[kind] for kind in ("varchar(max)", "nvarchar(max)", "varbinary(max)", "xml")]
LEGACY_COLUMNS = [COLUMNS[kind] for kind in ("text", "ntext", "image")]


def parts(value: Any) -> Any:
    """An object's members, or a schema's fields, by name."""
    return {field["field"]: field for field in value} if isinstance(value, list) else value


def differences(theirs: Any, ours: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any, Any]]:
    if type(theirs) is type(ours) and isinstance(ours, dict | list):
        theirs, ours = parts(theirs), parts(ours)
        if [name for name in theirs if name in ours] != [name for name in ours if name in theirs]:
            yield (*path, "(order)"), list(theirs), list(ours)
        for name in theirs | ours:
            yield from differences(theirs.get(name, ABSENT), ours.get(name, ABSENT), (*path, name))
    elif repr(theirs) != repr(ours):
        yield path, theirs, ours


def in_order(events: list[Event], snapshot: int) -> list[Event]:
    """A snapshot has no order; the stream has. A schema becomes one more member of its envelope."""
    events = [{**event["payload"], "schema": event["schema"]} if "payload" in event else event for event in events]
    reads = sorted(events[:snapshot], key=lambda event: (event["source"]["table"], json.dumps(event["after"])))
    return reads + events[snapshot:]
