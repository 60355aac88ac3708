//! Every limit on what tenants share.
//!
//! One [`Limiter`] serves each resource: sockets, DNS queries, body memory and CPU time. It counts
//! what is held, and admits a tenant while `load * capacity < free * free`, so each tenant's share
//! shrinks as the resource fills and the last of it is left for tenants that hold nothing. A
//! request over the limit waits, and freed capacity goes to the waiting tenant with the least load.

pub(crate) use self::cpu::{CpuLimiter, JobKind, TimeSlice};
pub(crate) use self::limiter::{Limiter, Permit};
pub(crate) use self::memory::MemoryReservation;
pub(crate) use self::rules::{LimitRules, REQUEST, RequestCaps, Resource, Usage};

mod cpu;
mod limiter;
mod memory;
mod rules;
mod scheduler;
#[cfg(test)]
mod simulation;
