//! A graph as the statements of a `.rfn` file, which dumps and diffs are made from too.
//!
//! What a reader puts back gets no statement: literals and broadcasts of operands, the `detach` of a
//! `set`, and the generator's variables.

use std::collections::{HashMap, HashSet};
use std::fmt::Write;

use sha2::{Digest, Sha256};

use super::syntax::is_name;
use super::{VERSION, number, vocabulary};
use crate::base::{DType, HostTensor, Value};
use crate::graph::{CheckKind, DRAWS, Init, NodeId, Op, Origin, Phase, Round, SEED, Trace, View, taken_flag};

/// How much of a scope goes into the names of its values.
const STEM_CHARACTERS: usize = 48;
/// The longest list that a brief listing has whole.
const BRIEF_ELEMENTS: usize = 1024;

/// Whether a long list of values stands whole, or as its start and a hash, which no reader takes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Detail {
    Whole,
    Brief,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Argument {
    /// The value of the statement at this place.
    Value(usize),
    Text(String),
}

pub(crate) struct Statement {
    /// The name of the value that it defines, with its type and shape.
    pub defines: Option<(String, String)>,
    pub word: &'static str,
    /// The name of the input, scalar, variable or output that it is about.
    pub port: Option<String>,
    /// What follows the word.
    pub rest: Vec<Argument>,
    pub origin: Origin,
    pub round: Round,
    /// The node that it defines.
    node: Option<NodeId>,
    /// For `uniform`, its stream of random bits.
    pub stream: Option<u32>,
}

pub(crate) struct Listing {
    pub statements: Vec<Statement>,
}

/// Part of a statement, before statements have places.
enum Piece {
    Node(NodeId),
    Text(String),
}

fn text(text: impl Into<String>) -> Piece {
    Piece::Text(text.into())
}

struct Writer<'a> {
    trace: &'a Trace,
    detail: Detail,
    /// For each node, the node that it is a broadcast of, or else itself.
    sources: Vec<NodeId>,
}

