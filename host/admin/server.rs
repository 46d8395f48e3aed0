//! `/metrics`, `/health` and `/live` are open, and show no row data. So are the status page's own files.
//! Every other route needs the token, or a ticket for it.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::extract::{FromRequestParts, Path, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use super::access::Access;
use super::readings::{self, Hour};
use super::{ADDRESS_FILE, Control, FOR_ALL, TOKEN_FILE, assets, listen, metrics, overview};
use crate::config::Origin;
use crate::pipeline::{self, Instruction, Invalid, Report, Running};

struct Admin {
    host: Running,
    origin: Origin,
    access: Access,
    hour: Mutex<Hour>,
}

struct Refusal(anyhow::Error);

impl<E: Into<anyhow::Error>> From<E> for Refusal {
    fn from(error: E) -> Self {
        Refusal(error.into())
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let code = if self.0.is::<Invalid>() { StatusCode::BAD_REQUEST } else { StatusCode::CONFLICT };
        (code, format!("{:#}", self.0)).into_response()
    }
}

type Shared = State<Arc<Admin>>;

/// The one unit that `?database=` names.
struct Unit(Option<String>);

impl<S: Sync> FromRequestParts<S> for Unit {
    type Rejection = std::convert::Infallible;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Self::Rejection> {
        let mut pairs = url::form_urlencoded::parse(request.uri.query().unwrap_or("").as_bytes());
        Ok(Unit(pairs.find(|(key, _)| key == "database").map(|(_, name)| name.into())))
    }
}

impl Admin {
    /// Reading hundreds of state files must not hold up the sources.
    async fn report(&self, unit: Option<String>) -> Result<Report> {
        let host = self.host.clone();
        tokio::task::spawn_blocking(move || host.report(unit.as_deref())).await?
    }
}

pub(super) async fn bind(wanted: SocketAddr, key: &str) -> Result<TcpListener> {
    TcpListener::bind(wanted).await.with_context(|| format!("can't listen on {wanted}. Give another in `{key}`"))
}

/// Listens, and notes where and with what token in the state folder.
pub async fn serve(host: Running, origin: Origin) -> Result<()> {
    let pipeline = host.pipeline();
    let listener = bind(pipeline.spec.admin_listen, "admin.listen").await?;
    tracing::info!("metrics and health at http://{}", listener.local_addr()?);
    let apart = match pipeline.spec.control_listen {
        Some(wanted) => Some(bind(wanted, "admin.control-listen").await?),
        None => None,
    };
    let mut address = apart.as_ref().unwrap_or(&listener).local_addr()?;
    if address.ip().is_unspecified() {
        address.set_ip([127, 0, 0, 1].into());
    }
    let admin = Arc::new(Admin { host, origin, access: Access::new()?, hour: Mutex::default() });
    let folder = &pipeline.spec.state;
    folder.save(&folder.0.join(TOKEN_FILE), admin.access.token.as_bytes())?;
    folder.save(&folder.0.join(ADDRESS_FILE), address.to_string().as_bytes())?;
    tracing::info!("for the status page, run: lsnpipe open {}", pipeline.spec.source.label);
    tokio::spawn(keep_readings(admin.clone()));
    let private = Router::new()
        .route("/status", get(status))
        .route("/control", post(control))
        .route("/page/ticket", post(async |State(admin): Shared| answer(admin.access.issue_ticket())))
        .route("/page/overview", get(page_overview))
        .route("/page/hour", get(async |State(admin): Shared| Json(&*admin.hour.lock()).into_response()))
        .route("/page/letters", get(letters))
        .route("/page/letters/{id}", get(letter))
        .fallback(StatusCode::NOT_FOUND)
        .layer(middleware::from_fn_with_state(admin.clone(), authorize))
        .route("/page/token", post(redeem))
        .layer(middleware::map_response(never_stored))
        .merge(assets::routes());
    let open =
        Router::new().route("/metrics", get(exposition)).route("/health", get(health)).route("/live", get("live\n"));
    match apart {
        Some(apart) => {
            listen::serve(apart, private.with_state(admin.clone()));
            listen::serve(listener, open.with_state(admin));
        }
        None => _ = listen::serve(listener, open.merge(private).with_state(admin)),
    }
    Ok(())
}

