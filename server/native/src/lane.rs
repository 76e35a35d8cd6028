//! A queue of lookups, with the threads that answer them and the permits that those need.
//!
//! Each thread serves its connections, takes a permit, runs the step on what waits, and so on. A
//! lone request is therefore read, answered and written by one thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use pyo3::prelude::*;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Notify;
use tokio::task::yield_now;

use crate::batch::Contents;
use crate::cores::Cores;
use crate::exchange::Message;
use crate::hub::now_ns;
use crate::queue::FairQueue;

/// Tasks that a thread runs before the step gets its turn.
const TASKS_A_TURN: u32 = 1024;
/// Less work than this is not worth waking another thread for.
const SLICE_NS: f64 = 300_000.0;
/// Without half a core to spare, another thread would take its time from other work, which may be
/// the caller's. That pays only once lookups wait for this long.
const PATIENCE_NS: i64 = 10_000_000;
/// After a batch of this many, a thread may go on without its sockets for so long, to answer the
/// rest. A tiny request costs about as much to refuse as to answer, so a flood is better left unread.
const LARGE_BATCH: usize = 64;
const WITHOUT_SOCKETS_NS: i64 = 5_000_000;

/// A thread that serves sockets, runs steps, or does both.
pub struct Thread {
    pub runtime: Runtime,
    /// Each lookup that this thread has read holds a clone, while it waits or is in a step.
    pub load: Arc<()>,
    /// Whether it would take a batch if its bell rang. Changes only under its lane's lock.
    is_free: AtomicBool,
    bell: Notify,
}

impl Thread {
    pub fn new() -> std::io::Result<Arc<Self>> {
        let runtime =
            Builder::new_current_thread().enable_all().event_interval(TASKS_A_TURN).build()?;
        Ok(Arc::new(Self {
            runtime,
            load: Arc::new(()),
            is_free: false.into(),
            bell: Notify::new(),
        }))
    }

    fn lookups(&self) -> usize {
        Arc::strong_count(&self.load) - 1
    }
}

/// See `interface.Lane`.
#[derive(FromPyObject, Default)]
pub struct Size {
    pub threads: usize,
    pub permits: usize,
    pub blocks: bool,
    pub batch_bytes: usize,
}

/// The number of a step, and the batch that it works on.
type Permit = (usize, Arc<Mutex<Contents>>);

#[derive(Default)]
pub struct Waiting {
    pub queue: FairQueue,
    /// The one that was used last comes first, as its memory is still in the cache.
    permits: Vec<Permit>,
    /// What a message has lately taken of a step.
    message_ns: f64,
    cores: Cores,
}

pub struct Lane {
    pub waiting: Mutex<Waiting>,
    pub threads: Vec<Arc<Thread>>,
    size: Size,
}

impl Lane {
    pub fn new(size: Size) -> std::io::Result<Arc<Self>> {
        let threads = (0..size.threads).map(|_| Thread::new()).collect::<Result<_, _>>()?;
        Ok(Arc::new(Self { waiting: Mutex::default(), threads, size }))
    }

    /// Permits are numbered in the order in which they are added, before any thread runs.
    pub fn add_permit(&self, contents: Arc<Mutex<Contents>>) {
        let permits = &mut self.waiting.lock().permits;
        permits.push((permits.len(), contents));
    }

    pub fn submit(&self, mut message: Message) {
        let home = message.exchange.peer.thread.clone();
        (message.queued_ns, message.load) = (now_ns(), Some(home.load.clone()));
        let mut waiting = self.waiting.lock();
        waiting.queue.push(message);
        if !waiting.permits.is_empty() {
            let own = self.free_threads().find(|thread| Arc::ptr_eq(thread, &home));
            own.or_else(|| self.least_loaded()).inspect(|thread| thread.bell.notify_one());
        }
    }

    fn free_threads(&self) -> impl Iterator<Item = &Arc<Thread>> {
        self.threads.iter().filter(|thread| thread.is_free.load(Relaxed))
    }

    fn least_loaded(&self) -> Option<&Arc<Thread>> {
        self.free_threads().min_by_key(|thread| thread.lookups())
    }

    /// Whether to wake one more thread, for what a thread that is awake would get to later.
    fn is_help_worthwhile(&self, waiting: &mut Waiting, caller: &Thread) -> bool {
        let in_steps = self.threads.len() - self.free_threads().count();
        let awake = in_steps + usize::from(caller.is_free.load(Relaxed));
        let backlog_ns = (waiting.queue.len() as f64 * waiting.message_ns) as i64;
        self.size.blocks
            || waiting.cores.left_to_us() >= awake as f64 + 0.5
            || backlog_ns.max(waiting.queue.wait_ns()) > PATIENCE_NS
    }

