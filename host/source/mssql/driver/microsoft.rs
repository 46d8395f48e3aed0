//! Microsoft's driver, mssql-tds. It decodes straight from its packets into our row, and it alone has Kerberos.

use std::borrow::Cow;

use anyhow::{Result, anyhow};
use mssql_tds::connection::client_context::{ClientContext, TdsAuthenticationMethod, VectorVersion};
use mssql_tds::connection::tds_client::{BufferedRowPoll, StatementResult, TdsClient};
use mssql_tds::connection_provider::tds_connection_provider::TdsConnectionProvider;
use mssql_tds::core::EncryptionSetting;
use mssql_tds::datatypes::column_values::{
    SqlDate, SqlDateTime, SqlDateTime2, SqlDateTimeOffset, SqlMoney, SqlSmallDateTime, SqlSmallMoney, SqlTime, SqlXml,
};
use mssql_tds::datatypes::decoder::DecimalParts;
use mssql_tds::datatypes::row_writer::RowWriter;
use mssql_tds::datatypes::sql_json::SqlJson;
use mssql_tds::datatypes::sql_string::{EncodingType, SqlString};
use mssql_tds::datatypes::sql_vector::SqlVector;
use mssql_tds::datatypes::sqltypes::SqlType;
use mssql_tds::error::Error;
use mssql_tds::message::login_options::ApplicationIntent;
use mssql_tds::message::parameters::rpc_parameters::{RpcParameter, StatusFlags};
use secrecy::ExposeSecret;

use super::contract::{APPLICATION, Driver, Failure, PACKET_BYTES, Target};
use super::row::Row;
use crate::event::Value;
use crate::source::mssql::options::{Encryption, Login};
use crate::source::mssql::policy::{Policy, ServerError};
use crate::source::mssql::tsql::{Param, Statement};

pub struct Microsoft(TdsClient);

/// The driver dials `localhost` in place of this machine's own name, where the server may not listen.
pub fn takes_for_localhost(hostname: &str) -> bool {
    hostname != "localhost" && ClientContext::with_data_source("").workstation_id.eq_ignore_ascii_case(hostname)
}

impl Driver for Microsoft {
    type How = ();

    async fn connect(target: &Target<'_>, (): ()) -> Result<Self, Failure> {
        // With `tcp:` before it, the driver would misread an IPv6 address.
        let address = format!("{},{}", target.server.hostname.trim_matches(['[', ']']), target.port);
        let client = TdsConnectionProvider.create_client(configure(target, &address), &address, None).await?;
        Ok(Microsoft(client))
    }

    async fn run(
        &mut self,
        statement: &Statement,
        mut each: impl FnMut(usize, &Row) -> Result<()>,
    ) -> Result<(), Failure> {
        let (client, text) = (&mut self.0, statement.text.clone());
        let params: Vec<_> = (1..).zip(&statement.params).map(parameter).collect();
        let mut result = match params.is_empty() {
            true => client.execute(text, ()).await?,
            false => client.execute_sp_executesql(text, params, ()).await?,
        };
        let (mut cells, mut set) = (Cells::default(), 0);
        while !matches!(result, StatementResult::End) {
            if matches!(result, StatementResult::Rows) {
                loop {
                    cells.row.clear();
                    // Most rows lie whole in a packet that has been read, and need no future.
                    match client.try_next_buffered_row_into(&mut cells)? {
                        BufferedRowPoll::Complete => {}
                        BufferedRowPoll::Partial => client.finish_row_into(&mut cells).await?,
                        BufferedRowPoll::Pending if client.next_row_into(&mut cells).await? => {}
                        _ => break,
                    }
                    if let Some(kind) = cells.unreadable {
                        return Err(anyhow!("SQL Server sent {kind}, which lsnpipe reads only as text").into());
                    }
                    each(set, &cells.row)?;
                }
                set += 1;
            }
            result = client.advance().await?;
        }
        Ok(())
    }
}

