//! Hands the engine all waiting lookups at once, in two arrays of records that Python owns.
//!
//! `interface.py` documents their fields, and `native.py` checks that the layouts agree.

use std::collections::HashMap;
use std::marker::PhantomData;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use bytes::Bytes;
use pyo3::buffer::{PyBuffer, PyUntypedBuffer};
use pyo3::exceptions::{PyIndexError, PyValueError};
use pyo3::prelude::*;
use tokio::runtime::Runtime;

use crate::exchange::{Hold, Message, Role};
use crate::hub::{Hub, now_ns};
use crate::message::{PyMessage, Shared};

const DONE: i64 = -1;
const KEPT: i64 = -2;
const REFUSED: i64 = -1;

/// The size of a record, and the offset of each field.
type Layout = (usize, HashMap<&'static str, usize>);

macro_rules! records {
    ($($name:ident { $($field:ident),* })*) => {
        $(#[repr(C)] struct $name { $($field: i64),* })*

        #[pyfunction]
        pub fn layouts() -> HashMap<&'static str, Layout> {
            HashMap::from([$((
                stringify!($name),
                (size_of::<$name>(), [$((stringify!($field), offset_of!($name, $field))),*].into()),
            )),*])
        }
    };
}

records! {
    Arrival { next, address, size_bytes, kind, tag, is_gone, deadline_ns, read_ns, queued_ns }
    Reply { message, size_bytes, aligned_at, address }
}

const CACHE_LINE: usize = 64;

/// While more lookups than this wait, the engine may go on without its sockets for so long. A tiny
/// request costs about as much to refuse as to answer, so a flood is better left unread.
const LONG_QUEUE: usize = 512;
const WITHOUT_SOCKETS_NS: i64 = 5_000_000;

/// An array of records, perhaps with gaps between them, that one thread touches at a time.
struct Records<T>(PyUntypedBuffer, PhantomData<T>);

impl<T> Records<T> {
    fn new(array: &Bound<'_, PyAny>) -> PyResult<Self> {
        let array = PyUntypedBuffer::get(array)?;
        let is_apart = matches!(array.strides(), [step] if *step >= size_of::<T>() as isize);
        let is_aligned = is_apart && (array.buf_ptr() as isize | array.strides()[0]) % 8 == 0;
        if !is_aligned || array.readonly() || array.item_size() != size_of::<T>() {
            return Err(PyValueError::new_err(format!("need {}s", std::any::type_name::<T>())));
        }
        Ok(Self(array, PhantomData))
    }

    fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        let (first, step) = (self.0.buf_ptr(), self.0.strides()[0] as usize);
        // SAFETY: the records are writable, aligned and apart, and live as long as `self`.
        (0..self.0.shape()[0]).map(move |at| unsafe { &mut *first.byte_add(at * step).cast() })
    }

    fn get(&mut self, at: usize) -> Option<&mut T> {
        let (first, step) = (self.0.buf_ptr(), self.0.strides()[0] as usize);
        // SAFETY: as above.
        (at < self.0.shape()[0]).then(|| unsafe { &mut *first.byte_add(at * step).cast() })
    }
}

/// A message of the batch. It is shared once Python has asked for it as an object.
enum Slot {
    Own(Message),
    Shared(Shared, Py<PyMessage>),
    Empty,
}

/// A reply in memory that Python has lent, and keeps as it is until `held` is back at zero.
struct Lent {
    bytes: &'static [u8],
    held: &'static AtomicI64,
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        self.bytes
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        self.held.fetch_sub(1, Release);
    }
}

enum Memory {
    Own(Vec<u8>, usize), // And where the reply starts in it.
    Lent(usize, Lent),
}

struct Reserved {
    row: usize,
    memory: Memory,
    size: usize,
    hold: Hold,
}