async fn keep_readings(admin: Arc<Admin>) {
    loop {
        // `/status` and `/health` report the same failure.
        if let Ok(report) = admin.report(None).await {
            admin.hour.lock().add(jiff::Timestamp::now().as_millisecond(), readings::take(&report));
        }
        tokio::time::sleep(readings::EVERY).await;
    }
}

fn answer<T>(outcome: Result<T>) -> Result<Json<T>, Refusal> {
    Ok(Json(outcome?))
}

/// A browser must not keep rows or the token on its disk.
async fn never_stored(mut response: Response) -> Response {
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

/// No cookie will do in its place, so a request that another site causes carries nothing.
fn bearer(headers: &HeaderMap) -> Option<&[u8]> {
    headers.get(header::AUTHORIZATION)?.as_bytes().strip_prefix(b"Bearer ")
}

async fn redeem(State(admin): Shared, headers: HeaderMap) -> Response {
    match bearer(&headers).and_then(|ticket| admin.access.redeem(ticket)) {
        Some(token) => Json(token).into_response(),
        None => {
            (StatusCode::UNAUTHORIZED, "this ticket is used or too old. `lsnpipe open` gives another\n").into_response()
        }
    }
}

async fn page_overview(State(admin): Shared, Unit(unit): Unit) -> Result<Json<overview::Overview>, Refusal> {
    answer(overview::overview(&admin.host.pipeline().spec, admin.report(unit).await?))
}

async fn letters(State(admin): Shared, Unit(unit): Unit) -> Result<Json<Vec<Value>>, Refusal> {
    answer(overview::newest_letters(&admin.host.host(unit.as_deref())?.pipeline().spec))
}

async fn letter(State(admin): Shared, Unit(unit): Unit, Path(id): Path<i64>) -> Result<Json<Value>, Refusal> {
    answer(overview::letter(&admin.host.host(unit.as_deref())?.pipeline().spec, id))
}

async fn authorize(State(admin): Shared, request: Request, next: Next) -> Response {
    if bearer(request.headers()).is_some_and(|given| admin.access.admits(given)) {
        return next.run(request).await;
    }
    (
        StatusCode::UNAUTHORIZED,
        format!("this route needs `Authorization: Bearer` with the state folder's {TOKEN_FILE}. /metrics, /health and /live are open\n"),
    )
        .into_response()
}

async fn status(State(admin): Shared, Unit(unit): Unit) -> Result<Json<Report>, Refusal> {
    answer(admin.report(unit).await)
}

async fn exposition(State(admin): Shared) -> Result<Response, Refusal> {
    let text = metrics::encode(&admin.report(None).await?)?;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response())
}

async fn health(State(admin): Shared, Unit(unit): Unit) -> Result<Response, Refusal> {
    let Report { health, problem, parts, .. } = admin.report(unit).await?;
    let code = if health.is_good() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    let failing = parts.into_iter().filter(|report| report.state != pipeline::State::Running).map(|report| {
        let (part, state, cause) = (report.part, report.state, report.summary);
        let mut part = json!({"kind": part.kind, "name": part.name, "state": state, "cause": cause, "remedy": report.remedy, "since": report.since});
        report.unit.into_iter().for_each(|unit| part["unit"] = unit.into());
        part
    });
    Ok((code, Json(json!({"status": health, "problem": problem, "parts": Value::from_iter(failing)}))).into_response())
}

async fn control(State(admin): Shared, Unit(unit): Unit, Json(control): Json<Control>) -> Result<Json<Value>, Refusal> {
    let instruction = match control {
        Control::Command(command) => return Ok(Json(admin.host.command(unit.as_deref(), command).await?.into())),
        Control::Resume { name } => return Ok(Json(admin.host.resume(unit.as_deref(), name).await?.into())),
        _ if unit.is_some() => return Err(anyhow::anyhow!(Invalid(FOR_ALL.into())).into()),
        Control::Reload { discard } => Instruction::Reload { pipeline: admin.origin.load()?.into(), discard },
        Control::Swap { name, code, config, auto_rollback } => Instruction::Swap { name, code, config, auto_rollback },
        Control::Rollback { name, with_state } => Instruction::Rollback { name, with_state, ends: None },
    };
    Ok(Json(json!(admin.host.change(instruction).await.inspect_err(|error| tracing::warn!("{error:#}"))?)))
}
