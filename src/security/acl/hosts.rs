//! Matching the host of an ACL, which is a wildcard, one IP address, or a range in CIDR notation.

use std::net::IpAddr;

use super::WILDCARD;

/// Whether an ACL's `host` matches a client at `address`.
pub fn includes(host: &str, address: IpAddr) -> bool {
    let is_inside = |(base, free_bits): (IpAddr, u32)| {
        base.is_ipv4() == address.is_ipv4() && (bits(base) ^ bits(address)).unbounded_shr(free_bits) == 0
    };
    host == WILDCARD || range(host).is_some_and(is_inside)
}

/// Parses an address or a CIDR range into a base address and the number of trailing bits that may differ from it.
pub fn range(host: &str) -> Option<(IpAddr, u32)> {
    let Some((base, fixed_bits)) = host.split_once('/') else {
        return Some((host.parse::<IpAddr>().ok()?.to_canonical(), 0));
    };
    let base: IpAddr = base.parse().ok()?;
    let address_bits: u32 = if base.is_ipv4() { 32 } else { 128 };
    let free_bits = address_bits.checked_sub(fixed_bits.parse().ok()?)?;
    Some((base, free_bits))
}

fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}
