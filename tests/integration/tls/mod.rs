//! TLS, against rustls on loopback.

mod chains;
mod handshake;
mod providers;
