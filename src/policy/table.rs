//! The built-in address table. In each family the first row that matches wins, so a range comes
//! before any larger range that contains it.
//!
//! Rows that cite an RFC are from IANA's special-purpose address registries (June 2025). Multicast
//! and the parts of IPv6 outside 2000::/3 are from its address space registries.

use std::net::IpAddr;
use std::sync::LazyLock;

use ipnet::IpNet;

use self::Class::*;

/// One row of the built-in address table.
#[derive(PartialEq, Eq)]
pub struct AddressRange {
    network: IpNet,
    class: Class,
    name: &'static str,
    source: &'static str,
}

impl AddressRange {
    /// Every row, IPv4 first. An address belongs to the first row that contains it.
    pub fn all() -> impl Iterator<Item = &'static Self> {
        ROWS.iter()
    }

    /// The addresses in the range.
    pub fn network(&self) -> IpNet {
        self.network
    }

    /// The kind of address that the range holds.
    pub fn class(&self) -> Class {
        self.class
    }

    /// What the range is for, such as "shared address space".
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The RFC or the cloud provider that defines the range.
    pub fn source(&self) -> &'static str {
        self.source
    }
}

/// The kind of an address. By default only [`Class::Public`] may be called.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Class {
    /// An ordinary internet address.
    Public,
    /// Private, shared (carrier-grade NAT) or unique local space.
    Private,
    /// This machine's loopback interface.
    Loopback,
    /// Valid only on the local network segment, such as 169.254.0.0/16.
    LinkLocal,
    /// A cloud's metadata or credential service. No rule can allow it.
    Metadata,
    /// Public space that a cloud routes to its own internal services.
    CloudInternal,
    /// A multicast group address.
    Multicast,
    /// Set aside for examples.
    Documentation,
    /// A tunnel or translator between IPv4 and IPv6, such as 6to4 or Teredo.
    Transition,
    /// Any other special-purpose or unallocated space.
    Reserved,
}

/// The row for `address` as written, ignoring any IPv4 address embedded in it.
pub(super) fn find_range(address: IpAddr) -> &'static AddressRange {
    /// For each bucket, the rows that overlap it, in the table's order.
    static INDEX: LazyLock<[Vec<&AddressRange>; 512]> = LazyLock::new(|| {
        let mut index = [const { Vec::new() }; 512];
        for row in AddressRange::all() {
            let network = row.network();
            let buckets = get_bucket(network.network())..=get_bucket(network.broadcast());
            buckets.for_each(|bucket| index[bucket].push(row));
        }
        index
    });
    let mut rows = INDEX[get_bucket(address)].iter();
    let row = rows.find(|row| row.network().contains(&address));
    row.expect("the last row of each family contains every address")
}

/// Addresses share a bucket if they have the same family and the same first octet.
fn get_bucket(address: IpAddr) -> usize {
    match address {
        IpAddr::V4(address) => address.octets()[0].into(),
        IpAddr::V6(address) => 256 + usize::from(address.octets()[0]),
    }
}

