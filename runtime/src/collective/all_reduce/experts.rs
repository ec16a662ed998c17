//! The description of what a mixture of experts adds up before the sum.

use symheap_kernels::abi::ExpertArgs;

use crate::{
    memory::{DeviceSlice, Tensor},
    types::{Error, Result},
};

/// What a rank's experts have computed, for [`Epilogue::moe_finalize`](super::Epilogue::moe_finalize).
///
/// Row t of the rank's input is the sum over k of `expert_weight[t, k]` times row `row_of[t, k]` of
/// `expert_out`, plus row t of [`shared_out`](Self::shared_out). A `row_of` of -1 adds nothing. Any
/// other that is not a row of `expert_out` makes the token's row NaN.
///
/// ```
/// # use symheap::*;
/// # let runtime = Runtime::builder().backend(Backend::Sim).init(ThreadBootstrap::alone())?;
/// # let (communicator, stream) = (runtime.world().communicator().create()?, runtime.stream()?);
/// let row = || runtime.alloc::<f32>(2);
/// let (hidden, residual, gamma, weights) = (row()?, row()?, row()?, row()?);
/// let (expert_out, row_of) = (runtime.alloc::<f32>(4)?, runtime.alloc::<i32>(2)?);
/// # stream.upload(&gamma, &[1.0; 2])?;
/// stream.upload(&expert_out, &[1.0, 2.0, 10.0, 20.0])?;
/// stream.upload(&row_of, &[1, 0])?;
/// stream.upload(&weights, &[0.5, 2.0])?;
/// stream.upload(&residual, &[100.0; 2])?;
/// let experts = Experts::new(&expert_out, &row_of, &weights);
/// let epilogue = Epilogue::new(&residual, &gamma).moe_finalize(experts).norm_out(&hidden);
/// communicator.all_reduce(&AllReduce::new(&hidden, &residual).epilogue(epilogue), &stream)?;
/// // On one rank:
/// assert_eq!(stream.download(&residual)?, [107.0, 114.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy)]
#[must_use]
pub struct Experts<'a> {
    expert_out: Tensor<'a>,
    row_of: DeviceSlice<'a, i32>,
    expert_weight: DeviceSlice<'a, f32>,
    shared_out: Option<Tensor<'a>>,
}

impl<'a> Experts<'a> {
    /// `expert_out` has any number of rows. The other two have as many entries for each token.
    pub fn new(
        expert_out: impl Into<Tensor<'a>>,
        row_of: impl Into<DeviceSlice<'a, i32>>,
        expert_weight: impl Into<DeviceSlice<'a, f32>>,
    ) -> Self {
        let (row_of, expert_weight) = (row_of.into(), expert_weight.into());
        Self { expert_out: expert_out.into(), row_of, expert_weight, shared_out: None }
    }

    /// The output of the experts that every token visits.
    pub fn shared_out(self, shared_out: impl Into<Tensor<'a>>) -> Self {
        Self { shared_out: Some(shared_out.into()), ..self }
    }

    /// `input` is whole rows of `hidden`.
    pub(super) fn check(&self, input: Tensor<'_>, hidden: usize) -> Result<()> {
        let (tokens, choices) = (input.count() / hidden, self.row_of.len());
        let (dtype, count) = (self.expert_out.dtype(), self.expert_out.count());
        if dtype != input.dtype() {
            let reason = format!("it is {dtype}, but the input is {}", input.dtype());
            return Err(Error::invalid("expert_out", reason));
        }
        if !count.is_multiple_of(hidden) || i32::try_from(count / hidden).is_err() {
            let reason = format!("{count} elements are not under 2^31 rows of {hidden}");
            return Err(Error::invalid("expert_out", reason));
        }
        if !choices.is_multiple_of(tokens) || i32::try_from(self.top_k(tokens)).is_err() {
            let reason = format!("{choices} entries are not as many for each of {tokens} tokens");
            return Err(Error::invalid("row_of", reason));
        }
        if self.expert_weight.len() != choices {
            let reason =
                format!("it has {} entries, but row_of {choices}", self.expert_weight.len());
            return Err(Error::invalid("expert_weight", reason));
        }
        self.shared_out.map_or(Ok(()), |shared_out| shared_out.check_like(input, "shared_out"))
    }

    fn top_k(&self, tokens: usize) -> usize {
        self.row_of.len().checked_div(tokens).unwrap_or(0)
    }

    /// Those that have rows.
    pub(super) fn tensors(&self) -> [Option<Tensor<'a>>; 2] {
        [Some(self.expert_out), self.shared_out]
    }

    /// In the order of [`NAMES`](Self::NAMES).
    pub(super) fn memory(&self) -> [Option<DeviceSlice<'a, u8>>; 4] {
        let [expert_out, shared_out] = self.tensors().map(|own| own.map(|own| own.as_bytes()));
        [expert_out, shared_out, Some(self.row_of.as_bytes()), Some(self.expert_weight.as_bytes())]
    }

    pub(super) const NAMES: [&'static str; 4] =
        ["expert_out", "shared_out", "row_of", "expert_weight"];

    pub(super) fn arguments(&self, input: u64, tokens: usize, hidden: usize) -> ExpertArgs {
        ExpertArgs {
            expert_out: self.expert_out.as_bytes().address(),
            row_of: self.row_of.address(),
            weights: self.expert_weight.address(),
            shared_out: self.shared_out.map_or(0, |own| own.as_bytes().address()),
            input,
            top_k: self.top_k(tokens) as u32,
            expert_rows: (self.expert_out.count() / hidden) as u32,
        }
    }
}
