//! The `attention` pass: turns attention that a model spells out into the fused op, which stores no scores.
//!
//! It sees the backward pass too, so it serves gradients that Refrain took and those that PyTorch took alike.
//!
//! | Rule | Does |
//! |---|---|
//! | `fuse-attention` | Replaces two matmuls around a softmax, and their gradients. `composed.rs` finds them, and `fused.rs` builds the op |
//! | `causal-mask` | Marks attention as causal if its mask always hides the later keys. A mask that hides nothing else is dropped |
//! | `not fused: ..` | Changes nothing, and says why |

mod causal;
mod composed;
mod fused;
mod matcher;
mod softmax;

use std::collections::{HashMap, HashSet};

use self::causal::causal_mask;
use self::composed::Composed;
use self::fused::FusedAttention;
use super::RuleLog;
use super::rewriter::Rewriter;
use crate::compile::Machine;
use crate::graph::{Coarse, Op, Trace};

pub(in crate::compile) fn attention(trace: &Trace, machine: Machine, log: &mut RuleLog) -> Option<Trace> {
    let dag = &trace.dag;
    let roots = HashSet::from_iter(trace.roots());
    let mut found = Vec::new();
    let mut owners = HashMap::new();
    for scores in dag.ids() {
        match Composed::find(dag, &roots, scores, machine) {
            Some(Ok(composed)) if composed.replaced().all(|id| !owners.contains_key(&id)) => {
                log.fired("fuse-attention", &dag[scores]);
                owners.extend(composed.replaced().map(|id| (id, found.len())));
                found.push(FusedAttention::new(composed));
            }
            Some(Err(reason)) => log.fired(reason, &dag[scores]),
            _ => {}
        }
    }
    let has_mask = dag.ids().any(|id| matches!(dag[id].op, Op::Coarse(Coarse::Attention(op)) if op.masked));
    (has_mask || !found.is_empty()).then(|| {
        Rewriter::new(trace, machine, log)
            .with_rules(&[("causal-mask", causal_mask)])
            .rebuild(trace, |rewriter, id| Some(found[*owners.get(&id)?].replacement(rewriter, id)))
    })
}