impl Writer<'_> {
    /// An operand that the reader will broadcast.
    fn broadcast(&self, id: NodeId, may_be_literal: bool) -> Piece {
        let source = self.sources[id.index()];
        match self.trace.dag[source].op {
            Op::Literal(value) if may_be_literal => text(number::print_value(self.trace.dag[source].dtype, value)),
            _ => Piece::Node(source),
        }
    }

    fn op(&self, id: NodeId, is_next_stream: bool) -> (&'static str, Vec<Piece>) {
        let dag = &self.trace.dag;
        let node = &self.trace.dag[id];
        if let Op::Literal(value) = dag[self.sources[id.index()]].op {
            return ("fill", vec![text(format!(" value={}", number::print_value(node.dtype, value)))]);
        }
        let all = dag.operands(id);
        let operands: Vec<_> = match node.op {
            Op::Binary(_) | Op::Select | Op::View(View::Broadcast) => {
                all.iter().map(|&x| self.broadcast(x, true)).collect()
            }
            // The result's type does not say what a comparison's operands are, so one of them has to.
            Op::Compare(_) => match [self.broadcast(all[0], true), self.broadcast(all[1], true)] {
                [Piece::Text(_), right @ Piece::Text(_)] => vec![self.broadcast(all[0], false), right],
                both => both.into(),
            },
            Op::Gate => vec![Piece::Node(all[0]), self.broadcast(all[1], true), self.broadcast(all[2], true)],
            _ if node.op.stream().is_some() => all[..all.len() - 2].iter().copied().map(Piece::Node).collect(),
            Op::WithGrad => vec![Piece::Node(all[0])],
            _ => all.into_iter().map(Piece::Node).collect(),
        };
        let mut rest = Vec::new();
        for (position, operand) in operands.into_iter().enumerate() {
            rest.extend([text(if position == 0 { " " } else { ", " }), operand]);
        }
        rest.push(text(match &node.op {
            Op::Read(variable) => return self.variable(*variable),
            Op::Constant(values) => list(node.dtype, values, self.detail),
            Op::Uniform { stream } if !is_next_stream => format!(" stream={stream}"),
            Op::View(View::Permute(order)) => format!(" order={order:?}"),
            Op::View(View::Slice { axis, start, step: 1 }) => format!(" axis={axis} start={start}"),
            Op::View(View::Slice { axis, start, step }) => format!(" axis={axis} start={start} step={step}"),
            Op::Concat { axis } | Op::Gather { axis } | Op::SliceScatter { axis } => format!(" axis={axis}"),
            Op::Reduce { axes, .. } => format!(" axes={:?}", Vec::from_iter(axes.clone())),
            Op::Coarse(op) => vocabulary::print_settings(op),
            Op::Input(_) | Op::Scalar(_) | Op::Literal(_) | Op::Iota | Op::Uniform { .. } | Op::Detach => String::new(),
            Op::WithGrad | Op::Cast | Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Select => String::new(),
            Op::Gate | Op::View(View::Reshape | View::Broadcast) | Op::Materialize => String::new(),
        }));
        // A file holds the gradients that were taken, and no rules for more.
        (if node.op == Op::WithGrad { Op::Detach.name() } else { node.op.name() }, rest)
    }

    fn variable(&self, number: usize) -> (&'static str, Vec<Piece>) {
        let variable = &self.trace.variables[number];
        let float = |x: f64| number::print_value(DType::F64, Value::Float(x));
        let init = match &variable.init {
            Init::Zeros => String::new(),
            Init::Constant(value) => {
                format!(" value={}", number::print_value(variable.port.dtype, Value::Float(*value)))
            }
            Init::Uniform { low, high } => format!(" low={} high={}", float(*low), float(*high)),
            Init::Normal { mean, std } => format!(" mean={} std={}", float(*mean), float(*std)),
            Init::Values(values) => list(variable.port.dtype, values, self.detail),
            Init::CopyOf(source) => format!(" copy={source:?}"),
        };
        (variable.role.name(), vec![text(init)])
    }

    fn port(&self, id: NodeId) -> Option<&String> {
        match self.trace.dag[id].op {
            Op::Input(number) => Some(&self.trace.inputs[number].name),
            Op::Scalar(number) => Some(&self.trace.scalars[number].name),
            Op::Read(number) => Some(&self.trace.variables[number].port.name),
            _ => None,
        }
    }

    /// The word, the port, the rest and the origin of each check, update, write and output.
    fn effects(&self) -> Vec<(&'static str, Option<String>, Vec<Piece>, &Origin)> {
        let trace = self.trace;
        let dag = &self.trace.dag;
        let checks = trace.checks.iter().map(|check| {
            let reason = match &check.kind {
                CheckKind::Index { bound } => {
                    vec![text(" index="), Piece::Node(check.witness), text(format!(" bound={bound}"))]
                }
                CheckKind::Finite => vec![text(" because=not_finite")],
                CheckKind::Divisor => vec![text(" because=zero_divisor")],
                CheckKind::Required { message } => vec![text(format!(" message={message:?}"))],
            };
            ("fail_if", None, [text(" "), Piece::Node(check.failed)].into_iter().chain(reason).collect(), &check.origin)
        });
        let reads: HashMap<_, _> = dag
            .ids()
            .filter_map(|id| if let Op::Read(number) = dag[id].op { Some((number, id)) } else { None })
            .collect();
        // A simplified graph may write a variable that it does not read, and has no `detach` above a next value.
        let variable = |number: usize| match reads.get(&number) {
            Some(&read) => Piece::Node(read),
            None => text(format!("{:?}", trace.variables[number].port.name)),
        };
        let updates = trace.updates.iter().filter(|&&(number, _)| trace.variables[number].port.name != DRAWS);
        let updates = updates.map(|&(number, id)| {
            let next = if dag[id].op == Op::Detach { dag.operand(id) } else { id };
            let rest = vec![text(" "), variable(number), text(" = "), Piece::Node(next)];
            ("set", Some(trace.variables[number].port.name.clone()), rest, &dag[next].origin)
        });
        let writes = trace.writes.iter().map(|write| {
            let [values, rows] = [write.values, write.rows].map(Piece::Node);
            let rest = vec![text(" "), variable(write.variable), text(" = "), values, text(" rows="), rows];
            ("put", Some(trace.variables[write.variable].port.name.clone()), rest, &write.origin)
        });
        let mut outputs = Vec::new();
        let mut all = trace.outputs.iter().peekable();
        while let Some((port, id)) = all.next() {
            let mut rest = vec![text(format!(" {:?} = ", port.name)), Piece::Node(*id)];
            if let Some((_, flag)) = all.next_if(|(next, _)| next.name == taken_flag(&port.name)) {
                rest.extend([text(" if="), Piece::Node(*flag)]);
            }
            outputs.push(("output", Some(port.name.clone()), rest, &dag[*id].origin));
        }
        checks.chain(updates).chain(writes).chain(outputs).collect()
    }
}

