//! Planted defects of the hardware: the faults that last, and that belong to a part.

use std::time::Duration;

use symheap::testing::{Defects, Proneness};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Defect {
    pub part: DefectivePart,
    pub rank: usize,
    /// It holds from this call on.
    pub first_call: u64,
    pub delay: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DefectivePart {
    BadGpu,
    SlowGpu,
    SlowLink { peer: usize },
    SlowNic,
    SlowHost,
}

impl Defect {
    /// Why it cannot happen where the ranks have these `domains`, if so.
    pub fn check_fits(&self, domains: &[usize]) -> Result<(), String> {
        let (rank, is_alone) = (self.rank, domains.iter().all(|&own| own == domains[0]));
        match self.part {
            DefectivePart::SlowLink { peer } if domains[peer] != domains[rank] => Err(format!(
                "--inject slow_link needs two ranks of one domain, but {rank} and {peer} are in \
                 different ones; slow_nic delays traffic between domains"
            )),
            DefectivePart::SlowNic | DefectivePart::SlowHost if is_alone => {
                Err("--inject slow_nic and slow_host need a second domain; --domain-size makes one"
                    .into())
            }
            _ => Ok(()),
        }
    }

    /// Whether it delays traffic between these two, in either direction.
    fn lies_between(&self, ends: [usize; 2], domains: &[usize]) -> bool {
        let [from, to] = ends.map(|end| domains[end]);
        match self.part {
            DefectivePart::BadGpu | DefectivePart::SlowGpu => false,
            DefectivePart::SlowLink { peer } => ends.contains(&self.rank) && ends.contains(&peer),
            DefectivePart::SlowNic => from != to && ends.contains(&self.rank),
            DefectivePart::SlowHost => from != to && [from, to].contains(&domains[self.rank]),
        }
    }

    fn delays_traffic(&self) -> bool {
        !matches!(self.part, DefectivePart::BadGpu | DefectivePart::SlowGpu)
    }
}

/// What `rank` must be ready for. None if there are no defects at all.
pub fn proneness(defects: &[Defect], rank: usize) -> Option<Proneness> {
    (!defects.is_empty()).then(|| Proneness {
        bad_sums: defects.iter().any(|own| (own.part, own.rank) == (DefectivePart::BadGpu, rank)),
        late_traffic: defects.iter().any(Defect::delays_traffic),
    })
}

/// What `rank` suffers from at `call`. Delays add up.
pub fn at_call(defects: &[Defect], call: u64, rank: usize, domains: &[usize]) -> Defects {
    let active = || defects.iter().filter(|own| own.first_call <= call);
    let on_gpu = |part| active().filter(move |own| (own.part, own.rank) == (part, rank));
    let delay_from = |peer| {
        active().filter(|own| own.lies_between([rank, peer], domains)).map(|own| own.delay).sum()
    };
    let peers = if active().any(Defect::delays_traffic) { domains.len() } else { 0 };
    Defects {
        has_bad_sums: on_gpu(DefectivePart::BadGpu).next().is_some(),
        kernel_delay: on_gpu(DefectivePart::SlowGpu).map(|own| own.delay).sum(),
        traffic_delays: (0..peers).map(delay_from).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::{DefectivePart::*, *};

    #[test]
    fn traffic_is_late_at_both_ends_and_only_from_its_call_on() {
        let delays = |parts: &[DefectivePart], call, rank| {
            let delay = Duration::from_millis(1);
            let defect = |&part| Defect { part, rank: 2, first_call: 5, delay };
            let defects = Vec::from_iter(parts.iter().map(defect));
            let delays = at_call(&defects, call, rank, &[0, 0, 1, 1, 2, 2]).traffic_delays;
            Vec::from_iter(delays.iter().map(Duration::as_millis))
        };
        assert_eq!(delays(&[SlowLink { peer: 3 }], 5, 3), [0, 0, 1, 0, 0, 0]);
        assert_eq!(delays(&[SlowNic], 5, 2), [1, 1, 0, 0, 1, 1]);
        assert_eq!(delays(&[SlowNic], 5, 3), [0; 6]);
        assert_eq!(delays(&[SlowNic, SlowHost], 9, 0), [0, 0, 2, 1, 0, 0]);
        assert_eq!(delays(&[SlowNic], 4, 2), [0; 0]);
    }
}
