//! The state of one call that its socket's thread and Python share: messages in, replies out.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use bytes::{Buf, Bytes};
use http::HeaderMap;
use parking_lot::Mutex;
use pyo3::prelude::*;
use tokio::sync::Notify;

use crate::http2::connection::Peer;
use crate::http2::status::Status;
use crate::hub::{Hub, Method, now_ns};
use crate::ledger::{Account, Charge, Resource};
use crate::queue::Place;

pub struct Exchange {
    pub id: u64,
    pub hub: Arc<Hub>,
    pub peer: Arc<Peer>,
    pub account: Arc<Account>,
    pub method: usize,
    pub caller: usize,
    pub headers: HeaderMap,
    pub deadline_ns: i64,
    pub is_gone: AtomicBool,
    /// Whether Python keeps a message of this call, and wants to hear that the caller has gone.
    /// Each side sets its flag and then reads the other's, which needs `SeqCst`.
    pub is_watched: AtomicBool,
    pub written_bytes: AtomicUsize,
    pub state: Mutex<State>,
    pub wake_reader: Notify,
    pub wake_writer: Notify,
}

#[derive(Default)]
pub struct State {
    /// The count and the bytes of what is held, by `Role`.
    held: [(usize, usize); 3],
    pub outbox: VecDeque<Reply>,
    pub failure: Option<Arc<Status>>,
    /// Messages that wait until the caller has read some replies.
    pub parked: Vec<Message>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Read,
    /// One request of a stream's message, answered apart from the others.
    Split,
    Reply,
}

/// Bytes that count toward the ledger and toward their call, until this is dropped.
pub struct Hold {
    pub exchange: Arc<Exchange>,
    role: Role,
    pub charge: Charge,
}

pub struct Message {
    pub body: Bytes,
    pub exchange: Arc<Exchange>,
    pub read_ns: i64,
    pub queued_ns: i64,
    /// Where Python goes on with a stream's message.
    pub offset: usize,
    /// That of a request which was split from a stream.
    pub tag: Option<i64>,
    pub deadline_ns: i64,
    pub place: Place,
    /// See `Thread::load`.
    pub load: Option<Arc<()>>,
    /// What `hold` has charged in advance for the reply.
    prepaid_bytes: usize,
    _slot: Charge,
    pub hold: Hold,
}

/// See `interface.Part`.
#[derive(FromPyObject)]
pub struct Part {
    pub start: usize,
    pub size_bytes: usize,
    tag: i64,
    deadline_ns: i64,
    reply_bytes: usize,
}

pub struct Reply {
    bytes: Bytes,
    hold: Hold,
}

impl Exchange {
    pub fn new(
        hub: Arc<Hub>,
        peer: Arc<Peer>,
        account: Arc<Account>,
        method: usize,
        caller: usize,
        headers: HeaderMap,
        deadline_ns: i64,
    ) -> Arc<Self> {
        static IDS: AtomicU64 = AtomicU64::new(0);
        Arc::new(Self {
            id: IDS.fetch_add(1, Relaxed),
            hub,
            peer,
            account,
            method,
            caller,
            headers,
            deadline_ns,
            is_gone: false.into(),
            is_watched: false.into(),
            written_bytes: 0.into(),
            state: Mutex::default(),
            wake_reader: Notify::new(),
            wake_writer: Notify::new(),
        })
    }

    pub fn method(&self) -> &Method {
        &self.hub.rules.methods[self.method]
    }

    pub fn refuse(&self, name: &str) -> Arc<Status> {
        self.hub.refuse(self.method, name, self.caller)
    }

    pub fn text_headers(&self) -> Vec<(String, String)> {
        let pairs = self.headers.iter().filter(|(name, _)| !name.as_str().ends_with("-bin"));
        pairs
            .filter_map(|(name, text)| Some((name.to_string(), text.to_str().ok()?.into())))
            .collect()
    }

    pub fn hold(self: &Arc<Self>, role: Role, charge: Charge) -> Hold {
        let held = &mut self.state.lock().held[role as usize];
        *held = (held.0 + 1, held.1 + charge.amount());
        Hold { exchange: self.clone(), role, charge }
    }

