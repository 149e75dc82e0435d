//! Which addresses a Secret may make the proxy dial.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Default)]
pub struct AddressPolicy {
    pub allow_loopback: bool,
    /// Allows link-local addresses, apart from those of known metadata services.
    pub allow_link_local: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ForbiddenAddress {
    #[error("a loopback address, which needs upstream.allowLoopback")]
    Loopback,
    #[error("a cloud metadata address, which is never dialled")]
    Metadata,
    #[error("a link-local address, which is never dialled for a Secret")]
    LinkLocal,
    #[error("a multicast or broadcast address")]
    NotUnicast,
}

/// The usual metadata service, AWS's two agents, and those of Tencent, Scaleway, Alibaba, Azure and
/// Oracle.
const METADATA_V4: [Ipv4Addr; 8] = [
    Ipv4Addr::new(169, 254, 169, 254),
    Ipv4Addr::new(169, 254, 170, 2),
    Ipv4Addr::new(169, 254, 170, 23),
    Ipv4Addr::new(169, 254, 0, 23),
    Ipv4Addr::new(169, 254, 42, 42),
    Ipv4Addr::new(100, 100, 100, 200),
    Ipv4Addr::new(168, 63, 129, 16),
    Ipv4Addr::new(192, 0, 0, 192),
];
/// The /32 prefixes of the IPv6 metadata services of AWS, Google and Oracle.
const METADATA_V6: [[u16; 2]; 3] = [[0xfd00, 0xec2], [0xfd20, 0xce], [0xfd00, 0xc1]];

impl AddressPolicy {
    /// For an address that the operator or the user has chosen.
    pub const OWN: Self = Self { allow_loopback: true, allow_link_local: true };

    pub fn judge(self, address: IpAddr) -> Result<(), ForbiddenAddress> {
        self.allow(match address {
            IpAddr::V4(v4) => classify_v4(v4),
            IpAddr::V6(v6) => classify_v6(v6),
        })
    }

    /// Checks a host without DNS. This is the only check where a proxy does the look-up.
    pub fn judge_host(self, host: &str) -> Result<(), ForbiddenAddress> {
        let name = host.trim_end_matches('.').to_ascii_lowercase();
        if let Some(address) = name.parse().ok().or_else(|| legacy_v4(&name)) {
            return self.judge(address);
        }
        self.allow(match name.as_str() {
            "metadata.google.internal" | "metadata.goog" => Some(ForbiddenAddress::Metadata),
            name if name.rsplit('.').next() == Some("localhost") => {
                Some(ForbiddenAddress::Loopback)
            }
            _ => None,
        })
    }

    fn allow(self, verdict: Option<ForbiddenAddress>) -> Result<(), ForbiddenAddress> {
        match verdict {
            Some(ForbiddenAddress::Loopback) if self.allow_loopback => Ok(()),
            Some(ForbiddenAddress::LinkLocal) if self.allow_link_local => Ok(()),
            Some(forbidden) => Err(forbidden),
            None => Ok(()),
        }
    }
}

fn classify_v4(address: Ipv4Addr) -> Option<ForbiddenAddress> {
    match address.octets() {
        // Connecting to 0.0.0.0 reaches this host.
        [0 | 127, ..] => Some(ForbiddenAddress::Loopback),
        _ if METADATA_V4.contains(&address) => Some(ForbiddenAddress::Metadata),
        _ if address.is_link_local() => Some(ForbiddenAddress::LinkLocal),
        _ if address.is_multicast() || address.is_broadcast() => Some(ForbiddenAddress::NotUnicast),
        _ => None,
    }
}

fn classify_v6(address: Ipv6Addr) -> Option<ForbiddenAddress> {
    match address.segments() {
        // IPv4 inside IPv6: compatible (which covers `::` and `::1`), mapped, and NAT64.
        [0, 0, 0, 0, 0, 0 | 0xffff, ..] | [0x64, 0xff9b, ..] => {
            classify_v4(Ipv4Addr::from_bits(address.to_bits() as u32))
        }
        [a, b, ..] if METADATA_V6.contains(&[a, b]) => Some(ForbiddenAddress::Metadata),
        // OpenStack's service has the usual IPv4 address in its last two groups.
        [0xfe80, .., 0xa9fe, 0xa9fe] => Some(ForbiddenAddress::Metadata),
        _ if address.is_unicast_link_local() => Some(ForbiddenAddress::LinkLocal),
        _ => address.is_multicast().then_some(ForbiddenAddress::NotUnicast),
    }
}

/// The spellings that `inet_aton` takes for an address, such as `2130706433` and `0x7f.1`.
fn legacy_v4(host: &str) -> Option<IpAddr> {
    let number = |part: &str| match part.strip_prefix("0x") {
        Some(hex) => u32::from_str_radix(hex, 16).ok(),
        None if part.starts_with('0') => u32::from_str_radix(part, 8).ok(),
        None => part.parse().ok(),
    };
    let parts: Vec<u32> = host.split('.').map(number).collect::<Option<_>>()?;
    let (&last, leading) = parts.split_last().filter(|(_, leading)| leading.len() < 4)?;
    let shifted = leading.iter().zip([24, 16, 8]).map(|(part, by)| part << by);
    Some(Ipv4Addr::from_bits(shifted.fold(last, |all, part| all | part)).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    const STRICT: AddressPolicy = AddressPolicy { allow_loopback: false, allow_link_local: false };
    const LOCAL: AddressPolicy = AddressPolicy { allow_loopback: true, allow_link_local: false };

    #[test]
    fn metadata_addresses_are_never_allowed_in_any_spelling() {
        for host in [
            "169.254.169.254",
            "169.254.170.23",
            "100.100.100.200",
            "168.63.129.16",
            "fe80::a9fe:a9fe",
            "fd00:ec2::254",
            "::ffff:169.254.169.254",
            "64:ff9b::a9fe:a9fe",
            "2852039166",
            "0xA9.0376.43518",
            "Metadata.Google.Internal.",
        ] {
            let verdict = AddressPolicy::OWN.judge_host(host);
            assert_eq!(verdict, Err(ForbiddenAddress::Metadata), "{host}");
        }
    }

    #[test]
    fn other_link_local_addresses_are_only_for_the_operator() {
        for host in ["169.254.20.10", "::ffff:169.254.20.10", "fe80::1"] {
            assert_eq!(LOCAL.judge_host(host), Err(ForbiddenAddress::LinkLocal), "{host}");
            assert_eq!(AddressPolicy::OWN.judge_host(host), Ok(()), "{host}");
        }
    }

    #[test]
    fn loopback_needs_the_setting() {
        for host in ["127.0.0.1", "127.1", "0.0.0.0", "::1", "::", "localhost", "a.localhost."] {
            assert_eq!(STRICT.judge_host(host), Err(ForbiddenAddress::Loopback), "{host}");
            assert_eq!(LOCAL.judge_host(host), Ok(()), "{host}");
        }
    }

    #[test]
    fn private_and_public_hosts_are_allowed() {
        for host in ["10.0.0.1", "203.0.113.7", "2001:db8::1", "fd12::1", "api.example.com"] {
            assert_eq!(STRICT.judge_host(host), Ok(()), "{host}");
        }
    }
}
