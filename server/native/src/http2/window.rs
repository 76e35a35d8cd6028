//! Pushes back on a connection whose large lookups are being refused.
//!
//! A refused request would still cost all the bytes that its window let it send. So while refusals
//! go on, a call may send only a part of a message unasked. One that is admitted sends the rest
//! over a few round trips, which is little beside its wait in the queue.

use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering::Relaxed};

use crate::hub::now_ns;

const NARROW_FOR_NS: i64 = 1_000_000_000;
const NARROWEST_BYTES: usize = 16 << 10;
/// The most round trips that the largest recent message needs.
const ROUND_TRIPS: usize = 16;

#[derive(Default)]
pub struct Window {
    narrow_until_ns: AtomicI64,
    largest_bytes: AtomicUsize,
}

impl Window {
    pub fn note_message(&self, bytes: usize) {
        self.largest_bytes.fetch_max(bytes, Relaxed);
    }

    pub fn note_refusal(&self, bytes: usize) {
        let now = now_ns();
        if bytes > NARROWEST_BYTES && self.narrow_until_ns.swap(now + NARROW_FOR_NS, Relaxed) < now
        {
            self.largest_bytes.store(bytes, Relaxed);
        }
    }

    /// What a call may now send before it is read.
    pub fn bytes(&self, widest: u32, now_ns: i64) -> u32 {
        if now_ns > self.narrow_until_ns.load(Relaxed) {
            return widest;
        }
        let part = (self.largest_bytes.load(Relaxed) / ROUND_TRIPS).next_power_of_two();
        part.max(NARROWEST_BYTES).min(widest as usize) as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_narrows_for_a_while_and_leaves_room_for_the_largest_message() {
        let (window, widest) = (Window::default(), 1 << 20);
        window.note_message(64 << 20);
        window.note_refusal(1000);
        assert_eq!(window.bytes(widest, now_ns()), widest);
        window.note_refusal(150_000);
        assert_eq!(window.bytes(widest, now_ns()), 16 << 10);
        window.note_message(4 << 20);
        assert_eq!(window.bytes(widest, now_ns()), 256 << 10);
        assert_eq!(window.bytes(widest, now_ns() + 2 * NARROW_FOR_NS), widest);
    }
}
