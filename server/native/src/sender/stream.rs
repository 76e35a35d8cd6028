//! Requests in streams, where those that wait together share a message.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::future::{pending, poll_fn};
use std::rc::Rc;
use std::time::Instant;

use bytes::Bytes;
use h2::SendStream;
use pyo3::prelude::*;
use tokio::sync::{Notify, oneshot};
use tokio::task::spawn_local;

use super::links::Links;
use super::pieces::{Pieces, Value};
use super::{Failure, PREFIX_BYTES, framed, unary};

/// The numbers of the fields around a stream's requests and answers, and a message's size.
#[derive(Clone, Copy, FromPyObject)]
pub struct Envelope {
    requests: u64,
    request_tag: u64,
    timeout_us: u64,
    request: u64,
    responses: u64,
    response_tag: u64,
    response: u64,
    error: u64,
    bundle_bytes: usize,
}

/// As many streams as there are connections.
pub struct Streams {
    envelope: Envelope,
    streams: Vec<RefCell<Option<Rc<Stream>>>>,
    turn: Cell<usize>,
}

struct Stream {
    envelope: Envelope,
    last_tag: Cell<u64>,
    /// By tag: the request and its deadline.
    unsent: RefCell<BTreeMap<u64, (Bytes, Instant)>>,
    answers: RefCell<HashMap<u64, oneshot::Sender<Result<Pieces, Failure>>>>,
    has_unsent: Notify,
    is_writing: Cell<bool>,
    has_ended: Cell<bool>,
}

/// Forgets a request when its caller stops waiting.
struct Waiting(Rc<Stream>, u64);

impl Drop for Waiting {
    fn drop(&mut self) {
        self.0.unsent.borrow_mut().remove(&self.1);
        self.0.answers.borrow_mut().remove(&self.1);
    }
}

impl Streams {
    pub fn new(envelope: Envelope, count: usize) -> Self {
        Self { envelope, streams: vec![RefCell::default(); count], turn: Cell::new(0) }
    }

    pub async fn ask(&self, links: &Rc<Links>, request: Bytes) -> Result<Pieces, Failure> {
        let (stream, (answer, answered)) = (self.next(links), oneshot::channel());
        let tag = stream.last_tag.get() + 1;
        stream.last_tag.set(tag);
        let deadline = Instant::now() + links.route.timeout;
        stream.unsent.borrow_mut().insert(tag, (request.slice(PREFIX_BYTES..), deadline));
        stream.answers.borrow_mut().insert(tag, answer);
        stream.has_unsent.notify_one();
        let _waiting = Waiting(stream, tag);
        answered.await.unwrap_or(Err(Failure::UNAVAILABLE))
    }

    /// The stream that is about to send a message, or else the next one.
    fn next(&self, links: &Rc<Links>) -> Rc<Stream> {
        let is_about_to_send =
            |it: &Rc<Stream>| !it.is_writing.get() && !it.unsent.borrow().is_empty();
        if !self.streams[self.turn.get()].borrow().as_ref().is_some_and(is_about_to_send) {
            self.turn.set((self.turn.get() + 1) % self.streams.len());
        }
        let mut place = self.streams[self.turn.get()].borrow_mut();
        place.take_if(|stream| stream.has_ended.get());
        place.get_or_insert_with(|| Stream::open(self.envelope, links.clone())).clone()
    }
}

impl Stream {
    fn open(envelope: Envelope, links: Rc<Links>) -> Rc<Self> {
        let (last_tag, unsent, answers, has_unsent, is_writing, has_ended) = Default::default();
        let stream = Rc::new(Self {
            envelope,
            last_tag,
            unsent,
            answers,
            has_unsent,
            is_writing,
            has_ended,
        });
        let this = stream.clone();
        spawn_local(async move {
            let failure = this.converse(&links).await.err().unwrap_or(Failure::UNAVAILABLE);
            this.has_ended.set(true);
            for (_, answer) in this.answers.take() {
                let _ = answer.send(Err(failure.clone()));
            }
        });
        stream
    }

    async fn converse(&self, links: &Rc<Links>) -> Result<(), Failure> {
        let (response, sending) = links.call().await?;
        let read = async { unary::read(response.await?, |message| self.receive(message)).await };
        let write = async {
            self.write(sending).await;
            pending().await // The reader learns the cause.
        };
        tokio::select! { status = read => status, never = write => never }
    }

    /// Returns when the stream takes no more.
    async fn write(&self, mut sending: SendStream<Bytes>) -> Option<()> {
        loop {
            while self.unsent.borrow().is_empty() {
                self.has_unsent.notified().await;
            }
            sending.send_data(self.bundle(), false).ok()?;
            // There is room for another byte once the server has made room for that message.
            self.is_writing.set(true);
            sending.reserve_capacity(1);
            while sending.capacity() == 0 {
                poll_fn(|context| sending.poll_capacity(context)).await?.ok()?;
            }
            self.is_writing.set(false);
        }
    }

    fn bundle(&self) -> Bytes {
        let (fields, now) = (&self.envelope, Instant::now());
        let (mut tagged, mut size) = (Vec::new(), 0);
        while size < fields.bundle_bytes {
            let Some((tag, (request, deadline))) = self.unsent.borrow_mut().pop_first() else {
                break;
            };
            let timeout_us = deadline.saturating_duration_since(now).as_micros().max(1) as u64;
            let head = varints(&[
                fields.request_tag << 3,
                tag,
                fields.timeout_us << 3,
                timeout_us,
                fields.request << 3 | 2,
                request.len() as u64,
            ]);
            let length = head.len() + request.len();
            tagged.push((varints(&[fields.requests << 3 | 2, length as u64]), head, request));
            size += length;
        }
        let parts = tagged.iter().flat_map(|(key, head, request)| [key, head, &request[..]]);
        framed(&parts.collect::<Vec<_>>())
    }

    fn receive(&self, mut message: Pieces) -> Result<(), Failure> {
        let fields = &self.envelope;
        while let Some((number, value)) = message.field()? {
            let (true, Value::Bytes(mut tagged)) = (number == fields.responses, value) else {
                continue;
            };
            let (mut tag, mut result) = (0, Err(Failure::INTERNAL));
            while let Some(field) = tagged.field()? {
                match field {
                    (n, Value::Integer(value)) if n == fields.response_tag => tag = value,
                    (n, Value::Bytes(reply)) if n == fields.response => result = Ok(reply),
                    (n, Value::Bytes(error)) if n == fields.error => {
                        result = Err(Failure::Tagged(error.into_vec()))
                    }
                    _ => {}
                }
            }
            if let Some(answer) = self.answers.borrow_mut().remove(&tag) {
                let _ = answer.send(result);
            }
        }
        Ok(())
    }
}

fn varints(values: &[u64]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(24);
    for mut value in values.iter().copied() {
        while value > 0x7F {
            bytes.push(value as u8 | 0x80);
            value >>= 7;
        }
        bytes.push(value as u8);
    }
    bytes
}
