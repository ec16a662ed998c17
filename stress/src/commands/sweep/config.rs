//! One point of the sweep, and its row in the CSV file.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use symheap::Pattern;

pub const COLUMNS: [&str; 9] = [
    "world_size",
    "token_num",
    "hidden_dim",
    "comm_size (MiB)",
    "use_oneshot",
    "fp32_acc",
    "pattern_name",
    "time (us)",
    "config_hash",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Config {
    pub world_size: usize,
    pub tokens: usize,
    pub hidden: usize,
    pub use_oneshot: bool,
    pub fp32_acc: bool,
    pub pattern: Pattern,
}

fn python(value: bool) -> &'static str {
    if value { "True" } else { "False" }
}

impl Config {
    /// Of the tuple as Python prints it, so that files are interchangeable with FlashInfer's.
    pub fn hash(&self) -> String {
        let Self { world_size, tokens, hidden, pattern, .. } = self;
        let (one_shot, fp32_acc) = (python(self.use_oneshot), python(self.fp32_acc));
        let tuple =
            format!("({world_size}, {tokens}, {hidden}, {one_shot}, {fp32_acc}, '{pattern}')");
        format!("{:.16x}", Sha256::digest(tuple))
    }

    pub fn comm_mib(&self, element_bytes: usize) -> f64 {
        let factors = [2, self.world_size, self.tokens, self.hidden, element_bytes];
        factors.into_iter().map(|factor| factor as f64).product::<f64>() / f64::from(1 << 20)
    }

    /// No field can hold a character that would need quoting.
    pub fn line(&self, element_bytes: usize, time_us: f64) -> String {
        let Self { world_size, tokens, hidden, pattern, .. } = self;
        let (one_shot, fp32_acc) = (python(self.use_oneshot), python(self.fp32_acc));
        let (size, hash) = (self.comm_mib(element_bytes), self.hash());
        format!(
            "{world_size},{tokens},{hidden},{size:.4},{one_shot},{fp32_acc},{pattern},{time_us:.2},{hash}\n"
        )
    }
}
