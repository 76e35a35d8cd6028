//! What all connections share: Python's rules, the ledgers, and the queues toward Python.

use std::collections::{HashMap, VecDeque};
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use pyo3::prelude::*;
use tokio::sync::watch;

use crate::exchange::{Exchange, Message};
use crate::http2::status::Status;
use crate::lane::Lane;
use crate::ledger::{Held, Ledger, Share};
use crate::queue::Newcomer;

/// Past this, spans are dropped: Python records them far more slowly than calls can be refused.
const MAX_WAITING_SPANS: usize = 2048;
const MESSAGES_A_TURN: usize = 64;

/// See `interface.Method`.
#[derive(FromPyObject)]
pub struct Method {
    pub path: String,
    pub reads_stream: bool,
    pub writes_stream: bool,
    pub is_lookup: bool,
    pub is_health: bool,
}

/// See `interface.Rules`.
#[derive(FromPyObject)]
pub struct Rules {
    pub methods: Vec<Method>,
    pub request_bytes: usize,
    pub held: Held,
    pub held_by_health: Held,
    pub overhead_bytes: usize,
    pub stream_bytes: usize,
    pub stream_messages: usize,
    pub bundle_bytes: usize,
    pub window_bytes: u32,
    pub connections: usize,
    pub stall_s: f64,
    pub backlog_s: f64,
    pub ping_after_s: f64,
    pub ping_timeout_s: f64,
    pub frozen_s: f64,
    pub age_s: Option<f64>,
    pub traced: Option<String>,
}

/// See `interface.Verdicts`.
#[derive(FromPyObject)]
pub enum Verdict {
    Caller(usize),
    Refusal(String),
}

pub type Verdicts = HashMap<Vec<u8>, Verdict>;

/// The method, its headers, when it began and ended, and its status.
pub type Span = (String, Vec<(String, String)>, i64, i64, u8, String);

#[derive(Default)]
pub struct Events {
    pub messages: VecDeque<Message>,
    pub gone: Vec<u64>,
    pub spans: Vec<Span>,
    /// Whether lookups have come that the event loop is to take.
    pub has_lookups: bool,
    pub is_announced: bool,
}

pub struct Hub {
    pub rules: Rules,
    pub refusals: HashMap<String, Arc<Status>>,
    pub refused: Mutex<HashMap<(usize, String, usize), u64>>,
    pub tokens: RwLock<HashMap<String, Verdicts>>,
    pub shares: RwLock<HashMap<usize, Arc<Share>>>,
    /// The refusal that new calls get while the server starts or stops.
    pub closed: watch::Sender<Option<String>>,
    pub stopping: watch::Sender<bool>,
    pub ledger: Arc<Ledger>,
    pub health_ledger: Arc<Ledger>,
    pub unsent_replies: AtomicUsize,
    /// If it has no threads, the event loop takes them.
    pub lookups: Arc<Lane>,
    pub heavy: Arc<Lane>,
    pub events: Mutex<Events>,
    /// The event loop watches its other end.
    pub doorbell: UnixStream,
}

impl Hub {
    pub fn lane(&self, is_heavy: bool) -> &Arc<Lane> {
        if is_heavy { &self.heavy } else { &self.lookups }
    }

    /// Counts one of the refusals that Python has worded.
    pub fn refuse(&self, method: usize, name: &str, caller: usize) -> Arc<Status> {
        *self.refused.lock().entry((method, name.to_owned(), caller)).or_default() += 1;
        self.refusals[name].clone()
    }

    /// The number of the token's caller.
    pub fn check_token(&self, method: usize, digest: &[u8]) -> Result<usize, Arc<Status>> {
        let tokens = self.tokens.read();
        match tokens.get(&self.rules.methods[method].path).map(|each| each.get(digest)) {
            None => Ok(0),
            Some(Some(Verdict::Caller(caller))) => Ok(*caller),
            Some(Some(Verdict::Refusal(name))) => Err(self.refuse(method, name, 0)),
            Some(None) => Err(self.refuse(method, "unknown_token", 0)),
        }
    }

    /// What a message of this size counts for in a queue. Only part of a long bundle gets a turn.
    pub fn turn_bytes(&self, size: usize) -> u64 {
        (size.min(self.rules.bundle_bytes) + self.rules.overhead_bytes) as u64
    }

    /// See `interface.Rules.backlog_s`.
    pub fn has_backlog(&self, lane: &Lane, call: &Exchange, size: usize, deadline_ns: i64) -> bool {
        let most_ns = ((self.rules.backlog_s * 1e9) as i64).min((deadline_ns - now_ns()) / 4);
        let new = Newcomer {
            caller: call.caller,
            connection: call.account.connection_id(),
            turn_bytes: self.turn_bytes(size),
            arriving_bytes: call.peer.arriving_bytes.load(Relaxed),
        };
        lane.waiting.lock().queue.would_wait(&new, most_ns)
    }

    pub fn submit(&self, message: Message) {
        if !message.exchange.method().is_lookup {
            return self.announce(|events| events.messages.push_back(message));
        }
        self.lookups.submit(message);
        if self.lookups.threads.is_empty() {
            self.announce(|events| events.has_lookups = true);
        }
    }

    /// See `interface.NextLookup`.
    pub fn next_lookup(&self, skipped: &[usize]) -> Option<Message> {
        let queue = &mut self.lookups.waiting.lock().queue;
        loop {
            let caller = queue.next_caller(skipped)?;
            let Some(message) = queue.pop(caller) else {
                queue.charge(caller, 0.0, 0); // All were parked.
                continue;
            };
            let bytes = message.turn_bytes();
            queue.charge(caller, bytes as f64 / message.exchange.account.weight(), bytes);
            return Some(message);
        }
    }

    /// What the event loop is to do in its next turn. The rest waits here, where a backlog shows.
    pub fn take_events(&self) -> Events {
        let mut waiting = self.events.lock();
        let mut events = std::mem::take(&mut *waiting);
        if events.messages.len() > MESSAGES_A_TURN {
            std::mem::swap(&mut events.messages, &mut waiting.messages);
            events.messages.extend(waiting.messages.drain(..MESSAGES_A_TURN));
        }
        let has_more = !waiting.messages.is_empty();
        drop(waiting);
        if has_more {
            self.announce(|_| {});
        }
        events
    }

    pub fn announce(&self, add: impl FnOnce(&mut Events)) {
        let mut events = self.events.lock();
        add(&mut events);
        if !std::mem::replace(&mut events.is_announced, true) {
            drop(events);
            let _ = (&self.doorbell).write(b"!"); // It only fails once the loop has gone.
        }
    }

    pub fn trace(&self, span: impl FnOnce() -> Span) {
        if self.events.lock().spans.len() < MAX_WAITING_SPANS {
            let span = span();
            self.announce(|events| events.spans.push(span));
        }
    }

    pub fn stall(&self) -> Duration {
        Duration::from_secs_f64(self.rules.stall_s)
    }
}

/// The clock of Python's `time.monotonic_ns`.
pub fn now_ns() -> i64 {
    clock_ns(libc::CLOCK_MONOTONIC)
}

pub fn clock_ns(clock: libc::clockid_t) -> i64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is valid for the call.
    unsafe { libc::clock_gettime(clock, &mut time) };
    time.tv_sec * 1_000_000_000 + time.tv_nsec
}
