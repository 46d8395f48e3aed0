use serde_json::{Value as Json, json};

use super::*;
use crate::event::{Format, Style};

const PLACEHOLDER: &str = "__debezium_unavailable_value";

fn message(key: Json, value: Json) -> Received {
    let bytes = |json: Json| (!json.is_null()).then(|| json.to_string().into_bytes());
    Received { key: bytes(key), value: bytes(value), ..Received::default() }
}

fn envelope(fields: Json, connector: &str, op: &str, before: Json, after: Json) -> Json {
    let source = json!({"version": "3.6.3.Final", "connector": connector, "db": "shop", "table": "t", "ts_ms": 5});
    let row = json!({"type": "struct", "fields": fields, "optional": true, "field": "after"});
    json!({
        "schema": {"type": "struct", "fields": [row]},
        "payload": {"before": before, "after": after, "source": source, "op": op},
    })
}

/// Each row as its kind and its cells.
fn rows(batch: &Batch) -> Vec<String> {
    let cells = |row| Vec::from_iter((0..batch.columns.len()).map(|at| batch.value(row, at).to_string())).join("|");
    (0..batch.len()).map(|row| format!("{:?} {}", batch.kinds[row], cells(row))).collect()
}

fn one_cell(mut schema: Json, value: Json) -> Result<Batch> {
    schema["field"] = "v".into();
    let value = envelope(json!([schema]), "postgresql", "r", Json::Null, json!({"v": value}));
    Ok(Decoder::new(PLACEHOLDER).decode(&message(Json::Null, value))?.unwrap())
}

fn fixture(text: &str) -> impl Iterator<Item = Json> {
    text.lines().map(|line| serde_json::from_str(line).unwrap())
}

#[test]
fn debeziums_recorded_messages_become_rows() {
    let (mut decoder, mut all) = (Decoder::new(PLACEHOLDER), Vec::new());
    for sample in fixture(include_str!("../../../tests/fixtures/debezium-envelopes.jsonl")) {
        let decoded = decoder.decode(&message(sample["key_with_schema"].clone(), sample["value_with_schema"].clone()));
        all.extend(decoded.unwrap().iter().flat_map(rows));
    }
    let expected = [
        "Read 1|Ann|10.50|long note one",
        "Read 2|Bob 😀|NULL|NULL",
        "Insert 3|Cy|-1.00|long note three",
        "UpdateBefore 1|Ann|10.50|NULL",
        "UpdateAfter 1|Ann|11.75|long note one",
        "UpdateBefore 1|Ann|11.75|long note one",
        "UpdateAfter 1|Ann|11.75|new note",
        "Delete 3|Cy|-1.00|long note three",
        "Insert 30|Cy|-1.00|long note three",
        "Delete 2|Bob 😀|NULL|NULL",
        "Read 1",
        "UpdateBefore 1|1|(unavailable)|(unavailable)|NULL|NULL|(unavailable)",
    ];
    assert_eq!(all[..expected.len()], expected);
    assert_eq!(all.len(), 19);
}

#[test]
fn each_value_that_debezium_wrote_is_written_back_the_same() {
    let samples = fixture(include_str!("../../../tests/fixtures/debezium-values.jsonl"));
    let usual = |sample: &Json| sample["options"] == json!({}) && sample["schema"].is_object();
    let mut count = 0;
    for sample in samples.filter(usual).filter(|sample| !sample["json"].is_null()) {
        let mut schema = sample["schema"].clone();
        schema["field"] = "v".into();
        let value = envelope(json!([schema]), "sqlserver", "r", Json::Null, json!({"v": sample["json"]}));
        let batch = Decoder::new(PLACEHOLDER).decode(&message(Json::Null, value));
        // Debezium shifts the earliest dates into a year that no calendar here has.
        if sample["json"].as_str().is_some_and(|text| text.starts_with("0000-")) {
            assert!(batch.is_err(), "{sample}");
            continue;
        }
        let messages = crate::json::Json::default().messages(&batch.context(sample.clone()).unwrap().unwrap(), 0);
        let written: Json = serde_json::from_slice(messages.bytes(&messages.list[0].value).unwrap()).unwrap();
        // Java can write more digits than a float needs.
        let exact = |json: &Json| {
            if sample["sql_type"] == "real" { json!(json.as_f64().unwrap() as f32) } else { json.clone() }
        };
        assert_eq!(exact(&written["after"]["v"]), exact(&sample["json"]), "{sample}");
        count += 1;
    }
    assert_eq!(count, 74);
}

