//! One run of a load. Times are seconds since the end of the warm-up, as floats.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use tokio::sync::Semaphore;
use tokio::task::{JoinSet, spawn_blocking, spawn_local, yield_now};
use tokio::time::timeout;

use super::links::Links;
use super::pieces::Value;
use super::stream::Streams;
use super::{Failure, Job, PREFIX_BYTES, Sampling, framed, unary};
use crate::hub::clock_ns;

/// An open loop that is behind lets answers in after this many requests.
const DUE_A_TURN: usize = 256;

/// An open loop if there are gaps, which are used round and round; or else `callers` callers.
#[derive(FromPyObject)]
pub struct Load {
    gaps_s: Vec<f64>,
    callers: usize,
    warmup_s: f64,
    duration_s: f64,
    max_in_flight: u32,
    catch_up_s: f64,
    probe_every_s: f64,
}

pub struct Run {
    job: Arc<Job>,
    links: Rc<Links>,
    streams: Option<Streams>,
    load: Load,
    began: Instant,
    next_sample: Cell<f64>,
}

impl Run {
    /// See `Sender::run`.
    pub async fn complete(job: Arc<Job>, links: Rc<Links>, load: Load) -> (f64, f64) {
        let _ = links.ready().await; // If none is, each request fails and is counted.
        let streams = job.envelope.map(|envelope| Streams::new(envelope, links.count()));
        let (began, next_sample) = (Instant::now(), Cell::new(0.0));
        let run = Rc::new(Self { job, links, streams, load, began, next_sample });
        let mut callers = JoinSet::new();
        for _ in 0..run.load.callers {
            callers.spawn_local(run.clone().caller());
        }
        let (busy, backlog_s, _) =
            tokio::join!(run.watch_cpu(), run.open_loop(), callers.join_all());
        (busy, backlog_s)
    }

    fn now(&self) -> f64 {
        self.began.elapsed().as_secs_f64() - self.load.warmup_s
    }

    /// On a thread, because tokio's timers are whole milliseconds, which would count as latency.
    async fn sleep_until(&self, time: f64) {
        let (began, since_s) = (self.began, time + self.load.warmup_s);
        let left = move || Duration::try_from_secs_f64(since_s - began.elapsed().as_secs_f64());
        let _ = spawn_blocking(move || left().map(std::thread::sleep)).await;
    }

    async fn caller(self: Rc<Self>) {
        while self.now() < self.load.duration_s {
            if !self.request(self.now()).await {
                yield_now().await; // A failure may not have given the others a turn.
            }
        }
    }

    /// Returns the seconds of the schedule that it did not get to.
    async fn open_loop(self: &Rc<Self>) -> f64 {
        let (load, mut backlog_s) = (&self.load, 0.0);
        let room = Arc::new(Semaphore::new(load.max_in_flight as usize));
        let mut due = -load.warmup_s;
        for (number, gap_s) in load.gaps_s.iter().cycle().enumerate() {
            due += gap_s;
            if due >= load.duration_s {
                break;
            } else if self.now() > load.duration_s + load.catch_up_s {
                backlog_s = load.duration_s - due.max(0.0);
                break;
            } else if due > self.now() {
                self.sleep_until(due).await;
            } else if number % DUE_A_TURN == 0 {
                yield_now().await;
            }
            let Ok(place) = room.clone().try_acquire_owned() else {
                self.job.counts.lock().unsent += u64::from(due >= 0.0);
                continue;
            };
            let run = self.clone();
            spawn_local(async move {
                if due >= 0.0 {
                    run.job.counts.lock().lateness.push(run.now() - due);
                }
                run.request(due).await;
                drop(place);
            });
        }
        let _ = room.acquire_many(load.max_in_flight).await;
        backlog_s
    }

    /// Whether it succeeded.
    async fn request(&self, due: f64) -> bool {
        let (patience, sent) = (self.links.route.timeout, Instant::now());
        let outcome = match timeout(patience, self.ask(due)).await {
            // A server may reset a call at its deadline, a moment before our timer.
            Ok(Err(_)) if sent.elapsed() >= patience => Err(Failure::DEADLINE_EXCEEDED),
            outcome => outcome.unwrap_or(Err(Failure::DEADLINE_EXCEEDED)),
        };
        let (now, succeeded) = (self.now(), outcome.is_ok());
        let mut counts = self.job.counts.lock();
        counts.answered += u64::from(succeeded && (0.0..self.load.duration_s).contains(&now));
        match outcome {
            _ if due < 0.0 => {}
            Ok(samples) => {
                counts.latencies.push(now - due);
                counts.samples.extend(samples);
            }
            Err(failure) => *counts.failures.entry(failure).or_default() += 1,
        }
        succeeded
    }

    /// Sends the next request. Returns the sampled field's values, if it is its turn for that.
    async fn ask(&self, due: f64) -> Result<Vec<Vec<u8>>, Failure> {
        let Job { requests, sent, sampling, .. } = &*self.job;
        let number = sent.fetch_add(1, Relaxed);
        let mut request = requests[number % requests.len()].clone();
        let is_turn = |it: &&Sampling| number % it.every == 0 && due >= self.next_sample.get();
        let sampling = sampling.as_ref().filter(is_turn);
        if let Some(sampling) = sampling {
            self.next_sample.set(due + sampling.gap_s);
            request = framed(&[&request[PREFIX_BYTES..], &sampling.suffix]);
        }
        let mut reply = match &self.streams {
            Some(streams) => streams.ask(&self.links, request).await?,
            None => unary::ask(&self.links, request).await?,
        };
        let mut samples = Vec::new();
        if let Some(sampling) = sampling {
            while let Some((field, value)) = reply.field()? {
                if let (true, Value::Bytes(sample)) = (field == sampling.field, value) {
                    samples.push(sample.into_vec());
                }
            }
        }
        Ok(samples)
    }

    /// The share of the measured time that this thread spends on the CPU.
    async fn watch_cpu(&self) -> f64 {
        let load = &self.load;
        self.sleep_until(0.0).await;
        let (began, used_s) = (self.now(), thread_time_s());
        // A closed loop has no schedule that would show a sender starved of CPU.
        while load.gaps_s.is_empty() && self.now() + load.probe_every_s < load.duration_s {
            let due = self.now() + load.probe_every_s;
            self.sleep_until(due).await;
            self.job.counts.lock().lateness.push(self.now() - due);
        }
        self.sleep_until(load.duration_s).await;
        (thread_time_s() - used_s) / (self.now() - began)
    }
}

fn thread_time_s() -> f64 {
    clock_ns(libc::CLOCK_THREAD_CPUTIME_ID) as f64 / 1e9
}
