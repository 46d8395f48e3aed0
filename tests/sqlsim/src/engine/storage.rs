//! Databases and tables, in memory.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::capture::Cdc;
use super::security::Security;
use crate::data::{Collation, Moment, Result, Row, Type, Value, error};
use crate::query::Field;
use crate::syntax::{Expr, Index, parse_parameters};

#[derive(Clone)]
pub struct Column {
    pub id: i64,
    pub name: String,
    pub ty: Type,
    /// The id of the alias type that it was declared with.
    pub alias: Option<i64>,
    pub nullable: bool,
    /// The next value and the step.
    pub identity: Option<(i64, i64)>,
    pub default: Option<Expr>,
    /// Only the catalog shows it: values are never masked.
    pub masked: bool,
    pub computed: Option<Expr>,
}

impl Column {
    pub fn plain(id: i64, name: &str, ty: Type) -> Self {
        Column {
            id,
            name: name.into(),
            ty,
            alias: None,
            nullable: true,
            identity: None,
            default: None,
            masked: false,
            computed: None,
        }
    }

    /// The object id of its default, or zero. No other object's is negative.
    pub fn default_id(&self, table: i64) -> i64 {
        self.default.as_ref().map_or(0, |_| -(table % (1 << 20) * 2048 + self.id))
    }

    /// Its default as SQL Server stores it, where that is a whole number, text, or a function with no arguments.
    pub fn default_definition(&self) -> Option<String> {
        match self.default.as_ref()? {
            Expr::Literal(Value::Int(number), _) => Some(format!("(({number}))")),
            Expr::Call(name, inner) if let ("-", [Expr::Literal(Value::Int(number), _)]) = (&**name, &inner[..]) => {
                Some(format!("((-{number}))"))
            }
            Expr::Call(name, inner) if inner.is_empty() => Some(format!("({name}())")),
            Expr::Literal(text @ Value::Text(_), ty) => {
                let mark = if ty.name().starts_with('n') { "N" } else { "" };
                Some(format!("({mark}'{}')", text.text()?.replace('\'', "''")))
            }
            _ => None,
        }
    }

    /// From `name type, name type`.
    pub fn list(header: &str) -> Vec<Column> {
        (1..)
            .zip(parse_parameters(header).expect("a valid header"))
            .map(|(id, (name, ty))| Column::plain(id, &name, ty))
            .collect()
    }
}

#[derive(Clone)]
pub struct Table {
    pub id: i64,
    pub schema: String,
    pub name: String,
    pub columns: Arc<Vec<Column>>,
    /// What the rows are sorted by. With none, each row ends with a number of its own.
    pub key: Vec<usize>,
    pub indexes: Vec<Index>,
    pub rows: BTreeMap<Vec<u8>, Row>,
    /// How many rows the queries of clients on the network have looked at.
    pub examined: Arc<AtomicU64>,
    /// The id of its only partition, which goes with the rows in a switch.
    pub partition: i64,
    pub last_column_id: i64,
    pub created: Moment,
    pub modified: Moment,
}

impl Table {
    pub fn new(id: i64, schema: &str, name: &str, columns: Vec<Column>, key: Vec<usize>, now: Moment) -> Self {
        let (schema, name, last_column_id) = (schema.into(), name.into(), columns.len() as i64);
        Table {
            id,
            schema,
            name,
            columns: columns.into(),
            key,
            indexes: Vec::new(),
            rows: BTreeMap::new(),
            examined: Arc::default(),
            partition: (1 << 56) + (id << 16),
            last_column_id,
            created: now,
            modified: now,
        }
    }

    /// A view's rows, which can be sought by their first column.
    pub fn fixed(columns: Vec<Column>, rows: impl IntoIterator<Item = Vec<Value>>) -> Self {
        let keyed = |(number, row): (u64, Vec<Value>)| {
            ([row[0].key(columns[0].ty), number.to_be_bytes().into()].concat(), row.into())
        };
        Table {
            rows: (0..).zip(rows).map(keyed).collect(),
            ..Table::new(0, "sys", "", columns, vec![0], Moment::at(0))
        }
    }

