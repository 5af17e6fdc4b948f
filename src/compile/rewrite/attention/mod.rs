//! The `attention` pass: turns attention that a model spells out into the fused op, which stores no scores.
//!
//! It sees the backward pass too, so it serves gradients that Refrain took and those that PyTorch took alike.
//!
//! | Rule | Does |
//! |---|---|
//! | `fuse-attention` | Replaces two matmuls around a softmax and any dropout, and their gradients, also that of a bias. `composed.rs` finds them, and `fused.rs` builds the op |
//! | `causal-mask` | Marks attention as causal if its mask always hides the later keys. A mask that hides nothing else is dropped |
//! | `uniform-gather` | Replaces a small gather of constants that has one value by that literal, which may leave a mask causal |
//! | `repeated-heads`, `sum-of-repeats` | Take keys and values whose heads are repeated as they were, and give their gradients summed |
//! | `transposed-twice` | Drops two transposes with only a reshape of the batch between them, which is how an exporter spells that of the keys |
//! | `not fused: ..` | Changes nothing, and says why |

mod caches;
mod causal;
mod composed;
mod constant_masks;
mod dropout;
mod fused;
mod matcher;
mod repeated_heads;
mod score_ops;
mod softmax;
mod spans;
mod unbroken;

use std::collections::{HashMap, HashSet};

pub(in crate::compile) use self::caches::cache_reads;
use self::causal::causal_mask;
use self::composed::Composed;
use self::constant_masks::uniform_gathers;
use self::fused::FusedAttention;
use self::matcher::{Matcher, transposing};
use self::repeated_heads::{repeated_heads, sum_of_repeats};
pub(in crate::compile) use self::spans::attention_spans;
use super::RuleLog;
use super::rewriter::Rewriter;
use crate::compile::Machine;
use crate::graph::{Coarse, Node, NodeId, Op, Trace, View};

pub(in crate::compile) fn attention(trace: &Trace, machine: Machine, log: &mut RuleLog) -> Option<Trace> {
    let dag = &trace.dag;
    let roots = HashSet::from_iter(trace.roots());
    let mut found = Vec::new();
    let mut owners = HashMap::new();
    for scores in dag.ids() {
        match Composed::find(dag, &roots, |id| owners.contains_key(&id), scores, machine) {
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
        let uniform = uniform_gathers(dag);
        uniform.keys().for_each(|&id| log.fired("uniform-gather", &dag[id]));
        Rewriter::new(trace, machine, log)
            .with_rules(&[
                ("causal-mask", causal_mask),
                ("repeated-heads", repeated_heads),
                ("sum-of-repeats", sum_of_repeats),
                ("transposed-twice", transposed_twice),
            ])
            .rebuild(trace, |rewriter, id| match uniform.get(&id) {
                Some(&value) => {
                    Some(rewriter.declare(&dag[id], Op::Literal(value), dag[id].dtype, &dag[id].shape, &[]))
                }
                None => Some(found[*owners.get(&id)?].replacement(rewriter, id)),
            })
    })
}

fn transposed_twice(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    let dag = &rewriter.dag;
    let transposes = |op: &Op| matches!(op, Op::View(View::Permute(order)) if order.len() > 1 && **order == *transposing(order.len()));
    let &[reshaped] = operands else { return None };
    let first = (transposes(&node.op) && dag[reshaped].op == Op::View(View::Reshape)).then(|| dag.operand(reshaped))?;
    (transposes(&dag[first].op) && Matcher(dag).sides(first) == Matcher(dag).sides(reshaped)).then_some(())?;
    let source = dag.operand(first);
    Some(rewriter.reshape(node, &node.shape, source))
}
