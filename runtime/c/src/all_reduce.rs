//! The all-reduce, with or without an epilogue.

use std::ffi::{c_char, c_void};

use symheap::{AllReduce, Epilogue, Format, MAX_HIDDEN, Result, Tensor};
use symheap_ffi::{Out, Views, bytes_of, invalid, ordinary};

use crate::{
    codes::{self, DtypeCode, FormatCode, ReductionCode},
    communicator::{CommunicatorHandle, CudaStream, on_stream},
    runtime::parse,
    sized::{Growable, growable},
    status::{Status, status_of},
};

/// What is fused into a sum of bf16, fp16 or fp32. The call's output gets z = sum + residual, and
/// each row of that is normalised: y = z * rsqrt(mean(z * z) + eps) * (weight_bias + gamma).
///
/// It needs `norm_out`, a `format`, or both. The call's output and `norm_out` may each be the input
/// or the residual.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct EpilogueOptions {
    pub size: usize,
    /// The elements in a row. It must divide the call's count.
    pub hidden: usize,
    /// As many elements as the input.
    pub residual: *const c_void,
    /// One row.
    pub gamma: *const c_void,
    /// Gets y, unless it is NULL.
    pub norm_out: *mut c_void,
    /// Gets y in the `format`. symheap_quantized_bytes gives its size, and that of `scale_out`.
    pub quant_out: *mut c_void,
    /// Gets the format's scales, if it has any.
    pub scale_out: *mut c_void,
    /// A float on the device, which is read in place of `scale` when the call runs.
    pub device_scale: *const f32,
    /// For the formats with groups: 8, 16, 32, 64 or 128.
    pub group_size: usize,
    pub format: FormatCode,
    /// For SYMHEAP_FORMAT_FP8 and NVFP4. The default is 1.
    pub scale: f32,
    /// It has no default: zero is zero.
    pub eps: f32,
    /// Gemma's norms take 1.
    pub weight_bias: f32,
}
growable!(EpilogueOptions, first_bytes = 88);

/// All members must name the same method, and the same kind of epilogue.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct AllReduceOptions {
    pub size: usize,
    /// A name from docs/methods.md, such as "two_shot". The default is "auto".
    pub method: *const c_char,
    pub epilogue: *const EpilogueOptions,
    /// Nonzero lets the kernel start before the previous one ends: programmatic dependent launch.
    pub pdl: i32,
    /// Nonzero keeps a next kernel that is launched so from starting until this one ends.
    pub complete_late: i32,
}
growable!(AllReduceOptions, first_bytes = 32);

/// Queues a reduction of every member's `count` elements into every member's `output`, which may
/// be the `input`. `options` may be NULL.
///
/// Like every call that "queues", it does not wait for the GPU, and can be captured in a CUDA graph.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_all_reduce(
    communicator: *mut CommunicatorHandle,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: DtypeCode,
    reduction: ReductionCode,
    options: *const AllReduceOptions,
    stream: *mut CudaStream,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe {
        on_stream(communicator, stream, |communicator, views, stream| {
            let options = AllReduceOptions::read_or_default(options, "options")?;
            let input = views.tensor(input, count, codes::dtype(dtype)?, "input")?;
            let output = views.tensor(output, count, input.dtype(), "output")?;
            let mut call = AllReduce::new(input, output).reduction(codes::reduction(reduction)?);
            call = call.pdl(options.pdl != 0).complete_late(options.complete_late != 0);
            if let Some(method) = parse(options.method, "method")? {
                call = call.method(method);
            }
            if !options.epilogue.is_null() {
                let epilogue = EpilogueOptions::read(options.epilogue, "epilogue")?;
                call = call.epilogue(epilogue.describe(views, input)?);
            }
            communicator.all_reduce(&call, stream).map(drop)
        })
    }
}

/// The sizes that an epilogue's `quant_out` and `scale_out` need for `tokens` rows. It reads only
/// `hidden`, `format` and `group_size`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_quantized_bytes(
    epilogue: *const EpilogueOptions,
    tokens: usize,
    quant_bytes: *mut usize,
    scale_bytes: *mut usize,
) -> Status {
    // SAFETY: the caller's promise.
    status_of(|| unsafe {
        let outs = [Out::new(quant_bytes, "quant_bytes")?, Out::new(scale_bytes, "scale_bytes")?];
        let quantized = EpilogueOptions::read(epilogue, "epilogue")?.quantized(tokens)?;
        let sizes = quantized.map_or([0; 2], |(_, sizes)| sizes);
        outs.iter().zip(sizes).for_each(|(out, bytes)| out.set(bytes));
        Ok(())
    })
}

impl EpilogueOptions {
    /// The format, with the sizes of its values and its scales.
    fn quantized(&self, tokens: usize) -> Result<Option<(Format, [usize; 2])>> {
        let hidden = self.hidden;
        if !(1..=MAX_HIDDEN).contains(&hidden) {
            return Err(invalid("hidden", format!("{hidden} is not from 1 to {MAX_HIDDEN}")));
        }
        bytes_of(tokens, hidden)?;
        let Some(format) = codes::format(self.format, self.group_size)? else { return Ok(None) };
        format.check(hidden)?;
        Ok(Some((format, [format.quant_bytes(tokens, hidden), format.scale_bytes(tokens, hidden)])))
    }

    /// # Safety
    /// Its pointers must be as its fields say.
    unsafe fn describe<'a>(&self, views: &'a Views<'_>, input: Tensor<'_>) -> Result<Epilogue<'a>> {
        let (count, dtype) = (input.count(), input.dtype());
        let quantized = self.quantized(count / self.hidden.max(1))?;
        // SAFETY: the caller's promise.
        unsafe {
            let residual = views.tensor(self.residual, count, dtype, "residual")?;
            let gamma = views.tensor(self.gamma, self.hidden, dtype, "gamma")?;
            let mut own =
                Epilogue::new(residual, gamma).eps(self.eps).weight_bias(self.weight_bias);
            if !self.norm_out.is_null() {
                own = own.norm_out(views.tensor(self.norm_out, count, dtype, "norm_out")?);
            }
            if let Some((format, [quant_bytes, scale_bytes])) = quantized {
                own = own.quant_out(format, views.of(self.quant_out, quant_bytes, "quant_out")?);
                if scale_bytes > 0 {
                    own = own.scale_out(views.of(self.scale_out, scale_bytes, "scale_out")?);
                }
            }
            if !self.device_scale.is_null() {
                let scale = ordinary(self.device_scale.cast(), size_of::<f32>(), "device_scale")?;
                own = own.scale(scale.cast::<f32>()?);
            } else if self.scale != 0.0 {
                own = own.scale(self.scale);
            }
            Ok(own)
        }
    }
}
