//! From all ranks' findings to a verdict that names the wrong ones.

use std::path::{Path, PathBuf};

use serde_json::json;
use symheap::{Method, Multicast};

use super::{
    collective::{Collective, Kind},
    device::Oracle,
    epilogue,
    host::Inputs,
    origin::Origin,
    reference,
    task::Finding,
    tolerance::Tolerance,
    trial::Trial,
};
use crate::support::{
    context::Context,
    failure::{Failure, Outcome, evidence},
    tensor_file::{self, Entry},
};

/// Of a larger message, only this much around the first wrong element is saved, over all ranks.
const SAVED_BYTES: usize = 256 << 20;

fn is_wrong(finding: &Finding) -> bool {
    finding.wrong > 0 || finding.trampled > 0
}

/// The ranks at fault in one call.
fn culprits(findings: &[Finding]) -> Vec<usize> {
    let ranks_where = |is_bad: &dyn Fn(&Finding) -> bool| -> Vec<usize> {
        (0..findings.len()).filter(|&rank| is_bad(&findings[rank])).collect()
    };
    let wrong = ranks_where(&is_wrong);
    if !wrong.is_empty() {
        return wrong;
    }
    // All are within the bound, but they must also agree. In a tie, all are suspect.
    let votes = |own: &Finding| findings.iter().filter(|other| other.digest == own.digest).count();
    ranks_where(&|finding| 2 * votes(finding) <= findings.len())
}

/// Verifies `trials` on all ranks. They were calls `first_call` and up, by `methods`. Collective.
pub fn judge(
    oracle: &Oracle,
    context: &mut Context,
    trials: &[Trial],
    methods: &[Method],
    first_call: u64,
) -> Outcome {
    let communicator = &oracle.rank.communicator;
    context.record_multicast(communicator);
    communicator.synchronize(&oracle.rank.stream)?;
    let by_rank = communicator.group().host_all_gather(oracle.verify(trials)?)?;
    for (at, trial) in trials.iter().enumerate() {
        let findings: Vec<Finding> = by_rank.iter().map(|findings| findings[at]).collect();
        let culprits = culprits(&findings);
        // Each rank asks the switch for its own sum, and nothing promises them the same answer.
        let may_differ = methods[at] == Method::OneShotMultimem
            && communicator.group().multicast() == Multicast::Hardware;
        if may_differ && !culprits.is_empty() && !findings.iter().any(is_wrong) {
            context.warn(format!(
                "under {}, ranks got different bits from the switch; all are within the bound",
                methods[at]
            ));
        } else if let Some(&first) = culprits.first() {
            let wrong =
                WrongCall { trial, method: methods[at], call: first_call + at as u64, culprits };
            return Err(wrong.explain(oracle, context, findings[first])?);
        }
        context.report.calls_checked += 1;
    }
    Ok(())
}

struct WrongCall<'a> {
    trial: &'a Trial<'a>,
    method: Method,
    call: u64,
    culprits: Vec<usize>,
}

impl WrongCall<'_> {
    /// `finding` is the first culprit's. Collective.
    fn explain(self, oracle: &Oracle, context: &mut Context, finding: Finding) -> Outcome<Failure> {
        let Self { trial, method, call, culprits } = self;
        let (world, seed) = (oracle.rank.communicator.group(), context.common.seed);
        let (dtype, count, rank) = (trial.input.dtype(), trial.input.count(), culprits[0]);
        let mut facts = json!({
            "rank": rank, "method": method, "dtype": dtype, "count": count, "seed": seed,
            "wrong": finding.wrong, "trampled": finding.trampled,
        });
        let setting = trial.fused.map(|fused| fused.setting);
        let rows = setting
            .map_or(String::new(), |own| format!(", {}, rows of {}", own.pattern, own.hidden));
        let collective = trial.collective;
        (facts["collective"], facts["reduction"]) = (
            collective.kind.name().into(),
            json!(collective.kind.reduces().then_some(collective.reduction)),
        );
        let what = match collective.kind {
            _ if trial.is_plain_sum() => method.to_string(),
            Kind::AllReduce => format!("{collective} by {method}"),
            _ => collective.to_string(),
        };
        let mut message = format!(
            "call {call} ({what}, {count} x {dtype}{rows}, seed {seed}) is wrong on rank(s) {culprits:?}: "
        );
        let (output, index) =
            epilogue::place(if finding.wrong > 0 { finding.first_wrong } else { 0 });
        let index = index as usize;
        if let Some(setting) = setting.filter(|_| finding.wrong > 0) {
            message += &format!(
                "{} value(s) on rank {rank}, first in {output} at index {index}, with {setting:?}",
                finding.wrong
            );
            (facts["pattern"], facts["output"], facts["index"]) =
                (setting.pattern.name().into(), output.into(), index.into());
        } else if finding.wrong > 0 {
            let element =
                trial.output.as_bytes().slice(index * dtype.size()..)?.slice(..dtype.size())?;
            let own = reference::bits_at(dtype, &oracle.rank.stream.download(element)?, 0);
            let actual = world.host_all_gather(own)?[rank];
            let expected = expected_at(oracle, trial, rank, index)?;
            let show = |bits| reference::show(dtype, bits);
            let instead =
                expected.map_or(String::new(), |bits| format!(" expected {},", show(bits)));
            message += &format!(
                "{} element(s) on rank {rank}; at index {index}{instead} found {}",
                finding.wrong,
                show(actual)
            );
            (facts["index"], facts["expected"], facts["actual"]) =
                (index.into(), expected.into(), actual.into());
        } else if finding.trampled > 0 {
            message += "its input or the guard bytes around its output were overwritten";
        } else {
            message += "the sums are within the bound, but ranks got different bits";
        }

        let origin = Origin::trace(oracle.rank, &culprits, seed);
        message += &format!("\n{}", origin.explanation);
        (facts["traced"], facts["wrong_ranks"]) =
            (origin.makers().is_some().into(), json!(culprits));
        let culprits = origin.makers().unwrap_or(culprits);
        context.report.accuse(origin.charges);

        let has_plain_inputs =
            collective.kind != Kind::AllToAllV && setting.is_none_or(|own| own.routing.is_none());
        let saved = (world.rank() == 0 && has_plain_inputs)
            .then(|| save_inputs(oracle, context, trial, index, call));
        match saved {
            Some(Ok(path)) => {
                let flags = if trial.is_plain_sum() {
                    String::new()
                } else {
                    format!(" {}", collective.flags())
                };
                message += &format!("\nInputs for `stress apply{flags}`: {}", path.display());
                facts["inputs"] = path.to_string_lossy().into();
            }
            Some(Err(cause)) => message += &format!("\nThe inputs were not saved: {cause}"),
            None => {}
        }
        // The others wait for the file, so that all ranks fail together.
        world.vote("save the inputs", Ok(()))?;
        Ok(Failure::wrong_output(culprits, call, message, evidence(&facts)))
    }
}

