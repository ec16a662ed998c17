//! The architecture to compile for, which is not always the GPU's own.

pub(super) const FIRST_BLACKWELL: u32 = 100;

/// Tegra chips, which run no code of the other GPUs of their generation.
const TEGRA: [u32; 3] = [87, 88, 101];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Target {
    /// One architecture.
    Exact(u32),
    /// One architecture and the later ones of its generation, from Blackwell on.
    Family(u32),
}

impl Target {
    /// One that runs on `sm`, and links with a library that has machine code for `available`.
    pub fn for_linking(sm: u32, available: &[u32]) -> Option<Self> {
        if available.contains(&sm) {
            return Some(Self::Exact(sm));
        }
        let runs_on_sm = |other: &u32| {
            other / 10 == sm / 10 && *other < sm && !TEGRA.contains(other) && !TEGRA.contains(&sm)
        };
        let nearest = available.iter().copied().filter(runs_on_sm).max()?;
        // Before Blackwell, the linker takes the older code by itself.
        Some(if sm < FIRST_BLACKWELL { Self::Exact(sm) } else { Self::Family(nearest) })
    }

    /// The option of NVRTC and nvJitLink. Blackwell converts to FP4 only under a suffix.
    pub fn option(self) -> String {
        match self {
            Self::Exact(sm @ ..FIRST_BLACKWELL) => format!("-arch=sm_{sm}"),
            Self::Exact(sm) => format!("-arch=sm_{sm}a"),
            Self::Family(sm) => format!("-arch=sm_{sm}f"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_family_stands_in_only_for_a_later_member_that_the_library_lacks() {
        assert_eq!(Target::for_linking(103, &[90, 100, 120]), Some(Target::Family(100)));
        assert_eq!(Target::for_linking(103, &[100, 103]), Some(Target::Exact(103)));
        assert_eq!(Target::for_linking(100, &[90, 103]), None);
    }

    #[test]
    fn tegra_chips_share_no_code_with_their_generation() {
        assert_eq!(Target::for_linking(87, &[87]), Some(Target::Exact(87)));
        assert_eq!(Target::for_linking(87, &[80, 86]), None);
        assert_eq!(Target::for_linking(89, &[87]), None);
    }
}
