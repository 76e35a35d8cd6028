//! Gathers HTTP/2's small writes into one system call.
//!
//! `h2` flushes after every frame that has a payload. This ignores those flushes, and flushes once
//! when the connection's task has nothing more to do.

use std::future::{Future, poll_fn};
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf, copy, sink};
use tokio::task::{JoinHandle, yield_now};
use tokio::time::timeout;

use crate::http2::authority::AuthorityFilter;

const CAPACITY: usize = 64 << 10;
/// `h2` reads all that it can, and a call takes memory before it is admitted or refused. So after
/// this many, reading waits until the thread has had a chance to answer them.
const CALLS_A_TURN: usize = 64;
/// Tokio lets a task do 128 things in a turn. Under a flood, reads would leave none for writes.
const READS_A_TURN: usize = 32;
const LINGER: Duration = Duration::from_secs(10);
const LINGER_BYTES: u64 = 16 << 20;

pub struct Cork<T>(Arc<Mutex<Corked<T>>>);

struct Corked<T> {
    io: T,
    pending: Vec<u8>,
    filter: AuthorityFilter,
    reads: usize,
    /// Ends when the thread's runtime has run out of other tasks.
    pause: Option<JoinHandle<()>>,
}

impl<T: AsyncWrite + Unpin> Cork<T> {
    /// The end for `h2`, and the end to `drive` it with.
    pub fn pair(io: T) -> (Self, Self) {
        let shared = Arc::new(Mutex::new(Corked {
            io,
            pending: Vec::new(),
            filter: AuthorityFilter::new(),
            reads: 0,
            pause: None,
        }));
        (Self(shared.clone()), Self(shared))
    }

    /// Runs `work`, and flushes whenever it waits.
    pub async fn drive<F: Future>(&self, work: F) -> io::Result<F::Output> {
        let mut work = pin!(work);
        poll_fn(|context| {
            self.0.lock().reads = 0;
            let outcome = work.as_mut().poll(context);
            match (outcome, self.0.lock().poll_flush(context)) {
                (Poll::Ready(output), _) => Poll::Ready(Ok(output)),
                (_, Poll::Ready(Err(error))) => Poll::Ready(Err(error)),
                _ => Poll::Pending,
            }
        })
        .await
    }
}

impl<T: AsyncRead + AsyncWrite + Unpin> Cork<T> {
    /// Waits for the peer to close first. A closed socket would answer its next frame with a TCP
    /// reset, and so lose the replies that it has yet to read.
    pub async fn linger(self) {
        let (mut rest, mut sink) = (Self(self.0.clone()).take(LINGER_BYTES), sink());
        let _ = timeout(LINGER, self.drive(copy(&mut rest, &mut sink))).await;
    }
}

impl<T: AsyncWrite + Unpin> Corked<T> {
    /// Writes what is pending and `more`. Returns how much of `more` went out.
    fn poll_write(&mut self, context: &mut Context<'_>, more: &[u8]) -> Poll<io::Result<usize>> {
        let slices = [IoSlice::new(&self.pending), IoSlice::new(more)];
        let count = ready!(Pin::new(&mut self.io).poll_write_vectored(context, &slices))?;
        if count == 0 {
            return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
        }
        let own = count.min(self.pending.len());
        self.pending.drain(..own);
        Poll::Ready(Ok(count - own))
    }

    fn poll_flush(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.pending.is_empty() {
            ready!(self.poll_write(context, &[]))?;
        }
        Pin::new(&mut self.io).poll_flush(context)
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Cork<T> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (mut corked, before) = (self.0.lock(), buffer.filled().len());
        if corked.filter.calls >= CALLS_A_TURN {
            let pause = corked.pause.get_or_insert_with(|| tokio::spawn(yield_now()));
            let _ = ready!(Pin::new(pause).poll(context));
            (corked.pause, corked.filter.calls) = (None, 0);
        }
        if corked.reads >= READS_A_TURN {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        if Pin::new(&mut corked.io).poll_read(context, buffer)?.is_pending() {
            corked.filter.calls = 0;
            return Poll::Pending;
        }
        corked.reads += 1;
        corked.filter.apply(&mut buffer.filled_mut()[before..]);
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Cork<T> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let mut corked = self.0.lock();
        while corked.pending.len() + bytes.len() > CAPACITY {
            if let count @ 1.. = ready!(corked.poll_write(context, bytes))? {
                return Poll::Ready(Ok(count));
            }
        }
        corked.pending.extend_from_slice(bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut corked = self.0.lock();
        ready!(corked.poll_flush(context))?;
        Pin::new(&mut corked.io).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncWriteExt, duplex};

    use super::*;

    #[tokio::test]
    async fn bytes_keep_their_order_through_a_narrow_pipe() {
        let (near, mut far) = duplex(1000);
        let (mut corked, driver) = Cork::pair(near);
        let sent: Vec<u8> = (0..400_000_u32).map(|number| (number % 251) as u8).collect();
        let write = driver.drive(async {
            let mut rest = &sent[..];
            for size in [1, 9, CAPACITY, 3, 3 * CAPACITY, 70, CAPACITY - 1] {
                corked.write_all(&rest[..size]).await.unwrap();
                rest = &rest[size..];
            }
            corked.write_all(rest).await.unwrap();
            corked.shutdown().await.unwrap();
        });
        let mut received = Vec::new();
        let (written, read) = tokio::join!(write, far.read_to_end(&mut received));
        assert!(written.is_ok() && read.is_ok() && received == sent);
    }
}
