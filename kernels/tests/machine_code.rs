//! Compiles the kernels with NVRTC and reads their machine code. No GPU is needed.

mod disassembly;
mod parallel;

use std::sync::LazyLock;

use parallel::check_each;
use symheap_kernels::{
    Collective, Compiler, Delivery, Dtype, EpilogueSpec, Fabric, KernelSpec, Nvrtc, NvshmemFiles,
    NvshmemLinker, Program, Protocol, Quantizer, Reduction, RowKernel,
};

struct MachineCode {
    name: String,
    target: String,
    opcodes: Vec<String>,
    resources: String,
}

impl MachineCode {
    fn of(spec: KernelSpec, sm: u32) -> Self {
        Self::of_program(&spec.program(), sm)
    }

    fn of_program(program: &Program, sm: u32) -> Self {
        static COMPILERS: LazyLock<[(u32, Nvrtc); 3]> =
            LazyLock::new(|| [80, 90, 100].map(|sm| (sm, can_run(Nvrtc::new(sm)))));
        let (_, compiler) = COMPILERS.iter().find(|(own, _)| *own == sm).unwrap();
        Self::made_by(compiler, program, sm)
    }

    fn made_by(compiler: &dyn Compiler, program: &Program, sm: u32) -> Self {
        let text = disassembly::listing(compiler, program);
        let opcode = |line: &str| {
            let (_, instruction) = line.split_once(';')?.0.split_once("*/")?;
            instruction.split_whitespace().find(|word| !word.starts_with('@')).map(String::from)
        };
        Self {
            name: format!("{} on sm_{sm}", program.name),
            target: text
                .lines()
                .find_map(|line| line.trim().strip_prefix(".target"))
                .unwrap()
                .trim()
                .into(),
            opcodes: text.lines().filter_map(opcode).collect(),
            resources: text.lines().find(|line| line.contains("STACK:")).unwrap().into(),
        }
    }

    /// The instructions called `name` that have all of `modifiers`.
    fn count(&self, name: &str, modifiers: &[&str]) -> usize {
        let matches = |opcode: &&String| {
            let parts: Vec<_> = opcode.split('.').collect();
            parts[0] == name && modifiers.iter().all(|modifier| parts.contains(modifier))
        };
        self.opcodes.iter().filter(matches).count()
    }

    fn stack_bytes(&self) -> u32 {
        self.resources.split_once("STACK:").unwrap().1.split(' ').next().unwrap().parse().unwrap()
    }

    fn assert_lean(&self) {
        let Self { name, resources, .. } = self;
        assert_eq!(self.stack_bytes(), 0, "{name} uses a stack: {resources}");
        assert_eq!(self.count("STL", &[]) + self.count("LDL", &[]), 0, "{name} spills");
        self.assert_stores_vectors();
    }

    /// Where `two_shot_ll` is short of registers, its two counters go to the stack, each by one store.
    fn assert_lean_for(&self, spec: KernelSpec) {
        if !matches!((spec.protocol, spec.ranks), (Protocol::TwoShotLl, 4 | 9..)) {
            return self.assert_lean();
        }
        assert!(self.stack_bytes() <= 16, "{}: {}", self.name, self.resources);
        assert!(self.count("STL", &[]) <= 2, "{} spills more often", self.name);
        self.assert_stores_vectors();
    }

    fn assert_stores_vectors(&self) {
        assert!(self.count("STG", &["128"]) > 0, "{} has no 16-byte store", self.name);
    }
}

fn can_run<T, E: std::fmt::Display>(found: Result<T, E>) -> T {
    found.unwrap_or_else(|missing| panic!("this test cannot run: {missing}"))
}

/// Both forms of each of `protocols`, with the types and world sizes taken in turn.
fn specs(protocols: &[Protocol], fabric: Fabric, turn: usize) -> impl Iterator<Item = KernelSpec> {
    let forms = protocols.iter().flat_map(|&protocol| [(protocol, true), (protocol, false)]);
    let forms = forms.filter(|&(protocol, staged)| staged || protocol.has_direct_form());
    forms.zip(turn..).map(move |((protocol, staged), turn)| {
        KernelSpec::new(
            protocol,
            fabric,
            staged,
            Dtype::ALL[turn % Dtype::ALL.len()],
            [8, 2, 16, 3, 72][turn % 5],
        )
    })
}

