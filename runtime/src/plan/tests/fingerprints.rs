//! Ranks that disagree about a call never have one fingerprint.

use super::*;
use crate::types::Reduction;

#[test]
fn the_fingerprint_tells_every_disagreement() {
    let base = request(Method::TwoShot, 409_600, SYMMETRIC);
    let variants = [
        base,
        Request { count: 409_598, ..base },
        Request { dtype: Dtype::Fp16, ..base },
        Request { method: Method::TwoShotMultimem, ..base },
        Request { sharing: Sharing::default(), ..base },
        Request { sharing: Sharing { input: at(16), ..SYMMETRIC }, ..base },
        Request {
            sharing: Sharing {
                input: Some(Shared { registration: Some(0), offset: 0 }),
                ..SYMMETRIC
            },
            ..base
        },
        Request { sharing: Sharing { output: at(16), ..SYMMETRIC }, ..base },
    ];
    let planner = planner(8, 14, 1 << 20);
    let prints = variants.map(|request| planner.plan(&request).unwrap().fingerprint(request.count));
    assert_eq!(std::collections::HashSet::from(prints).len(), variants.len());
}

/// Copies of `$base`, each with one field changed and named by that field. It does not compile
/// unless it has values for every field. `$values` are (name within the field, value).
macro_rules! changes {
    ($base:expr, $Type:ident { $($field:ident: $values:expr),* $(,)? }) => {{
        let base @ $Type { $($field: _),* } = $base;
        let changes = std::iter::empty()$(.chain($values.into_iter().map(|(inner, $field)| {
            (format!(".{}{inner}", stringify!($field)), $Type { $field, ..base })
        })))*;
        changes.collect::<Vec<_>>()
    }};
}

fn to<T>(value: T) -> Vec<(String, T)> {
    vec![(String::new(), value)]
}

/// The changes within an optional field, and the one to `other`.
fn within<T>(changes: Vec<(String, T)>, other: Option<T>) -> Vec<(String, Option<T>)> {
    changes.into_iter().map(|(name, value)| (name, Some(value))).chain(to(other)).collect()
}

/// The fields of `base` in which two ranks could differ and still have one fingerprint.
fn unnoticed_fields(base: Request) -> Vec<String> {
    let operand = |shared: Option<Shared>| {
        within(
            changes!(shared.unwrap(), Shared { registration: to(Some(0)), offset: to(16) }),
            None,
        )
    };
    let fusion = match base.fusion {
        None => to(Some(NORM)),
        Some(fusion) => {
            let spec = changes!(
                fusion.spec,
                EpilogueSpec { quantizer: to(Quantizer::StaticFp8), ragged: to(true) }
            );
            within(
                changes!(
                    fusion,
                    Fusion {
                        pattern: to(Pattern::Fp8),
                        hidden: to(2048),
                        is_sharded: to(true),
                        spec: spec
                    }
                ),
                None,
            )
        }
    };
    let sharing = changes!(
        base.sharing,
        Sharing {
            input: operand(base.sharing.input),
            output: operand(base.sharing.output),
            in_place: to(true),
        }
    );
    let requests = changes!(
        base,
        Request {
            method: to(Method::TwoShotLl),
            blocks: to(Some(3)),
            reduction: to(Reduction::Max),
            dtype: to(Dtype::Fp16),
            count: to(base.count + NORM.hidden),
            sharing: sharing,
            fp32_acc: to(false),
            fusion: fusion,
        }
    );
    let planner = planner(8, 14, 1 << 20);
    let first = planner.plan(&base).unwrap();
    let is_unnoticed = |(_, request): &(String, Request)| {
        let plan = planner.plan(request).unwrap();
        // Most fields also move the grid, which would hide that they are left out themselves.
        let grid = if request.blocks == base.blocks { first.grid } else { plan.grid };
        Plan { grid, ..plan }.fingerprint(request.count) == first.fingerprint(base.count)
    };
    requests.into_iter().filter(is_unnoticed).map(|(name, _)| name).collect()
}

#[test]
fn the_fingerprint_covers_every_field_that_peers_depend_on() {
    const OUTPUT: [&str; 3] =
        [".sharing.output.registration", ".sharing.output.offset", ".sharing.output"];
    let two_shot = request(Method::TwoShot, 409_600, SYMMETRIC);
    // Its offsets already tell whether it is in place.
    assert_eq!(unnoticed_fields(two_shot), [".sharing.in_place"]);
    // Peers write neither a one-shot's output nor an epilogue's.
    assert_eq!(unnoticed_fields(Request { method: Method::OneShot, ..two_shot }), OUTPUT);
    // The pattern implies the quantiser, and ranks may differ in whether they are ragged.
    let own = [".sharing.in_place", ".fusion.spec.quantizer", ".fusion.spec.ragged"];
    assert_eq!(
        unnoticed_fields(Request { fusion: Some(NORM), ..two_shot }),
        [OUTPUT, own].concat()
    );
}

#[test]
fn the_fingerprint_covers_how_the_grid_cuts_the_message() {
    let plan = planner(8, 14, 1 << 20).plan(&request(Method::TwoShot, 409_600, SYMMETRIC)).unwrap();
    let (mut other_span, mut other_blocks) = (plan, plan);
    other_span.grid.span += 8;
    other_blocks.grid.shape.blocks += 1;
    for other in [other_span, other_blocks] {
        assert_ne!(other.fingerprint(409_600), plan.fingerprint(409_600));
    }
}
