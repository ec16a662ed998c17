//! The network interfaces on which a rank listens when its job spans hosts.

use std::{env, io, net::IpAddr, sync::LazyLock};

pub(super) const OWN_VARIABLE: &str = "SYMHEAP_SOCKET_IFNAME";
const NVSHMEM_VARIABLE: &str = "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME";
/// The first that names something decides.
const VARIABLES: [&str; 3] = [OWN_VARIABLE, NVSHMEM_VARIABLE, "NCCL_SOCKET_IFNAME"];
/// Bridges for containers and virtual machines, which lead to no other host.
const LOCAL_BRIDGES: [&str; 3] = ["docker", "virbr", "br-"];

/// A list of interfaces in NCCL's syntax: prefixes between commas, or after `=` whole names. A `^`
/// before it all turns the choice round.
pub(super) struct Filter {
    /// As the user wrote it: `VARIABLE=value`.
    pub setting: String,
    names: Vec<String>,
    is_exact: bool,
    excludes: bool,
}

impl Filter {
    /// Must first be called before NVSHMEM starts. A job on one host then sets NVSHMEM's variable to
    /// `lo`, which a later job of this process must not take for the user's choice.
    pub fn from_environment() -> Option<Self> {
        static BEGAN_UNSET: LazyLock<bool> =
            LazyLock::new(|| env::var_os(NVSHMEM_VARIABLE).is_none());
        Self::first_of(|variable| env::var(variable).ok(), *BEGAN_UNSET)
    }

    fn first_of(value_of: impl Fn(&str) -> Option<String>, lo_is_ours: bool) -> Option<Self> {
        VARIABLES.into_iter().find_map(|variable| {
            let value = value_of(variable)?;
            let is_ours = lo_is_ours && variable == NVSHMEM_VARIABLE && value == "lo";
            Self::parse(variable, &value).filter(|_| !is_ours)
        })
    }

    /// None if `value` holds no name.
    fn parse(variable: &str, value: &str) -> Option<Self> {
        let (excludes, rest) = strip_mark(value, '^');
        let (is_exact, rest) = strip_mark(rest, '=');
        let names = rest.split(',').map(str::trim).filter(|name| !name.is_empty());
        let names: Vec<String> = names.map(String::from).collect();
        let setting = format!("{variable}={value}");
        (!names.is_empty()).then_some(Self { setting, names, is_exact, excludes })
    }

    fn admits(&self, interface: &str) -> bool {
        let matches = |name: &String| match self.is_exact {
            true => interface == name,
            false => interface.starts_with(name),
        };
        self.names.iter().any(matches) != self.excludes
    }
}

fn strip_mark(text: &str, mark: char) -> (bool, &str) {
    text.trim_start().strip_prefix(mark).map_or((false, text), |rest| (true, rest))
}

struct Interface {
    name: String,
    address: IpAddr,
}

/// One address of each interface that suits, the most promising first.
pub(super) fn outward_addresses(filter: Option<&Filter>) -> io::Result<Vec<IpAddr>> {
    // A link-local address means nothing without the caller's own interface.
    let present = if_addrs::get_if_addrs()?.into_iter().filter(|own| !own.is_link_local());
    let present = present.map(|own| Interface { address: own.ip(), name: own.name });
    choose(present.collect(), filter).map_err(io::Error::other)
}

fn choose(mut present: Vec<Interface>, filter: Option<&Filter>) -> Result<Vec<IpAddr>, String> {
    present.sort_by(|a, b| (&a.name, a.address.is_ipv6()).cmp(&(&b.name, b.address.is_ipv6())));
    present.dedup_by(|later, first| later.name == first.name);
    present.sort_by_key(|Interface { name, address }| {
        (address.is_loopback(), address.is_ipv6(), !name.starts_with("ib"))
    });
    let suits = |Interface { name, address }: &&Interface| match filter {
        Some(filter) => filter.admits(name),
        None => !address.is_loopback() && !LOCAL_BRIDGES.iter().any(|own| name.starts_with(own)),
    };
    let chosen: Vec<IpAddr> = present.iter().filter(suits).map(|own| own.address).collect();
    if !chosen.is_empty() {
        return Ok(chosen);
    }
    let problem = match filter {
        Some(filter) => format!("{} matches no network interface", filter.setting),
        None => "no network interface leads to other hosts".into(),
    };
    let list: Vec<_> =
        present.iter().map(|own| format!("{} ({})", own.name, own.address)).collect();
    let list = if list.is_empty() { "none with an address".into() } else { list.join(", ") };
    Err(format!("{problem}; this host has {list}; set {OWN_VARIABLE} to one that all hosts reach"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const PRESENT: [(&str, &str); 7] = [
        ("lo", "127.0.0.1"),
        ("docker0", "172.17.0.1"),
        ("eth1", "2001:db8::1"),
        ("eth1", "192.0.2.1"),
        ("eth10", "192.0.2.10"),
        ("ens6", "2001:db8::6"),
        ("ib0", "198.51.100.1"),
    ];

    fn chosen(present: &[(&str, &str)], value: &str) -> Result<String, String> {
        let present = present.iter().map(|&(name, address)| Interface {
            name: name.into(),
            address: address.parse().unwrap(),
        });
        let filter = Filter::parse("NCCL_SOCKET_IFNAME", value);
        let addresses = choose(present.collect(), filter.as_ref())?;
        Ok(addresses.iter().map(IpAddr::to_string).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn filters_follow_nccls_syntax() {
        let by_default = "198.51.100.1 192.0.2.1 192.0.2.10 2001:db8::6";
        for (value, addresses) in [
            ("", by_default),
            (" ^ , ", by_default),
            ("eth1", "192.0.2.1 192.0.2.10"),
            ("=eth1", "192.0.2.1"),
            ("wlan,ens,ib", "198.51.100.1 2001:db8::6"),
            (" = eth1 , ib0,", "198.51.100.1 192.0.2.1"),
            ("^e,ib", "172.17.0.1 127.0.0.1"),
            ("^ =eth1,ib0,ens6,lo,docker", "172.17.0.1 192.0.2.10"),
            ("lo", "127.0.0.1"),
        ] {
            assert_eq!(chosen(&PRESENT, value).as_deref(), Ok(addresses), "'{value}'");
        }
    }

    #[test]
    fn without_a_match_the_interfaces_are_listed() {
        for (value, problem) in [("=docker", "NCCL_SOCKET_IFNAME==docker"), ("", "other hosts")] {
            let message = chosen(&PRESENT[..2], value).unwrap_err();
            assert!(message.contains(problem), "{message}");
            assert!(message.contains("docker0 (172.17.0.1), lo (127.0.0.1)"), "{message}");
        }
    }

    #[test]
    fn the_first_variable_that_the_user_set_decides() {
        for (values, lo_is_ours, decider) in [
            (["eth", "ib", "ens"], false, 0),
            ([" ", "ib", "ens"], true, 1),
            (["", "", "ens"], false, 2),
            (["", "lo", "ens"], false, 1),
            (["", "lo", "ens"], true, 2),
            (["lo", "lo", "ens"], true, 0),
        ] {
            let value_of = |variable: &str| {
                VARIABLES.iter().position(|own| *own == variable).map(|at| values[at].into())
            };
            let setting = Filter::first_of(value_of, lo_is_ours).unwrap().setting;
            assert_eq!(setting, format!("{}={}", VARIABLES[decider], values[decider]));
        }
    }
}
