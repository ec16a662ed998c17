//! The message sizes to time.

use clap::{Args, value_parser};
use symheap::Backend;

use crate::support::values;

const SERVING_KIB: [usize; 18] = [
    4, 16, 64, 128, 192, 256, 384, 512, 640, 768, 896, 1024, 2048, 3072, 4096, 8192, 16_384, 32_768,
];
/// The simulator would take hours over the default sizes.
const LARGEST_DEFAULT_ON_SIM: usize = 64 << 10;
const MOST_STEPS: usize = 20_000;

#[derive(Debug, Args)]
pub struct SizeArgs {
    /// Sizes such as 8K,1M, or `serving` [default: 128, 1K, then 16K doubling to 128M; to 64K on sim]
    #[arg(long, value_delimiter = ',', value_parser = item, value_name = "SIZE,...",
        conflicts_with_all = ["minbytes", "maxbytes", "stepfactor", "stepbytes"])]
    sizes: Vec<Vec<usize>>,
    /// The first size of a series, as in nccl-tests [default: 128]
    #[arg(short = 'b', long, value_parser = values::size, value_name = "SIZE")]
    minbytes: Option<usize>,
    /// Its limit [default: 128M]
    #[arg(short = 'e', long, value_parser = values::size, value_name = "SIZE")]
    maxbytes: Option<usize>,
    /// Its factor; 1 leaves the steps to -i [default: 2]
    #[arg(short = 'f', long, value_parser = value_parser!(u32).range(1..=1 << 20), value_name = "N")]
    stepfactor: Option<u32>,
    /// Add this to each size, instead of multiplying [default with -f 1: 1M]
    #[arg(short = 'i', long, value_parser = step, value_name = "SIZE")]
    stepbytes: Option<usize>,
    /// Leave out the sizes above this
    #[arg(long, value_parser = values::size, value_name = "SIZE")]
    max_nbytes: Option<usize>,
}

fn item(text: &str) -> Result<Vec<usize>, String> {
    if text.trim().eq_ignore_ascii_case("serving") {
        return Ok(SERVING_KIB.map(|kib| kib << 10).into());
    }
    values::size(text).map(|size| vec![size])
}

fn step(text: &str) -> Result<usize, String> {
    Some(values::size(text)?).filter(|&bytes| bytes > 0).ok_or("a step must not be 0".into())
}

fn geometric(first: usize, factor: usize, last: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(first), move |&size| Some((size * factor).max(factor)))
        .take_while(move |&size| size <= last)
}

impl SizeArgs {
    /// As in nccl-tests, a factor overrides a step.
    pub fn has_factor(&self) -> bool {
        self.stepfactor > Some(1)
    }

    /// Ascending, without repeats.
    pub fn list(&self, backend: Backend) -> Result<Vec<usize>, String> {
        let largest = if backend == Backend::Sim { LARGEST_DEFAULT_ON_SIM } else { 128 << 20 };
        let mut sizes = match (self.minbytes, self.maxbytes, self.stepfactor, self.stepbytes) {
            _ if !self.sizes.is_empty() => self.sizes.concat(),
            (None, None, None, None) => {
                [128, 1024].into_iter().chain(geometric(16 << 10, 2, largest)).collect()
            }
            _ => self.series(largest)?,
        };
        sizes.sort_unstable();
        sizes.dedup();
        sizes.retain(|&size| self.max_nbytes.is_none_or(|most| size <= most));
        if sizes.is_empty() { Err("every size is above --max-nbytes".into()) } else { Ok(sizes) }
    }

    fn series(&self, largest: usize) -> Result<Vec<usize>, String> {
        let last = self.maxbytes.unwrap_or(largest.max(self.minbytes.unwrap_or(0)));
        let first = self.minbytes.unwrap_or(last.min(128));
        let span = last.checked_sub(first).ok_or("-b is larger than -e")?;
        let step = match (self.stepfactor, self.stepbytes) {
            (None, None) => return Ok(geometric(first, 2, last).collect()),
            (Some(factor @ 2..), _) => return Ok(geometric(first, factor as usize, last).collect()),
            (_, step) => step.unwrap_or(1 << 20),
        };
        if span / step >= MOST_STEPS {
            return Err(format!("-i makes more than {MOST_STEPS} sizes"));
        }
        Ok((first..=last).step_by(step).collect())
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        sizes: SizeArgs,
    }

    fn list(flags: &str) -> Result<Vec<usize>, String> {
        Line::parse_from(format!("bench {flags}").split_whitespace()).sizes.list(Backend::Cuda)
    }

    #[test]
    fn every_way_to_name_sizes() {
        let default = list("").unwrap();
        assert_eq!(
            (&default[..3], default.len(), default[15]),
            (&[128, 1024, 16_384][..], 16, 128 << 20)
        );
        assert_eq!(list("--sizes 1M,8K,8192"), Ok(vec![8192, 1 << 20]));
        assert_eq!(list("--sizes serving").unwrap()[4], 192 << 10);
        assert_eq!(list("-b 8 -e 200 -f 4"), Ok(vec![8, 32, 128]));
        assert_eq!(list("-b 0 -e 4"), Ok(vec![0, 2, 4]));
        assert_eq!(list("-b 8 -e 30 -i 10"), Ok(vec![8, 18, 28]));
        assert_eq!(list("-b 8 -e 30 -i 10 -f 2"), Ok(vec![8, 16]));
        assert_eq!(list("-b 1M -e 3M -f 1"), Ok(vec![1 << 20, 2 << 20, 3 << 20]));
        assert_eq!(list("--max-nbytes 20K"), Ok(vec![128, 1024, 16_384]));
        for (flags, cause) in [
            ("-b 2K -e 1K", "-b is"),
            ("-e 16G -i 1", "-i makes"),
            ("--max-nbytes 8", "--max-nbytes"),
        ] {
            assert!(list(flags).unwrap_err().contains(cause), "{flags}");
        }
    }
}
