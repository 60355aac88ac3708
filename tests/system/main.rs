//! Tests that need other programs, other HTTP stacks or namespaces.
//!
//! Those that need root or an installed server are ignored by default. See `docs/testing.md`.

mod certificates;
mod dns_glibc;
mod examples;
mod interfaces;
mod interop;
mod policy_file;
mod real_servers;
#[path = "../support/mod.rs"]
mod support;
