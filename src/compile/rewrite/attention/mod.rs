//! The `attention` pass: turns attention that a model spells out into the fused op, which stores no scores.
//!
//! It sees the backward pass too, so it serves gradients that Refrain took and those that PyTorch took alike.
//!
//! | Rule | Does |
//! |---|---|
//! | `fuse-attention` | Replaces two matmuls around a softmax and any dropout, and their gradients, also that of a bias. `composed.rs` finds them, and `fused.rs` builds the op |
//! | `causal-mask` | Marks attention as causal if its mask always hides the later keys. A mask that hides nothing else is dropped |
//! | `repeated-heads`, `sum-of-repeats` | Take keys and values whose heads are repeated as they were, and give their gradients summed |
//! | `not fused: ..` | Changes nothing, and says why |

mod causal;
mod composed;
mod dropout;
mod fused;
mod matcher;
mod repeated_heads;
mod softmax;

use std::collections::{HashMap, HashSet};

use self::causal::causal_mask;
use self::composed::Composed;
use self::fused::FusedAttention;
use self::repeated_heads::{repeated_heads, sum_of_repeats};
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
    let has_fused = dag.ids().any(|id| matches!(dag[id].op, Op::Coarse(Coarse::Attention(_))));
    (has_fused || !found.is_empty()).then(|| {
        Rewriter::new(trace, machine, log)
            .with_rules(&[
                ("causal-mask", causal_mask),
                ("repeated-heads", repeated_heads),
                ("sum-of-repeats", sum_of_repeats),
            ])
            .rebuild(trace, |rewriter, id| Some(found[*owners.get(&id)?].replacement(rewriter, id)))
    })
}
