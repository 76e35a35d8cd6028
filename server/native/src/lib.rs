//! Embank's native transport: gRPC over HTTP/2, as a Python extension.
//!
//! It moves and counts bytes, and knows nothing of what they mean. Python gives it the methods,
//! the limits, the token digests and the wording of every refusal; see `transport/interface.py`.

mod batch;
mod cores;
mod exchange;
mod heartbeat;
mod http2;
mod hub;
mod lane;
mod ledger;
mod message;
mod queue;
mod sender;
mod tls;

use std::collections::HashMap;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use tokio::sync::watch;

use crate::batch::Batch;
use crate::exchange::Message;
use crate::heartbeat::Heartbeat;
use crate::http2::connection::Acceptor;
use crate::http2::status::Status;
use crate::hub::{Hub, Rules, Span, Verdicts};
use crate::lane::{Lane, Runner, Size, Thread};
use crate::ledger::Ledger;
use crate::message::PyMessage;

/// How long the watchdog serves one thread's sockets before it turns to the next.
const STAND_IN: Duration = Duration::from_millis(5);

#[pyclass(frozen)]
struct Server {
    acceptor: Arc<Acceptor>,
    heartbeat: OnceLock<Heartbeat>,
}

#[pymethods]
impl Server {
    /// Takes over `doorbell`, a socket that gets a byte whenever there are new `events`.
    #[new]
    fn new(
        rules: Rules,
        refusals: HashMap<String, Bound<'_, PyAny>>,
        tls: Option<Py<PyAny>>,
        doorbell: RawFd,
        io_threads: usize,
        lanes: Option<(Size, Size)>,
    ) -> PyResult<Self> {
        let statuses = refusals.into_iter().map(|(name, it)| Ok((name, Status::from_python(&it)?)));
        let (usual, heavy) = lanes.unwrap_or_default();
        let hub = Arc::new(Hub {
            refusals: statuses.collect::<PyResult<_>>()?,
            refused: Default::default(),
            tokens: Default::default(),
            shares: Default::default(),
            closed: watch::Sender::new(None),
            stopping: watch::Sender::new(false),
            ledger: Ledger::new(rules.held),
            health_ledger: Ledger::new(rules.held_by_health),
            unsent_replies: 0.into(),
            lookups: Lane::new(usual)?,
            heavy: Lane::new(heavy)?,
            events: Default::default(),
            // SAFETY: the caller gives up the descriptor.
            doorbell: unsafe { OwnedFd::from_raw_fd(doorbell) }.into(),
            rules,
        });
        let mut threads = Vec::new();
        for _ in 0..io_threads {
            let thread = Thread::new()?;
            threads.push(thread.clone());
            let run = move || thread.runtime.block_on(std::future::pending::<()>());
            std::thread::Builder::new().name("embank-io".into()).spawn(run)?;
        }
        if threads.is_empty() {
            threads = hub.lookups.threads.clone();
        }
        let acceptor =
            Acceptor { hub, tls, threads, peers: Default::default(), accepted: 0.into() };
        Ok(Self { acceptor: Arc::new(acceptor), heartbeat: OnceLock::new() })
    }

    /// Takes over a listening socket that does not block.
    fn listen(&self, socket: RawFd, is_unix: bool) -> PyResult<()> {
        // SAFETY: the caller gives up the descriptor.
        Ok(self.acceptor.listen(unsafe { OwnedFd::from_raw_fd(socket) }, is_unix)?)
    }

    /// Adds a permit to a lane, for the step that has these arrays.
    fn batch(
        &self,
        is_heavy: bool,
        messages: &Bound<'_, PyAny>,
        replies: &Bound<'_, PyAny>,
    ) -> PyResult<Batch> {
        let batch = Batch::new(messages, replies)?;
        self.acceptor.hub.lane(is_heavy).add_permit(batch.0.clone());
        Ok(batch)
    }

    /// One for each thread of a lane.
    fn runners(&self, is_heavy: bool) -> Vec<Runner> {
        let lane = self.acceptor.hub.lane(is_heavy);
        lane.threads.iter().map(|thread| Runner::new(lane, thread)).collect()
    }

    /// Messages that are no lookups, the ids of calls that have gone, traced calls, and whether
    /// there is news for `next_lookup`.
    fn events(&self) -> (Vec<PyMessage>, Vec<u64>, Vec<Span>, bool) {
        let events = self.acceptor.hub.take_events();
        let messages = events.messages.into_iter().filter_map(Message::unless_parked);
        (messages.map(PyMessage::new).collect(), events.gone, events.spans, events.has_lookups)
    }

    fn next_lookup(&self, skipped: Vec<usize>) -> Option<PyMessage> {
        self.acceptor.hub.next_lookup(&skipped).map(PyMessage::new)
    }

    fn set_tokens(&self, tokens: HashMap<String, Verdicts>) {
        *self.acceptor.hub.tokens.write() = tokens;
    }

    fn set_shares(&self, weights: HashMap<usize, f64>) {
        let mut shares = self.acceptor.hub.shares.write();
        for (caller, weight) in weights {
            *shares.entry(caller).or_default().weight.lock() = weight;
        }
    }

    fn set_closed(&self, refusal: Option<String>) {
        self.acceptor.hub.closed.send_replace(refusal);
    }

    /// See `interface.Transport`.
    fn heartbeat(&self, py: Python<'_>, wait_s: f64, is_stuck: bool) {
        let wait = Duration::from_secs_f64(wait_s);
        let patience = Duration::from_secs_f64(self.acceptor.hub.rules.frozen_s);
        self.heartbeat.get_or_init(|| Heartbeat::expect_every(wait, patience)).beat();
        let (threads, until) = (&self.acceptor.hub.lookups.threads, Instant::now() + wait);
        py.detach(|| {
            for thread in threads.iter().cycle().take_while(|_| is_stuck && Instant::now() < until)
            {
                thread.runtime.block_on(async { tokio::time::sleep(STAND_IN).await });
            }
            std::thread::sleep(until.saturating_duration_since(Instant::now()));
        });
    }

    /// Bytes, requests and streams.
    fn held(&self) -> (usize, usize, usize) {
        let [bytes, requests, streams] = self.acceptor.hub.ledger.totals();
        (bytes, requests + self.acceptor.hub.unsent_replies.load(Relaxed), streams)
    }

    /// How often each refusal was given, by method, name and caller.
    fn refused(&self) -> HashMap<(String, String, usize), u64> {
        let hub = &self.acceptor.hub;
        let path = |method: usize| hub.rules.methods[method].path.clone();
        let refused = hub.refused.lock();
        refused
            .iter()
            .map(|((method, name, caller), count)| ((path(*method), name.clone(), *caller), *count))
            .collect()
    }

    /// Stops listening, and tells every connection to go away once its calls have ended.
    fn stop(&self) {
        self.acceptor.hub.stopping.send_replace(true);
    }

    fn connections(&self) -> usize {
        self.acceptor.peers.lock().len()
    }
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(batch::layouts, module)?)?;
    module.add_class::<Server>()?;
    module.add_class::<Batch>()?;
    module.add_class::<Runner>()?;
    module.add_class::<PyMessage>()?;
    module.add_class::<tls::Tls>()
}
