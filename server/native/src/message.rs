//! A message as Python holds it. `interface.Message` documents every method.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use bytes::Bytes;
use parking_lot::Mutex;
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyMemoryView;
use pyo3::{IntoPyObjectExt, ffi};

use crate::exchange::{Exchange, Message, Part, Role};
use crate::http2::status::Status;
use crate::ledger::Resource;

pub type Shared = Arc<Mutex<Option<Message>>>;

#[pyclass(frozen, name = "Message")]
pub struct PyMessage {
    exchange: Arc<Exchange>,
    /// Empty once closed or handed back. A batch may share it.
    message: Shared,
    #[pyo3(get)]
    read_ns: i64,
    #[pyo3(get)]
    queued_ns: i64,
    #[pyo3(get)]
    offset: usize,
    #[pyo3(get)]
    tag: Option<i64>,
    #[pyo3(get)]
    deadline_ns: i64,
}

impl PyMessage {
    pub fn new(mut message: Message) -> Self {
        message.load = None;
        message.exchange.is_watched.store(true, SeqCst);
        Self {
            exchange: message.exchange.clone(),
            read_ns: message.read_ns,
            queued_ns: message.queued_ns,
            offset: message.offset,
            tag: message.tag,
            deadline_ns: message.deadline_ns,
            message: Arc::new(Mutex::new(Some(message))),
        }
    }

    pub fn shared(&self) -> Shared {
        self.message.clone()
    }
}

#[pymethods]
impl PyMessage {
    #[getter]
    fn path(&self) -> &str {
        &self.exchange.method().path
    }

    #[getter]
    fn call_id(&self) -> u64 {
        self.exchange.id
    }

    #[getter]
    fn caller(&self) -> usize {
        self.exchange.caller
    }

    #[getter]
    fn connection_id(&self) -> usize {
        self.exchange.account.connection_id()
    }

    #[getter]
    fn is_gone(&self) -> bool {
        self.exchange.is_gone.load(SeqCst)
    }

    #[getter]
    fn body<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyMemoryView>> {
        let body = self.message.lock().as_ref().map(|message| message.body.clone());
        PyMemoryView::from(&Body(body.unwrap_or_default()).into_bound_py_any(py)?)
    }

    fn headers(&self) -> Vec<(String, String)> {
        self.exchange.text_headers()
    }

    fn reserve(&self, size_bytes: usize) -> bool {
        self.message.lock().as_mut().is_some_and(|message| message.hold.grow(size_bytes))
    }

    fn split<'py>(&self, py: Python<'py>, part: Part) -> PyResult<Bound<'py, PyAny>> {
        let split = match self.message.lock().as_ref() {
            Some(message) if part.start + part.size_bytes <= message.body.len() => {
                message.split(&part)
            }
            _ => return Err(PyIndexError::new_err("the part is not within the message")),
        };
        match split {
            Ok(message) => Self::new(message).into_bound_py_any(py),
            Err(refusal) => refusal.into_bound_py_any(py),
        }
    }

    /// Borrows the bytes until they are written. Python frees them at its next call into here.
    fn send(&self, reply: PyBackedBytes) {
        let exchange = &self.exchange;
        let size = reply.len() + exchange.hub.rules.overhead_bytes;
        let reserved = self.message.lock().as_mut().map(|message| message.hold.hand_over(size));
        let mut charge = reserved.unwrap_or_else(|| exchange.account.nothing(Resource::Bytes));
        charge.force(size - charge.amount());
        exchange.send(Bytes::from_owner(reply), exchange.hold(Role::Reply, charge));
    }

    fn fail(&self, status: &Bound<'_, PyAny>) -> PyResult<()> {
        self.exchange.fail(Status::from_python(status)?);
        Ok(())
    }

    fn resume(&self, offset: usize) {
        let message = self.message.lock().take();
        if let Some(message) = message {
            message.resume(offset);
        }
    }

    #[pyo3(signature = (body = None, is_heavy = false))]
    fn requeue(&self, body: Option<PyBackedBytes>, is_heavy: bool) -> bool {
        let hub = &self.exchange.hub;
        let mut own = self.message.lock();
        let is_late = |message: &Message| {
            hub.has_backlog(&hub.heavy, &self.exchange, message.body.len(), message.deadline_ns)
        };
        let Some(mut message) = own.take_if(|message| !(is_heavy && is_late(message))) else {
            return false;
        };
        drop(own);
        if let Some(body) = body {
            message.body = Bytes::from_owner(body);
        }
        hub.lane(is_heavy).submit(message);
        true
    }

    fn close(&self) {
        let message = self.message.lock().take();
        drop(message);
    }
}

/// Lends a message's bytes to a `memoryview`, and keeps them for as long as that lives.
#[pyclass(frozen)]
struct Body(Bytes);

#[pymethods]
impl Body {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let bytes = &this.get().0;
        let (start, size) = (bytes.as_ptr() as *mut c_void, bytes.len() as isize);
        // SAFETY: the view is read-only, and takes a reference to the owner of its bytes.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, size, 1, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}
