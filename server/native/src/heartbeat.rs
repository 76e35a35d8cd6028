//! Ends a process whose Python has stopped, such as under a call that keeps the GIL.
//!
//! Python's own watchdog cannot run then, and I/O threads would keep every connection alive.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

/// The beats that have been missed in a row. They are counted, not seconds, so that a process
/// which was paused as a whole is not blamed.
pub struct Heartbeat(Arc<AtomicU32>);

impl Heartbeat {
    pub fn expect_every(period: Duration, patience: Duration) -> Self {
        let missed = Arc::new(AtomicU32::new(0));
        let heartbeat = Self(missed.clone());
        std::thread::spawn(move || {
            while period * missed.fetch_add(1, Relaxed) <= patience {
                std::thread::sleep(period);
            }
            eprintln!("error: Python has not run for {} s; exiting", patience.as_secs_f64());
            // SAFETY: it takes no pointer, and runs no handler that could wait for the GIL.
            unsafe { libc::_exit(1) }
        });
        heartbeat
    }

    pub fn beat(&self) {
        self.0.store(0, Relaxed);
    }
}
