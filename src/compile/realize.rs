//! Chooses the *realized* nodes: those that are computed once, at a place of their own.
//!
//! Every other node is recomputed inside each of its users. A realized node reaches memory only if
//! `fuse` leaves one of its users in another kernel.

use smallvec::SmallVec;

use super::whole;
use crate::graph::{Binary, Dag, NodeId, Op, Trace, Unary, View};

/// The most work, in simple ops, that is repeated for each element of a broadcast.
const BROADCAST_WORK: usize = 4;
/// The most work that is repeated for each of several users.
const SHARED_WORK: usize = 32;
/// Bounds on one expression. They keep kernels small, and recursion over them shallow.
const LIMITS: Cost = Cost { work: 96, loads: 24, depth: 96, twists: 3 };

/// What computing a node from realized nodes takes. A shared operand counts once for each path.
#[derive(Clone, Copy, Default)]
struct Cost {
    work: usize,
    loads: usize,
    depth: usize,
    /// Reshapes of rearranged values along one path. Each can multiply the size of an index.
    twists: usize,
}

#[derive(Clone, Default)]
struct Recipe {
    cost: Cost,
    rearranged: bool,
    /// Up to two of the realized nodes that it reads at full size, and not through a broadcast.
    streams: SmallVec<[NodeId; 2]>,
}

/// How a node is used, looking through views.
#[derive(Clone, Copy, Default)]
struct Demand {
    /// How often an element is used, on average. Slices that lie side by side count as one use.
    uses: f64,
    broadcast: bool,
    /// Whether anything needs it but the kernel that updates the variables.
    before_commit: bool,
}

pub(super) fn realize(trace: &Trace) -> Vec<bool> {
    let dag = &trace.dag;
    let mut realized = required(trace);
    let demands = demands(trace, &realized);
    let mut recipes: Vec<Recipe> = Vec::with_capacity(dag.len());
    for id in dag.ids() {
        let mut operands = dag.operands(id);
        let mut recipe = Recipe::default();
        if is_fusible(&dag[id].op) {
            operands.sort_by_key(|operand| recipes[operand.index()].cost.work + recipes[operand.index()].cost.depth);
            recipe = combine(dag, id, &operands, &recipes, &realized);
            for &costliest in operands.iter().rev() {
                let Cost { work, loads, depth, twists } = recipe.cost;
                if work > LIMITS.work || loads > LIMITS.loads || depth > LIMITS.depth || twists > LIMITS.twists {
                    realized[costliest.index()] = true;
                    recipe = combine(dag, id, &operands, &recipes, &realized);
                }
            }
        }
        let Demand { uses, broadcast, before_commit } = demands[id.index()];
        // Recomputing from one stream moves no more bytes than storing the result would.
        let costly = recipe.cost.work > SHARED_WORK || (recipe.streams.len() > 1 && dag[id].count() > 1);
        let wanted = (broadcast && recipe.cost.work > BROADCAST_WORK) || (uses > 1.01 && before_commit && costly);
        realized[id.index()] |= wanted && !matches!(dag[id].op, Op::View(_));
        recipes.push(recipe);
    }
    realized
}

/// Whether a fused kernel can compute the op from expressions for its operands.
pub(super) fn is_fusible(op: &Op) -> bool {
    op.is_elementwise()
        || matches!(
            op,
            Op::Literal(_)
                | Op::Iota
                | Op::Gate
                | Op::Uniform { .. }
                | Op::View(_)
                | Op::Gather { .. }
                | Op::SliceScatter { .. }
                | Op::Reduce { .. }
        )
}

/// The nodes that leave no choice.
fn required(trace: &Trace) -> Vec<bool> {
    let dag = &trace.dag;
    let mut realized = vec![false; trace.dag.len()];
    for id in dag.ids() {
        realized[id.index()] = !is_fusible(&dag[id].op) || matches!(dag[id].op, Op::Reduce { .. } | Op::Detach);
        for (position, operand) in dag.operands(id).into_iter().enumerate() {
            match dag[id].op {
                Op::Gate if position == 0 => realized[operand.index()] = true,
                // A gradient that is summed over several recomputed blocks must not keep each block's term.
                Op::Binary(Binary::Add)
                    if ![0, dag[id].origin.pass.round].contains(&dag[operand].origin.pass.round) =>
                {
                    realized[id.index()] |= dag[id].origin.pass.round > 0;
                }
                // Rows cross the link once, and before any is written.
                Op::Gather { .. } if trace.is_table(operand) => realized[id.index()] = true,
                Op::SliceScatter { .. } if position > 0 => realized[operand.index()] = true,
                Op::Concat { .. } => {}
                ref op if !is_fusible(op) => realized[whole::source(dag, id, position, operand).index()] = true,
                _ => {}
            }
        }
    }
    realized
}

fn demands(trace: &Trace, realized: &[bool]) -> Vec<Demand> {
    let dag = &trace.dag;
    let mut demands = vec![Demand::default(); dag.len()];
    trace.roots().for_each(|id| demands[id.index()].uses += 1.0);
    trace.observed().for_each(|id| demands[id.index()].before_commit = true);
    for id in dag.ids().rev() {
        let own = demands[id.index()];
        let mut operands = dag.operands(id);
        operands.dedup();
        for operand in operands {
            let demand = &mut demands[operand.index()];
            demand.before_commit |= own.before_commit || realized[id.index()];
            if matches!(dag[id].op, Op::View(_)) && !realized[id.index()] {
                demand.uses += own.uses * (dag[id].count() as f64 / dag[operand].count() as f64).min(1.0);
                demand.broadcast |= own.broadcast || dag[id].op == Op::View(View::Broadcast);
            } else {
                demand.uses += 1.0;
            }
        }
    }
    demands
}

fn combine(dag: &Dag, id: NodeId, operands: &[NodeId], recipes: &[Recipe], realized: &[bool]) -> Recipe {
    let mut sum = Recipe::default();
    for (position, &operand) in operands.iter().enumerate() {
        if operands[..position].contains(&operand) {
            continue;
        }
        let load =
            Recipe { cost: Cost { loads: 1, ..Cost::default() }, rearranged: false, streams: [operand][..].into() };
        let part = if realized[operand.index()] { &load } else { &recipes[operand.index()] };
        sum.cost.work += part.cost.work;
        sum.cost.loads += part.cost.loads;
        sum.cost.depth = sum.cost.depth.max(part.cost.depth + 1);
        sum.cost.twists = sum.cost.twists.max(part.cost.twists);
        sum.rearranged |= part.rearranged;
        for stream in &part.streams {
            if sum.streams.len() < 2 && !sum.streams.contains(stream) {
                sum.streams.push(*stream);
            }
        }
    }
    match dag[id].op {
        Op::View(View::Reshape) => sum.cost.twists += usize::from(std::mem::take(&mut sum.rearranged)),
        Op::View(View::Broadcast) => sum = Recipe { rearranged: true, streams: SmallVec::new(), ..sum },
        Op::View(_) | Op::Gather { .. } => sum.rearranged = true,
        _ => {}
    }
    sum.cost.work += work(&dag[id].op);
    sum
}

fn work(op: &Op) -> usize {
    match op {
        Op::Literal(_) | Op::Iota | Op::View(_) => 0,
        Op::Uniform { .. } => 40,
        Op::Unary(Unary::Not | Unary::Neg | Unary::Abs) => 1,
        Op::Unary(_) | Op::Binary(Binary::Rem | Binary::Pow | Binary::Atan2) | Op::Gather { .. } => 5,
        Op::Binary(Binary::Div) | Op::SliceScatter { .. } => 3,
        _ => 1,
    }
}
