//! Accepts connections and keeps each alive, until it is too old, silent, or in the way.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};
use std::task::{Context, Waker};
use std::time::Duration;

use h2::{Ping, PingPong, Reason};
use parking_lot::Mutex;
use pyo3::prelude::*;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::select;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::http2::call::{self, sleep_for};
use crate::http2::cork::Cork;
use crate::http2::window::Window;
use crate::hub::{Hub, now_ns};
use crate::lane::Thread;
use crate::ledger::Account;
use crate::ledger::Resource::{Requests, Streams};
use crate::tls::Tls;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPT_RETRY: Duration = Duration::from_millis(20);
/// How often a connection whose window is narrow looks whether it may widen.
const WINDOW_CHECK: Duration = Duration::from_millis(100);
const MAX_FRAME_BYTES: u32 = 256 << 10;
const MAX_HEADER_BYTES: u32 = 16 << 10;
/// A caller whose deadlines all pass at once resets this many calls in good faith.
const MAX_UNSEEN_RESETS: usize = 1000;
/// Streams that are not being read keep their windows, and must not use up the connection's.
const WINDOWS_A_CONNECTION: u32 = 16;

/// The far end of one connection. Each of its open calls holds a reference.
pub struct Peer {
    /// The one that serves its socket.
    pub thread: Arc<Thread>,
    pub window: Window,
    /// See `queue::Newcomer`.
    pub arriving_bytes: AtomicU64,
    pub account: Arc<Account>,
    pub health_account: Arc<Account>,
    /// When it connected, or last began a call.
    active_ns: AtomicI64,
    evicted: Notify,
}

pub struct Acceptor {
    pub hub: Arc<Hub>,
    /// Returns the `Tls` for a new connection.
    pub tls: Option<Py<PyAny>>,
    pub threads: Vec<Arc<Thread>>,
    pub peers: Mutex<BTreeMap<u64, Arc<Peer>>>,
    pub accepted: AtomicU64,
}

impl Acceptor {
    /// Takes over a socket that is listening, and does not block.
    pub fn listen(self: &Arc<Self>, socket: OwnedFd, is_unix: bool) -> io::Result<()> {
        let _context = self.threads[0].runtime.enter();
        // A socket moves to the thread that serves it by way of its standard form.
        if is_unix {
            let listener = Arc::new(UnixListener::from_std(socket.into())?);
            tokio::spawn(self.clone().accept(UnixStream::from_std, move || {
                let listener = listener.clone();
                async move { listener.accept().await?.0.into_std() }
            }));
        } else {
            let listener = Arc::new(TcpListener::from_std(socket.into())?);
            tokio::spawn(self.clone().accept(TcpStream::from_std, move || {
                let listener = listener.clone();
                async move {
                    let (socket, _) = listener.accept().await?;
                    socket.set_nodelay(true)?;
                    socket.into_std()
                }
            }));
        }
        Ok(())
    }

    async fn accept<S, T, F>(
        self: Arc<Self>,
        register: fn(S) -> io::Result<T>,
        next: impl Fn() -> F,
    ) where
        S: Send + 'static,
        T: AsyncRead + AsyncWrite + AsFd + Unpin + Send + 'static,
        F: Future<Output = io::Result<S>>,
    {
        let mut stopping = self.hub.stopping.subscribe();
        loop {
            let accepted = select! {
                accepted = next() => accepted,
                _ = stopping.wait_for(|stopping| *stopping) => return,
            };
            let Ok(socket) = accepted else {
                sleep(ACCEPT_RETRY).await; // Out of files, most likely.
                continue;
            };
            let Some((id, peer)) = self.admit() else { continue };
            let acceptor = self.clone();
            peer.thread.clone().runtime.spawn(async move {
                if let Ok(socket) = register(socket) {
                    select! {
                        biased;
                        _ = acceptor.secure(socket, &peer) => {}
                        () = peer.evicted.notified() => {}
                    }
                }
                acceptor.peers.lock().remove(&id);
            });
            tokio::task::yield_now().await; // So that an evicted socket is closed first.
        }
    }

    /// At the limit, the connection that has gone longest without a call makes way.
    fn admit(&self) -> Option<(u64, Arc<Peer>)> {
        let mut peers = self.peers.lock();
        if peers.len() >= self.hub.rules.connections {
            let idle = peers.iter().filter(|(_, peer)| Arc::strong_count(peer) <= 2);
            let (&idle, _) = idle.min_by_key(|(_, peer)| peer.active_ns.load(Relaxed))?;
            peers.remove(&idle)?.evicted.notify_one();
        }
        // Each connection holds a reference, so this is the thread that has the fewest.
        let thread = self.threads.iter().min_by_key(|thread| Arc::strong_count(thread))?.clone();
        let peer = Arc::new(Peer {
            thread,
            window: Window::default(),
            arriving_bytes: 0.into(),
            account: self.hub.ledger.open_account(),
            health_account: self.hub.health_ledger.open_account(),
            active_ns: now_ns().into(),
            evicted: Notify::new(),
        });
        let id = self.accepted.fetch_add(1, Relaxed);
        peers.insert(id, peer.clone());
        Some((id, peer))
    }