#[test]
fn peer_pointer_kernels_use_16_byte_accesses_and_only_one_spills() {
    let forms = |turn| {
        let emulated = specs(&[Protocol::OneShot, Protocol::TwoShot], Fabric::Emulated, turn + 1);
        specs(Protocol::ALL, Fabric::Unicast, turn).chain(emulated)
    };
    let in_turn = [80, 90, 90, 90, 100].into_iter().enumerate();
    let in_turn = in_turn.flat_map(|(turn, sm)| forms(turn).map(move |spec| (spec, sm)));
    // Four is the most ranks among which the fast path keeps its own terms in registers.
    let among_four =
        specs(Protocol::ALL, Fabric::Unicast, 0).map(|spec| (KernelSpec { ranks: 4, ..spec }, 90));
    let cases = in_turn.chain(among_four).filter(|(spec, sm)| spec.protocol.oldest_sm() <= *sm);
    check_each(cases, |(spec, sm)| {
        let code = MachineCode::of(spec, sm);
        code.assert_lean_for(spec);
        if spec.protocol == Protocol::OneShotTma {
            assert!(code.count("UBLKCP", &[]) > 0, "{} has no bulk copy", code.name);
            assert!(code.count("SYNCS", &["TRYWAIT"]) > 0, "{} awaits no mbarrier", code.name);
        } else {
            assert!(code.count("LDG", &["128"]) >= 6, "{} has too few 16-byte loads", code.name);
        }
        assert_eq!(code.count("LDGMC", &[]), 0, "{} must not use the switch", code.name);
    });
}

#[test]
fn hardware_multicast_stores_compile_and_only_one_spills() {
    let cases = [90, 90, 100].into_iter().enumerate().flat_map(|(turn, sm)| {
        specs(
            &[Protocol::OneShotLl, Protocol::TwoShotPush, Protocol::TwoShotLl],
            Fabric::Hardware,
            turn,
        )
        .map(move |spec| (spec, sm))
    });
    check_each(cases, |(spec, sm)| MachineCode::of(spec, sm).assert_lean_for(spec));
}

#[test]
fn hardware_multicast_kernels_load_reduce_through_the_switch() {
    let forms = (0..3)
        .flat_map(|turn| specs(&[Protocol::OneShot, Protocol::TwoShot], Fabric::Hardware, turn));
    check_each(forms.flat_map(|spec| [(spec, 90), (spec, 100)]), |(spec, sm)| {
        let code = MachineCode::of(spec, sm);
        code.assert_lean();
        // 16 bytes at a time, accumulated in f32.
        let wide_add = if sm == 90 { "F32ADD" } else { "HPADD" };
        let form: &[&str] = match spec.dtype {
            Dtype::Bf16 => &[wide_add, "BF16x8"],
            Dtype::Fp16 => &[wide_add, "F16x8"],
            _ => &["ADD", "F32x4"],
        };
        let all: Vec<_> = code.opcodes.iter().filter(|op| op.starts_with("LDGMC")).collect();
        assert!(code.count("LDGMC", form) >= 4, "{} has {all:?}", code.name);
    });
}

#[test]
fn fused_kernels_barely_spill_and_convert_natively_where_they_can() {
    let cases = [80, 90, 100].into_iter().enumerate().flat_map(|(turn, sm)| {
        let quantizers = Quantizer::ALL.iter().cycle().skip(turn);
        specs(Protocol::ALL, Fabric::Unicast, turn).zip(quantizers).filter_map(
            move |(spec, &quantizer)| {
                Some((spec.fused(EpilogueSpec { quantizer, ragged: false })?, quantizer, sm))
            },
        )
    });
    check_each(cases, |(spec, quantizer, sm)| {
        let code = MachineCode::of(spec, sm);
        // At 512 threads a few words of the round's state are kept there during the epilogue.
        assert!(code.stack_bytes() <= 48, "{}: {}", code.name, code.resources);
        let has = |format| code.count("F2FP", &[format]) > 0;
        assert_eq!(has("E4M3"), sm >= 90 && quantizer != Quantizer::Unquantized, "{}", code.name);
        assert_eq!(has("E2M1"), sm >= 100 && quantizer == Quantizer::Nvfp4, "{}", code.name);
    });
}

#[test]
fn sharded_residuals_and_moe_finalize_barely_spill() {
    let epilogue = |quantizer| EpilogueSpec { quantizer, ragged: false };
    let fused = |protocol, fabric, staged, quantizer| KernelSpec {
        epilogue: Some(epilogue(quantizer)),
        ..KernelSpec::new(protocol, fabric, staged, Dtype::Bf16, 8)
    };
    let plain = Quantizer::Unquantized;
    let programs = [
        fused(Protocol::TwoShot, Fabric::Unicast, false, plain).program_sharded(),
        fused(Protocol::TwoShot, Fabric::Hardware, true, Quantizer::DynamicFp8).program_sharded(),
        fused(Protocol::OneShotLl, Fabric::Unicast, true, plain).program_after_experts(1),
        epilogue(plain).program_of(RowKernel::Experts, Dtype::Bf16),
        epilogue(Quantizer::GroupFp8).program_of(RowKernel::Delivery, Dtype::Bf16),
    ];
    check_each(programs, |program| {
        let code = MachineCode::of_program(&program, 90);
        assert!(code.stack_bytes() <= 16, "{}: {} bytes", code.name, code.stack_bytes());
        code.assert_stores_vectors();
    });
}

