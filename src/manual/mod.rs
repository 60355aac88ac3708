//! The pages under `docs/`. This module holds no code.

#[doc = include_str!("../../docs/threat-model.md")]
pub mod threat_model {}

#[doc = include_str!("../../docs/policy.md")]
pub mod policy {}

#[doc = include_str!("../../docs/configuration.md")]
pub mod configuration {}

#[doc = include_str!("../../docs/dns.md")]
pub mod dns {}

#[doc = include_str!("../../docs/tls.md")]
pub mod tls {}

#[doc = include_str!("../../docs/pool.md")]
pub mod pool {}

#[doc = include_str!("../../docs/http2.md")]
pub mod http2 {}

#[doc = include_str!("../../docs/errors.md")]
pub mod errors {}

#[doc = include_str!("../../docs/recipes.md")]
pub mod recipes {}

#[doc = include_str!("../../docs/multi-tenant.md")]
pub mod multi_tenant {}

#[doc = include_str!("../../docs/upstream-proxies.md")]
pub mod upstream_proxies {}

#[doc = include_str!("../../docs/other-stacks.md")]
pub mod other_stacks {}

#[doc = include_str!("../../docs/comparison.md")]
pub mod comparison {}

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
mod readme {}
