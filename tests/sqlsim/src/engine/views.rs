//! Catalog views. Each has only columns that Microsoft documents, though not all of those.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use super::capture::Instance;
use super::cdc_procedures::{JOB_COLUMNS, job_settings};
use super::server::State;
use super::storage::Column;
use super::{Database, Session, Table};
use crate::data::{Base, Result, Value, error};

macro_rules! row {
    ($($cell:expr),* $(,)?) => { vec![$(Value::from($cell)),*] };
}
pub(super) use row;

pub fn table(header: &str, rows: impl IntoIterator<Item = Vec<Value>>) -> Table {
    Table::fixed(Column::list(header), rows)
}

/// These change only with the catalog's version.
const STABLE: [&str; 10] = [
    "sys.objects",
    "sys.tables",
    "sys.schemas",
    "sys.columns",
    "sys.indexes",
    "sys.index_columns",
    "cdc.change_tables",
    "cdc.captured_columns",
    "cdc.index_columns",
    "cdc.ddl_history",
];

/// These have a row for each database, so making them anew for each statement would cost the square of that.
const SERVER_WIDE: [&str; 2] = ["sys.databases", "sys.database_recovery_status"];

impl Session {
    fn server_view(&self, state: &State, database: &Database, name: String) -> Result<Option<Arc<Table>>> {
        let mut shown = DefaultHasher::new();
        self.server.settings.read().availability_group.hash(&mut shown);
        for d in state.databases.values() {
            (&d.name, d.id, d.cdc.mapping.is_some(), d.collation.name, d.reads_versions).hash(&mut shown);
            (d.created, d.recovery_fork, d.forked_from).hash(&mut shown);
        }
        let (version, key) = (shown.finish() as i64, [String::new(), String::new(), name]);
        let mut views = self.server.views.lock();
        if views.get(&key).is_none_or(|(old, _)| *old != version)
            && let Some(view) = self.live_view(state, database, &key[2])?
        {
            views.insert(key.clone(), (version, view.into()));
        }
        Ok(views.get(&key).map(|(_, view)| view.clone()))
    }

    pub fn view(&self, name: &[String]) -> Result<Option<Arc<Table>>> {
        if matches!(name, [_, schema, _] if schema.eq_ignore_ascii_case("information_schema")) {
            self.qualify(name)?;
        }
        let name = name[name.len().saturating_sub(2)..].join(".").to_lowercase();
        let state = self.server.state.read();
        let database =
            state.database(&self.database, self.behind).ok_or_else(|| error(911, "The database has been dropped."))?;
        if SERVER_WIDE.contains(&&*name) {
            return self.server_view(&state, database, name);
        }
        if !STABLE.contains(&&*name) {
            return Ok(self.live_view(&state, database, &name)?.map(Arc::new));
        }
        if let Some(object) = name.strip_prefix("cdc.") {
            let mapping = database.cdc.mapping.ok_or_else(|| error(208, format!("Invalid object name '{name}'.")))?;
            self.require_on(
                database,
                "select",
                &Table::new(0, "cdc", object, Vec::new(), Vec::new(), database.tables[&mapping].created),
            )?;
        }
        let (mut views, key) = (self.server.views.lock(), [self.database.clone(), self.login.clone(), name.clone()]);
        if views.get(&key).is_none_or(|(version, _)| *version != database.version) {
            views.insert(
                key.clone(),
                (
                    database.version,
                    if name.starts_with("cdc.") {
                        cdc_view(database, &name)
                    } else {
                        self.schema_view(database, &name)
                    }
                    .into(),
                ),
            );
        }
        Ok(Some(views[&key].1.clone()))
    }

