//! A Parquet file. It holds plain columns until it is encoded, since an encoder for each of many tables would be large.

use std::sync::Arc;

use arrow_array::{BooleanArray, RecordBatch};
use arrow_schema::Schema;
use bytes::Bytes;
use parquet::arrow::ArrowSchemaConverter;
use parquet::arrow::arrow_writer::{ArrowWriter, ArrowWriterOptions};
use parquet::basic::{Compression, LogicalType, Type as Physical};
use parquet::errors::ParquetError;
use parquet::file::metadata::ParquetMetaData;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::statistics::Statistics;
use parquet::schema::types::{SchemaDescriptor, Type};

use super::column::{Column, FieldType};
use crate::event::{Batch, DataType, DecimalType, Lsn, Origin, PRESENT, Value};
use crate::target::Failure;

/// A column with more distinct values than fit is written plainly, and the sooner the cheaper.
const DICTIONARY_BYTES: usize = 32 << 10;
/// Arrow's offsets have 31 bits.
const LARGEST: usize = i32::MAX as usize;

pub enum Content {
    Column(String),
    Op,
    Lsn,
    CommitTime,
    Sequence,
}

pub struct Field {
    pub name: String,
    pub id: Option<i32>,
    pub field_type: FieldType,
    pub required: bool,
    pub content: Content,
}

pub struct Line {
    /// None leaves the row's columns NULL.
    pub row: Option<usize>,
    pub op: &'static str,
    pub sequence: i64,
}

pub struct File {
    fields: Vec<Field>,
    columns: Vec<Column>,
    rows: usize,
    omitted: Vec<u32>,
}

pub struct Encoded {
    pub bytes: Bytes,
    pub rows: u64,
    /// For each field, its NULLs and its least and greatest value.
    pub summaries: Vec<(u64, Option<Bounds>)>,
}

pub type Bounds = (Vec<u8>, Vec<u8>);

/// A row that was read is current at its commit, so it sorts after that commit's changes.
fn position(origin: &Origin) -> String {
    format!("{}/{}", origin.commit, if origin.change == Lsn::ZERO { Lsn([0xff; 10]) } else { origin.change })
}

fn commit_time(origin: &Origin) -> Value<'static> {
    let (seconds, nanos) = (origin.time.div_euclid(1000), origin.time.rem_euclid(1000) as u32 * 1_000_000);
    if origin.change == Lsn::ZERO { Value::Null } else { Value::TimestampTz { seconds, nanos, offset_minutes: 0 } }
}

impl File {
    pub fn new(fields: Vec<Field>) -> Result<Self, Failure> {
        let is_odd = |field: &&Field| matches!(field.field_type, FieldType::Decimal(DecimalType { precision, scale }) if !(1..=38).contains(&precision) || scale > precision);
        if let Some(field) = fields.iter().find(is_odd) {
            return Err(Failure::fatal(format!("{}: a decimal has 1 to 38 digits, its decimals included", field.name)));
        }
        let columns = fields.iter().map(|field| Column::new(field.field_type)).collect();
        Ok(File { fields, columns, rows: 0, omitted: Vec::new() })
    }

    pub fn size(&self) -> usize {
        let of_field =
            |(field, column): (&Field, &Column)| size_of::<Field>() + 2 * field.name.len() + column.size(self.rows);
        self.fields.iter().zip(&self.columns).map(of_field).sum::<usize>() + self.omitted.len() * 4
    }

    pub fn omit(&mut self, lines: Vec<u32>) {
        self.omitted.extend(lines);
    }

    pub fn append(&mut self, batch: &Batch, lines: &[Line]) -> Result<(), Failure> {
        // With no row twice, a file grows by little more than the batch.
        let rows = || lines.iter().filter_map(|line| line.row);
        if !rows().is_sorted_by(|a, b| a < b) || rows().next_back().is_some_and(|last| last >= batch.len()) {
            return Err(Failure::fatal("lines must name rows of the batch, in rising order"));
        }
        if self.size() + batch.size() > LARGEST / 2 {
            return Err(Failure::fatal("a Parquet file may hold 1 GiB before it is encoded. Lower roll-size"));
        }
        for (field, column) in self.fields.iter().zip(&mut self.columns) {
            let mut push = |value: Value<'_>| (value.is_present() || !field.required) && column.push(value);
            let origin = |line: &Line| line.row.map(|row| &batch.origins[row]);
            let unfit = match &field.content {
                Content::Column(name) => {
                    let at = batch.table.position(name).map_err(Failure::fatal)?;
                    let (packed, data_type) = (&*batch.columns[at], batch.table.columns[at].data_type);
                    let is_text = (data_type, field.field_type) == (DataType::Text, FieldType::Text);
                    lines.iter().position(|line| {
                        let value = match line.row {
                            // It was checked when it was stored.
                            Some(row) if is_text && packed.state(row) == PRESENT => {
                                return !column.push_utf8(packed.bytes(data_type, row));
                            }
                            Some(row) => packed.get(data_type, row),
                            None => Value::Null,
                        };
                        // NULL in a new image would pass for the row's value.
                        let is_lost = matches!(value, Value::Unavailable) && line.op != "delete";
                        is_lost || !((value.is_present() || !field.required) && column.push(value))
                    })
                }
                Content::Op => lines.iter().position(|line| !push(Value::Text(line.op))),
                Content::Sequence => lines.iter().position(|line| !push(Value::Int(line.sequence))),
                Content::CommitTime => {
                    lines.iter().position(|line| !push(origin(line).map_or(Value::Null, commit_time)))
                }
                Content::Lsn => {
                    // A snapshot's rows share one.
                    let mut last = (None, String::new());
                    lines.iter().position(|line| {
                        let Some(origin) = origin(line) else { return !push(Value::Null) };
                        if last.0 != Some((origin.commit, origin.change)) {
                            last = (Some((origin.commit, origin.change)), position(origin));
                        }
                        !push(Value::Text(&last.1))
                    })
                }
            };
            if let Some(line) = unfit {
                let kind = format!("{}{:?}", if field.required { "a required " } else { "" }, field.field_type);
                let why = format!("the column {} is {}, and can't hold its value", field.name, kind.to_lowercase());
                return Err(Failure { row: Some(line as u32), ..Failure::rejected(why) });
            }
        }
        self.rows += lines.len();
        Ok(())
    }

