//! Connection reuse.

mod idle_close;
mod limits;
