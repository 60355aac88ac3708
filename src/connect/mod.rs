//! Opens a [`Transport`] to one of the addresses in a [`Route`](crate::guard::Route).

pub(crate) use self::context::DialContext;
pub(crate) use self::dialer::{DialOptions, Dialer, SocketFactory};
pub(crate) use self::failed_addresses::FailedAddressCache;
pub(crate) use self::transport::{ConnectionMeta, Transport};
pub(crate) use self::upstream_proxy::UpstreamProxy;

mod context;
mod dialer;
mod error;
mod failed_addresses;
mod happy_eyeballs;
mod socket;
mod transport;
mod upstream_proxy;
