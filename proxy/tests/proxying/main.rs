//! The proxy, as its clients and its operator see it. Every socket here is on loopback.

#![cfg(unix)]
#![expect(
    clippy::disallowed_methods,
    reason = "these tests are the proxy's clients"
)]

mod blocking;
mod capacity;
mod clients;
mod command_line;
mod forwarding;
mod keep_alive;
mod limits;
mod logging;
mod process;
mod server_name;
#[cfg(target_os = "linux")]
mod soak;
mod sockets;
mod tenants;
mod tunnels;
