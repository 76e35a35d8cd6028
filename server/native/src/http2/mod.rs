//! gRPC over HTTP/2: connections, their calls, and the bytes of each.

mod authority;
mod call;
pub mod connection;
pub mod cork;
mod inflate;
mod reader;
pub mod status;
mod window;
