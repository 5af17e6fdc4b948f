//! The CPU's kernels for coarse ops.
//!
//! They share one contract: the arguments are those of a launch of the kernel, so the memory has the sizes that the
//! kernel's description implies and no result overlaps an operand. Nothing else touches that memory during the call.
//!
//! A kernel allocates nothing that grows with its tensors. It asks for such memory in [`PreparedOp::new`].

mod attention;
mod cached_attention;
mod conv;
mod custom;
pub(super) mod gemm;
mod scan;
mod scatter;
mod sort;

use self::conv::PreparedConv;
use super::fused::CpuArg;
use super::mailbox::Mailbox;
use super::team::Team;
use crate::base::{DType, Result};
use crate::compile::{Bucket, Launch, OpWork, TakesArgs};

/// Calls `$function::<T>`, with `T` as the Rust type of `$dtype`. The compiler widens all types that are not listed.
macro_rules! typed {
    (floats $dtype:expr, $module:ident::$function:ident $args:tt) => {
        match $dtype {
            DType::F32 => $module::$function::<f32> $args,
            DType::F64 => $module::$function::<f64> $args,
            DType::BF16 | DType::F16 | DType::I32 | DType::I64 | DType::U8 | DType::Bool => unreachable!("it is widened"),
        }
    };
    (numbers $dtype:expr, $module:ident::$function:ident $args:tt) => {
        match $dtype {
            DType::F32 => $module::$function::<f32> $args,
            DType::F64 => $module::$function::<f64> $args,
            DType::I64 => $module::$function::<i64> $args,
            DType::BF16 | DType::F16 | DType::I32 | DType::U8 | DType::Bool => unreachable!("it is widened"),
        }
    };
}

/// What is worked out and allocated for a launch when its step is built.
#[derive(Default)]
pub(super) struct PreparedOp {
    /// The size of [`OpContext::reserved`].
    pub reserved_bytes: usize,
    conv: Option<PreparedConv>,
}

impl PreparedOp {
    pub fn new(launch: &Launch, team: &Team, mailbox: Option<&Mailbox>) -> Result<Self> {
        let mut prepared = Self::default();
        match launch.work.op() {
            Some(OpWork::Collective(_)) => {
                let bytes = Bucket::args(&launch.args).map(|args| args.operand.bytes()).sum();
                mailbox.into_iter().try_for_each(|mailbox| mailbox.reserve(bytes))?;
            }
            Some(OpWork::Conv(kernel)) => prepared = conv::prepare(team, kernel)?,
            Some(OpWork::Sort(pass)) => prepared.reserved_bytes = sort::tasks(pass).reserved_bytes(team),
            _ => {}
        }
        Ok(prepared)
    }
}

/// What a kernel may use besides its arguments.
pub(super) struct OpContext<'a> {
    pub team: &'a Team,
    /// Only a rank among others has one.
    pub mailbox: Option<&'a Mailbox>,
    /// Whether the latch is set.
    pub has_failed: bool,
    pub prepared: &'a PreparedOp,
    /// Scratch memory with arbitrary contents.
    pub reserved: &'a mut [u8],
}

/// Runs one launch. `addresses` are the values of `args`.
///
/// # Safety
/// See the module.
pub(super) unsafe fn run(op: &OpWork, args: &[CpuArg], addresses: &[usize], context: OpContext<'_>) -> Result<()> {
    let team = context.team;
    // SAFETY: passed on from the caller.
    unsafe {
        match op {
            OpWork::Attention(kernel) => {
                typed!(floats kernel.dtype, attention::run(team, kernel, kernel.args(addresses)))
            }
            OpWork::CachedAttention(kernel) => cached_attention::run(team, kernel, kernel.args(addresses)),
            OpWork::Collective(bucket) => context.mailbox.expect("a plan with collectives has ranks").run(bucket, args),
            OpWork::Conv(kernel) => typed!(floats kernel.dtype, conv::run(kernel, kernel.args(addresses), context)),
            OpWork::Scan(kernel) => typed!(numbers kernel.dtype, scan::run(team, kernel, kernel.args(addresses))),
            // A user's code is spared the values that a check has refused.
            OpWork::Custom(_) if context.has_failed => {}
            OpWork::Loop(_) | OpWork::PersistentLoop(_) => unreachable!("the program runs its trips"),
            OpWork::Custom(call) => custom::run(call, addresses)?,
            OpWork::Gemm(gemm) => typed!(floats gemm.dtype, gemm::run(team, gemm, gemm.args(addresses))),
            OpWork::Scatter(kernel) => typed!(numbers kernel.dtype, scatter::run(team, kernel, kernel.args(addresses))),
            OpWork::Sort(pass) => sort::run(team, pass, pass.args(addresses), context.reserved),
            OpWork::SortedScatter(kernel) => {
                typed!(numbers kernel.dtype, scatter::sorted(kernel, kernel.args(addresses)))
            }
            OpWork::SumSplits(kernel) => typed!(floats kernel.dtype, conv::sum_splits(kernel, kernel.args(addresses))),
        }
    }
    Ok(())
}