    fn schema_view(&self, database: &Database, name: &str) -> Table {
        let visible = || database.tables.values().filter(|table| database.security.shows(&self.login, table));
        let indexes =
            || visible().flat_map(|table| (1i64..).zip(&table.indexes).map(move |(id, index)| (table, id, index)));
        let object = |t: &Table| {
            row![
                t.id,
                &t.name,
                database.schemas.iter().position(|name| *name == t.schema).map(|at| at + 1),
                "U ",
                t.created,
                t.modified,
                t.schema == "cdc"
            ]
        };
        const OBJECT: &str = "object_id int, name sysname, schema_id int, type char(2), create_date datetime, modify_date datetime, is_ms_shipped bit";
        match name {
            "sys.objects" => table(OBJECT, visible().map(object)),
            "sys.tables" => table(
                &format!("{OBJECT}, is_tracked_by_cdc bit"),
                visible().map(|t| [object(t), row![database.cdc.tracks(t.id)]].concat()),
            ),
            "sys.schemas" => {
                table("schema_id int, name sysname", (1i64..).zip(&database.schemas).map(|(id, name)| row![id, name]))
            }
            "sys.indexes" => table(
                "object_id int, name sysname, index_id int, is_unique bit, is_primary_key bit, has_filter bit, is_disabled bit, is_hypothetical bit",
                indexes().map(|(t, id, index)| {
                    row![t.id, index.name.as_ref(), id, true, index.primary, false, false, false]
                }),
            ),
            "sys.index_columns" => table(
                "object_id int, index_id int, column_id int, key_ordinal tinyint",
                indexes().flat_map(|(t, id, index)| {
                    (1i64..).zip(&index.columns).map(move |(ordinal, name)| {
                        row![t.id, id, t.position(name).ok().map(|at| t.columns[at].id), ordinal]
                    })
                }),
            ),
            _ => table(
                "object_id int, name sysname, column_id int, system_type_id tinyint, user_type_id int, max_length smallint, precision tinyint, \
                 scale tinyint, collation_name sysname, is_nullable bit, is_identity bit, is_computed bit, is_masked bit, default_object_id int",
                visible().flat_map(|t| t.columns.iter().map(move |c| (t.id, c, c.ty))).map(|(id, c, ty)| {
                    let sizes = [
                        ty.ids().0,
                        c.alias.unwrap_or(ty.ids().1),
                        ty.max_length().into(),
                        ty.precision.into(),
                        ty.scale.into(),
                    ]
                    .map(Value::Int);
                    [
                        row![id, &c.name, c.id],
                        sizes.into(),
                        row![
                            ty.is_text().then_some(ty.collation.name),
                            c.nullable,
                            c.identity.is_some(),
                            c.computed.is_some(),
                            c.masked,
                            c.default_id(id)
                        ],
                    ]
                    .concat()
                }),
            ),
        }
    }

    fn live_view(&self, state: &State, database: &Database, name: &str) -> Result<Option<Table>> {
        let (settings, databases) = (self.server.settings.read().clone(), state.databases.values());
        let (is_sa, sees_state) =
            (self.login == "sa", database.security.allows(&self.login, "view database state", None));
        let policies = database
            .security
            .policies
            .iter()
            .filter(|_| database.security.allows(&self.login, "view definition", None));
        let visible = || database.tables.values().filter(|table| database.security.shows(&self.login, table));
        Ok(Some(match name {
            "sys.dm_server_services" if !is_sa => {
                return Err(error(
                    300,
                    "VIEW SERVER STATE permission was denied on object 'server', database 'master'.",
                ));
            }
            "dbo.cdc_jobs" if !is_sa => {
                return Err(error(
                    229,
                    "The SELECT permission was denied on the object 'cdc_jobs', database 'msdb', schema 'dbo'.",
                ));
            }
            "sys.dm_cdc_log_scan_sessions" | "sys.dm_cdc_errors" | "sys.dm_db_partition_stats" if !sees_state => {
                return Err(error(262, "VIEW DATABASE STATE permission denied."));
            }
            "dbo.sysdatabases" => table("name sysname", databases.map(|d| row![&d.name])),
            "sys.databases" => table(
                "name sysname, database_id int, is_cdc_enabled bit, replica_id uniqueidentifier, collation_name sysname, is_read_committed_snapshot_on bit, \
                 create_date datetime, source_database_id int",
                databases.map(|d| {
                    row![
                        &d.name,
                        d.id,
                        d.cdc.mapping.is_some(),
                        settings.availability_group.then_some(Value::Guid([7; 16])),
                        d.collation.name,
                        d.reads_versions,
                        d.created,
                        Value::Null
                    ]
                }),
            ),
            "sys.database_recovery_status" => table(
                "database_id int, recovery_fork_guid uniqueidentifier, first_recovery_fork_guid uniqueidentifier, fork_point_lsn numeric(25,0)",
                databases.map(|d| {
                    let (first, point) =
                        d.forked_from.map_or((d.recovery_fork, Value::Null), |(fork, at)| (fork, at.decimal()));
                    row![d.id, Value::Guid(d.recovery_fork), Value::Guid(first), point]
                }),
            ),
            "sys.configurations" => {
                let value = Value::Variant((Base::Int.into(), Value::Int(65_536)).into());
                table("name nvarchar(35), value_in_use sql_variant", [row!["max text repl size (B)", value]])
            }
            "sys.security_policies" => {
                table("object_id int, name sysname, is_enabled bit", policies.map(|p| row![p.id, &p.name, p.on]))
            }
            "sys.security_predicates" => table(
                "object_id int, target_object_id int, predicate_type int",
                policies.map(|p| row![p.id, p.table, 0i64]),
            ),
            "sys.filegroups" => table(
                "data_space_id int, name sysname",
                (1i64..).zip(&database.filegroups).map(|(id, name)| row![id, name]),
            ),
            "sys.database_files" => table("data_space_id int", database.files.iter().map(|at| row![at + 1])),
            "sys.partitions" => table(
                "object_id int, index_id int, rows bigint, partition_id bigint, hobt_id bigint, partition_number int",
                database
                    .tables
                    .values()
                    .map(|t| row![t.id, !t.key.is_empty(), t.rows.len(), t.partition, t.partition, 1i64]),
            ),
            "sys.dm_db_partition_stats" => table(
                "partition_id bigint, object_id int, index_id int, partition_number int, row_count bigint",
                visible().map(|t| row![t.partition, t.id, !t.key.is_empty(), 1i64, t.rows.len()]),
            ),
            "information_schema.tables" => table(
                "TABLE_CATALOG nvarchar(128), TABLE_SCHEMA nvarchar(128), TABLE_NAME sysname, TABLE_TYPE varchar(10)",
                visible().map(|t| row![&database.name, &t.schema, &t.name, "BASE TABLE"]),
            ),
            "sys.dm_server_services" => table(
                "servicename nvarchar(256), status int",
                [row!["SQL Server Agent (MSSQLSERVER)", if settings.agent_running { 4i64 } else { 1 }]],
            ),
            "dbo.cdc_jobs" => table(
                &format!("database_id int, {JOB_COLUMNS}"),
                databases.flat_map(|d| job_settings(&d.cdc).into_iter().map(|job| [row![d.id], job].concat())),
            ),
            "sys.dm_cdc_errors" => table(
                "session_id int, entry_time datetime, error_number int, error_message nvarchar(1024)",
                database.cdc.scans.iter().filter_map(|scan| {
                    let (number, message) = scan.error.as_ref()?;
                    Some(row![scan.id, scan.time, *number, message])
                }),
            ),
            "sys.dm_cdc_log_scan_sessions" => table(
                "session_id int, start_time datetime, end_time datetime, scan_phase nvarchar(200), error_count int, start_lsn nvarchar(23), \
                 tran_count bigint, log_record_count bigint, latency int, empty_scan_count int",
                database.cdc.scans.iter().filter(|_| !self.read_only).map(|scan| {
                    let start =
                        if scan.transactions == 0 { "00000000:00000000:0000\0" } else { "0000002a:00000110:0001\0" };
                    row![
                        scan.id,
                        scan.time,
                        scan.records_so_far.is_none().then_some(scan.time),
                        if scan.records_so_far.is_some() { "2: First scan, building hash table" } else { "Done" },
                        usize::from(scan.error.is_some()),
                        start,
                        scan.transactions,
                        scan.records_so_far.unwrap_or(scan.transactions),
                        scan.latency,
                        scan.empty_scans
                    ]
                }),
            ),
            _ => return Ok(None),
        }))
    }
}

