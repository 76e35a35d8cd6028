//! The connections of a run. They take turns, and one that ends is made again.

use std::cell::{Cell, RefCell};
use std::error::Error;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use h2::SendStream;
use h2::client::{ResponseFuture, SendRequest};
use http::Request;
use pyo3::prelude::*;
use tokio::io::{AsyncRead, AsyncWrite, join, split};
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::Notify;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto};

use super::Failure;
use crate::http2::cork::Cork;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const RECONNECT_AFTER: Duration = Duration::from_millis(100);
/// Replies are dropped as they come, so the windows need never hold the server back.
const WINDOW_BYTES: u32 = 1 << 30;
const MAX_FRAME_BYTES: u32 = 1 << 20;

type Fallible<T> = Result<T, Box<dyn Error>>;

#[derive(Clone, FromPyObject)]
enum Address {
    Unix(String),
    Tcp(String, u16),
}

/// The files are PEM. The identity is a certificate chain and its key.
#[derive(FromPyObject)]
struct Tls {
    server_name: String,
    roots: Vec<u8>,
    identity: Option<(Vec<u8>, Vec<u8>)>,
}

#[derive(FromPyObject)]
pub struct Server {
    /// One for each connection.
    addresses: Vec<Address>,
    tls: Option<Tls>,
    uri: String,
    headers: Vec<(String, String)>,
    timeout_s: f64,
}

/// A `Server`, parsed.
#[derive(Clone)]
pub struct Route {
    addresses: Vec<Address>,
    tls: Option<(TlsConnector, ServerName<'static>)>,
    head: Request<()>,
    pub timeout: Duration,
}

impl Route {
    pub fn new(server: Server) -> Fallible<Self> {
        let headers = server.headers.into_iter();
        let head = headers.fold(Request::post(server.uri), |head, (k, v)| head.header(k, v));
        Ok(Self {
            addresses: server.addresses,
            tls: server.tls.map(connector).transpose()?,
            head: head.body(())?,
            timeout: Duration::try_from_secs_f64(server.timeout_s)?,
        })
    }

    async fn connect(&self, address: &Address) -> Fallible<SendRequest<Bytes>> {
        match address {
            Address::Unix(path) => self.secure(UnixStream::connect(path).await?).await,
            Address::Tcp(host, port) => {
                let socket = TcpStream::connect((host.as_str(), *port)).await?;
                socket.set_nodelay(true)?;
                self.secure(socket).await
            }
        }
    }

    async fn secure(
        &self,
        socket: impl AsyncRead + AsyncWrite + Unpin + 'static,
    ) -> Fallible<SendRequest<Bytes>> {
        match &self.tls {
            Some((tls, name)) => handshake(tls.connect(name.clone(), socket).await?).await,
            None => handshake(socket).await,
        }
    }
}

fn connector(tls: Tls) -> Fallible<(TlsConnector, ServerName<'static>)> {
    let certificates = |pem| CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates(&tls.roots)?);
    #[allow(deprecated, reason = "the server's provider")]
    let builder = ClientConfig::builder_with_provider(crypto::ring::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots);
    let mut config = match &tls.identity {
        Some((chain, key)) => builder
            .with_client_auth_cert(certificates(chain)?, PrivateKeyDer::from_pem_slice(key)?)?,
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok((Arc::new(config).into(), tls.server_name.try_into()?))
}

async fn handshake(socket: impl AsyncRead + AsyncWrite + 'static) -> Fallible<SendRequest<Bytes>> {
    let (reading, writing) = split(socket);
    let (corked, cork) = Cork::pair(writing);
    let (calls, mut connection) = h2::client::Builder::new()
        .initial_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_frame_size(MAX_FRAME_BYTES)
        .handshake(join(reading, corked))
        .await?;
    let mut pings = connection.ping_pong().ok_or("no pings")?;
    spawn_local(async move { cork.drive(connection).await });
    // Only an answer shows that the server speaks HTTP/2, and has accepted our certificate.
    pings.ping(h2::Ping::opaque()).await?;
    Ok(calls)
}

enum Link {
    Connecting,
    Ready(SendRequest<Bytes>),
    /// The last attempt failed, for this reason.
    Down(String),
}

pub struct Links {
    pub route: Route,
    links: RefCell<Vec<Link>>,
    turn: Cell<usize>,
    changed: Notify,
}

impl Links {
    pub fn open(route: Route) -> Rc<Self> {
        let links = RefCell::new(route.addresses.iter().map(|_| Link::Connecting).collect());
        let this = Rc::new(Self { route, links, turn: Cell::new(0), changed: Notify::new() });
        for number in 0..this.count() {
            spawn_local(this.clone().connect(number));
        }
        this
    }

    pub fn count(&self) -> usize {
        self.route.addresses.len()
    }

    /// Waits until a connection is ready, or all have failed.
    pub async fn ready(&self) -> Result<(), String> {
        loop {
            let (mut is_connecting, mut cause) = (false, None);
            for link in self.links.borrow().iter() {
                match link {
                    Link::Ready(_) => return Ok(()),
                    Link::Connecting => is_connecting = true,
                    Link::Down(why) => cause = cause.or_else(|| Some(why.clone())),
                }
            }
            if !is_connecting {
                return Err(cause.unwrap_or_default());
            }
            self.changed.notified().await;
        }
    }

    /// Begins a call on the next connection that is ready.
    pub async fn call(self: &Rc<Self>) -> Result<(ResponseFuture, SendStream<Bytes>), Failure> {
        loop {
            self.ready().await.map_err(|_| Failure::UNAVAILABLE)?;
            let number = self.turn.replace((self.turn.get() + 1) % self.count());
            let link = &mut self.links.borrow_mut()[number];
            if let Link::Ready(calls) = link {
                // A clone may queue a call beyond the server's limit on streams.
                if let Ok(call) = calls.clone().send_request(self.route.head.clone(), false) {
                    return Ok(call);
                }
                *link = Link::Connecting;
                spawn_local(self.clone().connect(number));
            }
        }
    }

    async fn connect(self: Rc<Self>, number: usize) {
        let set = |link| {
            self.links.borrow_mut()[number] = link;
            self.changed.notify_waiters();
        };
        loop {
            let attempt = self.route.connect(&self.route.addresses[number]);
            match timeout(CONNECT_TIMEOUT, attempt).await.unwrap_or_else(|late| Err(late.into())) {
                Ok(calls) => return set(Link::Ready(calls)),
                Err(error) => set(Link::Down(error.to_string())),
            }
            sleep(RECONNECT_AFTER).await;
        }
    }
}
