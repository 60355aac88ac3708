//! The settings that a reload replaces. Nothing here does I/O.

use std::net::IpAddr;

use egress_guard::{Client, Origin, Policy, Refusal};

use crate::tokens::{Credentials, Tokens};

/// Who may use a [`Server`](crate::Server), and where they may go.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Rules {
    /// The policy that is enforced.
    pub policy: Policy,
    /// A policy to test without enforcing it. What it would block is logged, but it has no effect
    /// on traffic.
    pub report_only: Option<Policy>,
    /// If set, every request needs one of these tokens, which names its tenant.
    pub tokens: Option<Tokens>,
}

/// The active [`Rules`], with each policy inside a client. A policy alone does not know this
/// machine's own addresses.
pub(crate) struct ActiveRules {
    enforced: Client,
    /// Applies the enforced policy too.
    report_only: Option<Client>,
    pub(crate) tokens: Option<Tokens>,
}

impl ActiveRules {
    /// `client` must already follow the policy of `rules`.
    pub(crate) fn new(rules: Rules, client: &Client) -> Self {
        Self {
            enforced: client.clone(),
            report_only: rules.report_only.map(|policy| client.restrict(policy)),
            tokens: rules.tokens,
        }
    }

    /// Whether a tunnel that was opened under earlier rules may stay open.
    pub(crate) fn allows_tunnel(
        &self,
        credentials: Option<&Credentials>,
        origin: &Origin,
        peer: Option<IpAddr>,
    ) -> bool {
        let accepts =
            |tokens: &Tokens| credentials.is_some_and(|credentials| tokens.verify(credentials));
        let tenant = credentials.map(|credentials| &*credentials.tenant);
        self.tokens.as_ref().is_none_or(accepts)
            && find_refusal(&self.enforced, tenant, origin, peer).is_none()
    }

    /// Why the report-only policy would block a destination that the enforced one allows.
    pub(crate) fn find_report_only_refusal(
        &self,
        tenant: Option<&str>,
        origin: &Origin,
        peer: Option<IpAddr>,
    ) -> Option<Refusal> {
        let report_only_refusal = find_refusal(self.report_only.as_ref()?, tenant, origin, peer)?;
        let enforced_refusal = find_refusal(&self.enforced, tenant, origin, peer);
        enforced_refusal.is_none().then_some(report_only_refusal)
    }
}

fn find_refusal(
    client: &Client,
    tenant: Option<&str>,
    origin: &Origin,
    peer: Option<IpAddr>,
) -> Option<Refusal> {
    match tenant {
        Some(tenant) => client.tenant(tenant).recheck(origin, peer).err(),
        None => client.recheck(origin, peer).err(),
    }
}
