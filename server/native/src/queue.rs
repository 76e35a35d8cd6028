//! The lookups that wait for the engine, by caller. `transport/fair_queue.py` has the reasons.

use std::collections::VecDeque;

use crate::exchange::Message;

#[derive(Default)]
struct CallerQueue {
    waiting: VecDeque<Message>,
    used_ns: f64,
}

#[derive(Default)]
pub struct FairQueue {
    /// By the caller's number.
    queues: Vec<CallerQueue>,
    least_used_ns: f64,
}

impl FairQueue {
    /// A caller's messages, oldest first.
    pub fn of(&mut self, caller: usize) -> &mut VecDeque<Message> {
        if self.queues.len() <= caller {
            self.queues.resize_with(caller + 1, CallerQueue::default);
        }
        let queue = &mut self.queues[caller];
        queue.used_ns = queue.used_ns.max(self.least_used_ns);
        &mut queue.waiting
    }

    pub fn is_empty(&self) -> bool {
        self.queues.iter().all(|queue| queue.waiting.is_empty())
    }

    pub fn next_caller(&mut self) -> Option<usize> {
        let queues = self.queues.iter().enumerate().filter(|(_, queue)| !queue.waiting.is_empty());
        let (caller, queue) = queues.min_by(|a, b| a.1.used_ns.total_cmp(&b.1.used_ns))?;
        self.least_used_ns = queue.used_ns;
        Some(caller)
    }

    /// `used_ns` is the time of a turn, divided by the caller's share.
    pub fn charge(&mut self, caller: usize, used_ns: f64) {
        self.queues[caller].used_ns += used_ns;
    }
}
