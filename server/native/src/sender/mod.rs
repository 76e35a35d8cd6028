//! The native sender of `embank bench`, which Python imports as `embank.bench._sender`.
//!
//! It sends ready-made requests on one thread, and times and counts the answers. Python makes the
//! requests and the schedule, and reads the failures; see `embank/bench/native.py`.

mod links;
mod pieces;
mod run;
mod stream;
mod unary;

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use bytes::{BufMut, Bytes};
use parking_lot::Mutex;
use pyo3::exceptions::{PyConnectionError, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use tokio::runtime::Builder;
use tokio::task::LocalSet;

use self::links::{Links, Route, Server};
use self::run::{Load, Run};
use self::stream::Envelope;

/// What gRPC puts before each message: a flag for compression, and the length.
const PREFIX_BYTES: usize = 5;

#[derive(Clone, PartialEq, Eq, Hash)]
enum Failure {
    /// A call's gRPC code, and its details if it has any.
    Call(u32, Vec<u8>),
    /// The error in the answer to one request of a stream.
    Tagged(Vec<u8>),
}

impl Failure {
    const DEADLINE_EXCEEDED: Self = Self::Call(4, Vec::new());
    const INTERNAL: Self = Self::Call(13, Vec::new());
    const UNAVAILABLE: Self = Self::Call(14, Vec::new());
}

/// Times are in seconds.
#[derive(Default)]
struct Counts {
    answered: u64,
    unsent: u64,
    latencies: Vec<f64>,
    lateness: Vec<f64>,
    failures: HashMap<Failure, u64>,
    samples: Vec<Vec<u8>>,
}

/// `Counts` for Python. Times are packed float64s, and a stream's own failures have no code.
#[derive(IntoPyObject)]
struct Taken {
    answered: u64,
    unsent: u64,
    latencies: Vec<u8>,
    lateness: Vec<u8>,
    failures: Vec<(Option<u32>, Vec<u8>, u64)>,
    samples: Vec<Vec<u8>>,
}

/// Now and then a request gets `suffix`, and the values of `field` in its reply are kept.
#[derive(FromPyObject)]
struct Sampling {
    every: usize,
    gap_s: f64,
    suffix: Vec<u8>,
    field: u64,
}

/// What lasts from one run to the next.
struct Job {
    route: Route,
    /// Each with its prefix.
    requests: Vec<Bytes>,
    sent: AtomicUsize,
    sampling: Option<Sampling>,
    /// Requests travel in streams if this is set.
    envelope: Option<Envelope>,
    counts: Mutex<Counts>,
}

#[pyclass(frozen)]
struct Sender(Arc<Job>);

#[pymethods]
impl Sender {
    #[new]
    fn new(
        server: Server,
        requests: Vec<PyBackedBytes>,
        sampling: Option<Sampling>,
        envelope: Option<Envelope>,
    ) -> PyResult<Self> {
        let route = Route::new(server).map_err(|error| PyValueError::new_err(error.to_string()))?;
        let requests = requests.iter().map(|request| framed(&[request])).collect();
        let (sent, counts) = Default::default();
        Ok(Self(Arc::new(Job { route, requests, sent, sampling, envelope, counts })))
    }

    /// Connects and hangs up, or raises the reason why it cannot.
    fn reach(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.connected(async |links| links.ready().await))?
            .map_err(PyConnectionError::new_err)
    }

    /// Returns once every request has been answered or has failed: the share of the time that this
    /// thread was busy, and for how many seconds of an open loop's schedule it had no time.
    fn run(&self, py: Python<'_>, load: Load) -> PyResult<(f64, f64)> {
        py.detach(|| self.connected(async |links| Run::complete(self.0.clone(), links, load).await))
    }

    /// What has been counted since the last call. Any thread may ask during a run.
    fn take(&self) -> Taken {
        let counts = std::mem::take(&mut *self.0.counts.lock());
        let packed = |times: Vec<f64>| times.into_iter().flat_map(f64::to_ne_bytes).collect();
        let failures = counts.failures.into_iter().map(|(failure, count)| match failure {
            Failure::Call(code, details) => (Some(code), details, count),
            Failure::Tagged(error) => (None, error, count),
        });
        Taken {
            answered: counts.answered,
            unsent: counts.unsent,
            latencies: packed(counts.latencies),
            lateness: packed(counts.lateness),
            failures: failures.collect(),
            samples: counts.samples,
        }
    }
}

impl Sender {
    fn connected<T>(&self, work: impl AsyncFnOnce(Rc<Links>) -> T) -> PyResult<T> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let work = async { work(Links::open(self.0.route.clone())).await };
        Ok(LocalSet::new().block_on(&runtime, work))
    }
}

/// One gRPC message of these parts.
fn framed(parts: &[&[u8]]) -> Bytes {
    let size: usize = parts.iter().map(|part| part.len()).sum();
    let mut message = Vec::with_capacity(PREFIX_BYTES + size);
    message.put_u8(0);
    message.put_u32(size as u32);
    parts.iter().for_each(|part| message.put_slice(part));
    message.into()
}

#[pymodule]
fn _sender(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Sender>()
}
