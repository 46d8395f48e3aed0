//! The plugins inside the binary. They are ordinary components, built by `plugins/build`.

pub struct Bundled {
    pub name: &'static str,
    pub role: &'static str,
    pub summary: &'static str,
    pub bytes: &'static [u8],
}

macro_rules! bundled {
    ($($name:literal $role:literal $summary:literal)*) => {
        &[$(Bundled {
            name: $name,
            role: $role,
            summary: $summary,
            bytes: include_bytes!(concat!("../../plugins/dist/", $name, ".wasm")),
        }),*]
    };
}

pub static BUNDLED: &[Bundled] = bundled! {
    "where" "filter" "Keeps the rows for which a SQL condition is true"
    "mask" "transform" "Redacts or hashes columns, or keeps their last characters"
    "columns" "transform" "Keeps, drops and renames columns, and declares a key"
    "compute" "transform" "Adds or replaces columns with SQL expressions"
    "route" "transform" "Renames, merges and copies tables"
    "metadata" "transform" "Adds database_name, schema_name, table_name and op_ts"
    "counter" "transform" "Numbers each table's events, keeping the count as plugin state"
    "flat-json" "deserializer" "One flat JSON object an event"
    "flink-json" "deserializer" "Messages as Flink's Kafka connectors write them"
    "csv" "deserializer" "CSV that is safe to open in a spreadsheet"
    "avro" "deserializer" "Avro container files, or Confluent's framing"
    "print" "sink" "Writes to standard output"
    "file" "sink" "Writes rolled files, exactly once"
    "sql" "sink" "Keeps a copy in MySQL, MariaDB, PostgreSQL or SQLite, exactly once"
    "kafka" "sink" "Writes to Kafka in transactions"
    "parquet" "sink" "Writes changelogs to a folder, S3, Azure or GCS, exactly once"
    "iceberg" "sink" "Keeps Iceberg tables through a REST catalog, exactly once"
    "http" "sink" "POSTs batches with idempotency keys"
};