fn list(dtype: DType, values: &HostTensor, detail: Detail) -> String {
    // The hash has to be that of the values which the text would have.
    let values = if values.dtype() == dtype { values.clone() } else { HostTensor::collect(dtype, values.values()) };
    let is_cut = detail == Detail::Brief && values.len() > BRIEF_ELEMENTS;
    let mut list = " values=[".to_owned();
    for (place, bytes) in values.bytes().chunks_exact(dtype.size()).enumerate() {
        list += if place == 0 { "" } else { ", " };
        if is_cut && place == 4 {
            let digest = Sha256::digest(values.bytes());
            let digest = digest[..8].iter().fold(0_u64, |all, &byte| all << 8 | u64::from(byte));
            _ = write!(list, ".. {} in all, sha256 {digest:016x}", values.len());
            break;
        }
        list += &number::print(dtype, bytes);
    }
    list + "]"
}

/// Names values after their scope or call, and counts within that. An edit thus renames few others.
#[derive(Default)]
struct Names<'a> {
    ports: HashSet<&'a str>,
    taken: HashSet<String>,
    counts: HashMap<String, usize>,
}

impl Names<'_> {
    fn next(&mut self, port: Option<&String>, origin: &Origin) -> String {
        if let Some(port) =
            port.filter(|port| !port.is_empty() && port.chars().all(is_name) && self.taken.insert((*port).clone()))
        {
            return port.clone();
        }
        let label = origin.scope.rsplit('/').next().filter(|scope| !scope.is_empty()).unwrap_or(&origin.call);
        let mut stem = if origin.phase == Phase::Backward { "d_" } else { "" }.to_owned();
        stem.extend(
            label.chars().take(STEM_CHARACTERS).map(|character| if is_name(character) { character } else { '_' }),
        );
        let count = self.counts.entry(stem.clone()).or_default();
        loop {
            *count += 1;
            let name = format!("{stem}_{count}");
            if !self.ports.contains(name.as_str()) && self.taken.insert(name.clone()) {
                return name;
            }
        }
    }
}

