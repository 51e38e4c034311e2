//! Opening a socket, and telling a slow one from a dead one.

use std::{
    io,
    path::Path,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use parking_lot::Mutex;
use postroad_core::{Error, ErrorKind, Result};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    time::{Instant, sleep_until},
};
use tokio_rustls::TlsConnector;
use tokio_util::either::Either;

use crate::config::{Address, Tls};

/// A write of this size may take the whole publish timeout to reach Redis.
const LARGE_WRITE: usize = 1_000_000;

/// What has lately crossed one socket.
pub(crate) struct Traffic {
    last_received: Mutex<Instant>,
    /// The bytes of the commands that have no reply yet.
    unanswered: AtomicUsize,
    publish_timeout: Duration,
}

impl Traffic {
    pub(super) fn new(publish_timeout: Duration) -> Arc<Self> {
        Arc::new(Self {
            last_received: Instant::now().into(),
            unanswered: 0.into(),
            publish_timeout,
        })
    }

    /// Returns once no byte has come for `limit`.
    ///
    /// Buffers hide how far a write has got, so unanswered commands add time by their size.
    pub async fn silence(&self, limit: Duration) {
        let began = Instant::now();
        loop {
            let share = self.unanswered.load(Relaxed).min(LARGE_WRITE) as f64 / LARGE_WRITE as f64;
            let since = began.max(*self.last_received.lock());
            let deadline = since + limit + self.publish_timeout.mul_f64(share);
            if deadline <= Instant::now() {
                return;
            }
            sleep_until(deadline.min(Instant::now() + limit)).await;
        }
    }

    /// Counts `bytes` as unanswered until the guard is dropped.
    pub(super) fn send(&self, bytes: usize) -> Unanswered<'_> {
        self.unanswered.fetch_add(bytes, Relaxed);
        Unanswered { traffic: self, bytes }
    }
}

pub(super) struct Unanswered<'a> {
    traffic: &'a Traffic,
    bytes: usize,
}

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        self.traffic.unanswered.fetch_sub(self.bytes, Relaxed);
    }
}

pub(super) async fn open(
    address: &Address,
    tls: Option<&TlsConnector>,
    traffic: Arc<Traffic>,
) -> io::Result<impl AsyncRead + AsyncWrite + Send + Unpin + use<>> {
    let tcp = TcpStream::connect((address.host.as_str(), address.port)).await?;
    tcp.set_nodelay(true)?;
    let socket = Watched { tcp, traffic };
    let Some(tls) = tls else { return Ok(Either::Left(socket)) };
    let name = ServerName::try_from(address.host.clone()).map_err(io::Error::other)?;
    Ok(Either::Right(Box::new(tls.connect(name, socket).await?)))
}

/// A socket that records when it last received.
struct Watched {
    tcp: TcpStream,
    traffic: Arc<Traffic>,
}

impl AsyncRead for Watched {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = Pin::new(&mut self.tcp).poll_read(cx, buffer);
        if read.is_ready() {
            *self.traffic.last_received.lock() = Instant::now();
        }
        read
    }
}

impl AsyncWrite for Watched {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.tcp).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_shutdown(cx)
    }
}

/// Reads the certificates. It uses the program's crypto provider, or `ring` if none is installed.
pub(super) fn tls_connector(tls: &Tls) -> Result<TlsConnector> {
    let mut roots = RootCertStore::empty();
    match &tls.ca {
        Some(path) => {
            for certificate in certificates("ca", path)? {
                roots.add(certificate).map_err(|cause| unusable("ca", cause))?;
            }
        }
        None => _ = roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs),
    }
    let installed = rustls::crypto::CryptoProvider::get_default().cloned();
    #[allow(deprecated, reason = "the other provider, aws-lc, is a far heavier build")]
    let provider = installed.unwrap_or_else(|| rustls::crypto::ring::default_provider().into());
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let builder = builder.map_err(|cause| Error::new(ErrorKind::InvalidConfig, cause))?;
    let builder = builder.with_root_certificates(roots);
    let config = match tls.cert.as_ref().zip(tls.key.as_ref()) {
        Some((cert, key)) => {
            let key = PrivateKeyDer::from_pem_file(key).map_err(|cause| unusable("key", cause))?;
            let config = builder.with_client_auth_cert(certificates("cert", cert)?, key);
            config.map_err(|cause| unusable("key", cause))?
        }
        None => builder.with_no_client_auth(),
    };
    Ok(Arc::new(config).into())
}

fn certificates(option: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let read = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    match read.map_err(|cause| unusable(option, cause))? {
        none if none.is_empty() => Err(unusable(option, "it holds no PEM certificate")),
        certificates => Ok(certificates),
    }
}

fn unusable(option: &str, cause: impl std::fmt::Display) -> Error {
    let why = format_args!("cannot read the file in the Redis option `{option}`: {cause}");
    Error::new(ErrorKind::InvalidConfig, why)
}
