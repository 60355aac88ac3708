//! Extracts a name's addresses and their TTL from a nameserver's response.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use hickory_resolver::proto::op::ResponseCode::{NXDomain, NoError};
use hickory_resolver::proto::op::{DnsResponse, Query};
use hickory_resolver::proto::rr::{RData, RecordType};

#[derive(Clone)]
pub(super) struct Records {
    pub(super) addresses: Vec<IpAddr>,
    /// `None` if the response has no address, CNAME or SOA record.
    pub(super) ttl: Option<Duration>,
}

impl Records {
    /// Takes only the addresses at the end of the name's CNAME chain, because some forwarders add
    /// other hosts' records. An error means that the next nameserver should be queried.
    pub(super) fn from_response(response: &DnsResponse, query: &Query) -> io::Result<Self> {
        let create_error = |problem: &str| io::Error::other(format!("a nameserver sent {problem}"));
        let name_exists = match response.response_code {
            NoError if is_referral(response) => return Err(create_error("a referral")),
            // hickory compares the question only over UDP.
            NoError | NXDomain if !response.queries.contains(query) => {
                return Err(create_error("a response to a different question"));
            }
            code @ (NoError | NXDomain) => code == NoError,
            code => return Err(create_error(&format!("the response code \"{code}\""))),
        };

        let answers = response.answers.iter();
        let answers = answers.filter(|record| record.dns_class == query.query_class);
        let (mut owner, mut ttls) = (&query.name, Vec::new());
        for _ in 0..MAX_CNAME_CHAIN_LENGTH {
            let cname = answers.clone().find_map(|record| match &record.data {
                RData::CNAME(target) if record.name == *owner => Some((&target.0, record.ttl)),
                _ => None,
            });
            let Some((target, ttl)) = cname else { break };
            owner = target;
            ttls.push(ttl);
        }

        let mut addresses = Vec::new();
        for record in answers {
            if name_exists && record.record_type() == query.query_type && record.name == *owner {
                addresses.extend(record.data.ip_addr());
                ttls.push(record.ttl);
            }
        }
        if addresses.is_empty() {
            ttls.extend(response.negative_ttl());
        }
        let ttl = (ttls.into_iter().min()).map(|ttl| Duration::from_secs(ttl.into()));
        Ok(Self { addresses, ttl })
    }

    /// Merges the A and AAAA answers. IPv4 addresses come first, whichever arrived first.
    pub(super) fn merge(mut self, other: Self) -> Self {
        self.addresses.extend(other.addresses);
        self.addresses.sort_by_key(IpAddr::is_ipv6);
        self.ttl = self.ttl.into_iter().chain(other.ttl).min();
        self
    }
}

/// Whether the server did not resolve the name: the response is empty, not authoritative and has no
/// SOA record, and it either lists other nameservers (RFC 2308, section 2.2) or lacks the RA flag.
fn is_referral(response: &DnsResponse) -> bool {
    let mut authorities = response.authorities.iter();
    let has_ns_record = authorities.any(|record| record.record_type() == RecordType::NS);
    response.answers.is_empty()
        && !response.authoritative
        && response.soa().is_none()
        && (has_ns_record || !response.recursion_available)
}

/// Ends a CNAME loop. Recursive resolvers have lower limits.
const MAX_CNAME_CHAIN_LENGTH: usize = 32;
