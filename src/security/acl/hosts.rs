//! The host of an ACL: every address, one, or a range in CIDR notation.

use std::net::IpAddr;

use super::WILDCARD;

pub fn includes(host: &str, address: IpAddr) -> bool {
    let is_inside = |(base, free_bits): (IpAddr, u32)| {
        base.is_ipv4() == address.is_ipv4() && (bits(base) ^ bits(address)).unbounded_shr(free_bits) == 0
    };
    host == WILDCARD || range(host).is_some_and(is_inside)
}

/// An address, and how many of its last bits may differ.
pub fn range(host: &str) -> Option<(IpAddr, u32)> {
    let Some((base, fixed_bits)) = host.split_once('/') else {
        return Some((host.parse::<IpAddr>().ok()?.to_canonical(), 0));
    };
    let base: IpAddr = base.parse().ok()?;
    Some((base, u32::checked_sub(if base.is_ipv4() { 32 } else { 128 }, fixed_bits.parse().ok()?)?))
}

fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}
