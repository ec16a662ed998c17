use super::{environment::*, *};
use crate::types::Error;

/// A healthy InfiniBand cluster, which each test then changes.
struct Job {
    hosts: Vec<String>,
    devices: Vec<DeviceInfo>,
    surveys: Vec<Survey>,
    multicast: MulticastMode,
}

impl Job {
    /// Each letter is a rank's host.
    fn on(hosts: &str) -> Self {
        let device = |rank: usize| DeviceInfo::sample(&rank.to_string());
        let survey = |host: char| Survey {
            host_name: host.into(),
            gpus_installed: 8,
            gpus_visible: 8,
            cores: vec![u64::MAX],
            adapter: Ok(Adapter::Verbs),
            has_gdrcopy: true,
            rack: None,
            multicast_failure: None,
            choices: Choices::default(),
        };
        Self {
            hosts: hosts.chars().map(String::from).collect(),
            devices: (0..hosts.len()).map(device).collect(),
            surveys: hosts.chars().map(survey).collect(),
            multicast: MulticastMode::Auto,
        }
    }

    fn all(self, change: impl Fn(&mut Survey)) -> Self {
        self.each(|_, survey| change(survey))
    }

    fn each(mut self, change: impl Fn(usize, &mut Survey)) -> Self {
        self.surveys.iter_mut().enumerate().for_each(|(rank, survey)| change(rank, survey));
        self
    }

    fn gpus(mut self, uuids: &str) -> Self {
        self.devices = uuids.chars().map(|uuid| DeviceInfo::sample(&uuid.to_string())).collect();
        self
    }

    /// Each digit is a rank's rack.
    fn racks(self, racks: &str, has_imex: bool) -> Self {
        self.each(|rank, own| {
            own.rack = Some(Rack { id: ([1; 16], racks.as_bytes()[rank].into()), has_imex })
        })
    }

    fn start(&self) -> Result<Start> {
        let Self { hosts, devices, surveys, multicast } = self;
        let request =
            HeapRequest { bytes: 0, hosts, devices, multicast: *multicast, queue_pairs: None };
        Cluster { request: &request, surveys }.start(0)
    }

    fn variable(&self, name: &str) -> Option<String> {
        self.start().unwrap().variables.remove(name)
    }

    #[track_caller]
    fn is_refused(&self, cause: &str) {
        let refusal = self.start().unwrap_err().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }

    #[track_caller]
    fn warns_once(&self, cause: &str) {
        let warnings = self.start().unwrap().warnings;
        assert!(matches!(&warnings[..], [only] if only.contains(cause)), "{warnings:?}");
    }
}

#[test]
fn a_healthy_cluster_starts_without_a_word() {
    let Start { variables, pes, warnings } = Job::on("aabb").start().unwrap();
    assert_eq!(variables, [(DISABLE_NCCL, "1".into()), (TRANSPORT, "ibrc".into())].into());
    assert_eq!((pes, warnings), (vec![0, 1, 2, 3], vec![]));
    let alone = Job::on("aa").all(|own| own.adapter = Err("has none".into()));
    assert_eq!([TRANSPORT, INTERFACE].map(|name| alone.variable(name).unwrap()), ["none", "lo"]);
}

#[test]
fn pes_are_numbered_rack_by_rack_and_host_by_host() {
    assert_eq!(Job::on("bababa").start().unwrap().pes, [0, 3, 1, 4, 2, 5]);
    let scattered = Job::on("abcdabcd").racks("01010101", true);
    assert_eq!(scattered.start().unwrap().pes, [0, 4, 2, 6, 1, 5, 3, 7]);
}

#[test]
fn placements_that_nvshmem_cannot_start_on_are_refused() {
    let mut namesakes = Job::on("aabb").all(|own| own.host_name = "localhost".into());
    namesakes.hosts =
        ["localhost", "localhost", "localhost#2", "localhost#2"].map(String::from).into();
    namesakes.is_refused("several hosts are called localhost");
    Job::on("aaaa").gpus("xxyx").is_refused("ranks [0, 1, 3] share a GPU");
    assert!(Job::on("abababab").gpus("xpyqxpyq").start().is_ok());
    let uneven = Job::on("abc").racks("001", true);
    uneven.is_refused("rack of host a has 2 rank(s) but the NVLink rack of host c has 1");
    assert!(uneven.all(|own| own.choices.disables_mnnvl = Some(true)).start().is_ok());
}

