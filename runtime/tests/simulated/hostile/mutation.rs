//! Takes out each barrier, fence and wait of the kernels in turn, and runs the ordinary scenarios.
//! scripts/mutate-kernels starts it, and docs/memory-model.md describes it.

use std::{
    cell::OnceCell,
    collections::{BTreeMap, BTreeSet},
    env, fs,
    path::Path,
};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use symheap::BarrierMode;

use super::{
    ordinary,
    scenario::{Kind, Mutant, Scenario},
    sites::{self, Header, Site},
};

const LIST: &str = "scripts/mutate-kernels.toml";

/// The removals that no scenario catches: the reason for each, by its site's name.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct List {
    /// Scenarios run these, and they order nothing that a call needs while its waits succeed.
    harmless: BTreeMap<String, String>,
    /// No scenario can run these.
    unreached: BTreeMap<String, String>,
}

#[derive(Clone, Serialize, Deserialize)]
enum Fate {
    /// With the finding.
    Caught(String),
    Survived,
    Unreached,
}

/// The fates so far. They hold only for the program and the schedules that `key` stands for.
#[derive(Default, Serialize, Deserialize)]
struct Progress {
    key: String,
    /// The site that is taken out just now.
    on_trial: Option<String>,
    fates: BTreeMap<String, Fate>,
}

struct Mutator {
    headers: &'static [Header],
    /// Each with the sites that it reaches, once they are known.
    scenarios: Vec<(Scenario, OnceCell<BTreeSet<u32>>)>,
}

impl List {
    fn read() -> Self {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(LIST);
        toml::from_str(&fs::read_to_string(path).unwrap()).unwrap()
    }

    fn assert_describes(&self, sites: &[Site]) {
        for (name, reason) in self.harmless.iter().chain(&self.unreached) {
            assert!(sites.iter().any(|site| site.name == *name), "{LIST}: no site is `{name}`");
            assert!(!reason.trim().is_empty(), "{LIST}: `{name}` has no reason");
        }
    }

    /// What is wrong with the list, if the site `name` has this fate.
    fn complaint(&self, name: &str, fate: &Fate) -> Option<&'static str> {
        match (fate, self.harmless.contains_key(name), self.unreached.contains_key(name)) {
            (Fate::Caught(_), false, false)
            | (Fate::Survived, true, false)
            | (Fate::Unreached, false, true) => None,
            (Fate::Caught(_), ..) => Some("it is caught, so take it off the list"),
            (Fate::Survived, ..) => Some("it survives: add a scenario, or list it as harmless"),
            (Fate::Unreached, ..) => {
                Some("nothing runs it: add a scenario, or list it as unreached")
            }
        }
    }
}

impl Progress {
    fn resume(path: &Path) -> Self {
        // This program holds the kernels, the simulator and the scenarios.
        let program = fs::read(env::current_exe().unwrap()).unwrap();
        let key = format!("{:x} {:?}", Sha256::digest(program), ordinary::seeds());
        let saved = fs::read_to_string(path).ok().and_then(|text| toml::from_str(&text).ok());
        let saved = saved.filter(|own: &Self| own.key == key);
        let mut progress = saved.unwrap_or(Self { key, ..Self::default() });
        let on_trial = progress.on_trial.take();
        // A kernel that has lost a barrier may follow a wild pointer, which ends the process.
        if env::var_os("SYMHEAP_MUTANT_CRASHED").is_some() {
            let site = on_trial.expect("the simulator crashed with nothing removed");
            progress.fates.insert(site, Fate::Caught("it crashes".into()));
        }
        progress
    }

    fn save(&self, path: &Path) {
        fs::write(path, toml::to_string(self).unwrap()).unwrap();
    }
}

impl Mutator {
    fn new(headers: &[Header], sites: &[Site], scenarios: Vec<Scenario>) -> Self {
        Self {
            headers: sites::instrument(headers, sites).leak(),
            scenarios: scenarios.into_iter().map(|own| (own, OnceCell::new())).collect(),
        }
    }

