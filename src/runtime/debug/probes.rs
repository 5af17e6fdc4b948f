//! Adds a probe to each op that leads to a failed check, and follows what the probes find back to its source.
//!
//! A probe gives one byte. Those of a loop's body leave it as one more stack, so they are kept for every trip.

use std::collections::HashMap;
use std::sync::Arc;

use crate::base::{DType, Value};
use crate::graph::{
    Coarse, Compare, Dag, LoopBody, LoopExit, LoopPart, Node, NodeId, Op, Port, Reduce, Trace, Unary, View,
};

/// The output that holds all findings.
pub(super) const PROBES: &str = "probes";
/// A finding is one of these, or 0 if all elements are finite.
const INFINITE: u8 = 1;
const NAN: u8 = 2;

/// The probes of a step, or of one trip of a loop.
pub(super) struct Probes {
    dag: Dag,
    /// The masks of the checks, or the value of each exit.
    roots: Vec<NodeId>,
    /// Where the finding of each probed node lies.
    positions: HashMap<NodeId, usize>,
    /// By the node of each exit: where the findings of its loop start, and the probes of a trip.
    loops: HashMap<NodeId, (usize, Arc<Self>)>,
    /// The number of findings.
    len: usize,
    is_body: bool,
}

pub(super) struct Culprit {
    pub node: Node,
    pub is_nan: bool,
    pub trips: Vec<usize>,
}

impl Probes {
    /// `trace` with no effects and the one output [`PROBES`], for all that leads to these masks.
    pub fn of_step(trace: &Trace, masks: &[NodeId]) -> (Trace, Self) {
        let (probes, findings) = Self::new(&trace.dag, masks, false);
        let port = Port { name: PROBES.to_owned(), dtype: DType::U8, shape: [probes.len][..].into() };
        let rest = trace.with_dag(probes.dag.clone(), |_| findings);
        let outputs = vec![(port, findings)];
        (Trace { outputs, updates: Vec::new(), writes: Vec::new(), checks: Vec::new(), ..rest }, probes)
    }

    /// It also gives the node that holds the findings.
    fn new(original: &Dag, roots: &[NodeId], is_body: bool) -> (Self, NodeId) {
        let (mut dag, new_ids) = zero_unchosen_branches(original);
        let roots = Vec::from_iter(roots.iter().map(|id| new_ids[id.index()]));
        let is_needed = dag.ancestors(roots.iter().copied(), |_| true);
        let at = Node { dtype: DType::U8, shape: [1][..].into(), ..dag[roots[0]].clone() };
        // With this first, there is a part even if nothing is probed.
        let mut parts = vec![dag.push(Node { op: Op::Literal(Value::Int(0)), ..at.clone() }, &[])];
        let mut probes = Self { dag, roots, positions: HashMap::new(), loops: HashMap::new(), len: 1, is_body };
        let mut by_loop = HashMap::new();
        for id in (0..is_needed.len()).filter(|&number| is_needed[number]).map(NodeId::new) {
            if let Op::Coarse(Coarse::Loop(LoopPart { body, .. })) = probes.dag[id].op.clone() {
                let found = by_loop.entry(Arc::as_ptr(&body)).or_insert_with(|| {
                    let (inner, stack) = probes.probe_loop(id, &body);
                    parts.push(stack);
                    let start = probes.len;
                    probes.len += body.trips * inner.len;
                    (start, Arc::new(inner))
                });
                probes.loops.insert(id, found.clone());
            }
            if probes.dag[id].dtype.is_float() {
                parts.push(probe(&mut probes.dag, id));
                probes.positions.insert(id, probes.len);
                probes.len += 1;
            }
        }
        let findings =
            probes.dag.push(Node { op: Op::Concat { axis: 0 }, shape: [probes.len][..].into(), ..at }, &parts);
        (probes, findings)
    }

