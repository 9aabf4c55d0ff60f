//! The few protocol messages that messina reads or writes. No I/O happens here.

pub(crate) mod cql;
mod extensions;
pub(crate) mod hello;
pub(crate) mod opening;
pub(crate) mod proxy_header;
pub(crate) mod sent;