fn configure(Target { server, token, port }: &Target, address: &str) -> ClientContext {
    let mut context = ClientContext::with_data_source(address);
    context.database.clone_from(&server.database);
    context.application_name = APPLICATION.into();
    context.packet_size = PACKET_BYTES;
    // The login's own language, as with tiberius.
    context.language.clear();
    context.vector_version = VectorVersion::Off;
    context.multi_subnet_failover = Some(server.multi_subnet);
    context.connect_retry_count = 0;
    context.connect_timeout = server.connect_timeout.as_secs() as u32 + 1;
    if server.read_only {
        context.application_intent = ApplicationIntent::ReadOnly;
    }
    let tls = &mut context.encryption_options;
    tls.mode = match server.encryption {
        Encryption::Off => EncryptionSetting::PreferOff,
        Encryption::On => EncryptionSetting::Required,
        Encryption::Strict => EncryptionSetting::Strict,
    };
    tls.trust_server_certificate = !server.checks_certificate();
    tls.host_name_in_cert.clone_from(&server.name_in_certificate);
    context.access_token = token.as_ref().map(|token| token.expose_secret().into());
    context.tds_authentication_method = match &server.login {
        Login::Sql { username, password } => {
            (context.user_name, context.password) = (username.clone(), password.expose_secret().into());
            TdsAuthenticationMethod::Password
        }
        Login::Kerberos { service } => {
            // The driver reads the name as `service@host`, and one of its own making would lack the port.
            let usual = || format!("MSSQLSvc/{}:{port}", server.hostname);
            context.server_spn = Some(service.clone().unwrap_or_else(usual).replacen('/', "@", 1));
            TdsAuthenticationMethod::SSPI
        }
        _ => TdsAuthenticationMethod::AccessToken,
    };
    context
}

/// Declared as tiberius declares them, so that the server makes the same plan for both.
fn parameter((number, param): (usize, &Param)) -> RpcParameter {
    let value = match param {
        Param::Int(number) => SqlType::BigInt(Some(*number)),
        Param::Text(text) => match Some(SqlString::from_utf8_string(text.clone())) {
            short if text.len() <= 4000 => SqlType::NVarchar(short, 4000),
            long => SqlType::NVarcharMax(long),
        },
        Param::Bytes(bytes) if bytes.len() <= 8000 => SqlType::VarBinary(Some(bytes.clone()), 8000),
        Param::Bytes(bytes) => SqlType::VarBinaryMax(Some(bytes.clone())),
    };
    RpcParameter::new(Some(format!("@P{number}")), StatusFlags::NONE, value)
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::SqlServerError { ref diagnostics } if let Some(first) = diagnostics.errors.first() => {
                Failure::Server { number: first.number, severity: first.class as u8, message: first.message.clone() }
            }
            Error::TlsHandshakeError { source, .. } => match source.to_string() {
                why if why.contains("certificate verify failed") => Failure::Certificate(why),
                why => Failure::Handshake(why),
            },
            Error::TlsError(why) => Failure::Handshake(why.to_string()),
            Error::Io(why) => Failure::Network(why.to_string()),
            Error::ConnectionError(why) | Error::ConnectionClosed(why) => Failure::Network(why),
            Error::TimeoutError(why) => Failure::Network(why.to_string()),
            Error::Security(why) => Failure::Other(ServerError::raised(
                Policy::Retry,
                format!(
                    "Kerberos failed: {why}. Install libgssapi_krb5, get a ticket with kinit or name a keytab in \
                     KRB5_CLIENT_KTNAME, and check `server-spn`"
                ),
            )),
            error => Failure::Protocol(error.to_string()),
        }
    }
}

/// The driver writes a row's cells in order.
#[derive(Default)]
struct Cells {
    row: Row,
    /// A type that was sent in place of its text.
    unreadable: Option<&'static str>,
    scratch: String,
}

/// Despite its name, the driver's field counts in 100 ns.
fn nanos(time: &SqlTime) -> u64 {
    time.time_nanoseconds * 100
}

macro_rules! plain {
    ($($method:ident($type:ty) as $variant:ident),*) => {$(
        #[inline]
        fn $method(&mut self, _: usize, value: $type) {
            self.row.push(Value::$variant(value.into()));
        }
    )*};
}

