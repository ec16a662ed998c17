//! Which rules a new communicator's `auto` follows, and at which prices it plans.

use std::path::{Path, PathBuf};

use crate::{
    group::Group,
    plan::{Machine, Prices, Rules, Tuning, defaults},
    types::{Backend, Error, Result},
};

/// Where the rules came from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RuleSource {
    /// The built-in defaults; no tuning file exists.
    Defaults,
    /// This tuning file.
    File(PathBuf),
    /// The built-in defaults, because this file has no table for the machine. Worth a warning.
    Ignored(PathBuf),
}

/// Collective. `file` must exist if it is given.
pub(super) fn rules(
    group: &Group,
    machine: &Machine,
    sm: u32,
    file: Option<&Path>,
) -> Result<(Rules, Prices, RuleSource)> {
    let path = file.map_or_else(Tuning::default_path, PathBuf::from);
    let tuning = (file.is_some() || path.exists()).then(|| Tuning::load(&path)).transpose();
    let tuning = group.vote("load the tuning table", tuning)?;
    let own = tuning
        .as_ref()
        .and_then(|tuning| Some((tuning.rules(machine)?.clone(), tuning.prices(machine).copied())));
    let all = group
        .exchange()
        .vote("compare tuning tables", Ok((path.display().to_string(), own.clone())))?;
    if let Some(other) = all.iter().position(|(_, rules)| *rules != all[0].1) {
        let [first, second] = [0, other].map(|at| {
            let what = if all[at].1.is_some() { "the table" } else { "no table" };
            format!("rank {} has {what} from {}", group.members()[at], all[at].0)
        });
        return Err(Error::Mismatch(format!(
            "ranks loaded different tuning tables: {first}, but {second}"
        )));
    }

    let is_shared = machine.shared_gpu || group.context().backend == Backend::Sim;
    let built_in = || {
        let ranks = machine.ranks / machine.domains;
        let rules = match is_shared {
            true => defaults::shared_gpu(ranks),
            false => defaults::nvlink(ranks, sm, machine.hardware_multicast),
        };
        if machine.domains > 1 { defaults::across_domains(rules, ranks) } else { rules }
    };
    let usual =
        if is_shared { Prices::shared_gpu(machine.ranks) } else { Prices::separate_gpus(sm) };
    Ok(match (own, tuning) {
        (Some((rules, prices)), _) => (rules, prices.unwrap_or(usual), RuleSource::File(path)),
        (None, Some(_)) => (built_in(), usual, RuleSource::Ignored(path)),
        (None, None) => (built_in(), usual, RuleSource::Defaults),
    })
}