impl Listing {
    pub fn new(trace: &Trace, detail: Detail) -> Self {
        let dag = &trace.dag;
        let mut writer = Writer { trace, detail, sources: Vec::new() };
        let mut is_generator = Vec::new();
        let mut is_next_stream = Vec::new();
        let mut streams = 0;
        for id in dag.ids() {
            let node = &dag[id];
            let operands = dag.operands(id);
            let is_broadcast = match node.op {
                Op::View(View::Broadcast) => true,
                Op::View(View::Reshape) => {
                    node.shape.ends_with(&dag[operands[0]].shape)
                        && node.shape.iter().rev().skip(dag[operands[0]].shape.len()).all(|&size| size == 1)
                }
                _ => false,
            };
            writer.sources.push(if is_broadcast { writer.sources[operands[0].index()] } else { id });
            is_generator.push(match node.op {
                Op::Read(number) => [SEED, DRAWS].contains(&&*trace.variables[number].port.name),
                _ if node.op.stream().is_some() => false,
                _ => operands.iter().any(|operand| is_generator[operand.index()]),
            });
            is_next_stream.push(node.op == Op::Uniform { stream: streams });
            if let Some(stream) = node.op.stream() {
                streams = streams.max(stream + 1);
            }
        }

        // A node is listed if a statement names it, or if it has no use at all.
        let effects = writer.effects();
        let mut is_named = vec![false; dag.len()];
        let mut is_root = vec![false; dag.len()];
        let name_all = |is_named: &mut [bool], rest: &[Piece]| {
            rest.iter().for_each(|piece| {
                if let Piece::Node(id) = piece {
                    is_named[id.index()] = true
                }
            });
        };
        effects.iter().for_each(|(_, _, rest, _)| name_all(&mut is_named, rest));
        trace.roots().for_each(|id| is_root[id.index()] = true);
        let mut ops = Vec::new();
        for id in dag.ids().rev().filter(|id| !is_generator[id.index()]) {
            let is_unused = !is_root[id.index()] && dag.users(id).next().is_none();
            if is_named[id.index()] || is_unused || writer.port(id).is_some() || dag[id].op.stream().is_some() {
                let (word, rest) = writer.op(id, is_next_stream[id.index()]);
                name_all(&mut is_named, &rest);
                ops.push((id, word, rest));
            }
        }

        let ports = dag.ids().filter_map(|id| writer.port(id)).map(String::as_str).collect();
        let mut names = Names { ports, ..Names::default() };
        let mut places = vec![0; dag.len()];
        ops.iter().rev().enumerate().for_each(|(place, (id, ..))| places[id.index()] = place);
        let placed = |rest: Vec<Piece>| {
            let each = rest.into_iter().map(|piece| match piece {
                Piece::Node(id) => Argument::Value(places[id.index()]),
                Piece::Text(text) => Argument::Text(text),
            });
            each.collect()
        };
        let ops = ops.into_iter().rev().map(|(id, word, mut rest)| {
            let node = &dag[id];
            let port = writer.port(id);
            let name = names.next(port, &node.origin);
            if let Some(port) = port.filter(|&port| *port != name) {
                rest.insert(0, text(format!(" name={port:?}")));
            }
            let stream = if let Op::Uniform { stream } = node.op { Some(stream) } else { None };
            let defines = Some((name, format!("{}{:?}", node.dtype, node.shape)));
            Statement {
                defines,
                word,
                port: port.cloned(),
                rest: placed(rest),
                origin: node.origin.clone(),
                round: node.round,
                node: Some(id),
                stream,
            }
        });
        let effects = effects.into_iter().map(|(word, port, rest, origin)| Statement {
            defines: None,
            word,
            port,
            rest: placed(rest),
            origin: origin.clone(),
            round: Round::NONE,
            node: None,
            stream: None,
        });
        Self { statements: ops.chain(effects).collect() }
    }

    /// One statement, such as `%y: f32[8] = mul %x, 0.5`.
    pub fn line(&self, place: usize) -> String {
        let statement = &self.statements[place];
        let mut line = statement.defines.as_ref().map_or(String::new(), |(name, kind)| format!("%{name}: {kind} = "));
        line += statement.word;
        for argument in &statement.rest {
            match argument {
                Argument::Value(place) => {
                    line.extend(["%", self.statements[*place].defines.as_ref().map_or("", |(name, _)| name)])
                }
                Argument::Text(text) => line += text,
            }
        }
        line
    }

    /// The name of each node that has a statement.
    pub fn names(&self) -> HashMap<NodeId, String> {
        let named = |statement: &Statement| Some((statement.node?, statement.defines.as_ref()?.0.clone()));
        self.statements.iter().filter_map(named).collect()
    }

    /// The whole file.
    pub fn text(&self, source_lines: bool) -> String {
        let statements = self.statements_text(source_lines);
        format!("rfn {VERSION}\n# Numbers are constant. Inputs and scalars are given per launch.\n\n{statements}end\n")
    }

    /// The statements, under the `@` lines that say where they come from.
    pub fn statements_text(&self, source_lines: bool) -> String {
        let mut text = String::new();
        let mut last_origin = None;
        let mut last_header = String::new();
        let mut is_closing = false;
        for (place, Statement { word, origin, round, .. }) in self.statements.iter().enumerate() {
            let closes = ["set", "output"].contains(word);
            if closes && !std::mem::replace(&mut is_closing, true) {
                text.push('\n');
            } else if !closes && last_origin.replace((origin, round)) != Some((origin, round)) {
                let mut header = format!("@ {}", origin.label());
                if *round != Round::NONE {
                    _ = write!(header, " round {}", round.0);
                }
                if source_lines {
                    _ = write!(header, " at {:?}:{}", origin.site.file(), origin.site.line());
                }
                if header != last_header {
                    text.extend([&header, "\n"]);
                    last_header = header;
                }
            }
            text.extend([if closes { "" } else { "  " }, &self.line(place), "\n"]);
        }
        text
    }
}
