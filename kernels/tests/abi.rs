//! The Rust mirrors of the device's structs match the headers, field by field.

use std::mem::offset_of;

use symheap_kernels::{Compiler, Fabric, HostCompiler, Program, abi};

macro_rules! layout {
    ($name:ident: $($field:ident),*) => {
        vec![$(format!(
            "__builtin_offsetof({}, {}) == {}",
            stringify!($name), stringify!($field), offset_of!(abi::$name, $field)
        )),*]
    };
}

fn compile(claims: &[String]) -> Result<Vec<u8>, symheap_kernels::Error> {
    let headers = [
        "all_reduce/one_shot_tma",
        "epilogue/experts",
        "epilogue/rows_in_registers",
        "prims/rail_batch",
        "rooted/root",
        "stream/hold",
        "transfer/transfer",
    ];
    let mut source = headers.map(|name| format!("#include \"{name}.cuh\"\n")).concat();
    source += "using namespace symheap;\n";
    source.extend(claims.iter().map(|claim| format!("static_assert({claim});\n")));
    HostCompiler::new()?.compile(&Program::new("abi", &source, 3, Fabric::Unicast))
}

#[test]
fn host_and_device_agree_on_every_field() {
    let claims = [
        layout!(Status: timeout_ns, abort, expired, calls, waiters),
        layout!(Waiter: place, expected, seen),
        layout!(DeviceState: poison, accounted, started, tickets, calls, finished),
        layout!(Watch: ledger, status),
        layout!(Counters: call, epoch),
        layout!(Area: offset, stride),
        layout!(HoldArgs: released, ticket, limit_ns),
        layout!(CallArgs: watch, counters, fingerprint, label, input, output, bytes, rank, rounds, span,
            shard, scratch, delay_phase, delay_us, drops_signal, completes_late, is_registered, flags,
            staging, inbox, rail),
        layout!(EpilogueArgs: residual, residual_out, gamma, norm_out, quant_out, scale_out, scale_address,
            scale, eps, weight_bias, hidden_reciprocal, scale_shape, hidden, row_vectors, row_pieces,
            piece_reciprocal, first_token, end_token, tokens, batch_rows, block_pieces, step_rows,
            warp_pieces),
        layout!(Segment: input, output, offset, bytes, first_round),
        layout!(AloneArgs: epilogue, sums, completes_late),
        layout!(ExpertArgs: expert_out, row_of, weights, shared_out, input, top_k, expert_rows),
        layout!(RailStep: action, domain, pe, flag, from, to, parts),
        layout!(RailArgs: steps, step_count, parts, rotation, result, scratch, flags, buffers),
        layout!(RailSum: own, own_turn, landed, landed_parts, to, parts),
        layout!(RailFlow: sums, stages, chunks, slots, is_packets, places, landings, inbox),
        layout!(Message: data, bytes, member, route),
        layout!(TransferArgs: watch, counts, refusal, unit_bytes, heap_bytes, channels, room,
            room_vectors, lane_bytes, most_lanes, rank, member, members, first_remote, message_count,
            drops_signal, messages),
        vec![
            format!("__builtin_offsetof(TransferArgs, heap) == {}", size_of::<abi::TransferArgs>()),
            format!("kGroupTileShift == {}", abi::GROUP_TILE_SHIFT),
            format!("kElsewhere == {}", abi::ROOT_ELSEWHERE),
            format!("kTransfer == {}", abi::TRANSFER_PHASE),
            format!("kRemoteLaneFactor == {}", abi::REMOTE_LANE_FACTOR),
            format!("sizeof(Channel) == {}", abi::CHANNEL_BYTES),
            format!("kTransferSlots == {}", abi::TRANSFER_SLOTS),
            format!("sizeof(Transfers) <= {}", abi::TRANSFER_SHARED_BYTES),
            format!("kIsSend == {}", abi::Message::IS_SEND),
            format!("kFollows == {}", abi::Message::FOLLOWS),
            format!("kIsRemote == {}", abi::Message::IS_REMOTE),
            format!("kGrant == {}", abi::ChannelWord::GRANT),
            format!("kArrival == {}", abi::ChannelWord::ARRIVAL),
            format!("kCredit == {}", abi::ChannelWord::CREDIT),
            format!("kPayloadBits == {}", abi::ChannelWord::PAYLOAD_BITS),
        ],
        abi::Phase::ALL.iter().map(|&phase| format!("k{phase:?} == {}", phase as u32)).collect(),
        vec![
            format!("__builtin_offsetof(CallArgs, flow) == {}", size_of::<abi::CallArgs>()),
            format!(
                "__builtin_offsetof(CallArgs, workspace) == {}",
                size_of::<abi::CallArgs>() + size_of::<abi::RailFlow>()
            ),
            format!("sizeof(RailSum) == {}", size_of::<abi::RailSum>()),
            format!("kFlagSteps == {} && kFlagSteps == 1 << (64 - kStepShift)", abi::FLAG_STEPS),
            format!("sizeof(Status) == {}", size_of::<abi::Status>()),
            format!("sizeof(Counters) == {}", size_of::<abi::Counters>()),
            format!("sizeof(Vec) == {}", abi::VECTOR_BYTES),
            format!(
                "__builtin_offsetof(Pipeline, tiles) + kStages * 16 == {}",
                abi::pipeline_bytes(1)
            ),
            format!("sizeof(FusedArgs) == sizeof(CallArgs) + {}", size_of::<abi::FusedTail>()),
            format!("sizeof(BatchArgs) == sizeof(CallArgs) + {}", size_of::<abi::BatchTail>()),
            format!("sizeof(RunStatistics) == {}", abi::EPILOGUE_SHARED_BYTES),
            format!("kStatistics * sizeof(Tagged) == {}", abi::PIECE_STATISTICS_BYTES),
            format!("__builtin_offsetof(StepMemory, weights) == {}", abi::EPILOGUE_SHARED_BYTES),
            format!("kRegisterPieces == {}", abi::REGISTER_PIECES),
            format!("kMaxRunPieces == {}", abi::MAX_RUN_PIECES),
            format!("kOwnTransport == {}", abi::OWN_TRANSPORT_PHASE),
            format!("kOwnBlocks == {}", abi::OWN_BLOCKS_PHASE),
            format!("kRailCounters == {}", abi::RAIL_COUNTERS),
            format!("kF32GroupScales == {}", abi::F32_GROUP_SCALES),
            format!("sizeof(RailStep) == {}", size_of::<abi::RailStep>()),
            format!(
                "__builtin_offsetof(DeviceState, waited_ns) == {}",
                size_of::<abi::DeviceState>()
            ),
            format!("kMaxBlocks == {}", abi::MAX_BLOCKS),
            format!("kPhases == {}", abi::Phase::ALL.len()),
        ],
    ];
    if let Err(error) = compile(&claims.concat()) {
        panic!("{error}");
    }
}

#[test]
fn a_false_claim_is_rejected_with_the_compilers_message() {
    let message = compile(&["sizeof(Vec) == 8".into()]).unwrap_err().to_string();
    assert!(message.contains("static assert") || message.contains("static_assert"), "{message}");
}
