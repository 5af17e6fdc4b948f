//! The kernels that pass the latch on: to the host, and to and from the other ranks.

use crate::codegen::entry::{EntryPoint, KernelSource};
use crate::codegen::writer::emit;
use crate::compile::{AbortReason, ApplyVoteArgs, ArgList, CastVoteArgs, ReportArgs};

pub(in crate::codegen) fn report() -> KernelSource {
    EntryPoint::named(<ReportArgs>::SIGNATURE).finish("report_status", [1, 1], |code| {
        emit!(code, "report(params.latch, params.args.status.as<u64>());");
    })
}

pub(in crate::codegen) fn cast_vote() -> KernelSource {
    EntryPoint::named(<CastVoteArgs>::SIGNATURE).finish("cast_vote", [1, 1], |code| {
        emit!(code, "i64* vote = params.args.vote.as<i64>();");
        emit!(code, "vote[0] = params.latch->key != 0, vote[1] = params.args.step, vote[2] = -(i64)params.args.step;");
    })
}

pub(in crate::codegen) fn apply_vote() -> KernelSource {
    EntryPoint::named(<ApplyVoteArgs>::SIGNATURE).finish("apply_vote", [1, 1], |code| {
        emit!(code, "const i64* vote = params.args.vote.as<i64>();");
        for reason in AbortReason::ALL {
            let condition = match reason {
                AbortReason::HostAborted => "*params.args.abort_flag.as<volatile u8>() != 0",
                AbortReason::OutOfStep => "vote[1] != -vote[2]",
                AbortReason::RankFailed => "vote[0] != 0",
            };
            let clear = if reason.overrules_checks() { "params.latch->key = 0, " } else { "" };
            emit!(code, "if ({condition}) return {clear}fail(params.latch, {}ll, 0);", reason.key() as i64);
        }
    })
}