    pub fn encode(self) -> Result<Encoded, Failure> {
        self.try_encode().map_err(|error| Failure::fatal(format!("a Parquet file could not be encoded: {error}")))
    }

    fn try_encode(self) -> Result<Encoded, ParquetError> {
        let arrays: Vec<_> = self.columns.into_iter().map(Column::finish).collect();
        let named = self.fields.iter().zip(&arrays);
        let named = named
            .map(|(field, array)| arrow_schema::Field::new(&field.name, array.data_type().clone(), !field.required));
        let schema = Arc::new(Schema::new(named.collect::<Vec<_>>()));
        let mut rows = RecordBatch::try_new(schema.clone(), arrays)?;
        if !self.omitted.is_empty() {
            let mut kept = vec![true; rows.num_rows()];
            for line in self.omitted {
                *kept.get_mut(line as usize).ok_or(ParquetError::General(format!("it has no line {line}")))? = false;
            }
            rows = arrow_select::filter::filter_record_batch(&rows, &BooleanArray::from(kept))?;
        }
        let mut properties = WriterProperties::builder()
            .set_compression(Compression::SNAPPY)
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_max_row_group_row_count(None)
            .set_dictionary_page_size_limit(DICTIONARY_BYTES);
        for Field { name, content, .. } in &self.fields {
            properties = match content {
                Content::Sequence => properties.set_column_dictionary_enabled(name.clone().into(), false),
                Content::Op | Content::Lsn => {
                    properties.set_column_statistics_enabled(name.clone().into(), EnabledStatistics::None)
                }
                Content::Column(_) | Content::CommitTime => properties,
            };
        }
        let options = ArrowWriterOptions::new()
            .with_properties(properties.build())
            .with_skip_arrow_metadata(true)
            .with_parquet_schema(parquet_schema(&self.fields, &schema)?);
        let mut bytes = Vec::new();
        let mut writer = ArrowWriter::try_new_with_options(&mut bytes, schema, options)?;
        writer.write(&rows)?;
        let metadata = writer.close()?;
        let summary = |(at, field): (usize, &Field)| {
            (rows.column(at).null_count() as u64, bounds(&metadata, at, field.field_type))
        };
        let summaries = self.fields.iter().enumerate().map(summary).collect();
        Ok(Encoded { bytes: bytes.into(), rows: rows.num_rows() as u64, summaries })
    }
}

/// What Arrow's types become, with the ids, and with uuids and text marked as such.
fn parquet_schema(fields: &[Field], schema: &Schema) -> Result<SchemaDescriptor, ParquetError> {
    let converted = ArrowSchemaConverter::new().convert(schema)?;
    let marked = fields.iter().zip(converted.columns()).map(|(field, column)| {
        let logical = match field.field_type {
            FieldType::Uuid => Some(LogicalType::Uuid),
            FieldType::Text => Some(LogicalType::String),
            _ => column.logical_type_ref().cloned(),
        };
        // Iceberg wants every decimal of up to nine digits in 32 bits, and Arrow leaves out those of one.
        let is_small = matches!(field.field_type, FieldType::Decimal(decimal) if decimal.precision <= 9);
        Type::primitive_type_builder(&field.name, if is_small { Physical::INT32 } else { column.physical_type() })
            .with_repetition(column.self_type().get_basic_info().repetition())
            .with_logical_type(logical)
            .with_length(column.type_length())
            .with_precision(column.type_precision())
            .with_scale(column.type_scale())
            .with_id(field.id)
            .build()
            .map(Arc::new)
    });
    let root = Type::group_type_builder("table").with_fields(marked.collect::<Result<_, _>>()?).build()?;
    Ok(SchemaDescriptor::new(root.into()))
}

/// A file has one row group.
fn bounds(metadata: &ParquetMetaData, column: usize, field_type: FieldType) -> Option<Bounds> {
    let [group] = metadata.row_groups() else { return None };
    let statistics = group.column(column).statistics()?;
    let (mut lower, mut upper) = (statistics.min_bytes_opt()?.to_vec(), statistics.max_bytes_opt()?.to_vec());
    match (field_type, statistics) {
        // Readers disagree on how these sort.
        (FieldType::Float32 | FieldType::Float64 | FieldType::Uuid, _) => return None,
        (FieldType::Decimal(_), Statistics::Int32(_) | Statistics::Int64(_)) => {
            lower.reverse();
            upper.reverse();
        }
        _ => {}
    }
    Some((lower, upper))
}
