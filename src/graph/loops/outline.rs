//! Turns each marked loop into one op with a body of its own, and finds markers that make no loop.
//!
//! A node goes into the innermost loop that it depends on. So what is the same in all trips is computed once, before the loop.

use std::collections::HashMap;

use super::MAX_DEPTH;
use super::body::{BodyBuilder, LoopEntry, LoopExit};
use crate::graph::{Dag, LoopMarker, NodeId, Trace};

/// The node at fault, and what is wrong with it.
type Outlined<T> = Result<T, (NodeId, &'static str)>;

const ESCAPED: &str =
    "a value of a loop's body is used outside that loop; pass it through `loop_last`, `loop_stack` or `loop_total`";

/// Where a node of the recording has gone.
#[derive(Clone, Copy)]
struct Whereabouts {
    /// The number of loops around it, and the start of the innermost.
    depth: usize,
    start: Option<NodeId>,
    id: NodeId,
}

struct OpenBody {
    start: NodeId,
    builder: BodyBuilder,
    /// Each carry's next value, and its entry once it has one. A carry that is its own next value gets none.
    carries: HashMap<NodeId, (NodeId, Option<usize>)>,
}

struct Outliner<'a> {
    trace: &'a Trace,
    outer: Dag,
    open: Vec<OpenBody>,
    placements: HashMap<NodeId, Whereabouts>,
}

/// It gives `None` for a graph without loops. Only a file can have an error here.
pub(crate) fn outline(trace: &Trace) -> Outlined<Option<Trace>> {
    let dag = &trace.dag;
    if !dag.ids().any(|id| LoopMarker::of(&dag[id]).is_some()) {
        return Ok(None);
    }
    let mut outliner = Outliner { trace, outer: Dag::default(), open: Vec::new(), placements: HashMap::new() };
    dag.ids().try_for_each(|id| outliner.add(id).map_err(|reason| (id, reason)))?;
    trace.roots().try_for_each(|id| outliner.placement(id).map(drop).map_err(|reason| (id, reason)))?;
    Ok(Some(trace.with_dag(outliner.outer, |id| outliner.placements[&id].id)))
}

/// Why a node may not be part of a body.
pub(super) fn refusal(trace: &Trace, id: NodeId) -> Option<&'static str> {
    let is_table = |x: NodeId| {
        trace.is_table(x)
            || (LoopMarker::of(&trace.dag[x]).is_some() && trace.dag.operands(x).iter().any(|&x| trace.is_table(x)))
    };
    match trace.dag.operands(id).into_iter().any(is_table) {
        true => Some("a loop cannot read a table; read the rows of all trips before it"),
        false => {
            trace.dag[id].op.is_collective().then_some("a loop cannot hold a collective; reduce its results after it")
        }
    }
}

