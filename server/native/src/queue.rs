//! The lookups that wait for the engine, by caller. `transport/fair_queue.py` has the reasons.

use std::collections::VecDeque;

use crate::exchange::Message;

#[derive(Default)]
struct Line {
    waiting: VecDeque<Message>,
    used_ns: f64,
}

#[derive(Default)]
pub struct FairQueue {
    /// By the caller's number.
    lines: Vec<Line>,
    least_used_ns: f64,
}

impl FairQueue {
    /// A caller's messages, oldest first.
    pub fn of(&mut self, caller: usize) -> &mut VecDeque<Message> {
        if self.lines.len() <= caller {
            self.lines.resize_with(caller + 1, Line::default);
        }
        let line = &mut self.lines[caller];
        line.used_ns = line.used_ns.max(self.least_used_ns);
        &mut line.waiting
    }

    pub fn is_empty(&self) -> bool {
        self.lines.iter().all(|line| line.waiting.is_empty())
    }

    pub fn next_caller(&mut self) -> Option<usize> {
        let lines = self.lines.iter().enumerate().filter(|(_, line)| !line.waiting.is_empty());
        let (caller, line) = lines.min_by(|a, b| a.1.used_ns.total_cmp(&b.1.used_ns))?;
        self.least_used_ns = line.used_ns;
        Some(caller)
    }

    /// `used_ns` is the time of a turn, divided by the caller's share.
    pub fn charge(&mut self, caller: usize, used_ns: f64) {
        self.lines[caller].used_ns += used_ns;
    }
}