#[test]
fn the_transport_suits_the_devices_unless_the_user_chose_one() {
    let chosen =
        |job: &Job| [TRANSPORT, PROVIDER].map(|name| job.variable(name).unwrap_or_default());
    let with = |adapter| Job::on("ab").all(move |own| own.adapter = Ok(adapter));
    let named = |job: Job, name: &str| job.all(|own| own.choices.transport = Some(name.into()));
    assert_eq!(chosen(&with(Adapter::Efa)), ["libfabric", "efa"]);
    assert_eq!(chosen(&with(Adapter::Slingshot)), ["libfabric", "cxi"]);
    assert_eq!(chosen(&named(with(Adapter::Efa), "libfabric")), ["libfabric", "efa"]);
    assert_eq!(chosen(&named(with(Adapter::Efa), "ucx")), ["ucx", ""]);
    named(with(Adapter::Efa), "ibrc").is_refused("ibrc cannot drive the EFA devices of host a");
    with(Adapter::Efa)
        .each(|rank, own| own.has_gdrcopy = rank == 0)
        .warns_once("host b has no /dev/gdrdrv");
}

#[test]
fn hosts_that_could_not_talk_are_refused() {
    let none = || Job::on("ab").all(|own| own.choices.transport = Some("none".into()));
    none().is_refused("NVSHMEM_REMOTE_TRANSPORT is none");
    assert!(none().all(|own| own.choices.uses_ibgda = true).start().is_ok());
    let mut job = Job::on("ab");
    job.surveys[1].adapter = Err("has no active port on mlx5_0".into());
    job.is_refused("the job spans hosts, but host b has no active port on mlx5_0");
    let unexported = Job::on("ab").each(|rank, own| own.choices.uses_ibgda = rank == 0);
    unexported.is_refused("host a would use ibrc with IBGDA and host b ibrc; mpirun");
}

#[test]
fn nvshmem_starts_on_the_interface_that_was_named_for_nccl() {
    let job = Job::on("ab").all(|own| own.choices.interfaces = Some("^docker,lo".into()));
    assert_eq!(job.variable(INTERFACE).unwrap(), "^docker,lo");
}

#[test]
fn multicast_is_off_where_it_is_emulated_or_cannot_be_set_up() {
    assert_eq!(Job::on("aa").variable(DISABLE_NVLS), None);
    let emulated = Job { multicast: MulticastMode::Emulate, ..Job::on("aa") };
    let broken =
        Job::on("aabb").each(|rank, own| own.multicast_failure = (rank > 1).then(|| "no".into()));
    let off_elsewhere =
        Job::on("ab").each(|rank, own| own.choices.disables_nvls = (rank > 0).then_some(true));
    for job in [&emulated, &broken, &off_elsewhere, &Job::on("aa").gpus("xx")] {
        assert_eq!(job.variable(DISABLE_NVLS).unwrap(), "1");
    }
    broken.warns_once("multicast is off: the GPUs of host b advertise multicast");
    let insisting = Job { multicast: MulticastMode::Hardware, ..broken }.start();
    assert!(matches!(insisting, Err(Error::Unsupported(why)) if why.contains("fabricmanager")));
}

#[test]
fn a_rack_without_imex_falls_back_on_the_network_and_says_so() {
    let without_nics = |job: Job| job.all(|own| own.adapter = Err("has none".into()));
    let healthy = without_nics(Job::on("ab").racks("00", true));
    assert_eq!(
        [TRANSPORT, DISABLE_MNNVL].map(|name| healthy.variable(name)),
        [Some("none".into()), None]
    );

    let broken = || Job::on("ab").racks("00", false);
    assert_eq!(
        [TRANSPORT, DISABLE_MNNVL].map(|name| broken().variable(name).unwrap()),
        ["ibrc", "1"]
    );
    broken().warns_once("host a is in an NVLink rack, but has no IMEX channel");
    without_nics(broken()).is_refused("no IMEX channel");
    broken().all(|own| own.choices.disables_mnnvl = Some(false)).is_refused("no IMEX channel");

    let one_host = Job::on("aa").racks("00", false).start().unwrap();
    assert!(one_host.variables.contains_key(DISABLE_MNNVL) && one_host.warnings.is_empty());
}

#[test]
fn wasted_gpus_and_missing_cores_get_a_warning_with_the_cause() {
    let crowded = || Job::on("aaaa").gpus("xxxx");
    crowded().warns_once("the 4 ranks of host a share 1 of its 8 GPUs: the program gave them");
    crowded().all(|own| own.gpus_visible = 1).warns_once("sees only 1; check CUDA_VISIBLE_DEVICES");
    let only_gpu = crowded().all(|own| (own.gpus_visible, own.gpus_installed) = (1, 1));
    assert_eq!(only_gpu.start().unwrap().warnings, [""; 0]);
    Job::on("aaaa").all(|own| own.gpus_visible = 1).warns_once("sees 1 of the 4 GPUs");

    let bound = |cores: fn(usize) -> u64| {
        Job::on("aabb").each(move |rank, own| own.cores = vec![cores(rank)])
    };
    bound(|rank| 1 << rank).warns_once("a rank of host a is bound to one core");
    bound(|_| 0b111).warns_once("the 2 ranks of host a have 3 cores");
    assert_eq!(bound(|rank| 0b11 << (2 * rank)).start().unwrap().warnings, [""; 0]);
}
