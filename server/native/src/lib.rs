//! Embank's native transport: gRPC over HTTP/2, as a Python extension.
//!
//! It moves and counts bytes, and knows nothing of what they mean. Python gives it the methods,
//! the limits, the token digests and the wording of every refusal; see `transport/interface.py`.

mod authority;
mod batch;
mod call;
mod connection;
mod cork;
mod exchange;
mod heartbeat;
mod hub;
mod inflate;
mod ledger;
mod message;
mod queue;
mod reader;
mod sender;
mod status;
mod tls;

use std::collections::HashMap;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use pyo3::prelude::*;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::watch;

use crate::batch::Batch;
use crate::connection::Acceptor;
use crate::exchange::Message;
use crate::heartbeat::Heartbeat;
use crate::hub::{Hub, Rules, Span, Verdicts};
use crate::ledger::Ledger;
use crate::message::PyMessage;
use crate::status::Status;

/// Tasks that a thread runs before the engine gets its turn, if they share one.
const TASKS_A_TURN: u32 = 1024;

#[pyclass(frozen)]
struct Server {
    acceptor: Arc<Acceptor>,
    /// Runs inside `Batch.take`. It has the sockets if there are no I/O threads.
    engine_runtime: Arc<Runtime>,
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
        has_engine: bool,
    ) -> PyResult<Self> {
        let statuses = refusals.into_iter().map(|(name, it)| Ok((name, Status::from_python(&it)?)));
        let ledger = |(bytes, requests, streams)| Ledger::new(bytes, requests, streams);
        let hub = Arc::new(Hub {
            refusals: statuses.collect::<PyResult<_>>()?,
            refused: Default::default(),
            tokens: Default::default(),
            shares: Default::default(),
            closed: watch::Sender::new(None),
            stopping: watch::Sender::new(false),
            ledger: ledger(rules.held),
            health_ledger: ledger(rules.held_by_health),
            unsent_replies: 0.into(),
            has_engine,
            lookups: Default::default(),
            lookups_waiting: Default::default(),
            events: Default::default(),
            // SAFETY: the caller gives up the descriptor.
            doorbell: unsafe { OwnedFd::from_raw_fd(doorbell) }.into(),
            rules,
        });
        let runtime =
            || Builder::new_current_thread().enable_all().event_interval(TASKS_A_TURN).build();
        let engine_runtime = Arc::new(runtime()?);
        let mut threads = Vec::new();
        for _ in 0..io_threads {
            let runtime = runtime()?;
            threads.push(runtime.handle().clone());
            let run = move || runtime.block_on(std::future::pending::<()>());
            std::thread::Builder::new().name("embank-io".into()).spawn(run)?;
        }
        if threads.is_empty() {
            threads.push(engine_runtime.handle().clone());
        }
        let acceptor =
            Acceptor { hub, tls, threads, peers: Default::default(), accepted: 0.into() };
        Ok(Self { acceptor: Arc::new(acceptor), engine_runtime, heartbeat: OnceLock::new() })
    }

    /// Takes over a listening socket that does not block.
    fn listen(&self, socket: RawFd, is_unix: bool) -> PyResult<()> {
        // SAFETY: the caller gives up the descriptor.
        Ok(self.acceptor.listen(unsafe { OwnedFd::from_raw_fd(socket) }, is_unix)?)
    }

    fn batch(&self, messages: &Bound<'_, PyAny>, replies: &Bound<'_, PyAny>) -> PyResult<Batch> {
        Batch::new(self.acceptor.hub.clone(), self.engine_runtime.clone(), messages, replies)
    }

    /// Messages that are not for the engine, the ids of calls that have gone, and traced calls.
    fn events(&self) -> (Vec<PyMessage>, Vec<u64>, Vec<Span>) {
        let events = self.acceptor.hub.take_events();
        let messages = events.messages.into_iter().filter_map(Message::unless_parked);
        (messages.map(PyMessage::new).collect(), events.gone, events.spans)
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
        py.detach(|| match is_stuck {
            true => self.engine_runtime.block_on(async { tokio::time::sleep(wait).await }),
            false => std::thread::sleep(wait),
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
    module.add_class::<PyMessage>()?;
    module.add_class::<tls::Tls>()
}
