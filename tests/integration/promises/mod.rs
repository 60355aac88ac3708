//! The README's promises. Every test runs twice: as `http1::…` and as `http2::…`.
//!
//! Tests of what only one version has are in `../http1.rs` and `../http2/`.

#![allow(
    clippy::duplicate_mod,
    reason = "the suite is compiled for each version"
)]

mod gateway;
#[path = "suite.rs"]
mod http1;
#[path = "suite.rs"]
mod http2;
