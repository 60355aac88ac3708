//! This machine's own addresses. Even a public one is blocked, since it leads to local services.

use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use crate::runtime::PeriodicSnapshot;

mod procfs;

/// The maximum delay before an address that was added to an interface is blocked.
const REFRESH_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) enum Interfaces {
    System(Arc<PeriodicSnapshot<Arc<[IpAddr]>>>),
    #[cfg(feature = "testing")]
    Fixed(Arc<[IpAddr]>),
}

impl Interfaces {
    pub(crate) fn of_this_machine() -> io::Result<Self> {
        static SHARED: Mutex<Weak<PeriodicSnapshot<Arc<[IpAddr]>>>> = Mutex::new(Weak::new());
        PeriodicSnapshot::get_or_start(&SHARED, REFRESH_INTERVAL, |_| list_addresses())
            .map(Self::System)
    }

    #[cfg(feature = "testing")]
    pub(crate) fn fixed(address: IpAddr) -> Self {
        Self::Fixed(Arc::new([address]))
    }

    /// The addresses, sorted.
    pub(crate) fn addresses(&self) -> Arc<[IpAddr]> {
        match self {
            Self::System(snapshot) => snapshot.get(),
            #[cfg(feature = "testing")]
            Self::Fixed(addresses) => addresses.clone(),
        }
    }
}

fn list_addresses() -> io::Result<Arc<[IpAddr]>> {
    let mut addresses = match if_addrs::get_if_addrs() {
        Ok(interfaces) => interfaces.iter().map(if_addrs::Interface::ip).collect(),
        // On Linux that call needs a netlink socket, which a sandbox may forbid.
        Err(error) => procfs::list_addresses().map_err(|_| error)?,
    };
    addresses.sort_unstable();
    addresses.dedup();
    Ok(addresses.into())
}