fn cdc_view(database: &Database, name: &str) -> Table {
    let each =
        |rows: &dyn Fn(&Instance) -> Vec<Vec<Value>>| database.cdc.instances.iter().flat_map(rows).collect::<Vec<_>>();
    match name {
        "cdc.change_tables" => table(
            "object_id int, version int, source_object_id int, capture_instance sysname, start_lsn binary(10), end_lsn binary(10), supports_net_changes bit, \
             has_drop_pending bit, role_name sysname, index_name sysname, filegroup_name sysname, create_date datetime, partition_switch bit",
            each(&|i| {
                vec![row![
                    i.table,
                    0i64,
                    i.source,
                    &i.name,
                    i.start,
                    Value::Null,
                    false,
                    Value::Null,
                    i.role.clone(),
                    i.index_name.clone(),
                    i.filegroup.clone(),
                    i.created,
                    true
                ]]
            }),
        ),
        "cdc.captured_columns" => table(
            "object_id int, column_name sysname, column_id int, column_type sysname, column_ordinal int, is_computed bit",
            each(&|i| {
                (1i64..)
                    .zip(&i.columns)
                    .map(|(ordinal, c)| row![i.table, &c.name, c.id, c.ty.name(), ordinal, c.computed.is_some()])
                    .collect()
            }),
        ),
        "cdc.index_columns" => table(
            "object_id int, column_name sysname, index_ordinal tinyint, column_id int",
            each(&|i| (1i64..).zip(&i.index).map(|(ordinal, c)| row![i.table, &c.name, ordinal, c.id]).collect()),
        ),
        _ => table(
            "source_object_id int, object_id int, required_column_update bit, ddl_command nvarchar(max), ddl_lsn binary(10), ddl_time datetime",
            each(&|i| {
                i.history
                    .iter()
                    .map(|(lsn, text, retyped, time)| row![i.source, i.table, *retyped, text, *lsn, *time])
                    .collect()
            }),
        ),
    }
}
