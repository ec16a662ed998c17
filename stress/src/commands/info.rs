//! `stress info`: libraries, topology and capabilities.

use clap::Args;
use symheap::{Method, RuleSource};

use crate::support::{context::Context, failure::Outcome, text::count, values::show_size};

#[derive(Debug, Args)]
pub struct InfoArgs {}

pub fn run(_: &InfoArgs, context: &mut Context) -> Outcome {
    context.warn_if_given(&["method"], "info lists every method");
    context.warn_if_given(&["seed"], "info draws no data");
    let rank = context.start(0, 0)?;
    let (console, communicator) = (context.console, &rank.communicator);
    let world = communicator.group();
    let texts = |cells: &[&str]| cells.iter().map(ToString::to_string).collect::<Vec<_>>();

    let workspace = world.communicator().workspace_bytes()?;
    let topology = rank.runtime.topology();
    let with_gdrcopy = topology.ranks().iter().filter(|rank| rank.gdrcopy).count();
    let settings = [
        ("back end".into(), context.backend.to_string()),
        ("multicast".into(), world.multicast().to_string()),
        ("network".into(), topology.network().to_string()),
        ("GDRCopy".into(), format!("on {with_gdrcopy} of {}", count(world.size(), "rank"))),
        ("workspace".into(), format!("{} a rank", show_size(workspace))),
        ("largest grid".into(), format!("{} blocks", communicator.max_blocks())),
    ];
    console.say("");
    for (name, value) in rank.runtime.versions().into_iter().chain(settings) {
        console.say(format_args!(" {name:<14}{value}"));
    }

    for (name, value) in rank.runtime.nvshmem_variables() {
        console.say(format_args!(" {:<14}{name}={value}", "symheap set"));
    }
    if communicator.multicast_rounding().is_some() {
        console.say(format_args!(" {}", context.describe_multicast(communicator)));
    }

    console.say("");
    let ranks = topology.ranks().iter().enumerate().map(|(number, rank)| {
        let device = &rank.device;
        vec![
            number.to_string(),
            rank.host.clone(),
            rank.domain.to_string(),
            format!(
                "{}: {}, sm_{}, {} SMs",
                device.ordinal, device.name, device.sm, device.multiprocessors
            ),
            rank.nic.as_deref().unwrap_or("none").into(),
        ]
    });
    console.table(texts(&["rank", "host", "domain", "device", "NIC"]), ranks.collect(), usize::MAX);

    console.say("");
    let can_run = |&method: &Method| communicator.why_unsupported(method).is_none();
    context.report.methods_supported = Method::all().filter(can_run).collect();
    let methods = Method::all().map(|method| {
        let runs = match communicator.why_unsupported(method) {
            Some(reason) => {
                context.report.methods_unsupported.insert(method, reason.clone());
                format!("no: {reason}")
            }
            None if method.uses_multicast() => format!("yes, multicast {}", world.multicast()),
            None => "yes".into(),
        };
        texts(&[
            method.name(),
            if method.is_ordered() && context.report.domains == 1 { "ordered" } else { "bounded" },
            &runs,
        ])
    });
    console.table(texts(&["method", "sum", "runs here"]), methods.collect(), usize::MAX);

    for dtype in context.common.dtypes() {
        console.say("");
        console.say(match communicator.rule_source() {
            RuleSource::File(path) => format!("auto, for {dtype}, by {}:", path.display()),
            _ => format!("auto, for {dtype}, by the built-in defaults:"),
        });
        let mut ranges = Vec::new();
        for (buffers, symmetric) in [("symmetric", true), ("ordinary", false)] {
            let plans = communicator.auto_plans(dtype, symmetric)?;
            ranges.extend(
                plans
                    .iter()
                    .map(|(bytes, plan)| texts(&[buffers, &show_size(*bytes), &plan.to_string()])),
            );
        }
        console.table(texts(&["buffers", "up to", "plan at that size"]), ranges, usize::MAX);
    }
    Ok(())
}