impl Outliner<'_> {
    fn add(&mut self, id: NodeId) -> Result<(), &'static str> {
        let node = &self.trace.dag[id];
        let operands = self.trace.dag.operands(id);
        match LoopMarker::of(node) {
            Some(LoopMarker::Start { trips, reversed }) => {
                self.open_body(id, BodyBuilder::new(trips, reversed, &node.origin))
            }
            Some(LoopMarker::Carry { decides }) => self.enter(id, LoopEntry::Carry { decides }),
            Some(LoopMarker::Row) => self.enter(id, LoopEntry::Row),
            Some(LoopMarker::End) => self.close_body(id),
            // The end has placed it.
            Some(LoopMarker::Last | LoopMarker::Stack | LoopMarker::Total) => Ok(()),
            None => {
                let depth =
                    operands.iter().try_fold(0, |depth, &x| self.placement(x).map(|own| own.depth.max(depth)))?;
                refusal(self.trace, id).filter(|_| depth > 0).map_or(Ok(()), Err)?;
                let operands = operands.iter().map(|&x| self.at_depth(x, depth)).collect::<Result<Vec<_>, _>>()?;
                let new = self.dag_mut(depth).push(node.clone(), &operands);
                self.place(id, depth, new);
                Ok(())
            }
        }
    }

    fn open_body(&mut self, start: NodeId, builder: BodyBuilder) -> Result<(), &'static str> {
        let dag = &self.trace.dag;
        let mut ends = Vec::from_iter(
            dag.users(start)
                .filter(|&end| LoopMarker::of(&dag[end]) == Some(LoopMarker::End) && dag.operand(end) == start),
        );
        ends.dedup();
        let &[end] = &ends[..] else { return Err("a `loop` needs exactly one `loop_end`") };
        if self.open.len() == MAX_DEPTH {
            return Err("loops nest at most 8 deep");
        }
        let pairs = dag.operands(end);
        let carries = HashMap::from_iter(pairs[1..].chunks(2).map(|pair| (pair[0], (pair[1], None))));
        if 2 * carries.len() + 1 < pairs.len() || carries.keys().any(|&carry| dag.operand(carry) != start) {
            return Err("its `loop_end` has to list each carry of this loop once, and no other");
        }
        let trip = builder.trip;
        self.open.push(OpenBody { start, builder, carries });
        self.place(start, self.open.len(), trip);
        Ok(())
    }

    fn enter(&mut self, id: NodeId, entry: LoopEntry) -> Result<(), &'static str> {
        let [start, source] = self.trace.dag.operands(id)[..] else { unreachable!("the node was admitted") };
        let around = self.placement(start)?.depth - 1;
        let outer = self.at_depth(source, around)?;
        let open = &mut self.open[around];
        if let LoopEntry::Carry { decides } = entry {
            let (next, number) = open.carries.get_mut(&id).ok_or("the `loop_end` gives this carry no next value")?;
            if decides && open.builder.body.condition().is_some() {
                return Err("only one carry may decide");
            }
            if *next == id && !decides {
                self.placements.insert(id, self.placements[&source]);
                return Ok(());
            }
            *number = Some(open.builder.operands.len());
        }
        let (dag, builder) = self.around_and_inside(around);
        let inner = builder.enter(entry, dag, outer);
        self.place(id, around + 1, inner);
        Ok(())
    }

    fn close_body(&mut self, end: NodeId) -> Result<(), &'static str> {
        let dag = &self.trace.dag;
        let operands = dag.operands(end);
        let depth = self.open.len();
        self.open
            .last()
            .filter(|open| open.start == operands[0])
            .ok_or("a loop has to end before the one around it")?;
        let mut last_exits = HashMap::new();
        for pair in operands[1..].chunks(2) {
            if let (next, Some(entry)) = self.open[depth - 1].carries[&pair[0]] {
                last_exits.insert(pair[0], self.leave(LoopExit::Last(entry), next)?);
            }
        }
        let mut exits = Vec::new();
        for exit in dag.users(end) {
            let marker = LoopMarker::of(&dag[exit]).filter(|marker| marker.is_exit() && dag.operand(exit) == end);
            let marker = marker.ok_or("a `loop_end` has no value; only the exits of its loop take it")?;
            let value = dag.operands(exit)[1];
            match marker {
                LoopMarker::Stack => exits.push((exit, self.leave(LoopExit::Stack, value)?)),
                LoopMarker::Total => exits.push((exit, self.leave(LoopExit::Total, value)?)),
                _ if last_exits.contains_key(&value) => exits.push((exit, last_exits[&value])),
                _ if dag.operand(value) == operands[0] => _ = self.placements.insert(exit, self.placement(value)?),
                _ => return Err("a `loop_last` takes a carry of another loop"),
            }
        }
        let BodyBuilder { body, operands, .. } = self.open.pop().expect("it is open").builder;
        let parts = Vec::from_iter(body.parts(&dag[end]));
        let mut made = HashMap::new();
        for (exit, number) in exits.into_iter().rev() {
            let part =
                *made.entry(number).or_insert_with(|| self.dag_mut(depth - 1).push(parts[number].clone(), &operands));
            self.place(exit, depth - 1, part);
        }
        Ok(())
    }

    fn leave(&mut self, exit: LoopExit, value: NodeId) -> Result<usize, &'static str> {
        let value = self.at_depth(value, self.open.len())?;
        Ok(self.open.last_mut().expect("it is open").builder.body.leave(exit, value))
    }

    fn place(&mut self, old: NodeId, depth: usize, id: NodeId) {
        let start = depth.checked_sub(1).map(|around| self.open[around].start);
        self.placements.insert(old, Whereabouts { depth, start, id });
    }

    /// That of a node whose loop is still open.
    fn placement(&self, old: NodeId) -> Result<Whereabouts, &'static str> {
        let is_open =
            |own: &Whereabouts| own.depth == 0 || self.open.get(own.depth - 1).map(|open| open.start) == own.start;
        self.placements.get(&old).copied().filter(is_open).ok_or(ESCAPED)
    }

    /// What stands for a node inside so many of the open loops.
    fn at_depth(&mut self, old: NodeId, depth: usize) -> Result<NodeId, &'static str> {
        let own = Some(self.placement(old)?).filter(|own| own.depth <= depth).ok_or(ESCAPED)?;
        Ok((own.depth..depth).fold(own.id, |id, around| {
            let (dag, builder) = self.around_and_inside(around);
            builder.whole(dag, id)
        }))
    }

    fn around_and_inside(&mut self, around: usize) -> (&Dag, &mut BodyBuilder) {
        let (outer, inner) = self.open.split_at_mut(around);
        (outer.last().map_or(&self.outer, |open| &open.builder.body.trace.dag), &mut inner[0].builder)
    }

    fn dag_mut(&mut self, depth: usize) -> &mut Dag {
        self.open[..depth].last_mut().map_or(&mut self.outer, |open| &mut open.builder.body.trace.dag)
    }
}
