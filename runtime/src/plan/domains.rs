//! Dividing a job's ranks into domains, and checking that their placement can work.

use std::collections::BTreeMap;

use symheap_kernels::abi::MAX_DOMAIN_RANKS;

use crate::types::{Error, Result};

/// What can be refused before NVSHMEM starts, which would exit the process over it.
pub(crate) fn check_placement(hosts: &[String], domain_size: Option<usize>) -> Result<()> {
    equal_sizes(hosts, |host| format!("host {host}"))?;
    match domain_size {
        Some(size) if size == 0 || !hosts.len().is_multiple_of(size) => Err(Error::invalid(
            "domain size",
            format!("{size} does not divide the {} ranks", hosts.len()),
        )),
        _ => Ok(()),
    }
}

/// Each rank's domain. `leaders[r]` is the lowest rank whose memory rank r maps.
pub(crate) fn assign(leaders: &[usize], domain_size: Option<usize>) -> Result<Vec<usize>> {
    let detected = equal_sizes(leaders, |leader| format!("the domain of rank {leader}"))?;
    let largest = || (1..=MAX_DOMAIN_RANKS).rev().find(|&size| detected.is_multiple_of(size));
    let size = domain_size.or_else(largest).unwrap_or(1);
    if !detected.is_multiple_of(size) {
        let reason =
            format!("{size} does not divide the {detected} ranks that map each other's memory");
        return Err(Error::invalid("domain size", reason));
    }
    if size > MAX_DOMAIN_RANKS {
        return Err(Error::invalid(
            "domain size",
            format!("{size} is above the limit of {MAX_DOMAIN_RANKS}"),
        ));
    }
    // For each detected domain: the ranks seen so far, and the domain that is being filled.
    let mut filling: BTreeMap<usize, (usize, usize)> = BTreeMap::new();
    let mut domains = 0;
    let place = |&leader: &usize| {
        let (seen, domain) = filling.entry(leader).or_default();
        if seen.is_multiple_of(size) {
            (*domain, domains) = (domains, domains + 1);
        }
        *seen += 1;
        *domain
    };
    Ok(leaders.iter().map(place).collect())
}

/// The ranks that have the same place in their domains as `rank`, in the order of the domains.
pub(crate) fn rail(domains: &[usize], rank: usize) -> Result<Vec<usize>> {
    equal_sizes(domains, |domain| format!("domain {domain}"))?;
    let mut members: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
    domains
        .iter()
        .enumerate()
        .for_each(|(rank, &domain)| members.entry(domain).or_default().push(rank));
    let place = members[&domains[rank]].partition_point(|&other| other < rank);
    Ok(members.values().map(|members| members[place]).collect())
}

/// For each rank, the lowest that has the same key.
pub(crate) fn first_alike<K: Ord>(keys: &[K]) -> Vec<usize> {
    let mut firsts = BTreeMap::new();
    keys.iter().enumerate().map(|(rank, key)| *firsts.entry(key).or_insert(rank)).collect()
}

/// Each rank's place when they are sorted by their keys. Ranks with one key keep their order.
pub(crate) fn number_in_order<K: Ord>(keys: impl IntoIterator<Item = K>) -> Vec<usize> {
    let mut sorted: Vec<(K, usize)> = keys.into_iter().zip(0..).collect();
    sorted.sort();
    let mut places = vec![0; sorted.len()];
    sorted.iter().enumerate().for_each(|(place, &(_, rank))| places[rank] = place);
    places
}

/// How many ranks have each key, which must be the same for all.
pub(crate) fn equal_sizes<K: Ord>(keys: &[K], name: impl Fn(&K) -> String) -> Result<usize> {
    let mut sizes: BTreeMap<&K, usize> = BTreeMap::new();
    keys.iter().for_each(|key| *sizes.entry(key).or_default() += 1);
    let (first, size) = (&keys[0], sizes[&keys[0]]);
    match sizes.into_iter().find(|&(_, other)| other != size) {
        None => Ok(size),
        Some((key, other)) => Err(Error::invalid(
            "placement",
            format!(
                "{} has {size} rank(s) but {} has {other}; all must have as many",
                name(first),
                name(key)
            ),
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_dealt_to_nodes_in_turn_form_the_right_domains_and_rails() {
        let by_node = [0, 1, 0, 1, 0, 1, 0, 1];
        assert_eq!(assign(&by_node, None).unwrap(), by_node);
        let halves = assign(&by_node, Some(2)).unwrap();
        assert_eq!(halves, [0, 1, 0, 1, 2, 3, 2, 3]);
        assert_eq!(rail(&halves, 6).unwrap(), [2, 3, 6, 7]);
    }

    #[test]
    fn a_rack_is_one_domain_and_more_is_cut_evenly() {
        assert_eq!(assign(&[0; 72], None).unwrap(), [0; 72]);
        assert_eq!(assign(&[0; 128], None).unwrap(), [[0; 64], [1; 64]].concat());
    }

    #[test]
    fn uneven_placements_are_refused_with_both_numbers() {
        let message = |error: Error| error.to_string();
        let hosts = ["a", "a", "b"].map(String::from);
        assert!(
            message(check_placement(&hosts, None).unwrap_err())
                .contains("a has 2 rank(s) but host b has 1")
        );
        assert!(
            message(check_placement(&hosts[..2], Some(3)).unwrap_err())
                .contains("3 does not divide")
        );
        assert!(
            message(assign(&[0, 0, 2, 2], Some(4)).unwrap_err()).contains("the 2 ranks that map")
        );
    }
}
