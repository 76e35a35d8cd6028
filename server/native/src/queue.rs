//! The lookups that wait for a step. `transport/fair_queue.py` explains the order, and the estimate
//! of the wait.

use std::collections::{BTreeMap, HashMap};

use crate::exchange::Message;
use crate::hub::now_ns;

const PACE_WINDOW_NS: i64 = 1_000_000_000;

/// A message's position among those of its caller, and a serial number that breaks ties.
pub type Place = (u64, u64);

/// A message that is yet to be admitted.
pub struct Newcomer {
    pub caller: usize,
    pub connection: usize,
    pub turn_bytes: u64,
    /// The `turn_bytes` of those that its connection has had admitted, and is still sending.
    pub arriving_bytes: u64,
}

#[derive(Default)]
struct CallerQueue {
    waiting: BTreeMap<Place, Message>,
    /// The position of the message that began the last turn, and of each connection's newest.
    front: u64,
    backs: HashMap<usize, u64>,
    used_ns: f64,
    /// Since when the queue has stood, and the bytes that have been answered since.
    since_ns: Option<i64>,
    answered_bytes: u64,
}

#[derive(Default)]
pub struct FairQueue {
    /// By the caller's number.
    queues: Vec<CallerQueue>,
    least_used_ns: f64,
    serial: u64,
    len: usize,
}

impl CallerQueue {
    fn position(&self, connection: usize, bytes: u64) -> u64 {
        self.backs.get(&connection).map_or(self.front, |back| self.front.max(*back)) + bytes
    }
}

impl FairQueue {
    pub fn len(&self) -> usize {
        self.len
    }

    /// The longest that any caller's next message has waited.
    pub fn wait_ns(&self) -> i64 {
        let firsts = self.queues.iter().filter_map(|queue| queue.waiting.first_key_value());
        firsts.map(|(_, first)| first.queued_ns).min().map_or(0, |since| now_ns() - since)
    }

    pub fn push(&mut self, mut message: Message) {
        let caller = message.exchange.caller;
        if self.queues.len() <= caller {
            self.queues.resize_with(caller + 1, CallerQueue::default);
        }
        let (queue, connection) = (&mut self.queues[caller], message.connection_id());
        queue.used_ns = queue.used_ns.max(self.least_used_ns);
        queue.since_ns.get_or_insert(message.queued_ns);
        self.serial += 1;
        let position = match message.offset {
            0 => queue.position(connection, message.turn_bytes()),
            _ => message.place.0.max(queue.front),
        };
        message.place = (position, self.serial);
        self.put_back(message);
    }

    /// Gives a message that was taken its place again.
    pub fn put_back(&mut self, message: Message) {
        let (queue, (position, _)) = (&mut self.queues[message.exchange.caller], message.place);
        let back = queue.backs.entry(message.connection_id()).or_default();
        *back = position.max(*back);
        queue.waiting.insert(message.place, message);
        self.len += 1;
    }

    /// Begins a turn.
    pub fn next_caller(&mut self, skipped: &[usize]) -> Option<usize> {
        let (caller, queue) = (self.queues.iter_mut().enumerate())
            .filter(|(caller, queue)| !queue.waiting.is_empty() && !skipped.contains(caller))
            .min_by(|a, b| a.1.used_ns.total_cmp(&b.1.used_ns))?;
        self.least_used_ns = self.least_used_ns.max(queue.used_ns);
        queue.front = queue.waiting.first_key_value()?.0.0;
        Some(caller)
    }

    /// The caller's next message. Those of streams that have no room for answers are parked.
    pub fn pop(&mut self, caller: usize) -> Option<Message> {
        let queue = &mut self.queues[caller];
        loop {
            let ((position, _), message) = queue.waiting.pop_first()?;
            self.len -= 1;
            if queue.backs.get(&message.connection_id()) == Some(&position) {
                queue.backs.remove(&message.connection_id());
            }
            if let Some(message) = message.unless_parked() {
                return Some(message);
            }
        }
    }

    /// Ends a turn. `used` is its cost, divided by the caller's share.
    pub fn charge(&mut self, caller: usize, used: f64, answered_bytes: u64) {
        let queue = &mut self.queues[caller];
        queue.used_ns += used;
        queue.answered_bytes += answered_bytes;
        if queue.waiting.is_empty() {
            (queue.since_ns, queue.answered_bytes) = (None, 0);
            return;
        }
        let now = now_ns();
        let since = queue.since_ns.get_or_insert(now);
        if now - *since > PACE_WINDOW_NS {
            *since += (now - *since) / 2;
            queue.answered_bytes /= 2;
        }
    }

    /// Whether a new message is expected to wait for longer than `most_ns`.
    pub fn would_wait(&self, new: &Newcomer, most_ns: i64) -> bool {
        let Some(queue) = self.queues.get(new.caller) else { return false };
        let (Some((_, first)), Some(since)) = (queue.waiting.first_key_value(), queue.since_ns)
        else {
            return false;
        };
        let now = now_ns();
        if now - first.queued_ns < most_ns / 4 {
            return false;
        }
        let position = queue.position(new.connection, new.turn_bytes);
        let ahead =
            queue.backs.values().map(|back| position.min(*back).saturating_sub(queue.front));
        let answered = queue.answered_bytes.max(first.turn_bytes());
        // Each of the busy connections is taken to have as much on its way.
        let arriving = new.arriving_bytes * queue.backs.len() as u64;
        (ahead.sum::<u64>() + arriving) as f64 / answered as f64 * (now - since) as f64
            > most_ns as f64
    }
}
