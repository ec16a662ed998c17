//! `stress tune`: measures methods and grids here, saves the winners for `auto`, and fits the cost
//! model to all the times.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use clap::{Args, value_parser};
use symheap::{Backend, MAX_MESSAGE_BYTES, Method, Prices, Rule, Rules, Tuning, Work};

use crate::{
    oracle::trial::Trial,
    support::{
        context::Context,
        failure::{Failure, Outcome},
        files,
        flags::Common,
        locks,
        values::{self, MethodChoice, show_size},
    },
    timing::{
        buffers::{BufferKind, Workload},
        measure::{Bench, Variant},
        timer::Repeats,
    },
};

const SMALLEST_BYTES: usize = 4 << 10;
/// A rival must be this much faster to displace the choice at the size before: less is noise.
const WORTH_A_RULE: f64 = 0.97;
/// Only methods within this factor of the best have their grids tried.
const CONTENDER: f64 = 1.15;

#[derive(Debug, Args)]
pub struct TuneArgs {
    /// The table; its entries for other machines are kept [default: the one that --tuning names]
    #[arg(long, alias = "output-file", value_name = "FILE")]
    output: Option<PathBuf>,
    /// The largest size to measure; larger messages follow its rule [default: 32MiB; 16KiB on sim]
    #[arg(long, value_parser = values::size, value_name = "SIZE")]
    max_nbytes: Option<usize>,
    /// Calls in each timed graph
    #[arg(long, default_value_t = 20, value_parser = value_parser!(u32).range(1..=100_000), value_name = "N")]
    iters: u32,
}

impl TuneArgs {
    pub fn table(&self, common: &Common) -> PathBuf {
        self.output.clone().unwrap_or_else(|| common.tuning_path())
    }
}

type Candidate = (Method, Option<u32>);

pub fn run(args: &TuneArgs, context: &mut Context) -> Outcome {
    let path = args.table(context.common);
    // A file that is something else must be refused before the measuring, and left alone.
    load(&path)?;
    if context.job.rank() == 0 {
        let _ = path.parent().map(fs::create_dir_all);
        files::check_writable(&path)?;
    }
    let default_bytes = if context.backend == Backend::Sim { 16 << 10 } else { 32 << 20 };
    let max_bytes = args.max_nbytes.unwrap_or(default_bytes).max(SMALLEST_BYTES);
    let sizes: Vec<usize> =
        (0..).map(|n| SMALLEST_BYTES << n).take_while(|&size| size <= max_bytes).collect();
    let &[dtype] = &context.common.float_dtypes("tune")?[..] else {
        return Err(Failure::Usage(
            "a table holds for all types, so --dtype must name just one".into(),
        ));
    };

    if context.common.tuning.as_ref() != Some(&path) {
        context.warn_if_given(&["tuning"], "--output names the table");
    }
    context.tuning = context.tuning.take().filter(|named| named.exists());
    let pool_bytes = Workload::plain(max_bytes, dtype).pool_bytes();
    let rank = context.start(pool_bytes, 0)?;
    if context.methods.contains(&MethodChoice::One(Method::Auto)) {
        context.methods = vec![MethodChoice::All];
    }
    let mut methods = context.choose_methods(&rank.communicator)?;
    // A deterministic `auto` passes over the rules of the others.
    if methods.iter().any(|method| method.is_ordered()) {
        methods.retain(|method| method.is_ordered() || !context.common.deterministic);
    } else {
        context.warn_if_given(&["deterministic"], "--method names no ordered method");
    }
    rank.communicator.prepare(&methods, &[dtype])?;
    let bench = Bench::new(&rank, Repeats { calls: args.iters, warmup_calls: 0, eager: false })?;
    let mut progress = context.console.progress(Some(2 * sizes.len() as u64), "sizes");
    let mut samples = Vec::new();
    let mut rules_for = |kind: BufferKind| {
        kind.with_pool(&rank, pool_bytes, |pool| {
            let mut measured = Vec::new();
            for &size in &sizes {
                let trials = Workload::plain(size, dtype).trials(pool, context.common.seed)?;
                measured.push((size, contest(&bench, context, &trials, &methods, &mut samples)?));
                progress.advance(1);
            }
            Ok(rules_from(&measured))
        })
    };
    let rules = Rules {
        symmetric: rules_for(BufferKind::Symmetric)?,
        ordinary: rules_for(BufferKind::Ordinary)?,
    };
    drop(progress);

    let lines =
        [("symmetric", &rules.symmetric), ("ordinary", &rules.ordinary)].map(|(buffers, rules)| {
            rules.iter().map(move |rule| {
                let blocks = rule.blocks.map_or("usual".into(), |blocks| blocks.to_string());
                vec![buffers.into(), show_size(rule.up_to), rule.method.to_string(), blocks]
            })
        });
    let header = ["buffers", "up to", "method", "blocks"].map(String::from).into();
    context.console.table(header, lines.into_iter().flatten().collect(), usize::MAX);
    let prices = rank.communicator.prices().fitted_to(&samples);
    show_fit(context, prices, &samples);
    if context.job.rank() == 0 {
        // It is read again, since another run may have saved its table meanwhile.
        locks::while_locked(&path, || {
            let mut tuning = load(&path)?;
            tuning.insert_priced(rank.communicator.machine().clone(), rules, Some(prices));
            files::write_atomically(&path, tuning.to_toml()?.as_bytes())
        })?;
    }
    context.console.say(format_args!("Saved in {}.", path.display()));
    Ok(())
}

