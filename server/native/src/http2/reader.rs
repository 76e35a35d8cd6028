//! Reads a call's length-prefixed messages. Each is charged before its body is read.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::{Buf, Bytes};
use h2::RecvStream;
use tokio::time::{Instant, timeout};

use crate::exchange::{Exchange, Hold, Message, Role};
use crate::http2::inflate::Inflater;
use crate::http2::status::{self, Status};
use crate::ledger::{Charge, Resource};

/// Moving less than this in `stall_s` is a stall, so that a trickle cannot hold memory for ever.
pub const PROGRESS_BYTES: usize = 64 << 10;
/// The first and the longest pause of a stream that waits for room.
const ROOM_POLLS: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(200));
/// Headers up to this size are part of `overhead_bytes`.
const FREE_HEADER_BYTES: usize = 1024;
const BYTES_A_HEADER: usize = 64;

type Result<T> = std::result::Result<T, Arc<Status>>;

pub struct Reader {
    exchange: Arc<Exchange>,
    stream: RecvStream,
    chunk: Bytes,
    /// What came after `chunk` while the stream was not being read.
    ahead: Vec<u8>,
    /// Its part of `Peer::arriving_bytes`.
    arriving_bytes: u64,
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.exchange.peer.arriving_bytes.fetch_sub(self.arriving_bytes, Relaxed);
    }
}

impl Reader {
    pub fn new(exchange: Arc<Exchange>, stream: RecvStream) -> Self {
        Self { exchange, stream, chunk: Bytes::new(), ahead: Vec::new(), arriving_bytes: 0 }
    }

    /// Never returns. `h2` ends a connection on which many small frames wait, so this joins them.
    /// The caller's window stays closed.
    pub async fn read_ahead(&mut self) {
        while let Some(Ok(chunk)) = self.stream.data().await {
            self.ahead.extend_from_slice(&chunk);
        }
        pending().await
    }

    /// Waits for the next byte. False once the caller has sent everything.
    pub async fn has_more(&mut self) -> Result<bool> {
        if self.chunk.is_empty() {
            self.chunk = std::mem::take(&mut self.ahead).into();
        }
        while self.chunk.is_empty() {
            match self.stream.data().await {
                None => return Ok(false),
                Some(Ok(chunk)) => self.chunk = chunk,
                Some(Err(error)) => return Err(Status::new(status::CANCELLED, error.to_string())),
            }
        }
        Ok(true)
    }

    /// The one message of a call that is not a stream.
    pub async fn only_message(&mut self) -> Result<Message> {
        let wrong = || Status::new(status::UNIMPLEMENTED, "this method takes exactly one message");
        let slot = self.exchange.account.charge(Resource::Requests, 1);
        let slot = slot.ok_or_else(|| self.refuse("requests"))?;
        if !self.has_more_soon().await? {
            return Err(wrong());
        }
        let (is_compressed, size) = self.prefix().await?;
        let (call, hub) = (&self.exchange, &self.exchange.hub);
        if call.method().is_lookup && hub.has_backlog(&hub.lookups, call, size, call.deadline_ns) {
            call.peer.window.note_refusal(size);
            return Err(self.refuse("backlog"));
        }
        if call.method().is_lookup {
            self.arriving_bytes = hub.turn_bytes(size);
            call.peer.arriving_bytes.fetch_add(self.arriving_bytes, Relaxed);
        }
        let headers = self.exchange.headers.iter();
        let sizes = headers.map(|(name, value)| name.as_str().len() + value.len() + BYTES_A_HEADER);
        let header_bytes = sizes.sum::<usize>().saturating_sub(FREE_HEADER_BYTES);
        let charge = self.charge(size + header_bytes).ok_or_else(|| self.refuse("bytes"))?;
        let message = self.body(is_compressed, size, slot, charge).await?;
        if self.has_more_soon().await? { Err(wrong()) } else { Ok(message) }
    }

