//! How many of the machine's cores other work leaves us, such as that of a caller on the same host.
//!
//! It is an average over a moment, as a caller that waits for us is at rest just when we look.

use crate::hub::{clock_ns, now_ns};

/// The system counts idle time in hundredths of a second.
const MOMENT_NS: i64 = 100_000_000;

pub struct Cores {
    count: f64,
    /// When it last looked, and the `ours_or_idle_s` then.
    looked: (i64, Option<f64>),
}

impl Default for Cores {
    fn default() -> Self {
        Self { count: f64::INFINITY, looked: (now_ns(), ours_or_idle_s()) }
    }
}

impl Cores {
    #[cfg(test)]
    pub fn always(count: f64) -> Self {
        Self { count, looked: (i64::MAX, None) }
    }

    /// Infinity where the system does not tell.
    pub fn left_to_us(&mut self) -> f64 {
        let ((then_ns, before_s), now_ns) = (self.looked, now_ns());
        if now_ns - then_ns >= MOMENT_NS {
            self.looked = (now_ns, ours_or_idle_s());
            let gained_s =
                self.looked.1.zip(before_s).map(|(after_s, before_s)| after_s - before_s);
            self.count = gained_s.map_or(f64::INFINITY, |s| s * 1e9 / (now_ns - then_ns) as f64);
        }
        self.count
    }
}

/// The time of all cores that was idle, or went to this process.
fn ours_or_idle_s() -> Option<f64> {
    let idle_s = idle_s(&std::fs::read_to_string("/proc/uptime").ok()?)?;
    Some(idle_s + clock_ns(libc::CLOCK_PROCESS_CPUTIME_ID) as f64 / 1e9)
}

/// The second number. Sandboxes that do not count it say 0.
fn idle_s(uptime: &str) -> Option<f64> {
    uptime.split_whitespace().nth(1)?.parse().ok().filter(|seconds| *seconds > 0.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_time_is_known_only_where_it_is_counted() {
        assert_eq!(idle_s("13400.52 20811.25\n"), Some(20811.25));
        assert_eq!((idle_s("13400.52 0.00\n"), idle_s("")), (None, None));
    }
}