fn show_fit(context: &Context, prices: Prices, samples: &[(Work, Duration)]) {
    let error =
        |(work, time): &(Work, Duration)| (prices.time(work).div_duration_f64(*time) - 1.0).abs();
    let mut errors = Vec::from_iter(samples.iter().map(error));
    errors.sort_by(f64::total_cmp);
    let [median, worst] = [errors.len() / 2, errors.len() - 1].map(|at| 100.0 * errors[at]);
    let named = prices.named().into_iter().map(|(name, price)| format!("{name} {price:.3}"));
    context.console.say(format_args!(
        "Prices: {}.\nThe cost model is within {median:.0}% of half of the {} times, and {worst:.0}% of all.",
        Vec::from_iter(named).join(", "),
        errors.len()
    ));
}

fn load(path: &Path) -> Outcome<Tuning> {
    Ok(if path.exists() { Tuning::load(path)? } else { Tuning::default() })
}

/// Times every method, then other grids for those near the best. The usual grids' times go into
/// `samples`, since the cost model knows nothing of blocks. Collective.
fn contest(
    bench: &Bench,
    context: &mut Context,
    trials: &[Trial],
    methods: &[Method],
    samples: &mut Vec<(Work, Duration)>,
) -> Outcome<Vec<(Candidate, Duration)>> {
    let mut time = |(method, blocks): Candidate| -> Outcome<_> {
        let (plan, timing) =
            bench.measure(context, trials, Variant { blocks, ..Variant::of(method) })?;
        samples.extend(plan.filter(|_| blocks.is_none()).map(|plan| (*plan.work(), timing.median)));
        Ok(((method, blocks), timing.median))
    };
    let mut times =
        methods.iter().map(|&method| time((method, None))).collect::<Outcome<Vec<_>>>()?;
    let best = times.iter().map(|&(_, time)| time).min().unwrap_or_default();
    let most = bench.oracle.rank.communicator.max_blocks();
    let mut grids = vec![most / 8, most / 4, most / 2, most];
    grids.retain(|&blocks| blocks > 0);
    for ((method, _), _) in times.clone().into_iter().filter(|&(_, t)| t <= best.mul_f64(CONTENDER))
    {
        for &blocks in &grids {
            times.push(time((method, Some(blocks)))?);
        }
    }
    Ok(times)
}

/// One rule for each run of sizes with the same winner. It reaches halfway to the next size.
fn rules_from(measured: &[(usize, Vec<(Candidate, Duration)>)]) -> Vec<Rule> {
    let mut rules: Vec<Rule> = Vec::new();
    for (size, times) in measured {
        let incumbent = rules.last().map(|rule| (rule.method, rule.blocks));
        let handicap = |&(candidate, time): &(Candidate, Duration)| match candidate {
            _ if Some(candidate) == incumbent => time.mul_f64(WORTH_A_RULE),
            (_, None) => time,
            (_, Some(_)) => time.div_f64(WORTH_A_RULE),
        };
        let Some(&((method, blocks), _)) = times.iter().min_by_key(|entry| handicap(entry)) else {
            continue;
        };
        rules.pop_if(|_| Some((method, blocks)) == incumbent);
        rules.push(Rule::new(size + size / 2, method, blocks));
    }
    if let Some(last) = rules.last_mut() {
        last.up_to = MAX_MESSAGE_BYTES;
    }
    rules
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn winners_become_ranges_and_noise_makes_no_rule() {
        let candidates =
            [(Method::OneShotLl, None), (Method::TwoShot, None), (Method::TwoShot, Some(4))];
        let at = |size, micros: [u64; 3]| {
            (size, candidates.into_iter().zip(micros.map(Duration::from_micros)).collect())
        };
        let measured = [
            at(100, [100, 200, 200]),
            at(200, [101, 100, 100]),
            at(400, [300, 200, 199]),
            at(800, [900, 400, 300]),
        ];
        let expected = [
            Rule::new(300, Method::OneShotLl, None),
            Rule::new(600, Method::TwoShot, None),
            Rule::new(MAX_MESSAGE_BYTES, Method::TwoShot, Some(4)),
        ];
        assert_eq!(rules_from(&measured), expected);
    }
}
