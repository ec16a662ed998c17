//! What NVML knows of the GPUs.

use std::collections::BTreeSet;

use nvml_wrapper::{
    Device, Nvml,
    bitmasks::device::ThrottleReasons,
    enum_wrappers::{
        device::{EccCounter, MemoryError},
        nv_link::ErrorCounter,
    },
};

use crate::support::{
    report::Health,
    suspect::{Charge, Problem},
};

/// As many as any GPU has.
const NVLINKS: u32 = 18;
/// The other reasons, such as idling or the power cap, are part of normal work.
const THROTTLES: [(ThrottleReasons, &str); 4] = [
    (ThrottleReasons::HW_SLOWDOWN, "hardware slowdown"),
    (ThrottleReasons::HW_THERMAL_SLOWDOWN, "hardware thermal slowdown"),
    (ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN, "power brake"),
    (ThrottleReasons::SW_THERMAL_SLOWDOWN, "software thermal slowdown"),
];
const LINK_ERRORS: [ErrorCounter; 4] = [
    ErrorCounter::DlReplay,
    ErrorCounter::DlRecovery,
    ErrorCounter::DlCrcFlit,
    ErrorCounter::DlCrcData,
];

/// One GPU's sensors, from before the probes.
pub struct Sensors {
    nvml: Nvml,
    pci: String,
    earlier_link_errors: Option<u64>,
}

impl Sensors {
    /// None without NVML.
    pub fn open(pci: &str) -> Option<Self> {
        let nvml = Nvml::init().ok()?;
        let earlier_link_errors = link_errors(&nvml.device_by_pci_bus_id(pci).ok()?);
        Some(Self { nvml, pci: pci.into(), earlier_link_errors })
    }

    pub fn read(&self) -> Option<Health> {
        let device = self.nvml.device_by_pci_bus_id(self.pci.as_str()).ok()?;
        let ecc_errors = |kind| device.total_ecc_errors(kind, EccCounter::Volatile).ok();
        let reasons = device.current_throttle_reasons().unwrap_or(ThrottleReasons::NONE);
        let throttles = THROTTLES.into_iter().filter(|&(reason, _)| reasons.contains(reason));
        let links = (0..NVLINKS).filter_map(|link| device.link_wrapper_for(link).is_active().ok());
        let link_errors = link_errors(&device).zip(self.earlier_link_errors);
        Some(Health {
            throttling: throttles.map(|(_, name)| name.into()).collect(),
            corrected_ecc_errors: ecc_errors(MemoryError::Corrected),
            uncorrected_ecc_errors: ecc_errors(MemoryError::Uncorrected),
            active_nvlinks: links.map(u32::from).reduce(|all, own| all + own),
            new_nvlink_errors: link_errors.map(|(now, before)| now.saturating_sub(before)),
            pcie_width: device.current_pcie_link_width().ok(),
        })
    }
}

fn link_errors(device: &Device) -> Option<u64> {
    let counters = (0..NVLINKS).flat_map(|link| {
        LINK_ERRORS.map(|counter| device.link_wrapper_for(link).error_counter(counter))
    });
    counters.flatten().reduce(u64::saturating_add)
}

/// `gpus` has each rank's UUID and health. Ranks that share a GPU get one charge, against the first.
pub fn charges(gpus: &[(&str, Option<&Health>)]) -> Vec<Charge> {
    // A narrow slot or a GPU without NVLink may be the design, so only the other GPUs can tell.
    let median = |value: fn(&Health) -> Option<u32>| {
        let mut values = Vec::from_iter(gpus.iter().filter_map(|&(_, health)| value(health?)));
        values.sort_unstable();
        values.get(values.len() / 2).copied()
    };
    let (links, lanes) = (median(|own| own.active_nvlinks), median(|own| own.pcie_width));
    let (mut charges, mut seen) = (Vec::new(), BTreeSet::new());
    for (rank, &(uuid, health)) in gpus.iter().enumerate() {
        let Some(health) = health.filter(|_| seen.insert(uuid)) else { continue };
        let any =
            |errors: Option<u64>, what| Some(format!("{} {what}", errors.filter(|&n| n > 0)?));
        let fewer = |own: Option<u32>, usual: Option<u32>, what| {
            let (own, usual) = own.zip(usual).filter(|(own, usual)| own < usual)?;
            Some(format!("{own} {what}, where other GPUs have {usual}"))
        };
        let throttling = Some(health.throttling.join(" and ")).filter(|text| !text.is_empty());
        let findings = [
            (Problem::Errors, any(health.uncorrected_ecc_errors, "uncorrected ECC errors")),
            (Problem::Errors, any(health.new_nvlink_errors, "NVLink errors during the probes")),
            (Problem::Slow, throttling),
            (Problem::Slow, fewer(health.active_nvlinks, links, "active NVLinks")),
            (Problem::Slow, fewer(health.pcie_width, lanes, "PCIe lanes")),
        ];
        charges.extend(findings.into_iter().filter_map(|(problem, finding)| {
            Some(Charge::against_gpu(rank, problem, format!("NVML reports {}.", finding?)))
        }));
    }
    charges
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_is_charged_for_errors_for_throttling_and_for_having_less_than_the_others() {
        let usual = Health {
            corrected_ecc_errors: Some(3),
            active_nvlinks: Some(18),
            pcie_width: Some(8),
            ..Health::default()
        };
        let broken =
            Health { uncorrected_ecc_errors: Some(2), pcie_width: Some(4), ..usual.clone() };
        let hot = Health { throttling: vec!["power brake".into()], ..Health::default() };
        let gpus = [("a", &usual), ("b", &broken), ("c", &hot), ("c", &hot), ("d", &usual)];
        let found = charges(&gpus.map(|(uuid, health)| (uuid, Some(health))));
        assert_eq!(
            Vec::from_iter(found.iter().map(|own| (own.ranks[0], own.problem, &*own.summary))),
            [
                (1, Problem::Errors, "NVML reports 2 uncorrected ECC errors."),
                (1, Problem::Slow, "NVML reports 4 PCIe lanes, where other GPUs have 8."),
                (2, Problem::Slow, "NVML reports power brake."),
            ]
        );
        assert_eq!(charges(&[("a", None)]), []);
    }
}