#[test]
fn across_domains_sm_103_gets_its_familys_code_and_still_converts_to_fp4() {
    let linker =
        can_run(NvshmemFiles::find((3, 4)).and_then(|files| NvshmemLinker::new(103, &files)));
    let spec = KernelSpec::new(Protocol::TwoShot, Fabric::Hardware, true, Dtype::Bf16, 8);
    let spec = KernelSpec { across_domains: true, ..spec };
    let spec = spec.fused(EpilogueSpec { quantizer: Quantizer::Nvfp4, ragged: false }).unwrap();
    let code = MachineCode::made_by(&linker, &spec.program(), 103);
    // Code for sm_100a would link too, but not load.
    assert_eq!(code.target, "sm_100");
    assert!(code.count("F2FP", &["E2M1"]) > 0, "{} converts in software", code.name);
    assert!(code.count("LDGMC", &[]) > 0, "{} does not use the switch", code.name);
}

#[test]
fn gathers_and_scatters_use_16_byte_accesses_and_never_spill() {
    for (sm, ranks, dtype) in [(80, 3, Dtype::Fp16), (90, 8, Dtype::Bf16), (100, 72, Dtype::Fp32)] {
        for collective in
            Collective::all(&[dtype], false).into_iter().filter(|&own| own != Collective::Barrier)
        {
            MachineCode::of_program(&collective.program(ranks, false), sm).assert_lean();
        }
    }
}

#[test]
fn gathers_and_scatters_can_go_through_the_switch() {
    let [gather, scatter] = [Collective::GatherByPush, Collective::ScatterByPull(Dtype::Bf16)]
        .map(|own| MachineCode::of_program(&own.program_over(Fabric::Hardware, 8), 90));
    gather.assert_lean();
    scatter.assert_lean();
    assert!(gather.count("STG", &["128", "SYS"]) > 0 && scatter.count("LDGMC", &["BF16x8"]) > 0);
}

#[test]
fn other_reductions_and_types_never_spill() {
    let cases = Dtype::EVERY.iter().zip(Reduction::ALL.iter().cycle().skip(1));
    check_each(
        cases.zip(
            specs(&[Protocol::TwoShot, Protocol::OneShot], Fabric::Unicast, 0)
                .collect::<Vec<_>>()
                .into_iter()
                .cycle(),
        ),
        |((&dtype, &reduction), spec)| {
            MachineCode::of_program(&KernelSpec { dtype, ..spec }.program_for(reduction, 1), 90)
                .assert_lean();
        },
    );
}

#[test]
fn broadcast_reduce_all_to_all_and_transfers_never_spill() {
    let in_one_form = |staged| {
        let reduce = Delivery::Reduce { staged, reduction: Reduction::Sum, dtype: Dtype::Bf16 };
        [Delivery::Broadcast { staged }, reduce, Delivery::AllToAll { staged }]
    };
    let kernels = [true, false].into_iter().flat_map(in_one_form).chain([Delivery::Transfer]);
    check_each(kernels, |kernel| MachineCode::of_program(&kernel.program(8, 1), 90).assert_lean());
}

#[test]
fn the_multicast_self_test_uses_the_switch_for_each_type() {
    for sm in [90, 100] {
        assert_eq!(MachineCode::of_program(&Program::multicast_test(8), sm).count("LDGMC", &[]), 3);
    }
}

#[test]
fn a_users_kernel_gets_the_whole_device_api_from_one_header() {
    const SOURCE: &str = r#"#include "symheap.cuh"
using namespace symheap;
struct Args { Watch watch; Window data, flags; Vec* own; u64* flag; };
SYMHEAP_KERNEL(own, Args, 128) {
  const View data = {args.data};
  put(data, kRanks - 1, args.own, 64);
  signal(View{args.flags}, 0, 1, 1);
  if (!wait(args.watch, args.flag, 1, 1)) return;
  get(args.own, data, 1, 64);
  transform({0, 64}, Multicast::load_reduce<Bf16>(data), Multicast::store(data));
}
"#;
    let code = MachineCode::of_program(&Program::new("own", SOURCE, 2, Fabric::Hardware), 90);
    code.assert_lean();
    assert!(code.count("LDGMC", &[]) > 0, "{} does not use the switch", code.name);
}

/// The hostile simulator takes these scopes and fences on trust.
#[test]
fn flags_have_system_scope_and_their_fences() {
    let spec = KernelSpec::new(Protocol::TwoShot, Fabric::Unicast, true, Dtype::Bf16, 8);
    let code = MachineCode::of(spec, 90);
    assert!(code.count("MEMBAR", &["SYS"]) >= 2, "a release for each barrier");
    assert!(code.count("CCTL", &["IVALL"]) >= 2, "an acquire for each barrier");
    for access in ["LDG", "STG"] {
        assert!(
            code.count(access, &["STRONG", "SYS"]) >= 2
                && code.count(access, &["STRONG", "GPU"]) == 0
        );
    }
}