    /// `announce` is told before each run whether the site is taken out in it.
    fn fate_of(&self, site: u32, mut announce: impl FnMut(bool)) -> Fate {
        let mut run = |scenario: &Scenario, removed: Option<u32>| {
            announce(removed.is_some());
            scenario.outcome(ordinary::seeds(), Mutant { headers: self.headers, removed })
        };
        let mut fate = Fate::Unreached;
        for (scenario, reached) in &self.scenarios {
            let reached = reached.get_or_init(|| {
                let whole = run(scenario, None);
                assert_eq!(whole.failure, None, "with nothing removed, in {scenario:?}");
                whole.sites_reached
            });
            if reached.contains(&site) {
                match run(scenario, Some(site)).failure {
                    Some(finding) => {
                        return Fate::Caught(format!("{:?}, {finding}", scenario.kind));
                    }
                    None => fate = Fate::Survived,
                }
            }
        }
        fate
    }
}

/// Every file of kernels/cuda.
fn headers() -> Vec<Header> {
    fn read(root: &Path, folder: &Path, found: &mut Vec<Header>) {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            if path.is_dir() {
                read(root, &path, found);
            } else {
                let name = path.strip_prefix(root).unwrap().to_str().unwrap();
                found.push((name.into(), fs::read_to_string(&path).unwrap()));
            }
        }
    }
    let (root, mut found) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("../kernels/cuda"), Vec::new());
    read(&root, &root, &mut found);
    found.sort();
    found
}

#[test]
#[ignore = "takes minutes: scripts/mutate-kernels runs it"]
fn every_removal_is_caught_or_listed() {
    let (headers, list) = (headers(), List::read());
    let sites = sites::find(&headers);
    list.assert_describes(&sites);
    let filter = env::var("SYMHEAP_MUTATE").unwrap_or_default();
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("mutate-kernels.toml");
    let mut progress = Progress::resume(&path);
    let mutator = Mutator::new(&headers, &sites, ordinary::all());

    let (mut caught, mut survived, mut unreached) = (0, 0, 0);
    let mut complaints = Vec::new();
    for (site, number) in sites.iter().zip(0..).filter(|(site, _)| site.name.contains(&filter)) {
        println!("{} (line {})", site.name, site.line);
        let fate = &progress.fates.get(&site.name).cloned().unwrap_or_else(|| {
            mutator.fate_of(number, |is_removed| {
                progress.on_trial = is_removed.then(|| site.name.clone());
                progress.save(&path);
            })
        });
        let (count, story) = match fate {
            Fate::Caught(finding) => (&mut caught, format!("caught: {finding}")),
            Fate::Survived => (&mut survived, "survived".into()),
            Fate::Unreached => (&mut unreached, "not reached".into()),
        };
        *count += 1;
        println!("    {story}");
        complaints
            .extend(list.complaint(&site.name, fate).map(|why| format!("{}: {why}", site.name)));
        progress.fates.insert(site.name.clone(), fate.clone());
        progress.on_trial = None;
        progress.save(&path);
    }
    let tried = caught + survived + unreached;
    println!(
        "{tried} of {} sites: {caught} caught, {survived} survived, {unreached} not reached",
        sites.len()
    );
    assert!(tried > 0, "no site's name contains `{filter}`");
    assert!(complaints.is_empty(), "{LIST} disagrees:\n{}", complaints.join("\n"));
}

#[test]
fn the_list_names_only_sites_that_exist() {
    List::read().assert_describes(&sites::find(&headers()));
}

#[test]
fn a_removal_takes_effect_where_a_scenario_reaches_it() {
    let headers = headers();
    let sites = sites::find(&headers);
    let barrier = Scenario::of(Kind::Barrier(BarrierMode::Hybrid), true);
    let mutator = Mutator::new(&headers, &sites, vec![barrier]);
    let fate_in = |file: &str| {
        let is_it = |site: &Site| site.name.starts_with(file) && site.name.contains(": barrier<");
        mutator.fate_of(sites.iter().position(is_it).unwrap() as u32, drop)
    };
    assert!(matches!(fate_in("barrier/"), Fate::Caught(_)));
    assert!(matches!(fate_in("all_reduce/"), Fate::Unreached));
}
