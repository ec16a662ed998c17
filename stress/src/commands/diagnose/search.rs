//! Which probes to run. All ranks see the same readings, and so choose alike.

use std::collections::VecDeque;

use super::{
    cluster::{Cluster, Probe, Round},
    readings::{Reading, Readings, Standard},
};
use crate::support::{report::Reach, suspect::Problem};

/// A NIC that has done well with nobody is tried with this many that have.
const SOUND_PARTNERS: usize = 2;
/// Or, while there are none, with up to this many others.
const MOST_PARTNERS: usize = 4;
/// Enough for several faults on one rank. What is not proven by then is not held against anyone.
const MOST_FOLLOW_UPS: usize = 48;

/// Surveys the cluster through `measure`, and then follows up whatever looks wrong.
pub fn search<E>(
    cluster: &Cluster,
    standard: Standard,
    mut measure: impl FnMut(&Round) -> Result<Vec<Reading>, E>,
) -> Result<Readings<'_>, E> {
    let mut readings = Readings::new(cluster, standard);
    let mut run = |round: Round, readings: &mut Readings| {
        round.iter().zip(measure(&round)?).for_each(|(&probe, new)| readings.add(probe, new));
        Ok(())
    };
    cluster.survey().into_iter().try_for_each(|round| run(round, &mut readings))?;
    readings.settle_what_is_usual();
    for _ in 0..MOST_FOLLOW_UPS {
        let round = follow_up(&readings);
        if round.is_empty() {
            break;
        }
        run(round, &mut readings)?;
    }
    Ok(readings)
}

fn follow_up(readings: &Readings) -> Round {
    let mut round = Pairing { probes: Vec::new(), is_taken: vec![false; readings.cluster.ranks()] };
    cross_examine_nics(readings, &mut round);
    let is_open = |&probe: &Probe| {
        readings.shows(probe, Problem::Slow) && !readings.proves(probe, Problem::Slow)
    };
    for probe in readings.records.keys().copied().filter(is_open) {
        round.try_add(probe);
    }
    round.probes
}

/// A bad probe has two ends. New partners, on any rail, tell which of them is to blame.
fn cross_examine_nics(readings: &Readings, round: &mut Pairing) {
    let cluster = readings.cluster;
    let domain = |rank: usize| cluster.domain_of[rank];
    let probes = |rank| readings.of_rank(rank, Reach::Network);
    let is_sound = |rank| probes(rank).iter().any(|&probe| readings.is_sound(probe));
    let is_sound = Vec::from_iter((0..cluster.ranks()).map(is_sound));
    let (mut sound, mut doubted): (VecDeque<_>, VecDeque<_>) =
        (0..cluster.ranks()).partition(|&rank| is_sound[rank]);

    while let Some(rank) = doubted.pop_front() {
        let met = || probes(rank).iter().map(|probe| probe.other(rank));
        if met().filter(|&partner| is_sound[partner]).count() >= SOUND_PARTNERS {
            continue;
        }
        let is_new =
            |&other: &usize| domain(other) != domain(rank) && met().all(|own| own != other);
        // Partners in one domain could all lie behind one bad switch.
        let is_elsewhere =
            |other: &usize| is_new(other) && met().all(|own| domain(own) != domain(*other));
        let take_from = |others: &mut VecDeque<usize>| {
            let place =
                others.iter().position(is_elsewhere).or_else(|| others.iter().position(is_new));
            others.remove(place?)
        };
        let may_try_any = probes(rank).len() < MOST_PARTNERS;
        let partner =
            take_from(&mut sound).or_else(|| may_try_any.then(|| take_from(&mut doubted))?);
        partner.into_iter().for_each(|partner| round.try_add(Probe::between(rank, partner)));
    }
}

/// A round that is being put together.
struct Pairing {
    probes: Round,
    is_taken: Vec<bool>,
}

impl Pairing {
    fn try_add(&mut self, probe: Probe) {
        if probe.ranks().all(|rank| !self.is_taken[rank]) {
            probe.ranks().for_each(|rank| self.is_taken[rank] = true);
            self.probes.push(probe);
        }
    }
}