#[pyclass]
pub struct Batch {
    hub: Arc<Hub>,
    runtime: Arc<Runtime>,
    messages: Records<Arrival>,
    replies: Records<Reply>,
    slots: Vec<Slot>,
    reserved: Vec<Reserved>,
    #[pyo3(get)]
    caller: usize,
    weight: f64,
    taken_ns: i64,
    sockets_served_ns: i64,
}

impl Batch {
    pub fn new(
        hub: Arc<Hub>,
        runtime: Arc<Runtime>,
        messages: &Bound<'_, PyAny>,
        replies: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        Ok(Self {
            hub,
            runtime,
            messages: Records::new(messages)?,
            replies: Records::new(replies)?,
            slots: Vec::new(),
            reserved: Vec::new(),
            caller: 0,
            weight: 1.0,
            taken_ns: 0,
            sockets_served_ns: 0,
        })
    }

    /// Sends the replies, and closes each message or hands it back.
    fn settle(&mut self) {
        if !self.slots.is_empty() {
            let used_ns = (now_ns() - self.taken_ns) as f64 / self.weight;
            self.hub.lookups.lock().charge(self.caller, used_ns);
        }
        for Reserved { row, memory, size, hold } in self.reserved.drain(..) {
            if self.replies.get(row).is_some_and(|reply| reply.size_bytes == size as i64) {
                let bytes = match memory {
                    Memory::Own(mut memory, start) => {
                        // SAFETY: `reserve` wrote the bytes before `start`, the engine the others.
                        unsafe { memory.set_len(start + size) };
                        Bytes::from(memory).slice(start..)
                    }
                    Memory::Lent(address, mut lent) => {
                        // SAFETY: the engine has written these bytes, and `lent` counts as held.
                        lent.bytes = unsafe { std::slice::from_raw_parts(address as _, size) };
                        Bytes::from_owner(lent)
                    }
                };
                hold.exchange.clone().send(bytes, hold);
            }
        }
        let mut untouched = Vec::new();
        for (slot, arrival) in self.slots.drain(..).zip(self.messages.iter_mut()) {
            let message = match slot {
                Slot::Own(message) => Some(message),
                Slot::Shared(shared, _) if arrival.next != KEPT => shared.lock().take(),
                _ => None,
            };
            match message {
                Some(message) if arrival.next == message.offset as i64 => untouched.push(message),
                Some(mut message) if arrival.next > DONE => {
                    message.offset = arrival.next as usize;
                    self.hub.submit(message);
                }
                _ => {}
            }
        }
        if !untouched.is_empty() {
            let mut lookups = self.hub.lookups.lock();
            untouched
                .into_iter()
                .rev()
                .for_each(|message| lookups.of(self.caller).push_front(message));
        }
    }

    /// False if nothing was waiting. Parked messages may leave the batch empty.
    fn fill(&mut self, most_bytes: usize) -> bool {
        let Some(caller) = self.hub.lookups.lock().next_caller() else { return false };
        (self.caller, self.taken_ns) = (caller, now_ns());
        let mut bytes = 0;
        for arrival in self.messages.iter_mut() {
            let next = std::iter::from_fn(|| self.hub.lookups.lock().of(caller).pop_front());
            let Some(message) = next.filter_map(Message::unless_parked).next() else { break };
            let exchange = &message.exchange;
            self.weight = exchange.account.weight();
            *arrival = Arrival {
                next: message.offset as i64,
                address: message.body.as_ptr() as i64,
                size_bytes: message.body.len() as i64,
                kind: exchange.method().reads_stream.into(),
                tag: 0,
                is_gone: exchange.is_gone.load(Relaxed).into(),
                deadline_ns: exchange.deadline_ns,
                read_ns: message.read_ns,
                queued_ns: message.queued_ns,
            };
            bytes += message.body.len() - message.offset;
            self.slots.push(Slot::Own(message));
            if bytes >= most_bytes {
                break;
            }
        }
        if !self.hub.lookups.lock().is_empty() {
            self.hub.lookups_waiting.notify_one(); // Another engine thread may take the rest.
        }
        true
    }
}

