//! An HTTP client that keeps its connections.

use std::path::Path;
use std::time::Duration;

use hyper::body::{Body, Incoming};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::{HttpConnector, capture_connection};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use tokio::time::timeout;

/// Firewalls forget a quiet connection without a word, after which a request on it would hang.
const LONGEST_IDLE: Duration = Duration::from_secs(30);

/// Certificate authorities to trust beside the public ones.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Authorities(Vec<CertificateDer<'static>>);

impl Authorities {
    pub fn read(path: &Path) -> Result<Self, String> {
        let bytes = std::fs::read(path).map_err(|error| format!("can't read {}: {error}", path.display()))?;
        let certificates: Vec<_> = CertificateDer::pem_slice_iter(&bytes).collect::<Result<_, _>>().unwrap_or_default();
        match RootCertStore::empty().add_parsable_certificates(certificates.iter().cloned()) {
            (0, _) => Err(format!("{} holds no certificate. It takes PEM, with BEGIN CERTIFICATE", path.display())),
            _ => Ok(Authorities(certificates)),
        }
    }

    /// With those of the system's store, or of `SSL_CERT_FILE`.
    pub fn with_the_systems(&self) -> Self {
        Authorities([self.0.clone(), rustls_native_certs::load_native_certs().certs].concat())
    }

    #[cfg(feature = "lake")]
    pub fn der(&self) -> impl Iterator<Item = &[u8]> {
        self.0.iter().map(|certificate| &**certificate)
    }
}

pub enum Error {
    Connect(std::io::Error),
    Tls(rustls::Error),
    ConnectTimeout,
    AnswerTimeout,
    /// The connection broke, or what came over it was not HTTP.
    Exchange(String),
}

pub struct Client<B>(hyper_util::client::legacy::Client<HttpsConnector<HttpConnector>, B>);

impl<B> Clone for Client<B> {
    fn clone(&self) -> Self {
        Client(self.0.clone())
    }
}

impl<B> Client<B>
where
    B: Body<Data: Send, Error: Into<Box<dyn std::error::Error + Send + Sync>>> + Send + Unpin + 'static,
{
    pub fn new(authorities: &Authorities) -> Self {
        let mut roots = RootCertStore { roots: webpki_roots::TLS_SERVER_ROOTS.into() };
        roots.add_parsable_certificates(authorities.0.iter().cloned());
        let tls = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .expect("the provider has both versions")
            .with_root_certificates(roots)
            .with_no_client_auth();
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        // The head and the body are written apart, and the second must not wait for an acknowledgement.
        tcp.set_nodelay(true);
        let connector =
            HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_http1().wrap_connector(tcp);
        let mut builder = hyper_util::client::legacy::Client::builder(TokioExecutor::new());
        Client(builder.pool_timer(TokioTimer::new()).pool_idle_timeout(LONGEST_IDLE).build(connector))
    }

    /// Waits `to_connect` for a connection, and from then `to_answer` for the head of the answer.
    pub async fn send(
        &self,
        mut request: http::Request<B>,
        to_connect: Duration,
        to_answer: Duration,
    ) -> Result<http::Response<Incoming>, Error> {
        let mut connection = capture_connection(&mut request);
        let mut answer = self.0.request(request);
        let connected = async { connection.wait_for_connection_metadata().await.is_some() };
        let answer = tokio::select! {
            biased;
            answer = &mut answer => answer,
            connected = timeout(to_connect, connected) => {
                connected.map_err(|_| Error::ConnectTimeout)?;
                timeout(to_answer, answer).await.map_err(|_| Error::AnswerTimeout)?
            }
        };
        answer.map_err(|error| classify(&error))
    }
}

fn classify(error: &hyper_util::client::legacy::Error) -> Error {
    type Cause = dyn std::error::Error + 'static;
    // An I/O error's `source` skips the error that it wraps.
    let causes = std::iter::successors(Some(error as &Cause), |&cause| match cause.downcast_ref::<std::io::Error>() {
        Some(io) => io.get_ref().map(|inner| inner as &Cause),
        None => cause.source(),
    });
    let root = causes.last().unwrap_or(error);
    match root.downcast_ref::<rustls::Error>() {
        Some(tls) => Error::Tls(tls.clone()),
        None if error.is_connect() => {
            let kind = root.downcast_ref::<std::io::Error>().map_or(std::io::ErrorKind::Other, std::io::Error::kind);
            Error::Connect(std::io::Error::new(kind, root.to_string()))
        }
        None => Error::Exchange(root.to_string()),
    }
}
