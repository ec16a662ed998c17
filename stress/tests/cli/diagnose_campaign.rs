//! Seeded series of `stress diagnose`, as in `campaign`.

use rand::{Rng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::{campaign::run_series, diagnose::suspects, harness::stress};

/// The numbers of domains, and of ranks in each.
const SHAPES: [(usize, usize); 9] =
    [(1, 2), (1, 5), (2, 2), (3, 1), (3, 2), (3, 3), (5, 2), (2, 8), (4, 4)];

struct Defect {
    flag: String,
    suspect: Value,
    domain: usize,
    is_of_network: bool,
}

/// One that the shape lets any diagnosis tell from all others.
fn any_defect(random: &mut ChaCha8Rng, (domains, size): (usize, usize), ms: u64) -> Defect {
    let domain = random.random_range(0..domains);
    let members = Vec::from_iter(domain * size..(domain + 1) * size);
    let mut pair = Vec::from_iter(members.choose_multiple(random, 2).copied());
    let (rank, peer) = (pair[0], pair[pair.len() - 1]);
    pair.sort_unstable();
    let kinds = [
        (true, "bad_gpu:".into(), json!(["gpu", "corrupt", [rank]])),
        (true, "slow_gpu:".into(), json!(["gpu", "slow", [rank]])),
        (size > 1, format!("slow_link:peer={peer},"), json!(["link", "slow", pair])),
        (domains > 1, "slow_nic:".into(), json!(["nic", "slow", [rank]])),
        (domains > 2 && size > 1, "slow_host:".into(), json!(["host", "slow", members])),
    ];
    let kinds = Vec::from_iter(kinds.into_iter().filter(|kind| kind.0));
    let (_, kind, suspect) = kinds.choose(random).unwrap().clone();
    let is_of_network = suspect[0] == "nic" || suspect[0] == "host";
    Defect { flag: format!("--inject {kind}rank={rank},ms={ms} "), suspect, domain, is_of_network }
}

/// Every third has two at once, unless a single part could then be to blame for both.
#[test]
fn planted_defects_are_named_worst_first_and_no_healthy_part_is() {
    run_series(0..3, 3, |n, random| {
        let shape @ (domains, size) = *SHAPES.choose(random).unwrap();
        let mut defects = vec![any_defect(random, shape, if n % 3 == 0 { 100 } else { 40 })];
        let (first, mut others) = (&defects[0], (0..20).map(|_| any_defect(random, shape, 40)));
        let second = others.find(|own| {
            let are_apart = match own.is_of_network && first.is_of_network {
                true => domains > 3 && own.domain != first.domain,
                false => own.suspect[0] != first.suspect[0] || own.domain != first.domain,
            };
            are_apart && own.suspect[1] == "slow"
        });
        defects.extend(second.filter(|_| n % 3 == 0));

        let flags = String::from_iter(defects.iter().map(|defect| defect.flag.as_str()));
        let run = stress(domains * size, &format!("diagnose --domain-size {size} {flags}"));
        let expected = Value::from_iter(defects.iter().map(|defect| defect.suspect.clone()));
        assert_eq!(suspects(&run), expected, "{run}");
        assert_eq!(run.code, if expected[0][1] == "corrupt" { 1 } else { 9 }, "{run}");
    });
}

#[test]
fn healthy_jobs_name_nothing() {
    run_series(0..3, 3, |n, random| {
        let (domains, size) = *SHAPES.choose(random).unwrap();
        let run = stress(domains * size, &format!("diagnose --domain-size {size} --seed {n}"));
        assert_eq!(run.ends(0, "pass")["suspects"], json!([]));
    });
}