#[test]
fn logical_types_of_other_databases_keep_their_values() {
    let named = |kind: &str, name: &str| json!({"type": kind, "name": format!("io.debezium.{name}")});
    let decimal = |parameters| json!({"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": parameters});
    let wide = || decimal(json!({"scale": "2", "connect.decimal.precision": "65"}));
    let uuid = "0F8FAD5B-D9CB-469F-A165-70867728950E";
    let cases = [
        (json!({"type": "int8"}), json!(-128), "int64 -128"),
        (named("int32", "time.Date"), json!(-719_162), "date 0001-01-01"),
        (named("int64", "time.MicroTime"), json!(86_399_999_999_i64), "time(6) 23:59:59.999999"),
        (named("int64", "time.MicroTimestamp"), json!(-1), "timestamp(6) 1969-12-31T23:59:59.999999"),
        (named("string", "time.IsoTimestamp"), json!("2024-02-29T01:02:03Z"), "timestamp(6) 2024-02-29T01:02:03"),
        (
            named("string", "time.ZonedTimestamp"),
            json!("2024-01-01T00:00:00.5Z"),
            "timestamp-tz(6) 2024-01-01T00:00:00.5Z",
        ),
        (named("string", "time.ZonedTime"), json!("10:15:30Z"), "text 10:15:30Z"),
        (named("int32", "time.Year"), json!(2155), "int64 2155"),
        (named("string", "data.Uuid"), json!(uuid.to_lowercase()), &format!("uuid {uuid}")),
        (named("string", "data.Json"), json!("{\"a\": 1}"), "text {\"a\": 1}"),
        (named("bytes", "data.Bits"), json!("BQ=="), "bytes 05"),
        (named("struct", "data.VariableScaleDecimal"), json!({"scale": 3, "value": "/w=="}), "text -0.001"),
        (json!({"type": "array"}), json!([1, null]), "text [1,null]"),
        (decimal(json!({"scale": "0"})), json!("AP//////////"), "decimal(38,0) 18446744073709551615"),
        (decimal(json!({"scale": "8"})), json!(1e-8), "decimal(38,8) 0.00000001"),
        (decimal(json!({"scale": "-2", "connect.decimal.precision": "3"})), json!("gA=="), "decimal(5,0) -12800"),
        // 2 to the power of 128, and its negative.
        (wide(), json!("AQAAAAAAAAAAAAAAAAAAAAA="), "text 3402823669209384634633746074317682114.56"),
        (wide(), json!("/wAAAAAAAAAAAAAAAAAAAAA="), "text -3402823669209384634633746074317682114.56"),
    ];
    for (schema, value, expected) in cases {
        let batch = one_cell(schema, value).unwrap();
        assert_eq!(format!("{} {}", batch.table.columns[0].data_type, batch.value(0, 0)), expected);
    }
    let unfit = [
        (json!({"type": "double"}), json!("NaN")),
        (json!({"type": "int32"}), Json::Null),
        (named("int64", "time.MicroTime"), json!(-1)),
        (named("int64", "time.MicroTimestamp"), json!(9_223_372_036_825_200_000_i64)),
        (named("string", "time.ZonedTimestamp"), json!("infinity")),
        (named("string", "time.ZonedTimestamp"), json!("2024-01-01T00:00:00+é")),
        (decimal(json!({"scale": "0", "connect.decimal.precision": "2"})), json!("ZA==")),
        (decimal(json!({"scale": "2147483647"})), json!("AQ==")),
    ];
    for (schema, value) in unfit {
        assert!(one_cell(schema, value.clone()).unwrap_err().to_string().contains("can't hold its value"), "{value}");
    }
}

#[test]
fn what_postgresql_did_not_log_is_unavailable_and_a_lone_tombstone_deletes() {
    let fields = json!([
        {"type": "int32", "field": "id"},
        {"type": "int32", "field": "qty"},
        {"type": "string", "field": "note", "optional": true},
    ]);
    let mut decoder = Decoder::new(PLACEHOLDER);
    let mut read = |op: &str, before: Json, after: Json| {
        let value = if op.is_empty() { Json::Null } else { envelope(fields.clone(), "postgresql", op, before, after) };
        let decoded = decoder.decode(&message(json!({"id": 1}), value));
        decoded.map_or_else(|error| vec![error.to_string()], |batch| batch.iter().flat_map(rows).collect())
    };
    let (none, key_only) = (|| Json::Null, "1|(unavailable)|(unavailable)");
    assert_eq!(read("", none(), none()), [UnknownTable.to_string()]);
    let toasted = || json!({"id": 1, "qty": 2, "note": PLACEHOLDER});
    assert_eq!(read("u", none(), toasted()), [&format!("UpdateBefore {key_only}"), "UpdateAfter 1|2|(unavailable)"]);
    assert!(read("c", none(), toasted())[0].contains("without its value of note"));
    assert_eq!(read("d", json!({"id": 1, "qty": 0, "note": null}), none()), [format!("Delete {key_only}")]);
    assert!(read("", none(), none()).is_empty());
    assert_eq!(read("", none(), none()), [format!("Delete {key_only}")]);
    let row = |id: i32| json!({"id": id, "qty": 7, "note": null});
    assert_eq!(read("u", row(2), row(1)), ["Delete 2|7|NULL", "Insert 1|7|NULL"]);
}

#[test]
fn own_messages_keep_unavailable_values_apart_from_nulls_and_from_the_placeholders_text() {
    let text =
        format!(r#"{{"op":"u","before":{{"id":1,"n":null,"t":"a"}},"after":{{"id":1,"n":2,"t":"{PLACEHOLDER}x"}}}}"#);
    let mut batch = crate::json::read_events(&text).unwrap().remove(0);
    Arc::make_mut(&mut batch.table).key = vec!["id".into()];
    batch.reduce_to_key(|row| row == 0);
    let (placeholder, style) = (format!("{PLACEHOLDER}x"), Style { debezium_keys: false, registry: false });
    let decode = |type_headers: bool| {
        let json =
            crate::json::Json { type_headers, value_schemas: true, placeholder: placeholder.clone(), ..<_>::default() };
        let messages = json.convert(&batch, 0, style).unwrap().messages;
        let (only, bytes) = (&messages.list[0], |span| messages.bytes(span).map(Vec::from));
        let headers = only.extras.clone().unwrap_or_default().headers;
        let received = Received { key: bytes(&only.key), value: bytes(&only.value), headers, ..Received::default() };
        Decoder::new(&placeholder).decode(&received)
    };
    let read = decode(true).unwrap().unwrap();
    assert_eq!((rows(&read), &read.table), (rows(&batch), &batch.table));
    assert!(decode(false).unwrap_err().is::<Untyped>());
}