    fn call_for_the_rest(&self, waiting: &mut Waiting, caller: &Thread) {
        if waiting.queue.len() > 0 && !waiting.permits.is_empty() {
            let helper = self.least_loaded().filter(|_| self.is_help_worthwhile(waiting, caller));
            helper.inspect(|thread| thread.bell.notify_one());
        }
    }

    /// A permit with a filled batch, unless this thread has nothing to do but serve its sockets.
    fn begin(&self, thread: &Thread) -> Option<Permit> {
        let mut waiting = self.waiting.lock();
        if waiting.queue.len() == 0 || waiting.permits.is_empty() {
            return None;
        }
        let slice = (SLICE_NS / waiting.message_ns).max(1.0) as usize;
        let is_much = waiting.queue.len().max(thread.lookups()) > slice;
        let is_shared = is_much && self.is_help_worthwhile(&mut waiting, thread);
        if is_shared && thread.lookups() > slice {
            // A step would keep this thread from reading enough for those that have no callers.
            if let Some(helper) = self.least_loaded().filter(|other| other.lookups() == 0) {
                helper.bell.notify_one();
                return None;
            }
        }
        // Cores share what waits. A device does best with all of it at once.
        let parts = if is_shared && !self.size.blocks { self.size.permits } else { 1 };
        let most = slice.max(waiting.queue.len().div_ceil(parts));
        let permit = waiting.permits.pop()?;
        if !permit.1.lock().fill(&mut waiting.queue, most, self.size.batch_bytes) {
            waiting.permits.push(permit);
            return None;
        }
        thread.is_free.store(false, Relaxed);
        self.call_for_the_rest(&mut waiting, thread);
        Some(permit)
    }

    /// Returns how many messages the turn has handled, and whether others wait.
    fn end(&self, thread: &Thread, permit: Option<Permit>) -> (usize, bool) {
        let turn = permit.as_ref().map(|(_, contents)| contents.lock().settle(thread));
        let handled = turn.as_ref().map_or(0, |turn| turn.handled);
        let mut waiting = self.waiting.lock();
        if let Some(turn) = turn {
            let message_ns = turn.took_ns as f64 / handled.max(1) as f64;
            waiting.message_ns += (message_ns - waiting.message_ns) / 8.0;
            turn.untouched.into_iter().for_each(|message| waiting.queue.put_back(message));
            waiting.queue.charge(turn.caller, turn.took_ns as f64 / turn.share, turn.handled_bytes);
        }
        waiting.permits.extend(permit);
        self.call_for_the_rest(&mut waiting, thread); // This thread has replies to write first.
        thread.is_free.store(true, Relaxed);
        (handled, waiting.queue.len() > 0)
    }
}

/// One thread of a lane, as the Python thread that runs it sees it.
#[pyclass]
pub struct Runner {
    lane: Arc<Lane>,
    thread: Arc<Thread>,
    permit: Option<Permit>,
    sockets_served_ns: i64,
}

impl Runner {
    pub fn new(lane: &Arc<Lane>, thread: &Arc<Thread>) -> Self {
        Self { lane: lane.clone(), thread: thread.clone(), permit: None, sockets_served_ns: 0 }
    }
}

#[pymethods]
impl Runner {
    /// Settles the last batch, and serves this thread's sockets until there is another. Returns
    /// the number of its permit, and how many messages it has.
    fn take(&mut self, py: Python<'_>) -> (usize, usize) {
        let Self { lane, thread, permit, sockets_served_ns } = self;
        py.detach(|| {
            thread.runtime.block_on(async {
                let (handled, has_more) = lane.end(thread, permit.take());
                let is_flooded =
                    handled >= LARGE_BATCH && now_ns() - *sockets_served_ns < WITHOUT_SOCKETS_NS;
                if has_more && !is_flooded {
                    // The first turn writes the replies, and the second reads what has come since.
                    yield_now().await;
                    yield_now().await;
                    *sockets_served_ns = now_ns();
                }
                loop {
                    match lane.begin(thread) {
                        Some(taken) => {
                            let (number, contents) = permit.insert(taken);
                            return (*number, contents.lock().len());
                        }
                        None => {
                            thread.bell.notified().await;
                            *sockets_served_ns = now_ns();
                        }
                    }
                }
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_burst_is_shared_only_while_half_a_core_is_spare() {
        let lane = Lane::new(Size { threads: 3, ..Size::default() }).unwrap();
        lane.threads.iter().for_each(|thread| thread.is_free.store(true, Relaxed));
        let is_shared = |cores| {
            let mut waiting = Waiting { cores: Cores::always(cores), ..Waiting::default() };
            lane.is_help_worthwhile(&mut waiting, &lane.threads[0])
        };
        assert_eq!([1.4, 1.6].map(is_shared), [false, true]);
        lane.threads[1].is_free.store(false, Relaxed);
        assert_eq!([2.4, 2.6].map(is_shared), [false, true]);
    }
}
