//! The outbound side of the agent contracts.

mod colvo;
mod deepblocker;