    /// The next message of a stream. It waits for room, since its requests cannot be refused unread.
    pub async fn next_message(&mut self) -> Result<Message> {
        let (is_compressed, size) = self.prefix().await?;
        let (mut give_up_at, mut pause) = (None, ROOM_POLLS.0);
        loop {
            let refusal = match self.exchange.account.charge(Resource::Requests, 1) {
                None => "requests",
                Some(slot) => match self.charge(size) {
                    Some(charge) => return self.body(is_compressed, size, slot, charge).await,
                    None => "bytes",
                },
            };
            let now = Instant::now();
            if now > *give_up_at.get_or_insert(now + self.exchange.hub.stall()) {
                return Err(self.refuse(refusal));
            }
            let _ = timeout(pause, self.read_ahead()).await;
            pause = ROOM_POLLS.1.min(2 * pause);
        }
    }

    async fn has_more_soon(&mut self) -> Result<bool> {
        let stall = self.exchange.hub.stall();
        timeout(stall, self.has_more()).await.map_err(|_| self.refuse("stall"))?
    }

    async fn prefix(&mut self) -> Result<(bool, usize)> {
        let prefix = self.bytes(5).await?;
        if prefix[0] > 1 {
            return Err(Status::new(status::INTERNAL, "a message's compressed flag is not 0 or 1"));
        }
        let size = self.within_limit((&prefix[1..]).get_u32() as usize)?;
        self.exchange.peer.window.note_message(size);
        Ok((prefix[0] == 1, size))
    }

    async fn body(
        &mut self,
        is_compressed: bool,
        size: usize,
        slot: Charge,
        charge: Charge,
    ) -> Result<Message> {
        let mut hold = self.exchange.hold(Role::Read, charge);
        let mut body = self.bytes(size).await?;
        if is_compressed {
            body = self.inflate(&body, &mut hold).await?;
        }
        Ok(Message::new(body.into(), slot, hold))
    }

    async fn bytes(&mut self, size: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(size).map_err(|_| self.refuse("bytes"))?;
        while bytes.len() < size {
            let (goal, stall) = (size.min(bytes.len() + PROGRESS_BYTES), self.exchange.hub.stall());
            timeout(stall, self.fill(&mut bytes, goal))
                .await
                .map_err(|_| self.refuse("stall"))??;
        }
        Ok(bytes)
    }

    async fn fill(&mut self, bytes: &mut Vec<u8>, goal: usize) -> Result<()> {
        while bytes.len() < goal {
            if !self.has_more().await? {
                return Err(Status::new(status::INTERNAL, "the call ends inside a message"));
            }
            let count = self.chunk.len().min(goal - bytes.len());
            bytes.extend_from_slice(&self.chunk.split_to(count));
            let _ = self.stream.flow_control().release_capacity(count); // Fails after a reset.
        }
        Ok(())
    }

    async fn inflate(&self, packed: &[u8], hold: &mut Hold) -> Result<Vec<u8>> {
        let encoding = self.exchange.headers.get("grpc-encoding").map(|value| value.as_bytes());
        let (mut inflater, mut body) = (Inflater::new(encoding, packed)?, Vec::new());
        loop {
            let before = body.len();
            let is_done = inflater.step(&mut body)?;
            if !hold.grow(self.within_limit(body.len())? - before) {
                return Err(self.refuse("bytes"));
            }
            if is_done {
                return Ok(body);
            }
            tokio::task::yield_now().await;
        }
    }

    fn charge(&self, size: usize) -> Option<Charge> {
        self.exchange.account.charge(Resource::Bytes, size + self.exchange.hub.rules.overhead_bytes)
    }

    fn within_limit(&self, size: usize) -> Result<usize> {
        let rules = &self.exchange.hub.rules;
        let limit = match self.exchange.method().is_health {
            true => rules.overhead_bytes,
            false => rules.request_bytes,
        };
        if size <= limit {
            return Ok(size);
        }
        let message = format!("SERVER: Received message larger than max ({size} vs. {limit})");
        Err(Status::new(status::RESOURCE_EXHAUSTED, message))
    }

    fn refuse(&self, name: &str) -> Arc<Status> {
        self.exchange.refuse(name)
    }
}
