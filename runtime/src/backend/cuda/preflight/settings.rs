//! Which transport, multicast and links between hosts NVSHMEM is told to use.

use super::{
    Cluster, Survey,
    environment::{
        DISABLE_MNNVL, DISABLE_NCCL, DISABLE_NVLS, IBGDA, INTERFACE, PROVIDER, QUEUE_PAIRS,
        TRANSPORT, Variables,
    },
    nics::Adapter,
};
use crate::types::{Error, MulticastMode, Result};

/// How one rank starts NVSHMEM.
#[derive(Debug)]
pub(in super::super) struct Start {
    /// Those that the user has set are left alone.
    pub variables: Variables,
    /// Each rank's number in NVSHMEM.
    pub pes: Vec<usize>,
    /// The same on all ranks.
    pub warnings: Vec<String>,
}

/// A rank's way to other hosts.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Transport<'a> {
    name: &'a str,
    /// Only libfabric has one.
    provider: Option<&'a str>,
    uses_ibgda: bool,
}

impl Cluster<'_> {
    pub(super) fn start(&self, rank: usize) -> Result<Start> {
        let (multicast_warning, imex_warning) = (self.check_multicast()?, self.check_imex()?);
        let uses_racks = imex_warning.is_none()
            && self.surveys.iter().all(|own| own.choices.disables_mnnvl != Some(true));
        let pes = self.number_pes(uses_racks)?;
        let needs_network = self.request.spans_hosts() && !(uses_racks && self.is_one_rack());
        let transport = self.transport_of(rank, needs_network);
        if needs_network {
            self.check_transports().map_err(|why| {
                let context = imex_warning.iter().map(|warning| format!(". Note that {warning}"));
                Error::System(format!(
                    "the job spans hosts, but {why}{}",
                    String::from_iter(context)
                ))
            })?;
        }

        // Before 3.8 NVSHMEM tries to make a multicast group of one GPU repeated, and fails.
        let uses_multicast = self.request.multicast != MulticastMode::Emulate
            && !self.request.shares_gpu()
            && multicast_warning.is_none()
            && self.surveys.iter().all(|own| own.choices.disables_nvls != Some(true));
        let interfaces = self.surveys[rank].choices.interfaces.as_deref();
        let queue_pairs = self.request.queue_pairs.map(|count| count.to_string());
        let variables = [
            // NCCL would serve only NVSHMEM's own collectives, and costs memory and seconds.
            (DISABLE_NCCL, Some("1")),
            (TRANSPORT, Some(transport.name)),
            (PROVIDER, transport.provider),
            (INTERFACE, if self.request.spans_hosts() { interfaces } else { Some("lo") }),
            (DISABLE_NVLS, (!uses_multicast).then_some("1")),
            (DISABLE_MNNVL, (!uses_racks).then_some("1")),
            (QUEUE_PAIRS, queue_pairs.as_deref()),
        ];
        let variables =
            variables.into_iter().filter_map(|(name, value)| Some((name, value?.into())));
        // On one host, NVLink needs no IMEX.
        let imex_warning = imex_warning.filter(|_| self.request.spans_hosts());
        let gdrcopy_warning = needs_network.then(|| self.lacks_gdrcopy(transport)).flatten();
        let warnings = [
            multicast_warning,
            imex_warning,
            gdrcopy_warning,
            self.idle_gpus(),
            self.hidden_gpus(),
            self.few_cores(),
        ];
        Ok(Start {
            variables: variables.collect(),
            pes,
            warnings: warnings.into_iter().flatten().collect(),
        })
    }

    /// The first rank whose survey shows something, with its host.
    pub(super) fn first<'a, T>(
        &'a self,
        shows: impl Fn(&'a Survey) -> Option<T>,
    ) -> Option<(&'a str, T)> {
        let mut ranks = self.request.hosts.iter().zip(self.surveys);
        ranks.find_map(|(host, survey)| Some((host.as_str(), shows(survey)?)))
    }

    /// A warning, if multicast must be turned off.
    fn check_multicast(&self) -> Result<Option<String>> {
        let Some((host, cause)) = self.first(|own| own.multicast_failure.as_ref()) else {
            return Ok(None);
        };
        let finding = format!(
            "the GPUs of host {host} advertise multicast, but cannot set it up ({cause}). Check that \
             nvidia-fabricmanager runs there and that the host is not partitioned; \
             {DISABLE_NVLS}=0 skips this test"
        );
        match self.request.multicast {
            MulticastMode::Hardware => Err(Error::Unsupported(finding)),
            _ => Ok(Some(format!("multicast is off: {finding}"))),
        }
    }

    /// A warning, if NVLink between hosts must be turned off. In a rack NVSHMEM makes its whole heap
    /// of fabric memory, even on one host.
    fn check_imex(&self) -> Result<Option<String>> {
        let lacks_imex = |own: &Survey| {
            let choice = own.choices.disables_mnnvl;
            own.rack.filter(|rack| !rack.has_imex && choice != Some(true)).map(|_| choice)
        };
        let Some((host, choice)) = self.first(lacks_imex) else { return Ok(None) };
        let finding = format!(
            "host {host} is in an NVLink rack, but has no IMEX channel. Run nvidia-imex, and give the \
             job a device from /dev/nvidia-caps-imex-channels"
        );
        match choice {
            Some(_) => Err(Error::System(format!("{finding}; or set {DISABLE_MNNVL}=1"))),
            None => Ok(Some(format!("NVLink between hosts is off: {finding}"))),
        }
    }

    fn is_one_rack(&self) -> bool {
        let id = |own: &Survey| own.rack.map(|rack| rack.id);
        id(&self.surveys[0]).is_some()
            && self.surveys.iter().all(|own| id(own) == id(&self.surveys[0]))
    }

    /// The user's choice, or else the one that suits the host's devices.
    fn transport_of(&self, rank: usize, needs_network: bool) -> Transport<'_> {
        let Survey { adapter, choices, .. } = &self.surveys[rank];
        let (suited, provider) = match adapter {
            Ok(Adapter::Efa) => ("libfabric", "efa"),
            Ok(Adapter::Slingshot) => ("libfabric", "cxi"),
            Ok(Adapter::Verbs) | Err(_) => ("ibrc", "verbs"),
        };
        let name =
            choices.transport.as_deref().unwrap_or(if needs_network { suited } else { "none" });
        let provider =
            (name == "libfabric").then(|| choices.provider.as_deref().unwrap_or(provider));
        Transport { name, provider, uses_ibgda: choices.uses_ibgda }
    }

    /// The error completes "the job spans hosts, but ...".
    fn check_transports(&self) -> Result<(), String> {
        let (hosts, first) = (self.request.hosts, self.transport_of(0, true));
        for (rank, Survey { adapter, .. }) in self.surveys.iter().enumerate() {
            let (host, own) = (&hosts[rank], self.transport_of(rank, true));
            let needs_verbs = own.uses_ibgda || matches!(own.name, "ibrc" | "ibdevx");
            match adapter {
                _ if own.name == "none" && !own.uses_ibgda => Err(format!("{TRANSPORT} is none")),
                Err(why) if needs_verbs => {
                    Err(format!("host {host} {why}; {TRANSPORT} names another transport"))
                }
                Ok(adapter @ (Adapter::Efa | Adapter::Slingshot)) if needs_verbs => Err(format!(
                    "{own} cannot drive the {adapter} devices of host {host}; unset {TRANSPORT} and {IBGDA}"
                )),
                _ if own != first => Err(format!(
                    "host {} would use {first} and host {host} {own}; mpirun passes a variable to \
                     other hosts only with -x",
                    hosts[0]
                )),
                _ => Ok(()),
            }?;
        }
        Ok(())
    }

    /// Later releases of NVSHMEM can do without it, so this is no refusal.
    fn lacks_gdrcopy(&self, transport: Transport) -> Option<String> {
        let is_needed = transport.provider == Some("efa");
        let (host, ()) = self.first(|own| (is_needed && !own.has_gdrcopy).then_some(()))?;
        Some(format!("on EFA, NVSHMEM needs GDRCopy, but host {host} has no /dev/gdrdrv"))
    }
}

impl std::fmt::Display for Transport<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name)?;
        self.provider.map_or(Ok(()), |provider| write!(f, " over {provider}"))?;
        f.write_str(if self.uses_ibgda { " with IBGDA" } else { "" })
    }
}