impl RowWriter for Cells {
    plain!(write_u8(u8) as Int, write_i16(i16) as Int, write_i32(i32) as Int, write_i64(i64) as Int);
    plain!(write_f32(f32) as Float, write_f64(f64) as Float, write_bool(bool) as Boolean);

    #[inline]
    fn write_null(&mut self, _: usize) {
        self.row.push(Value::Null);
    }

    #[inline]
    fn write_bytes(&mut self, _: usize, bytes: Cow<'_, [u8]>) {
        self.row.push_bytes(bytes);
    }

    fn write_string(&mut self, _: usize, bytes: Cow<'_, [u8]>, encoding: EncodingType) {
        // Every code page of SQL Server agrees with ASCII.
        if encoding != EncodingType::Utf16 && bytes.is_ascii() {
            // SAFETY: ASCII is UTF-8.
            return self.row.push_text(unsafe { str::from_utf8_unchecked(&bytes) }.into());
        }
        let Some(encoding) = encoding.resolved_encoding() else {
            return self.unreadable = Some("characters in no known code page");
        };
        match encoding.as_encoding_rs().map(|encoding| encoding.new_decoder_without_bom_handling()) {
            // Short text is decoded into a buffer that is kept.
            Some(mut decoder) if bytes.len() <= 8000 => {
                self.scratch.clear();
                self.scratch.reserve(decoder.max_utf8_buffer_length(bytes.len()).unwrap_or_default());
                let _ = decoder.decode_to_string(&bytes, &mut self.scratch, true);
                self.row.push_text(self.scratch.as_str().into())
            }
            _ => self.row.push_text(encoding.decode_without_bom_handling(&bytes).0),
        }
    }

    #[inline]
    fn write_decimal(&mut self, _: usize, value: DecimalParts) {
        let units = value.magnitude() as i128;
        let units = if value.is_positive { units } else { units.wrapping_neg() };
        self.row.push(Value::Decimal { units, scale: value.scale });
    }

    #[inline]
    fn write_numeric(&mut self, at: usize, value: DecimalParts) {
        self.write_decimal(at, value);
    }

    fn write_money(&mut self, _: usize, value: SqlMoney) {
        let units = i128::from(value.msb_part) << 32 | i128::from(value.lsb_part as u32);
        self.row.push(Value::Decimal { units, scale: 4 });
    }

    fn write_smallmoney(&mut self, _: usize, value: SqlSmallMoney) {
        self.row.push(Value::Decimal { units: value.int_val.into(), scale: 4 });
    }

    fn write_uuid(&mut self, _: usize, value: uuid::Uuid) {
        self.row.push(Value::Uuid(value.into_bytes()));
    }

    fn write_date(&mut self, _: usize, value: SqlDate) {
        self.row.push_date(value.get_days());
    }

    fn write_time(&mut self, _: usize, value: SqlTime) {
        self.row.push(Value::Time(nanos(&value)));
    }

    fn write_datetime(&mut self, _: usize, value: SqlDateTime) {
        self.row.push_datetime(value.days, value.time);
    }

    fn write_smalldatetime(&mut self, _: usize, value: SqlSmallDateTime) {
        self.row.push_smalldatetime(value.days, value.time);
    }

    fn write_datetime2(&mut self, _: usize, value: SqlDateTime2) {
        self.row.push_datetime2(value.days, nanos(&value.time), None);
    }

    fn write_datetimeoffset(&mut self, _: usize, SqlDateTimeOffset { datetime2: utc, offset }: SqlDateTimeOffset) {
        self.row.push_datetime2(utc.days, nanos(&utc.time), Some(offset));
    }

    fn write_xml(&mut self, _: usize, _: SqlXml) {
        self.unreadable = Some("xml");
    }

    fn write_json(&mut self, _: usize, _: SqlJson) {
        self.unreadable = Some("json");
    }

    fn write_vector(&mut self, _: usize, _: SqlVector) {
        self.unreadable = Some("a vector");
    }

    fn end_row(&mut self) {}
}