    /// Ends the call with this status, once what has been read is answered. The first one stands.
    pub fn fail(&self, status: Arc<Status>) {
        self.state.lock().failure.get_or_insert(status);
        self.wake_reader.notify_one();
        self.wake_writer.notify_one();
    }

    pub fn send(&self, bytes: Bytes, hold: Hold) {
        self.hub.unsent_replies.fetch_add(1, Relaxed);
        let reply = Reply { bytes, hold };
        let mut state = self.state.lock();
        if !self.is_gone.load(Relaxed) {
            state.outbox.push_back(reply);
            self.wake_writer.notify_one();
        }
    }

    /// Lets go of all that waits for the caller.
    pub fn leave(&self) {
        let mut state = self.state.lock();
        self.is_gone.store(true, SeqCst);
        let waiting = (std::mem::take(&mut state.outbox), std::mem::take(&mut state.parked));
        let is_in_python = state.count(Role::Read) + state.count(Role::Split) > 0;
        drop(state);
        drop(waiting);
        if is_in_python && self.is_watched.load(SeqCst) {
            self.hub.announce(|events| events.gone.push(self.id));
        }
    }

    pub fn may_read(&self) -> bool {
        self.has_room(&self.state.lock(), &[Role::Read, Role::Split, Role::Reply])
    }

    pub fn may_answer(&self, state: &State) -> bool {
        self.has_room(state, &[Role::Split, Role::Reply])
    }

    fn has_room(&self, state: &State, roles: &[Role]) -> bool {
        let held = roles.iter().map(|role| state.held[*role as usize]);
        let (count, bytes) = held.fold((0, 0), |sum, each| (sum.0 + each.0, sum.1 + each.1));
        // On a crowded connection, a stream goes on once its replies have been written.
        let (_, unsent_bytes) = state.held[Role::Reply as usize];
        count < self.hub.rules.stream_messages
            && bytes <= self.hub.rules.stream_bytes
            && (unsent_bytes == 0 || self.account.has_room(unsent_bytes))
    }
}

impl State {
    pub fn count(&self, role: Role) -> usize {
        self.held[role as usize].0
    }
}

impl Hold {
    pub fn grow(&mut self, bytes: usize) -> bool {
        let fits = self.charge.grow(bytes);
        if fits {
            self.exchange.state.lock().held[self.role as usize].1 += bytes;
        }
        fits
    }

    /// Passes up to `bytes` on to a reply. A bundle keeps its own: it may have more to answer.
    pub fn hand_over(&mut self, bytes: usize) -> Charge {
        let method = self.exchange.method();
        let is_bundle = self.role == Role::Read && method.is_lookup && method.reads_stream;
        let part = self.charge.split_off(if is_bundle { 0 } else { bytes });
        self.exchange.state.lock().held[self.role as usize].1 -= part.amount();
        part
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut state = self.exchange.state.lock();
        let held = &mut state.held[self.role as usize];
        *held = (held.0 - 1, held.1 - self.charge.amount());
        drop(state);
        if self.exchange.method().reads_stream {
            self.exchange.wake_reader.notify_one();
        }
        self.exchange.wake_writer.notify_one();
    }
}

impl Message {
    pub fn new(body: Bytes, slot: Charge, hold: Hold) -> Self {
        let (exchange, now) = (hold.exchange.clone(), now_ns());
        Self {
            body,
            deadline_ns: exchange.deadline_ns,
            exchange,
            read_ns: now,
            queued_ns: now,
            offset: 0,
            tag: None,
            place: (0, 0),
            load: None,
            prepaid_bytes: 0,
            _slot: slot,
            hold,
        }
    }

    pub fn connection_id(&self) -> usize {
        self.exchange.account.connection_id()
    }

    pub fn turn_bytes(&self) -> u64 {
        self.exchange.hub.turn_bytes(self.body.len() - self.offset)
    }

