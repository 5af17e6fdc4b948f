//! The passes from a graph to a graph. Each rewrite is a named rule, which `refrain dump --stage simplified` lists.
//!
//! No rule changes a result's bits, apart from the order of a sum and the roundings that an epilogue, a joined matmul or fused attention saves,
//! and the last bits of a function of 16-bit floats (`fast_functions.rs`).

mod activations;
mod attention;
mod crop_filters;
mod deviations;
mod epilogue;
mod fast_functions;
mod gemv;
mod halves;
mod join_sums;
mod layout;
mod logit_chunks;
mod loops;
mod lower;
mod pad_matmuls;
mod relu_masks;
mod rewriter;
mod rotary;
mod rounded_copies;
mod row_blocks;
mod scatters;
mod sibling_matmuls;
mod simplify;
mod slice_chains;
mod sliced_rows;
mod split_k;
mod table_writes;

pub(super) use self::activations::activations;
pub(super) use self::attention::{attention, attention_spans, cache_reads};
pub(super) use self::crop_filters::crop_filters;
pub(super) use self::epilogue::epilogues;
pub(super) use self::gemv::gemv;
pub(super) use self::join_sums::join_sums;
pub(super) use self::layout::layout;
pub(super) use self::logit_chunks::logit_chunks;
pub(super) use self::loops::{loop_bodies, loops};
pub(super) use self::lower::{lower, lower_to_stages};
pub(super) use self::pad_matmuls::pad_matmuls;
pub(super) use self::relu_masks::relu_masks;
pub(super) use self::rotary::rotary;
pub(super) use self::rounded_copies::rounded_copies;
pub(super) use self::row_blocks::row_blocks;
pub(super) use self::sibling_matmuls::sibling_matmuls;
pub(super) use self::simplify::simplify;
pub(super) use self::slice_chains::slice_chains;
pub(super) use self::sliced_rows::sliced_rows;
pub(super) use self::table_writes::table_writes;
use super::Machine;
use crate::graph::{Node, Origin, Trace};

/// Gives the rewritten graph, or `None` if it has nothing to do.
pub(super) type RewritePass = fn(&Trace, Machine, &mut RuleLog) -> Option<Trace>;

/// One use of a rule.
pub(crate) struct Firing {
    pub rule: &'static str,
    /// The op that it replaced, and where that came from.
    pub op: &'static str,
    pub origin: Origin,
}

/// The rules that have fired in a pass. They are kept only for a dump.
pub(super) struct RuleLog(Option<Vec<Firing>>);

impl RuleLog {
    pub fn new(is_kept: bool) -> Self {
        Self(is_kept.then(Vec::new))
    }

    pub fn firings(&self) -> &[Firing] {
        self.0.as_deref().unwrap_or_default()
    }

    fn fired(&mut self, rule: &'static str, node: &Node) {
        if let Some(firings) = &mut self.0 {
            firings.push(Firing { rule, op: node.op.name(), origin: node.origin.clone() });
        }
    }
}
