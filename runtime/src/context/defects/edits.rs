//! The changes to the kernels' headers that make a defect possible.

use symheap_kernels::Program;

use crate::types::{Error, Result};

/// In the header with this path, the first text is replaced by the second.
type Edit = [&'static str; 3];

const ELEMENT: &str = "prims/element.cuh";

/// Every sum that a GPU computes comes out of one of these two functions.
const BAD_SUMS: [Edit; 3] = [
    [ELEMENT, "namespace symheap {", concat!(include_str!("bad_sums.cuh"), "namespace symheap {")],
    [
        ELEMENT,
        "Vec rounded() const {",
        "Vec rounded() const { return with_flaw(soundly_rounded()); }
        SYMHEAP_DEVICE Vec soundly_rounded() const {",
    ],
    [
        ELEMENT,
        "Vec add_rounded(Vec a, const Vec& b) {",
        "Vec add_soundly(Vec, const Vec&);
        template <class T>
        SYMHEAP_DEVICE Vec add_rounded(Vec a, const Vec& b) {
          return with_flaw(add_soundly<T>(a, b));
        }
        template <class T>
        SYMHEAP_DEVICE Vec add_soundly(Vec a, const Vec& b) {",
    ],
];

/// Off the fast path, every call waits for a flag of each peer that it hears from.
const LATE_TRAFFIC: [Edit; 3] = [
    [
        "prims/wait.cuh",
        "// The same, where `look` gives a `Poll` each time.",
        include_str!("late_traffic.cuh"),
    ],
    [
        "prims/wait.cuh",
        "return wait_until(watch, site, [&] { return (poll = look()).arrived; },",
        "LateTraffic late{watch, site};
        return wait_until(watch, site, [&] { return late.has_come(poll = look()); },",
    ],
    ["fast_path/call.cuh", "is_tampered_with = ", "is_tampered_with = true || "],
];

pub(super) fn can_sum(program: &Program) -> bool {
    program.included_headers().iter().any(|(path, _)| path == ELEMENT)
}

pub(super) fn bad_sums(program: &Program) -> Result<Program> {
    BAD_SUMS.into_iter().try_fold(program.clone(), with_edit)
}

pub(super) fn late_traffic(program: &Program) -> Result<Program> {
    LATE_TRAFFIC.into_iter().try_fold(program.clone(), with_edit)
}

pub(crate) fn with_edit(mut program: Program, [path, from, to]: Edit) -> Result<Program> {
    let header = program.headers.iter_mut().find(|(own, text)| own == path && text.contains(from));
    let (_, text) =
        header.ok_or_else(|| Error::invalid("edit", format!("{path} lacks `{from}`")))?;
    *text = text.replacen(from, to, 1);
    Ok(program)
}

#[cfg(test)]
mod tests {
    use symheap_kernels::{Cache, Dtype, Fabric, KernelSpec, Nvrtc, Protocol};

    use super::*;

    #[test]
    fn every_edit_finds_its_place_and_compiles_for_a_gpu() {
        let spec = KernelSpec::new(Protocol::OneShotLl, Fabric::Unicast, true, Dtype::Bf16, 2);
        let program = spec.program();
        assert!(can_sum(&program) && !can_sum(&Program::hold()));
        let edited = bad_sums(&late_traffic(&program).unwrap()).unwrap();
        let nvrtc = Nvrtc::new(90).expect("this test needs NVRTC");
        assert!(Cache::from_environment().get(&nvrtc, &edited).unwrap().path.is_file());
    }
}