    pub fn fields(&self) -> Vec<Field> {
        self.columns.iter().map(|column| Field { name: column.name.clone(), ty: column.ty }).collect()
    }

    pub fn position(&self, name: &str) -> Result<usize> {
        let found = self.columns.iter().position(|column| column.name.to_lowercase() == name.to_lowercase());
        found.ok_or_else(|| error(207, format!("Invalid column name '{name}'.")))
    }

    pub fn insert(&mut self, row: Row) {
        self.rows.insert(key_of(&self.columns, &self.key, &row), row);
    }

    /// Temporary tables and table variables live in a schema named for their session.
    pub fn is_temporary(&self) -> bool {
        self.schema.starts_with('#')
    }

    pub fn touch(&mut self, now: Moment) {
        self.modified = Moment::at(now.ticks.max(self.modified.ticks + 100_000));
    }
}

pub fn key_of(columns: &[Column], key: &[usize], row: &[Value]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(key.len() * 12);
    key.iter().for_each(|&at| row[at].sort_key(columns[at].ty, &mut bytes));
    if key.is_empty() { row[columns.len()].key(columns[0].ty) } else { bytes }
}

#[derive(Clone)]
pub struct Alias {
    pub id: i64,
    pub name: String,
    pub ty: Type,
    pub nullable: bool,
}

#[derive(Clone)]
pub struct Database {
    pub id: i64,
    pub name: String,
    pub created: Moment,
    /// Changes with anything that a catalog view shows.
    pub version: i64,
    pub tables: BTreeMap<i64, Table>,
    pub(super) names: HashMap<(String, String), i64>,
    pub collation: Collation,
    /// READ_COMMITTED_SNAPSHOT: readers wait for no writer.
    pub reads_versions: bool,
    pub aliases: Vec<Alias>,
    pub schemas: Vec<String>,
    pub filegroups: Vec<String>,
    /// Each data file's place in `filegroups`.
    pub files: Vec<usize>,
    pub security: Security,
    pub recovery_fork: [u8; 16],
    /// The fork that it left, and where.
    pub forked_from: Option<([u8; 16], super::capture::Lsn)>,
    pub cdc: Cdc,
}

impl Database {
    pub fn new(id: i64, name: &str, created: Moment) -> Self {
        Database {
            id,
            name: name.into(),
            created,
            version: id,
            tables: BTreeMap::new(),
            names: HashMap::new(),
            collation: Collation::DEFAULT,
            reads_versions: false,
            aliases: Vec::new(),
            schemas: vec!["dbo".into()],
            filegroups: vec!["PRIMARY".into()],
            files: vec![0],
            security: Security::default(),
            recovery_fork: fastrand::u128(..).to_be_bytes(),
            forked_from: None,
            cdc: Cdc::default(),
        }
    }

    pub fn find(&self, schema: &str, name: &str) -> Option<i64> {
        self.names.get(&(schema.to_lowercase(), name.to_lowercase())).copied()
    }

    pub fn table(&mut self, id: i64) -> Result<&mut Table> {
        self.tables.get_mut(&id).ok_or_else(|| error(208, "Invalid object name: the table has been dropped."))
    }

    pub fn add(&mut self, table: Table) -> Result<()> {
        if self.find(&table.schema, &table.name).is_some() {
            return Err(error(2714, format!("There is already an object named '{}' in the database.", table.name)));
        }
        self.names.insert((table.schema.to_lowercase(), table.name.to_lowercase()), table.id);
        self.tables.insert(table.id, table);
        Ok(())
    }

    pub fn remove(&mut self, id: i64) -> Option<Table> {
        self.names.retain(|_, known| *known != id);
        self.tables.remove(&id)
    }
}