#[rustfmt::skip]
static ROWS: LazyLock<Vec<AddressRange>> = LazyLock::new(|| [
    ("169.254.169.254/32", Metadata, "instance metadata", "AWS and most other clouds"),
    ("169.254.170.2/32", Metadata, "ECS task credentials", "AWS"),
    ("169.254.170.23/32", Metadata, "EKS pod identity", "AWS"),
    ("169.254.100.1/32", Metadata, "Lambda runtime and metadata", "AWS"),
    ("169.254.169.252/32", Metadata, "GKE metadata server", "Google Cloud"),
    ("169.254.169.250/32", Metadata, "container metadata", "Rancher"),
    ("168.63.129.16/32", Metadata, "WireServer", "Azure"),
    ("192.0.0.192/32", Metadata, "instance metadata", "Oracle Cloud"),
    ("100.100.100.200/32", Metadata, "instance metadata", "Alibaba Cloud"),
    ("169.254.0.23/32", Metadata, "instance metadata", "Tencent Cloud"),
    ("169.254.10.10/32", Metadata, "instance metadata", "Tencent Cloud"),
    ("100.96.0.96/32", Metadata, "instance metadata", "Volcengine"),
    ("169.254.42.42/32", Metadata, "instance metadata", "Scaleway"),
    ("0.0.0.0/32", Reserved, "this host", "RFC 1122"),
    ("0.0.0.0/8", Reserved, "this network", "RFC 791"),
    ("10.0.0.0/8", Private, "private use", "RFC 1918"),
    ("34.118.224.0/20", CloudInternal, "GKE Services", "Google Cloud"),
    ("100.64.0.0/10", Private, "shared address space", "RFC 6598"),
    ("127.0.0.0/8", Loopback, "loopback", "RFC 1122"),
    ("129.224.0.0/17", CloudInternal, "VPC Lattice resources", "AWS"),
    ("161.26.0.0/16", CloudInternal, "infrastructure services", "IBM Cloud"),
    ("166.8.0.0/14", CloudInternal, "service endpoints", "IBM Cloud"),
    ("169.254.0.0/16", LinkLocal, "link-local", "RFC 3927"),
    ("172.16.0.0/12", Private, "private use", "RFC 1918"),
    ("183.60.82.98/32", CloudInternal, "VPC nameserver", "Tencent Cloud"),
    ("183.60.83.19/32", CloudInternal, "VPC nameserver", "Tencent Cloud"),
    ("192.0.0.0/29", Transition, "IPv4 service continuity", "RFC 7335"),
    ("192.0.0.8/32", Reserved, "dummy address", "RFC 7600"),
    ("192.0.0.9/32", Reserved, "PCP anycast", "RFC 7723"),
    ("192.0.0.10/32", Reserved, "TURN anycast", "RFC 8155"),
    ("192.0.0.170/31", Transition, "NAT64 discovery", "RFC 8880"),
    ("192.0.0.0/24", Reserved, "IETF protocol assignments", "RFC 6890"),
    ("192.0.2.0/24", Documentation, "TEST-NET-1", "RFC 5737"),
    ("192.31.196.0/24", Reserved, "AS112", "RFC 7535"),
    ("192.52.193.0/24", Reserved, "AMT", "RFC 7450"),
    ("192.88.99.2/32", Transition, "6a44 relay anycast", "RFC 6751"),
    ("192.88.99.0/24", Transition, "6to4 relay anycast", "RFC 7526"),
    ("192.168.0.0/16", Private, "private use", "RFC 1918"),
    ("192.175.48.0/24", Reserved, "AS112 direct delegation", "RFC 7534"),
    ("198.18.0.0/15", Reserved, "benchmarking", "RFC 2544"),
    ("198.51.100.0/24", Documentation, "TEST-NET-2", "RFC 5737"),
    ("203.0.113.0/24", Documentation, "TEST-NET-3", "RFC 5737"),
    ("224.0.0.0/4", Multicast, "multicast", "RFC 5771"),
    ("255.255.255.255/32", Reserved, "limited broadcast", "RFC 919"),
    ("240.0.0.0/4", Reserved, "future use", "RFC 1112"),
    ("0.0.0.0/0", Public, "all other IPv4", "RFC 791"),

    ("fd00:ec2::254/128", Metadata, "instance metadata", "AWS"),
    ("fd00:ec2::23/128", Metadata, "EKS pod identity", "AWS"),
    ("fd20:ce::254/128", Metadata, "instance metadata", "Google Cloud"),
    ("fd00:c1::a9fe:a9fe/128", Metadata, "instance metadata", "Oracle Cloud"),
    ("fd00:100::100:200/128", Metadata, "instance metadata", "Alibaba Cloud"),
    ("fd00:42::42/128", Metadata, "instance metadata", "Scaleway"),
    ("fd00:a9fe:a9fe::1/128", Metadata, "instance metadata", "Akamai"),
    ("fe80::a9fe:a9fe/128", Metadata, "instance metadata", "OpenStack, Hetzner"),
    ("::/128", Reserved, "unspecified", "RFC 4291"),
    ("::1/128", Loopback, "loopback", "RFC 4291"),
    ("64:ff9b:1::/48", Transition, "local-use NAT64", "RFC 8215"),
    ("100::/64", Reserved, "discard-only", "RFC 6666"),
    ("100:0:0:1::/64", Reserved, "dummy prefix", "RFC 9780"),
    ("2001::/32", Transition, "Teredo", "RFC 4380"),
    ("2001:1::1/128", Reserved, "PCP anycast", "RFC 7723"),
    ("2001:1::2/128", Reserved, "TURN anycast", "RFC 8155"),
    ("2001:1::3/128", Reserved, "DNS-SD registration anycast", "RFC 9665"),
    ("2001:2::/48", Reserved, "benchmarking", "RFC 5180"),
    ("2001:3::/32", Reserved, "AMT", "RFC 7450"),
    ("2001:4:112::/48", Reserved, "AS112", "RFC 7535"),
    ("2001:10::/28", Reserved, "ORCHID", "RFC 4843"),
    ("2001:20::/28", Reserved, "ORCHIDv2", "RFC 7343"),
    ("2001:30::/28", Reserved, "drone entity tags", "RFC 9374"),
    ("2001::/23", Reserved, "IETF protocol assignments", "RFC 2928"),
    ("2001:db8::/32", Documentation, "documentation", "RFC 3849"),
    ("2002::/16", Transition, "6to4", "RFC 3056"),
    ("2600:2d00:0:4::/64", CloudInternal, "GKE Services", "Google Cloud"),
    ("2620:4f:8000::/48", Reserved, "AS112 direct delegation", "RFC 7534"),
    ("3fff::/20", Documentation, "documentation", "RFC 9637"),
    ("5f00::/16", Reserved, "SRv6 segment identifiers", "RFC 9602"),
    ("fc00::/7", Private, "unique local", "RFC 4193"),
    ("fe80::/10", LinkLocal, "link-local", "RFC 4291"),
    ("fec0::/10", Private, "site-local", "RFC 3879"),
    ("ff00::/8", Multicast, "multicast", "RFC 4291"),
    ("2000::/3", Public, "global unicast", "RFC 4291"),
    ("::/0", Reserved, "all other IPv6", "RFC 4291"),
].map(|(network, class, name, source)| {
    let network = network.parse().expect("the built-in table is valid");
    AddressRange { network, class, name, source }
}).into());

/// Names of cloud metadata services. They are blocked before any DNS lookup.
pub(super) const METADATA_NAMES: &[&str] = &[
    "metadata.google.internal",
    "metadata.goog",
    "metadata.tencentyun.com",
    "api.metadata.cloud.ibm.com",
    "metadata.packet.net",
    "metadata.platformequinix.com",
];

/// The Fetch standard's "bad ports" (July 2026), sorted.
pub(super) const BAD_PORTS: &[u16] = &[
    0, 1, 7, 9, 11, 13, 15, 17, 19, 20, 21, 22, 23, 25, 37, 42, 43, 53, 69, 77, 79, 87, 95, 101,
    102, 103, 104, 109, 110, 111, 113, 115, 117, 119, 123, 135, 137, 139, 143, 161, 179, 389, 427,
    465, 512, 513, 514, 515, 526, 530, 531, 532, 540, 548, 554, 556, 563, 587, 601, 636, 989, 990,
    993, 995, 1719, 1720, 1723, 2049, 3659, 4045, 4190, 5060, 5061, 6000, 6566, 6665, 6666, 6667,
    6668, 6669, 6679, 6697, 10080,
];