#[pymethods]
impl Batch {
    /// Settles the last batch, and waits for the next. Meanwhile this thread serves its sockets.
    fn take(&mut self, py: Python<'_>, most_bytes: usize) -> usize {
        let (runtime, hub) = (self.runtime.clone(), self.hub.clone());
        py.detach(|| {
            runtime.block_on(async {
                self.settle();
                let is_flooded = hub.lookups.lock().of(self.caller).len() > LONG_QUEUE
                    && now_ns() - self.sockets_served_ns < WITHOUT_SOCKETS_NS;
                if !is_flooded && !hub.lookups.lock().is_empty() {
                    // The first turn writes the replies, and the second reads what has come since.
                    tokio::task::yield_now().await;
                    tokio::task::yield_now().await;
                    self.sockets_served_ns = now_ns();
                }
                while self.slots.is_empty() {
                    if !self.fill(most_bytes) {
                        hub.lookups_waiting.notified().await;
                    }
                }
                self.slots.len()
            })
        })
    }

    fn message(&mut self, py: Python<'_>, row: usize) -> PyResult<Py<PyMessage>> {
        let slot = self.slots.get_mut(row).ok_or_else(|| PyIndexError::new_err(row))?;
        let (shared, object) = match std::mem::replace(slot, Slot::Empty) {
            Slot::Own(message) => {
                let message = PyMessage::new(message);
                (message.shared(), Py::new(py, message)?)
            }
            Slot::Shared(shared, object) => (shared, object),
            Slot::Empty => return Err(PyIndexError::new_err(row)),
        };
        *slot = Slot::Shared(shared, object.clone_ref(py));
        Ok(object)
    }

    #[pyo3(signature = (count, loan = None))]
    fn reserve(&mut self, count: usize, loan: Option<PyBuffer<i64>>) -> usize {
        let loan = loan.filter(|loan| loan.is_c_contiguous() && loan.item_count() > count);
        // SAFETY: Python keeps the array alive for as long as its first number is above zero.
        let loan: Option<&'static [AtomicI64]> = loan
            .map(|loan| unsafe { std::slice::from_raw_parts(loan.buf_ptr().cast(), count + 1) });
        let mut refused = 0;
        for (row, reply) in self.replies.iter_mut().take(count).enumerate() {
            if reply.size_bytes <= 0 || reply.address != 0 {
                continue;
            }
            let size = reply.size_bytes as usize;
            let hold_for = |message: &Message| {
                let charge = message.hold.charge.sibling(size + self.hub.rules.overhead_bytes)?;
                Some(message.exchange.hold(Role::Reply, charge))
            };
            let hold = match self.slots.get(reply.message as usize) {
                Some(Slot::Own(message)) => hold_for(message),
                Some(Slot::Shared(shared, _)) => shared.lock().as_ref().and_then(hold_for),
                _ => None,
            };
            let lent_at = loan.map_or(0, |loan| loan[1 + row].load(Relaxed));
            let mut memory = Vec::new();
            let room = if lent_at == 0 { size + CACHE_LINE } else { 0 };
            let Some(hold) = hold.filter(|_| memory.try_reserve_exact(room).is_ok()) else {
                reply.address = REFUSED;
                refused += 1;
                continue;
            };
            if let Some([held, ..]) = loan.filter(|_| lent_at != 0) {
                held.fetch_add(1, Relaxed);
                reply.address = lent_at;
                let memory = Memory::Lent(lent_at as usize, Lent { bytes: &[], held });
                self.reserved.push(Reserved { row, memory, size, hold });
                continue;
            }
            let aligned = (memory.as_ptr() as usize).wrapping_add(reply.aligned_at as usize);
            let start = aligned.wrapping_neg() % CACHE_LINE;
            memory.resize(start, 0);
            reply.address = (memory.as_mut_ptr() as usize + start) as i64;
            self.reserved.push(Reserved { row, memory: Memory::Own(memory, start), size, hold });
        }
        refused
    }
}