    async fn secure<T>(&self, socket: T, peer: &Arc<Peer>) -> Option<()>
    where
        T: AsyncRead + AsyncWrite + AsFd + Unpin + Send + 'static,
    {
        let Some(current) = &self.tls else {
            return serve(&self.hub, socket, peer).await;
        };
        let tls = Python::attach(|py| {
            let tls = current.bind(py).call0().and_then(|tls| Ok(tls.cast_into::<Tls>()?));
            tls.map(Bound::unbind).map_err(|error| error.print(py)).ok()
        })?;
        let secured = async {
            let socket = tls.get().accept(socket, HANDSHAKE_TIMEOUT).await?;
            serve(&self.hub, socket, peer).await
        };
        Box::pin(secured).await
    }
}

/// Speaks HTTP/2 until the connection ends. Errors are the peer's, and `h2` has told it of them.
async fn serve<T>(hub: &Arc<Hub>, socket: T, peer: &Arc<Peer>) -> Option<()>
where
    T: AsyncRead + AsyncWrite + Unpin,
{
    let (socket, cork) = Cork::pair(socket);
    let rules = &hub.rules;
    let handshake = h2::server::Builder::new()
        .initial_window_size(rules.window_bytes)
        .initial_connection_window_size(WINDOWS_A_CONNECTION * rules.window_bytes)
        .max_frame_size(MAX_FRAME_BYTES.min(rules.window_bytes))
        .max_header_list_size(MAX_HEADER_BYTES)
        // More than the ledger lets one connection have, so that callers are told, not held up.
        .max_concurrent_streams(
            (rules.held[Requests as usize] + rules.held[Streams as usize]).clamp(1024, 1 << 20)
                as u32,
        )
        .max_pending_accept_reset_streams(MAX_UNSEEN_RESETS)
        .handshake(socket);
    let mut connection =
        timeout(HANDSHAKE_TIMEOUT, cork.drive(handshake)).await.ok()?.ok()?.ok()?;

    let silent = keep_alive(hub, connection.ping_pong()?);
    let mut stopping = hub.stopping.subscribe();
    // Within a tenth, so that connections made together do not all end together.
    let jitter = 0.9 + (RandomState::new().hash_one(()) % 1000) as f64 / 5000.0;
    let retired = async {
        select! {
            () = sleep_for(rules.age_s.map(|age| Duration::from_secs_f64(age * jitter))) => {}
            _ = stopping.wait_for(|stopping| *stopping) => {}
        }
    };
    tokio::pin!(silent, retired);
    let (mut is_retired, mut window, mut resets) = (false, rules.window_bytes, 0_usize);
    let work = async move {
        loop {
            select! {
                biased;
                accepted = connection.accept() => {
                    let (request, mut respond) = accepted?.ok()?;
                    // `h2` counts only those of one turn, and a turn reads few calls.
                    let mut context = Context::from_waker(Waker::noop());
                    let is_reset = respond.poll_reset(&mut context).is_ready();
                    resets = if is_reset { resets + 1 } else { resets.saturating_sub(1) };
                    if resets > MAX_UNSEEN_RESETS {
                        connection.abrupt_shutdown(Reason::ENHANCE_YOUR_CALM);
                    }
                    peer.active_ns.store(now_ns(), Relaxed);
                    tokio::spawn(call::serve(hub.clone(), peer.clone(), request, respond));
                }
                () = &mut retired, if !is_retired => {
                    is_retired = true;
                    connection.graceful_shutdown();
                }
                () = &mut silent => return Some(()),
                () = sleep_for((window < rules.window_bytes).then_some(WINDOW_CHECK)) => {}
            }
            // This fails while the caller has yet to acknowledge the last change.
            let wanted = peer.window.bytes(rules.window_bytes, now_ns());
            if wanted != window && connection.set_initial_window_size(wanted).is_ok() {
                window = wanted;
            }
        }
    };
    let is_silent = cork.drive(work).await.ok()?.is_some();
    if !is_silent {
        cork.linger().await;
    }
    Some(())
}

/// Returns once a ping has gone unanswered.
async fn keep_alive(hub: &Hub, mut pings: PingPong) {
    let patience = Duration::from_secs_f64(hub.rules.ping_timeout_s);
    loop {
        sleep(Duration::from_secs_f64(hub.rules.ping_after_s)).await;
        if !matches!(timeout(patience, pings.ping(Ping::opaque())).await, Ok(Ok(_))) {
            return;
        }
    }
}
