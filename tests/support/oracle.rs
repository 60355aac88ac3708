//! An independent address classifier. It shares no table or code with the crate, and compares octets
//! where the crate compares prefixes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub fn is_public(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => is_public_v4(address.octets()),
        IpAddr::V6(address) => is_public_v6(address),
    }
}

pub fn is_public_v4(octets: [u8; 4]) -> bool {
    !matches!(
        octets,
        [0 | 10 | 127 | 224..=255, ..]
            | [34, 118, 224..=239, _]
            | [100, 64..=127, ..]
            | [129, 224, 0..=127, _]
            | [161, 26, ..]
            | [166, 8..=11, ..]
            | [168, 63, 129, 16]
            | [169, 254, ..]
            | [172, 16..=31, ..]
            | [183, 60, 82, 98]
            | [183, 60, 83, 19]
            | [192, 0, 0 | 2, _]
            | [192, 31, 196, _]
            | [192, 52, 193, _]
            | [192, 88, 99, _]
            | [192, 168, ..]
            | [192, 175, 48, _]
            | [198, 18 | 19, ..]
            | [198, 51, 100, _]
            | [203, 0, 113, _]
    )
}

fn is_public_v6(address: Ipv6Addr) -> bool {
    let [.., a, b, c, d] = address.octets();
    match address.segments() {
        [0, 0, 0, 0, 0, 0xffff, ..] | [0x64, 0xff9b, 0, 0, 0, 0, ..] => is_public_v4([a, b, c, d]),
        [0..=0x1fff | 0x4000..=0xffff, ..]
        | [0x2001, 0..=0x1ff | 0xdb8, ..]
        | [0x2002, ..]
        | [0x2600, 0x2d00, 0, 4, ..]
        | [0x2620, 0x4f, 0x8000, ..]
        | [0x3fff, 0..=0xfff, ..] => false,
        [.., flags, 0x5efe, _, _] if flags & !0x300 == 0 => is_public_v4([a, b, c, d]),
        _ => true,
    }
}

pub const METADATA: [&str; 21] = [
    "169.254.169.254",
    "169.254.170.2",
    "169.254.170.23",
    "169.254.100.1",
    "169.254.169.252",
    "169.254.169.250",
    "168.63.129.16",
    "192.0.0.192",
    "100.100.100.200",
    "169.254.0.23",
    "169.254.10.10",
    "100.96.0.96",
    "169.254.42.42",
    "fd00:ec2::254",
    "fd00:ec2::23",
    "fd20:ce::254",
    "fd00:c1::a9fe:a9fe",
    "fd00:100::100:200",
    "fd00:42::42",
    "fd00:a9fe:a9fe::1",
    "fe80::a9fe:a9fe",
];

/// The forms that must get the address's own verdict: plain, mapped, NAT64 and ISATAP.
pub fn list_embedded_forms(address: Ipv4Addr) -> [IpAddr; 4] {
    let wrap = |prefix: u128| Ipv6Addr::from_bits(prefix | u128::from(address.to_bits())).into();
    [
        address.into(),
        wrap(0xffff << 32),
        wrap(0x0064_ff9b << 96),
        wrap(0x2a00_1450 << 96 | 0x0200_5efe << 32),
    ]
}
