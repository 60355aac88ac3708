//! Checks and dials for one request, and takes in a DNS answer that completes meanwhile.

use std::time::Duration;

use futures_util::future::{Either, select};
use tokio::time::timeout;

use super::dialer::{DialOptions, Dialer};
use super::transport::Transport;
use crate::guard::{Guard, Route};
use crate::report::{Cause, Recorder};
use crate::runtime::Deadline;
use crate::url::Origin;

/// How long a dial to one address family runs before the other family's addresses are requested.
const SECOND_FAMILY_DELAY: Duration = Duration::from_millis(250);

/// The parts of a request's state that opening a connection needs.
pub(crate) struct DialContext<'a> {
    pub(crate) dialer: &'a Dialer,
    pub(crate) guard: &'a Guard,
    pub(crate) options: DialOptions<'a>,
    pub(crate) deadline: &'a mut Deadline,
    pub(crate) recorder: &'a mut Recorder,
}

impl DialContext<'_> {
    pub(crate) async fn check_origin(&mut self, origin: &Origin) -> Result<Route, Cause> {
        let tenant = self.options.tenant;
        (self
            .guard
            .check_origin(origin, tenant, self.deadline, self.recorder))
        .await
    }

    /// Opens a connection. It is returned with its route, which may be a later one than `route`.
    pub(crate) async fn connect(&mut self, route: Route) -> Result<(Route, Transport), Cause> {
        let (dialer, guard, options) = (self.dialer, self.guard, self.options);
        let connect = connect_with_partial_lookup(dialer, guard, route, options, self.recorder);
        // Boxed, so that every request's future need not be large enough for a TLS handshake.
        self.deadline.run(Box::pin(connect)).await?
    }
}

/// DNS may have answered for only one of IPv4 and IPv6. If the dial then fails or is slow, and the
/// other answer arrives, all the addresses are checked and dialed instead.
async fn connect_with_partial_lookup(
    dialer: &Dialer,
    guard: &Guard,
    mut route: Route,
    options: DialOptions<'_>,
    recorder: &mut Recorder,
) -> Result<(Route, Transport), Cause> {
    let (origin, pending_family) = (route.origin().clone(), route.take_pending_family());
    let mut dial = Box::pin(dialer.dial(route, options, recorder));
    let Some(mut pending_family) = pending_family else {
        return dial.await;
    };
    // Polling `pending_family` may start a DNS lookup, so the dial runs alone at first.
    let first_result = match timeout(SECOND_FAMILY_DELAY, &mut dial).await {
        Ok(result) => Either::Left(result),
        Err(_) => match select(&mut dial, &mut pending_family).await {
            Either::Left((result, _)) => Either::Left(result),
            Either::Right((all_addresses, _)) => Either::Right(all_addresses),
        },
    };
    let all_addresses = match first_result {
        Either::Left(Err(cause)) if cause.is_transient() && !cause.is_out_of_descriptors() => {
            pending_family.await.ok_or(cause)?
        }
        Either::Left(result) => return result,
        Either::Right(None) => return dial.await,
        Either::Right(Some(all_addresses)) => all_addresses,
    };
    drop(dial);
    let route = guard.check_addresses(&origin, &all_addresses, recorder)?;
    Box::pin(dialer.dial(route, options, recorder)).await
}