/// What an ordered method gives `rank` at `index`; none unless that is a reduction of all inputs.
fn expected_at(oracle: &Oracle, trial: &Trial, rank: usize, index: usize) -> Outcome<Option<u64>> {
    let (dtype, collective) = (trial.input.dtype(), trial.collective);
    let index = match collective.kind {
        Kind::AllReduce => index,
        Kind::Reduce if rank == collective.root => index,
        Kind::ReduceScatter => rank * trial.count + index,
        _ => return Ok(None),
    };
    let terms = oracle.inputs(trial, index..index + 1)?;
    let terms = Inputs { dtype, ranks: terms.iter().map(Vec::as_slice).collect() };
    Ok(Some(match trial.tolerance() {
        Tolerance::Stepwise => terms.ordered_sum(0, true).into(),
        _ => terms.result(Collective { kind: Kind::AllReduce, ..collective }, rank, 0),
    }))
}

/// Beside the JSON report, or else in the working folder.
fn save_inputs(
    oracle: &Oracle,
    context: &Context,
    trial: &Trial,
    index: usize,
    call: u64,
) -> Outcome<PathBuf> {
    let dtype = trial.input.dtype();
    let setting = trial.fused.map(|fused| fused.setting);
    let (ranks, row) =
        (oracle.rank.communicator.group().size(), setting.map_or(1, |own| own.hidden));
    let (all_rows, slices) = (trial.count / row, trial.collective.kind.slices(ranks)[0]);
    let rows = all_rows.min((SAVED_BYTES / ranks / slices / dtype.size() / row).max(1));
    let first = (index % trial.count.max(1) / row).saturating_sub(rows / 2).min(all_rows - rows);
    let indices = first * row..(first + rows) * row;
    // The same stretch of every slice.
    let mut inputs = Vec::new();
    for (rank, slice) in (0..ranks).flat_map(|rank| (0..slices).map(move |slice| (rank, slice))) {
        let skipped = slice * trial.count;
        inputs.extend(oracle.input(trial, rank, skipped + indices.start..skipped + indices.end)?);
    }
    let of_epilogue = setting.map(|own| oracle.epilogue_inputs(trial, own, indices)).transpose()?;
    let entry = |name, shape: &[usize], bytes| Entry {
        name,
        dtype: Some(dtype),
        shape: shape.into(),
        bytes,
    };
    let entries = match &of_epilogue {
        None => vec![entry("input", &[ranks, slices * rows], &inputs[..])],
        Some([residual, gamma]) => vec![
            entry("input", &[ranks, rows, row], &inputs[..]),
            entry("residual", &[rows, row], residual),
            entry("gamma", &[row], gamma),
        ],
    };
    let report = context.common.json.as_deref().filter(|report| report.is_file());
    let folder = report.and_then(Path::parent).unwrap_or(Path::new(""));
    let path = folder.join(format!("stress-seed{}-call{call}.safetensors", context.common.seed));
    tensor_file::write(&path, &entries)?;
    Ok(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_digests(digests: &[u64]) -> Vec<Finding> {
        digests.iter().map(|&digest| Finding { digest, ..bytemuck::Zeroable::zeroed() }).collect()
    }

    #[test]
    fn ranks_within_the_bound_must_still_agree() {
        assert_eq!(culprits(&with_digests(&[7])), [0; 0]);
        assert_eq!(culprits(&with_digests(&[7, 7, 7])), [0; 0]);
        assert_eq!(culprits(&with_digests(&[7, 8, 7])), [1]);
        assert_eq!(culprits(&with_digests(&[7, 8])), [0, 1]);
    }

    #[test]
    fn a_wrong_majority_does_not_outvote_the_oracle() {
        let mut findings = with_digests(&[7, 7, 8]);
        (findings[0].wrong, findings[1].trampled) = (1, 1);
        assert_eq!(culprits(&findings), [0, 1]);
    }
}
