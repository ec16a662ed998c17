//! The message sizes to time.

use clap::{Args, value_parser};
use symheap::Backend;

use crate::support::values;

const SERVING_KIB: [usize; 18] = [
    4, 16, 64, 128, 192, 256, 384, 512, 640, 768, 896, 1024, 2048, 3072, 4096, 8192, 16_384, 32_768,
];
/// The simulator would take hours over the default sizes.
const LARGEST_DEFAULT_ON_SIM: usize = 64 << 10;

#[derive(Debug, Args)]
pub struct SizeArgs {
    /// Sizes such as 8K,1M, or `serving` [default: 128, 1K, then 16K doubling to 128M; to 64K on sim]
    #[arg(long, value_delimiter = ',', value_parser = item, value_name = "SIZE,...",
        conflicts_with_all = ["minbytes", "maxbytes", "stepfactor"])]
    sizes: Vec<Vec<usize>>,
    /// The first size of a geometric series, as in nccl-tests [default: 128]
    #[arg(short = 'b', long, value_parser = values::size, value_name = "SIZE")]
    minbytes: Option<usize>,
    /// Its limit [default: 128M]
    #[arg(short = 'e', long, value_parser = values::size, value_name = "SIZE")]
    maxbytes: Option<usize>,
    /// Its factor [default: 2]
    #[arg(short = 'f', long, value_parser = value_parser!(u32).range(2..=1 << 20), value_name = "N")]
    stepfactor: Option<u32>,
}

fn item(text: &str) -> Result<Vec<usize>, String> {
    if text.trim().eq_ignore_ascii_case("serving") {
        return Ok(SERVING_KIB.map(|kib| kib << 10).into());
    }
    values::size(text).map(|size| vec![size])
}

impl SizeArgs {
    /// Ascending, without repeats.
    pub fn list(&self, backend: Backend) -> Result<Vec<usize>, String> {
        let largest = if backend == Backend::Sim { LARGEST_DEFAULT_ON_SIM } else { 128 << 20 };
        let series = |first: usize, factor: usize, last: usize| {
            std::iter::successors(Some(first), move |&size| Some((size * factor).max(factor)))
                .take_while(move |&size| size <= last)
        };
        let mut sizes: Vec<usize> = match (self.minbytes, self.maxbytes, self.stepfactor) {
            _ if !self.sizes.is_empty() => self.sizes.concat(),
            (None, None, None) => {
                [128, 1024].into_iter().chain(series(16 << 10, 2, largest)).collect()
            }
            (first, last, factor) => {
                let last = last.unwrap_or(largest.max(first.unwrap_or(0)));
                series(first.unwrap_or(last.min(128)), factor.unwrap_or(2) as usize, last).collect()
            }
        };
        sizes.sort_unstable();
        sizes.dedup();
        if sizes.is_empty() { Err("-b is larger than -e".into()) } else { Ok(sizes) }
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
        assert!(list("-b 2K -e 1K").is_err());
    }
}
