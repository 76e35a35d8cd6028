//! Hands a step many waiting lookups at once, in two arrays of records that Python owns.
//!
//! `interface.py` documents their fields, and `native.py` checks that the layouts agree.

use std::collections::HashMap;
use std::marker::PhantomData;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use bytes::Bytes;
use parking_lot::Mutex;
use pyo3::buffer::{PyBuffer, PyUntypedBuffer};
use pyo3::exceptions::{PyIndexError, PyValueError};
use pyo3::prelude::*;

use crate::exchange::{Hold, Message};
use crate::hub::now_ns;
use crate::lane::Thread;
use crate::message::{PyMessage, Shared};
use crate::queue::FairQueue;

const TAGGED: i64 = 2;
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

/// What goes back to the thread that has the sockets, in one piece so that it is woken once.
struct Parcel {
    thread: Arc<Thread>,
    replies: Vec<(Bytes, Hold)>,
    done: Vec<Message>,
}

impl Parcel {
    fn among<'a>(parcels: &'a mut Vec<Self>, thread: &Arc<Thread>) -> &'a mut Self {
        let found = parcels.iter().position(|parcel| Arc::ptr_eq(&parcel.thread, thread));
        let at = found.unwrap_or_else(|| {
            parcels.push(Self { thread: thread.clone(), replies: Vec::new(), done: Vec::new() });
            parcels.len() - 1
        });
        &mut parcels[at]
    }

    fn deliver(self) {
        for (bytes, hold) in self.replies {
            hold.exchange.clone().send(bytes, hold);
        }
    }
}

/// What a turn of the step has done.
pub struct Turn {
    pub caller: usize,
    pub share: f64,
    pub took_ns: i64,
    pub handled: usize,
    pub handled_bytes: u64,
    pub untouched: Vec<Message>,
}

/// The messages and replies of one permit.
pub struct Contents {
    messages: Records<Arrival>,
    replies: Records<Reply>,
    /// Each with its `turn_bytes`.
    slots: Vec<(Slot, u64)>,
    reserved: Vec<Reserved>,
    caller: usize,
    share: f64,
    taken_ns: i64,
}

impl Contents {
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    /// Takes messages of the caller whose turn it is. False if none can be answered now.
    pub fn fill(&mut self, queue: &mut FairQueue, most: usize, most_bytes: usize) -> bool {
        while self.slots.is_empty() {
            let Some(caller) = queue.next_caller(&[]) else { return false };
            (self.caller, self.taken_ns) = (caller, now_ns());
            let mut bytes = 0;
            for arrival in self.messages.iter_mut().take(most) {
                let Some(message) = queue.pop(caller) else { break };
                let exchange = &message.exchange;
                self.share = exchange.account.weight();
                *arrival = Arrival {
                    next: message.offset as i64,
                    address: message.body.as_ptr() as i64,
                    size_bytes: message.body.len() as i64,
                    kind: message.tag.map_or(exchange.method().reads_stream.into(), |_| TAGGED),
                    tag: message.tag.unwrap_or(0),
                    is_gone: exchange.is_gone.load(Relaxed).into(),
                    deadline_ns: message.deadline_ns,
                    read_ns: message.read_ns,
                    queued_ns: message.queued_ns,
                };
                bytes += message.body.len() - message.offset;
                let turn_bytes = message.turn_bytes();
                self.slots.push((Slot::Own(message), turn_bytes));
                if bytes >= most_bytes {
                    break;
                }
            }
            if self.slots.is_empty() {
                queue.charge(caller, 0.0, 0); // All were parked.
            }
        }
        true
    }

    /// Sends the replies, and closes each message or hands it back. `here` is the calling thread.
    pub fn settle(&mut self, here: &Thread) -> Turn {
        let (caller, share, took_ns) = (self.caller, self.share, now_ns() - self.taken_ns);
        let mut turn =
            Turn { caller, share, took_ns, handled: 0, handled_bytes: 0, untouched: Vec::new() };
        let mut parcels = Vec::new();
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
                Parcel::among(&mut parcels, &hold.exchange.peer.thread).replies.push((bytes, hold));
            }
        }
        for ((slot, mut turn_bytes), arrival) in self.slots.drain(..).zip(self.messages.iter_mut())
        {
            let message = match slot {
                Slot::Own(message) => Some(message),
                Slot::Shared(shared, _) if arrival.next != KEPT => shared.lock().take(),
                _ => None,
            };
            match message {
                Some(message) if arrival.next == message.offset as i64 => {
                    turn.untouched.push(message);
                    continue;
                }
                Some(message) if arrival.next > DONE => {
                    turn_bytes = message.resume(arrival.next as usize);
                }
                Some(mut message) => {
                    message.load = None;
                    Parcel::among(&mut parcels, &message.exchange.peer.thread).done.push(message);
                }
                None => {}
            }
            turn.handled += 1;
            turn.handled_bytes += turn_bytes;
        }
        for parcel in parcels {
            if std::ptr::eq(&*parcel.thread, here) {
                parcel.deliver();
            } else {
                parcel.thread.clone().runtime.spawn(async { parcel.deliver() });
            }
        }
        turn
    }

    fn message(&mut self, py: Python<'_>, row: usize) -> PyResult<Py<PyMessage>> {
        let (slot, _) = self.slots.get_mut(row).ok_or_else(|| PyIndexError::new_err(row))?;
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
            let hold = match self.slots.get_mut(reply.message as usize) {
                Some((Slot::Own(message), _)) => message.hold_reply(size),
                Some((Slot::Shared(shared, _), _)) => {
                    shared.lock().as_mut().and_then(|message| message.hold_reply(size))
                }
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

/// See `interface.Batch`.
#[pyclass(frozen)]
pub struct Batch(pub Arc<Mutex<Contents>>);

impl Batch {
    pub fn new(messages: &Bound<'_, PyAny>, replies: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self(Arc::new(Mutex::new(Contents {
            messages: Records::new(messages)?,
            replies: Records::new(replies)?,
            slots: Vec::new(),
            reserved: Vec::new(),
            caller: 0,
            share: 1.0,
            taken_ns: 0,
        }))))
    }
}

#[pymethods]
impl Batch {
    #[getter]
    fn caller(&self) -> usize {
        self.0.lock().caller
    }

    fn message(&self, py: Python<'_>, row: usize) -> PyResult<Py<PyMessage>> {
        self.0.lock().message(py, row)
    }

    #[pyo3(signature = (count, loan = None))]
    fn reserve(&self, count: usize, loan: Option<PyBuffer<i64>>) -> usize {
        self.0.lock().reserve(count, loan)
    }
}
