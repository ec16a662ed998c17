use std::fs;

use crate::harness::Folder;

const SWEEP: &str = "sweep --output-file sweep.csv --token-nums 2,4 --hidden-dims 2880 \
    --patterns kAllReduce --fp32_acc false --iters 1 --eps 1e-5";

fn lines(folder: &Folder) -> Vec<String> {
    fs::read_to_string(folder.path("sweep.csv")).unwrap().lines().map(String::from).collect()
}

#[test]
fn a_sweep_resumes_from_a_cut_file_and_from_a_spreadsheets() {
    let folder = Folder::new();
    let run = folder.stress(3, &format!("{SWEEP} --world-sizes 2,3,4"));
    run.ends(0, "pass");
    assert!(run.stdout.contains("Skipping world size 4"), "{}", run.stdout);
    let whole = lines(&folder);
    assert_eq!(whole.len(), 1 + 8);
    assert!(whole[3].starts_with("2,4,2880,0.0879,True,False,kAllReduce,"));
    assert!(whole[3].ends_with(",85d744aa7e89d798"));

    fs::write(folder.path("sweep.csv"), whole[..8].join("\n") + "\n3,4,28").unwrap();
    assert!(folder.stress(3, &format!("{SWEEP} --world-sizes 2,3")).stdout.contains("1 of 8"));
    let resumed = lines(&folder);
    assert_eq!((&resumed[..8], resumed.len()), (&whole[..8], 9));

    let saved =
        resumed.join("\r\n;;\r\n").replace(',', ";").replace('.', ",").replace("True", "TRUE");
    let saved = format!("\u{feff}{}", saved.replace("85d744aa7e89d798", "8,57E+16"));
    fs::write(folder.path("sweep.csv"), &saved).unwrap();
    assert!(folder.stress(3, &format!("{SWEEP} --world-sizes 2,3")).stdout.contains("0 of 8"));
    assert_eq!(lines(&folder), resumed);
    assert_eq!(fs::read_to_string(folder.path("sweep.csv.1.bak")).unwrap(), saved);
}

#[test]
fn other_files_and_other_types_are_refused_and_left_untouched() {
    let folder = Folder::new();
    fs::write(folder.path("sweep.csv"), "name,age\nAda,36\n").unwrap();
    folder.stress(2, SWEEP).is_refused("not a sweep's file");
    assert_eq!((lines(&folder).len(), folder.path("sweep.csv.json").exists()), (2, false));

    let foreign = include_str!("../data/sweep-format-1.csv");
    fs::write(folder.path("sweep.csv"), foreign).unwrap();
    folder.stress(2, &format!("{SWEEP} --dtype fp32")).is_refused("2-byte type");
    let run = folder.stress(2, SWEEP);
    assert!(run.stdout.contains("2 of 4"));
    assert_eq!(run.stderr.matches("adds rows of bf16 on simulator").count(), 1, "{}", run.stderr);
    assert_eq!(fs::read_to_string(folder.path("sweep.csv.1.bak")).unwrap(), foreign);
    let adopted = lines(&folder);
    folder
        .stress(2, &format!("{SWEEP} --dtype fp16"))
        .is_refused("measured with bf16 on simulator");
    assert_eq!(lines(&folder), adopted);
    folder.stress(1, SWEEP).ends(5, "unsupported");
}