    /// The probes of one trip of the loop that has the exit `id`, and the node with the findings of all trips.
    fn probe_loop(&mut self, id: NodeId, body: &LoopBody) -> (Self, NodeId) {
        let values = Vec::from_iter((0..body.exits.len()).map(|exit| body.exit_value(exit)));
        let (inner, findings) = Self::new(&body.trace.dag, &values, true);
        let mut body = body.clone();
        body.trace.dag = inner.dag.clone();
        body.trace.outputs.iter_mut().zip(&inner.roots).for_each(|((_, value), &root)| *value = root);
        body.leave(LoopExit::Stack, findings);
        let stack = body.parts(&self.dag[id]).last().expect("it has just got an exit");
        let flat = Node { op: Op::View(View::Reshape), shape: [stack.count()][..].into(), ..stack.clone() };
        let stack = self.dag.push(stack, &self.dag.operands(id));
        (inner, self.dag.push(flat, &[stack]))
    }

    /// The earliest op from which values that are not finite flow to a check, along a path on which every op has some.
    pub fn culprit(&self, findings: &[u8]) -> Culprit {
        let found = [false, true].into_iter().find_map(|blames_any| self.search(&self.roots, findings, blames_any));
        found.unwrap_or_else(|| Culprit { node: self.dag[self.roots[0]].clone(), is_nan: false, trips: Vec::new() })
    }

    /// Unless it `blames_any`, it passes over deliberate infinities, such as an attention mask: constants, and what comes only
    /// from those.
    fn search(&self, roots: &[NodeId], findings: &[u8], blames_any: bool) -> Option<Culprit> {
        let dag = &self.dag;
        let finding = |id: NodeId| self.positions.get(&id).map_or(0, |&position| findings[position]);
        // What enters a trip has been judged before it.
        let enters = |id: NodeId| self.is_body && matches!(dag[id].op, Op::Read(_));
        let mut is_deliberate = vec![false; dag.len()];
        let mut is_bad = vec![false; dag.len()];
        for id in dag.ids().filter(|&id| finding(id) != 0) {
            let any = |flags: &[bool]| dag.operands(id).iter().any(|operand| flags[operand.index()]);
            let is_constant = enters(id) || matches!(dag[id].op, Op::Literal(_) | Op::Constant(_));
            let is_inherited = any(&is_deliberate) && !any(&is_bad) && !self.loops.contains_key(&id);
            is_deliberate[id.index()] = !blames_any && finding(id) == INFINITE && (is_constant || is_inherited);
            is_bad[id.index()] = !is_deliberate[id.index()];
        }

        // Walk back through the check's boolean mask to the checked floats, and from there only through bad values.
        let mut is_seen = vec![false; dag.len()];
        let mut pending = roots.to_vec();
        while let Some(id) = pending.pop() {
            if !std::mem::replace(&mut is_seen[id.index()], true) {
                let in_mask = |operand: NodeId| !dag[id].dtype.is_float() && !dag[operand].dtype.is_float();
                let skipped = usize::from(dag[id].op == Op::Gate);
                // A comparison's second operand is the infinity that the check compares with, which is not a culprit.
                let followed = if matches!(dag[id].op, Op::Compare(_)) { 1 } else { usize::MAX };
                let operands = dag.operands(id).into_iter().skip(skipped).take(followed);
                pending.extend(operands.filter(|&operand| in_mask(operand) || is_bad[operand.index()]));
            }
        }
        let suspects = dag.ids().filter(|&id| is_seen[id.index()] && !enters(id));
        suspects.filter(|&id| is_bad[id.index()] || !dag[id].dtype.is_float()).find_map(|id| {
            let own = || Culprit { node: dag[id].clone(), is_nan: finding(id) == NAN, trips: Vec::new() };
            match self.loops.contains_key(&id) {
                true => {
                    self.search_trips(id, findings, blames_any).or_else(|| (blames_any && finding(id) != 0).then(own))
                }
                false => is_bad[id.index()].then(own),
            }
        })
    }

