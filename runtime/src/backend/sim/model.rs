//! What a test can choose about the simulated device.

use symheap_kernels::Program;

/// Fills fresh memory, so that reading it unwritten shows. As a float of any width it is huge.
pub(crate) const POISON: u8 = 0x7b;

/// The simulated device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SimulatedDevice {
    /// The largest grid.
    pub multiprocessors: u32,
    /// The largest block.
    pub block_threads: u32,
    /// Whether `multimem` instructions work, through a simulated switch.
    pub switch: bool,
    /// Whether that switch truncates its 16-bit sums, instead of rounding them to nearest.
    pub switch_truncates: bool,
    /// Fixes the order in which the network delivers puts.
    pub network_seed: u64,
    /// Replaces the length of a pipeline's chunks, so that a small message has several.
    pub chunk_vectors: Option<u32>,
    /// As (path, text): replacements for headers of the kernels.
    pub headers: &'static [(String, String)],
    /// A planted bug: in this header of the kernels, the first text is replaced by the second. It
    /// applies on a GPU too.
    pub edit: Option<[&'static str; 3]>,
    /// A planted fault: this rank fails its collective step with this number, from 0.
    pub failing_step: Option<usize>,
}

impl Default for SimulatedDevice {
    /// Small, so that a fiber has much to do between switches; odd, so that little divides evenly.
    fn default() -> Self {
        Self {
            multiprocessors: 3,
            block_threads: 64,
            switch: false,
            switch_truncates: false,
            network_seed: 0,
            chunk_vectors: None,
            headers: &[],
            edit: None,
            failing_step: None,
        }
    }
}

impl SimulatedDevice {
    /// `program`, as this device compiles it.
    pub(super) fn specialize(&self, program: &Program) -> Program {
        let mut program = program.clone();
        if self.switch_truncates {
            program.source.insert_str(0, "#define SYMHEAP_SWITCH_TRUNCATES\n");
        }
        if let Some(vectors) = self.chunk_vectors {
            program.source.insert_str(0, &format!("#define SYMHEAP_CHUNK_VECTORS {vectors}\n"));
        }
        for (path, text) in &mut program.headers {
            if let Some((_, replacement)) = self.headers.iter().find(|(own, _)| own == path) {
                text.clone_from(replacement);
            }
        }
        program
    }
}
