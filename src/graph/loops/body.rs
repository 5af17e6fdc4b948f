//! The body of a loop as a graph of its own.

use std::collections::HashMap;
use std::sync::Arc;

use crate::base::{DType, Shape, Value};
use crate::graph::{
    Dag, Init, LoopPart, Node, NodeId, Op, Origin, Port, Role, Round, TensorType, TiedNames, Trace, Variable, View,
};

/// The most views of an operand that are repeated inside, so that the operand need not be stored in their form.
const MAX_VIEWS: usize = 8;

/// What a trip sees of one of the loop's operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LoopEntry {
    /// The operand in the first trip, and after that what the trip before gave. If it `decides`, the loop ends once it is false.
    Carry {
        decides: bool,
    },
    Row,
    Whole,
}

/// What becomes of a value that each trip gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LoopExit {
    /// It is the next value of the carry with this entry. Each carry has one such exit.
    Last(usize),
    Stack,
    Total,
}

#[derive(Clone, Debug)]
pub(crate) struct LoopBody {
    /// The most trips, if a carry decides.
    pub trips: usize,
    pub reversed: bool,
    pub entries: Vec<LoopEntry>,
    pub exits: Vec<LoopExit>,
    /// Its variable 0 is the number of the trip, and the others are the entries. Its outputs are the exits.
    pub trace: Trace,
}

impl LoopBody {
    /// The type of an entry, as a trip sees it.
    pub fn port(&self, entry: usize) -> &Port {
        &self.trace.variables[1 + entry].port
    }

    /// The entry that a node reads, if it reads one.
    pub fn entry_of(&self, id: NodeId) -> Option<usize> {
        if let Op::Read(variable) = self.trace.dag[id].op { variable.checked_sub(1) } else { None }
    }

    pub fn exit_value(&self, exit: usize) -> NodeId {
        self.trace.outputs[exit].1
    }

    pub fn exit_type(&self, exit: usize) -> TensorType {
        let value = &self.trace.dag[self.exit_value(exit)];
        let trips = (self.exits[exit] == LoopExit::Stack).then_some(self.trips);
        TensorType { dtype: value.dtype, shape: trips.into_iter().chain(value.shape.iter().copied()).collect() }
    }

    /// The entry of the carry that decides.
    pub fn condition(&self) -> Option<usize> {
        self.entries.iter().position(|&entry| entry == LoopEntry::Carry { decides: true })
    }

    /// Adds an exit, and gives its number.
    pub fn leave(&mut self, exit: LoopExit, value: NodeId) -> usize {
        let TensorType { dtype, shape } = self.trace.dag[value].tensor_type();
        self.trace.outputs.push((Port { name: format!("exit{}", self.exits.len()), dtype, shape }, value));
        self.exits.push(exit);
        self.exits.len() - 1
    }

    /// A node for each exit, in the round and with the origin of `at`.
    pub fn parts(self, at: &Node) -> impl Iterator<Item = Node> {
        let body = Arc::new(self);
        (0..body.exits.len()).map(move |exit| {
            let TensorType { dtype, shape } = body.exit_type(exit);
            Node { op: LoopPart { body: body.clone(), exit }.into(), dtype, shape, ..at.clone() }
        })
    }
}

pub(crate) struct BodyBuilder {
    pub body: LoopBody,
    /// The node of each entry in the graph around the loop.
    pub operands: Vec<NodeId>,
    pub trip: NodeId,
    wholes: HashMap<NodeId, NodeId>,
    origin: Origin,
}

impl BodyBuilder {
    pub fn new(trips: usize, reversed: bool, origin: &Origin) -> Self {
        let body = LoopBody { trips, reversed, entries: Vec::new(), exits: Vec::new(), trace: Trace::default() };
        let mut builder =
            Self { body, operands: Vec::new(), trip: NodeId::end(), wholes: HashMap::new(), origin: origin.clone() };
        builder.trip = builder.body.trace.add_data("trip".to_owned(), DType::I64, &[], origin);
        builder
    }

    /// Adds an entry for `operand`, a node of `outer`, and gives what a trip sees of it.
    pub fn enter(&mut self, entry: LoopEntry, outer: &Dag, operand: NodeId) -> NodeId {
        let Node { dtype, shape, .. } = &outer[operand];
        self.body.entries.push(entry);
        self.operands.push(operand);
        let name = format!("entry{}", self.operands.len() - 1);
        self.body.trace.add_data(name, *dtype, &shape[usize::from(entry == LoopEntry::Row)..], &self.origin)
    }

    /// A node of `outer` that is the same in all trips.
    pub fn whole(&mut self, outer: &Dag, operand: NodeId) -> NodeId {
        let is_free = |&x: &NodeId| matches!(outer[x].op, Op::View(View::Reshape | View::Broadcast | View::Permute(_)));
        let path = std::iter::successors(Some(operand), |x| is_free(x).then(|| outer.operand(*x)));
        let mut inner = None;
        for id in Vec::from_iter(path.take(MAX_VIEWS)).into_iter().rev() {
            let node = outer[id].clone().outside_rounds();
            let own = match (self.wholes.get(&id), inner, &node.op) {
                (Some(&own), ..) => own,
                (None, Some(source), _) => self.body.trace.dag.push(node, &[source]),
                (None, None, Op::Literal(_) | Op::Iota) => self.body.trace.dag.push(node, &[]),
                _ if node.count() == 0 => {
                    self.body.trace.dag.push(Node { op: Op::Literal(Value::zero(node.dtype)), ..node }, &[])
                }
                _ => self.enter(LoopEntry::Whole, outer, id),
            };
            self.wholes.insert(id, own);
            inner = Some(own);
        }
        inner.expect("the path starts at the operand")
    }
}

impl Trace {
    /// Declares a variable that stands for memory of the graph around a loop, and gives its read.
    pub fn add_data(&mut self, name: String, dtype: DType, shape: &[usize], origin: &Origin) -> NodeId {
        let shape = Shape::from(shape);
        let read = Node {
            op: Op::Read(self.variables.len()),
            dtype,
            shape: shape.clone(),
            round: Round::NONE,
            origin: origin.clone(),
        };
        let port = Port { name, dtype, shape };
        self.variables.push(Variable {
            port,
            init: Init::Zeros,
            role: Role::Data,
            site: origin.site.clone(),
            aliases: TiedNames::default(),
            share: None,
        });
        self.dag.push(read.outside_rounds(), &[])
    }
}