    /// The culprit in the first trip that has one, for a loop's exit.
    fn search_trips(&self, id: NodeId, findings: &[u8], blames_any: bool) -> Option<Culprit> {
        let Op::Coarse(Coarse::Loop(LoopPart { body, exit })) = &self.dag[id].op else { return None };
        let (start, inner) = &self.loops[&id];
        let roots = Vec::from_iter(exits_that_lead_to(body, *exit).into_iter().map(|number| inner.roots[number]));
        (0..body.trips).map(|step| if body.reversed { body.trips - 1 - step } else { step }).find_map(|trip| {
            let own =
                Some(&findings[start + trip * inner.len..][..inner.len]).filter(|own| own.iter().any(|&x| x != 0))?;
            let mut culprit = inner.search(&roots, own, blames_any)?;
            culprit.trips.insert(0, trip);
            Some(culprit)
        })
    }
}

/// An exit, and the carries that reach it in some later trip.
fn exits_that_lead_to(body: &LoopBody, exit: usize) -> Vec<usize> {
    let dag = &body.trace.dag;
    let mut exits = vec![exit];
    loop {
        let is_needed = dag.ancestors(exits.iter().map(|&number| body.exit_value(number)), |_| true);
        let entries = dag.ids().filter(|id| is_needed[id.index()]).filter_map(|id| body.entry_of(id));
        let carries = entries.filter_map(|entry| body.exits.iter().position(|&own| own == LoopExit::Last(entry)));
        let further = Vec::from_iter(carries.filter(|number| !exits.contains(number)));
        if further.is_empty() {
            return exits;
        }
        exits.extend(further);
    }
}

/// `original` with each branch of a select or gate zeroed wherever that branch is not chosen, and the new number of each node.
/// The results stay the same, but a value that is never chosen does not appear to flow through the select.
fn zero_unchosen_branches(original: &Dag) -> (Dag, Vec<NodeId>) {
    let mut dag = Dag::default();
    let mut new_ids = Vec::<NodeId>::new();
    for id in original.ids() {
        let node = &original[id];
        let mut operands = Vec::from_iter(original.operands(id).iter().map(|operand| new_ids[operand.index()]));
        if let (Op::Select | Op::Gate, true, &[mask, a, b]) = (&node.op, node.dtype.is_float(), &operands[..]) {
            let zero = dag.push(Node { op: Op::Literal(Value::Float(0.0)), ..node.clone() }, &[]);
            operands = vec![mask, dag.push(node.clone(), &[mask, a, zero]), dag.push(node.clone(), &[mask, zero, b])];
        }
        new_ids.push(dag.push(node.clone(), &operands));
    }
    (dag, new_ids)
}

/// Adds the finding for one node.
fn probe(dag: &mut Dag, id: NodeId) -> NodeId {
    let Node { dtype, round, origin, .. } = dag[id].clone();
    let count = dag[id].count();
    let mut push = |op, dtype, len: usize, operands: &[NodeId]| {
        dag.push(Node { op, dtype, shape: [len][..].into(), round, origin: origin.clone() }, operands)
    };
    if count == 0 {
        return push(Op::Literal(Value::Int(0)), DType::U8, 1, &[]);
    }
    let x = push(Op::View(View::Reshape), dtype, count, &[id]);
    let [finite, infinite, nan] =
        [0, INFINITE, NAN].map(|code| push(Op::Literal(Value::Int(code.into())), DType::U8, count, &[]));
    let size = push(Op::Unary(Unary::Abs), dtype, count, &[x]);
    let infinity = push(Op::Literal(Value::Float(f64::INFINITY)), dtype, count, &[]);
    let is_infinite = push(Op::Compare(Compare::Eq), DType::Bool, count, &[size, infinity]);
    let is_nan = push(Op::Compare(Compare::Ne), DType::Bool, count, &[x, x]);
    let unless_nan = push(Op::Select, DType::U8, count, &[is_infinite, infinite, finite]);
    let codes = push(Op::Select, DType::U8, count, &[is_nan, nan, unless_nan]);
    push(Op::Reduce { kind: Reduce::Max, axes: 0..1 }, DType::U8, 1, &[codes])
}