    /// Queues the rest of a stream's message, and returns the `turn_bytes` of the part that is done.
    pub fn resume(mut self, offset: usize) -> u64 {
        let hub = self.exchange.hub.clone();
        let done_bytes = hub.turn_bytes(offset.saturating_sub(self.offset));
        (self.offset, self.place.0) = (offset, self.place.0 + done_bytes);
        hub.submit(self);
        done_bytes
    }

    /// Gives the name of the refusal if there is no room.
    pub fn split(&self, part: &Part) -> Result<Self, &'static str> {
        let slot = self.exchange.account.charge(Resource::Requests, 1).ok_or("requests")?;
        let bytes = part.size_bytes + part.reply_bytes + self.exchange.hub.rules.overhead_bytes;
        let charge = self.hold.charge.sibling(bytes).ok_or("bytes")?;
        let mut body = self.body.slice(part.start..part.start + part.size_bytes);
        if 8 * body.len() <= 7 * self.body.len() {
            // A slice keeps the whole message, of which only this part stays charged.
            body = Bytes::copy_from_slice(&body);
        }
        let mut split = Self::new(body, slot, self.exchange.hold(Role::Split, charge));
        (split.read_ns, split.deadline_ns) = (self.read_ns, part.deadline_ns);
        (split.tag, split.prepaid_bytes) = (Some(part.tag), part.reply_bytes);
        Ok(split)
    }

    /// Charges a reply of this size, if there is room.
    pub fn hold_reply(&mut self, size: usize) -> Option<Hold> {
        let bytes = size + self.exchange.hub.rules.overhead_bytes;
        let charge = match std::mem::take(&mut self.prepaid_bytes) {
            0 => self.hold.charge.sibling(bytes)?,
            prepaid if self.hold.grow(size.saturating_sub(prepaid)) => self.hold.hand_over(bytes),
            _ => return None,
        };
        Some(self.exchange.hold(Role::Reply, charge))
    }

    /// Parks the message, unless its stream has room for more answers.
    pub fn unless_parked(mut self) -> Option<Self> {
        if !self.exchange.method().reads_stream || self.tag.is_some() {
            return Some(self);
        }
        let exchange = self.exchange.clone();
        let mut state = exchange.state.lock();
        if exchange.is_gone.load(Relaxed) || exchange.may_answer(&state) {
            return Some(self);
        }
        self.load = None;
        state.parked.push(self);
        None
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        self.hold.exchange.hub.unsent_replies.fetch_sub(1, Relaxed);
    }
}

/// One gRPC message on its way out: the prefix, then replies that are freed as they are written.
pub struct Outgoing {
    prefix: [u8; 5],
    replies: VecDeque<Reply>,
    size: usize,
    position: usize,
}

impl Outgoing {
    /// Takes the first reply, and those after it that fit in `most_bytes` with it.
    pub fn take(outbox: &mut VecDeque<Reply>, most_bytes: usize) -> Option<Self> {
        let (mut size, mut count) = (outbox.front()?.bytes.len(), 1);
        while let Some(next) = outbox.get(count).filter(|next| size + next.bytes.len() < most_bytes)
        {
            (size, count) = (size + next.bytes.len(), count + 1);
        }
        let [a, b, c, d] = (size as u32).to_be_bytes();
        let replies = outbox.drain(..count).collect();
        Some(Self { prefix: [0, a, b, c, d], replies, size: size + 5, position: 0 })
    }
}

impl Buf for Outgoing {
    fn remaining(&self) -> usize {
        self.size - self.position
    }

    fn chunk(&self) -> &[u8] {
        match self.replies.front() {
            _ if self.position < 5 => &self.prefix[self.position..],
            Some(reply) => &reply.bytes,
            None => &[],
        }
    }

    fn advance(&mut self, count: usize) {
        let mut left = count.saturating_sub(5_usize.saturating_sub(self.position));
        self.position += count;
        while let Some(reply) = self.replies.front_mut() {
            let step = left.min(reply.bytes.len());
            reply.hold.exchange.written_bytes.fetch_add(step, Relaxed);
            reply.bytes.advance(step);
            left -= step;
            if !reply.bytes.is_empty() {
                break;
            }
            self.replies.pop_front();
        }
    }
}
