//! A graph as the statements of a `.rfn` file, which dumps and diffs are made from too.
//!
//! Whatever the reader recreates gets no statement: literal operands, implicit broadcasts, the `detach` of a `set`, and
//! the random generator's variables.

use std::collections::{HashMap, HashSet};
use std::fmt::Write;

use super::syntax::is_name_char;
use super::values_file::{SHORT_ELEMENTS, ValuesFile, ValuesOwner, in_type, short_hash};
use super::{VERSION, number, vocabulary};
use crate::base::random::Packing;
use crate::base::{DType, HostTensor, Value};
use crate::graph::{
    Binary, CheckKind, DRAWS, Dag, Init, NodeId, Op, Origin, Phase, Round, SEED, Trace, View, printed_label, taken_flag,
};

/// How much of a scope goes into the names of its values.
const STEM_CHARACTERS: usize = 48;

/// Whether a long list of values is printed in full, or as its start and a hash, which cannot be parsed again.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Detail {
    Whole,
    Brief,
}

/// A piece of a statement's text.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Fragment {
    /// The name of the value that the statement with this index defines.
    Value(usize),
    Text(String),
}

pub(crate) struct Statement {
    /// The name of the value that it defines, with its type and shape.
    pub defines: Option<(String, String)>,
    /// The keyword, such as `mul` or `output`.
    pub word: &'static str,
    /// The name of the input, scalar, variable or output that it is about.
    pub port: Option<String>,
    /// The operands and settings that follow the keyword.
    pub rest: Vec<Fragment>,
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

/// A [`Fragment`] that refers to a node, before the statements are numbered.
enum NodeFragment {
    Node(NodeId),
    Text(String),
}

/// A statement that defines no value, before the statements are numbered.
struct EffectStatement<'a> {
    word: &'static str,
    port: Option<String>,
    rest: Vec<NodeFragment>,
    origin: &'a Origin,
}

fn text(text: impl Into<String>) -> NodeFragment {
    NodeFragment::Text(text.into())
}

struct StatementWriter<'a> {
    trace: &'a Trace,
    detail: Detail,
    values_file: Option<&'a ValuesFile>,
    /// For each node, the node that it is a broadcast of, or else itself.
    broadcast_sources: Vec<NodeId>,
}

impl StatementWriter<'_> {
    /// An operand that the reader will broadcast.
    fn broadcast(&self, id: NodeId, may_be_literal: bool) -> NodeFragment {
        let source = self.broadcast_sources[id.index()];
        match self.trace.dag[source].op {
            Op::Literal(value) if may_be_literal => text(number::print_value(self.trace.dag[source].dtype, value)),
            _ => NodeFragment::Node(source),
        }
    }

    /// The keyword and the rest of the statement that defines `id`.
    fn op(&self, id: NodeId, has_default_stream: bool) -> (&'static str, Vec<NodeFragment>) {
        let dag = &self.trace.dag;
        let node = &self.trace.dag[id];
        if let Op::Literal(value) = dag[self.broadcast_sources[id.index()]].op {
            return ("fill", vec![text(format!(" value={}", number::print_value(node.dtype, value)))]);
        }
        let all = dag.operands(id);
        let operands: Vec<_> = match node.op {
            Op::Binary(_) | Op::Select | Op::View(View::Broadcast) => {
                all.iter().map(|&x| self.broadcast(x, true)).collect()
            }
            // The result's type does not say what a comparison's operands are, so one of them has to.
            Op::Compare(_) => match [self.broadcast(all[0], true), self.broadcast(all[1], true)] {
                [NodeFragment::Text(_), right @ NodeFragment::Text(_)] => vec![self.broadcast(all[0], false), right],
                both => both.into(),
            },
            Op::Gate => vec![NodeFragment::Node(all[0]), self.broadcast(all[1], true), self.broadcast(all[2], true)],
            _ if node.op.stream().is_some() => all[..all.len() - 2].iter().copied().map(NodeFragment::Node).collect(),
            Op::WithGrad => vec![NodeFragment::Node(all[0])],
            _ => all.into_iter().map(NodeFragment::Node).collect(),
        };
        let mut rest = Vec::new();
        for (position, operand) in operands.into_iter().enumerate() {
            rest.extend([text(if position == 0 { " " } else { ", " }), operand]);
        }
        rest.push(text(match &node.op {
            Op::Read(variable) => return self.variable(*variable),
            Op::Constant(values) => self.values(ValuesOwner::Constant(id), node.dtype, values),
            Op::Uniform { stream, packing } => {
                let stream = if has_default_stream { String::new() } else { format!(" stream={stream}") };
                stream
                    + match packing {
                        Packing::None => "",
                        Packing::Neighbours => " packing=neighbours",
                        Packing::Scores => " packing=scores",
                    }
            }
            Op::View(View::Permute(order)) => format!(" order={order:?}"),
            Op::View(View::Slice { axis, start, step: 1 }) => format!(" axis={axis} start={start}"),
            Op::View(View::Slice { axis, start, step }) => format!(" axis={axis} start={start} step={step}"),
            Op::Concat { axis } | Op::Gather { axis } | Op::SliceScatter { axis } => format!(" axis={axis}"),
            Op::Reduce { axes, .. } => format!(" axes={:?}", Vec::from_iter(axes.clone())),
            Op::Coarse(op) => vocabulary::print_settings(op),
            Op::Input(_) | Op::Scalar(_) | Op::Literal(_) | Op::Iota | Op::Detach => String::new(),
            Op::WithGrad | Op::Cast | Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Select => String::new(),
            Op::Gate | Op::View(View::Reshape | View::Broadcast) | Op::Materialize => String::new(),
        }));
        if let Some(salt) = self.salt(id) {
            rest.extend([text(" salt="), NodeFragment::Node(salt)]);
        }
        // A file holds the gradients that were already taken, but no custom backward rules.
        (if node.op == Op::WithGrad { Op::Detach.name() } else { node.op.name() }, rest)
    }

    /// What a random op in a loop adds to the generator's seed.
    fn salt(&self, id: NodeId) -> Option<NodeId> {
        let dag = &self.trace.dag;
        let [sum, _] = *dag[id].op.stream().map(|_| dag.operands(id))?.last_chunk()?;
        let [seed, salt] = dag.operands(sum)[..] else { return None };
        (dag[sum].op == Op::Binary(Binary::Add) && self.port(seed)? == SEED).then_some(salt)
    }

    /// The nodes that get a statement, last first, each with its keyword and the rest of its text.
    ///
    /// Those are the nodes that a statement refers to, the unused ones, the ports and the random ops.
    fn listed_ops(&self, effects: &[EffectStatement<'_>]) -> Vec<(NodeId, &'static str, Vec<NodeFragment>)> {
        let dag = &self.trace.dag;
        let is_generator = generator_nodes(self.trace);
        let has_default_stream = default_streams(dag);
        let mut is_root = vec![false; dag.len()];
        self.trace.roots().for_each(|id| is_root[id.index()] = true);

        let mut is_referenced = vec![false; dag.len()];
        let mark_referenced = |is_referenced: &mut [bool], rest: &[NodeFragment]| {
            for fragment in rest {
                if let NodeFragment::Node(id) = fragment {
                    is_referenced[id.index()] = true;
                }
            }
        };
        effects.iter().for_each(|effect| mark_referenced(&mut is_referenced, &effect.rest));
        let mut ops = Vec::new();
        for id in dag.ids().rev().filter(|id| !is_generator[id.index()]) {
            let is_unused = !is_root[id.index()] && dag.users(id).next().is_none();
            if is_referenced[id.index()] || is_unused || self.port(id).is_some() || dag[id].op.stream().is_some() {
                let (word, rest) = self.op(id, has_default_stream[id.index()]);
                mark_referenced(&mut is_referenced, &rest);
                ops.push((id, word, rest));
            }
        }
        ops
    }

    fn variable(&self, number: usize) -> (&'static str, Vec<NodeFragment>) {
        let variable = &self.trace.variables[number];
        let float = |x: f64| number::print_value(DType::F64, Value::Float(x));
        let init = match &variable.init {
            Init::Zeros => String::new(),
            Init::Constant(value) => {
                format!(" value={}", number::print_value(variable.port.dtype, Value::Float(*value)))
            }
            Init::Uniform { low, high } => format!(" low={} high={}", float(*low), float(*high)),
            Init::Normal { mean, std } => format!(" mean={} std={}", float(*mean), float(*std)),
            Init::Values(values) => self.values(ValuesOwner::Variable(number), variable.port.dtype, values),
            Init::CopyOf(source) => format!(" copy={source:?}"),
            Init::TruncNormal { mean, std, low, high } => {
                let [mean, std, low, high] = [*mean, *std, *low, *high].map(float);
                format!(" init=trunc_normal mean={mean} std={std} low={low} high={high}")
            }
            Init::Orthogonal { gain } => format!(" init=orthogonal gain={}", float(*gain)),
            Init::OutOfMemory(_)
            | Init::XavierUniform { .. }
            | Init::XavierNormal { .. }
            | Init::KaimingUniform { .. }
            | Init::KaimingNormal { .. } => unreachable!("recording refuses or replaces it"),
        };
        (variable.role.name(), vec![text(init)])
    }

    fn values(&self, owner: ValuesOwner, dtype: DType, values: &HostTensor) -> String {
        self.values_file.and_then(|file| file.settings(owner)).unwrap_or_else(|| list(dtype, values, self.detail))
    }

    fn port(&self, id: NodeId) -> Option<&String> {
        match self.trace.dag[id].op {
            Op::Input(number) => Some(&self.trace.inputs[number].name),
            Op::Scalar(number) => Some(&self.trace.scalars[number].name),
            Op::Read(number) => Some(&self.trace.variables[number].port.name),
            _ => None,
        }
    }

    /// The statements of the checks, updates, table writes and outputs.
    fn effects(&self) -> Vec<EffectStatement<'_>> {
        let trace = self.trace;
        let dag = &self.trace.dag;
        let checks = trace.checks.iter().map(|check| {
            let reason = match &check.kind {
                CheckKind::Index { bound } => {
                    vec![text(" index="), NodeFragment::Node(check.witness), text(format!(" bound={bound}"))]
                }
                CheckKind::Capacity { capacity } => {
                    vec![text(" size="), NodeFragment::Node(check.witness), text(format!(" capacity={capacity}"))]
                }
                CheckKind::Finite => vec![text(" because=not_finite")],
                CheckKind::Divisor => vec![text(" because=zero_divisor")],
                CheckKind::Required { message } => vec![text(format!(" message={message:?}"))],
            };
            let rest = [text(" "), NodeFragment::Node(check.failed)].into_iter().chain(reason).collect();
            EffectStatement { word: "fail_if", port: None, rest, origin: &check.origin }
        });
        let reads: HashMap<_, _> = dag
            .ids()
            .filter_map(|id| if let Op::Read(number) = dag[id].op { Some((number, id)) } else { None })
            .collect();
        // A simplified graph may write a variable that it does not read, and has no `detach` above a next value.
        let variable = |number: usize| match reads.get(&number) {
            Some(&read) => NodeFragment::Node(read),
            None => text(format!("{:?}", trace.variables[number].port.name)),
        };
        let updates = trace.updates.iter().filter(|&&(number, _)| trace.variables[number].port.name != DRAWS);
        let updates = updates.map(|&(number, id)| {
            let next = if dag[id].op == Op::Detach { dag.operand(id) } else { id };
            let rest = vec![text(" "), variable(number), text(" = "), NodeFragment::Node(next)];
            EffectStatement {
                word: "set",
                port: Some(trace.variables[number].port.name.clone()),
                rest,
                origin: &dag[next].origin,
            }
        });
        let writes = trace.writes.iter().map(|write| {
            let [values, rows] = [write.values, write.rows].map(NodeFragment::Node);
            let rest = vec![text(" "), variable(write.variable), text(" = "), values, text(" rows="), rows];
            EffectStatement {
                word: "put",
                port: Some(trace.variables[write.variable].port.name.clone()),
                rest,
                origin: &write.origin,
            }
        });
        let mut outputs = Vec::new();
        let mut all = trace.outputs.iter().peekable();
        while let Some((port, id)) = all.next() {
            let (word, name) = printed_label(&port.name).map_or(("output", &*port.name), |label| ("print", label));
            let mut rest = vec![text(format!(" {name:?} = ")), NodeFragment::Node(*id)];
            if let Some((_, flag)) = all.next_if(|(next, _)| next.name == taken_flag(&port.name)) {
                rest.extend([text(" if="), NodeFragment::Node(*flag)]);
            }
            outputs.push(EffectStatement { word, port: Some(name.to_owned()), rest, origin: &dag[*id].origin });
        }
        checks.chain(updates).chain(writes).chain(outputs).collect()
    }
}

/// For each node, the node that it is a broadcast of, or else itself. Adding leading axes of size 1 counts as one.
fn broadcast_sources(dag: &Dag) -> Vec<NodeId> {
    let mut sources = Vec::<NodeId>::new();
    for id in dag.ids() {
        let node = &dag[id];
        let is_broadcast = match node.op {
            Op::View(View::Broadcast) => true,
            Op::View(View::Reshape) => {
                let from = &dag[dag.operand(id)].shape;
                node.shape.ends_with(from) && node.shape.iter().rev().skip(from.len()).all(|&size| size == 1)
            }
            _ => false,
        };
        sources.push(if is_broadcast { sources[dag.operand(id).index()] } else { id });
    }
    sources
}

/// For each node, whether it reads or advances the state of the random generator, and is not itself a random op.
fn generator_nodes(trace: &Trace) -> Vec<bool> {
    let dag = &trace.dag;
    let mut is_generator = Vec::<bool>::new();
    for id in dag.ids() {
        is_generator.push(match dag[id].op {
            Op::Read(number) => [SEED, DRAWS].contains(&&*trace.variables[number].port.name),
            _ if dag[id].op.stream().is_some() => false,
            _ => dag.operands(id).iter().any(|operand| is_generator[operand.index()]),
        });
    }
    is_generator
}

/// For each node, whether it is a `uniform` on the next unused random stream, which the reader picks by default.
fn default_streams(dag: &Dag) -> Vec<bool> {
    let mut next_stream = 0;
    let mut is_default = Vec::new();
    for id in dag.ids() {
        is_default.push(matches!(dag[id].op, Op::Uniform { stream, .. } if stream == next_stream));
        if let Some(stream) = dag[id].op.stream() {
            next_stream = next_stream.max(stream + 1);
        }
    }
    is_default
}

fn list(dtype: DType, values: &HostTensor, detail: Detail) -> String {
    // The hash has to be that of the values which the text would have.
    let values = in_type(values, dtype);
    let is_truncated = detail == Detail::Brief && values.len() > SHORT_ELEMENTS;
    let mut list = " values=[".to_owned();
    for (index, bytes) in values.bytes().chunks_exact(dtype.size()).enumerate() {
        list += if index == 0 { "" } else { ", " };
        if is_truncated && index == 4 {
            let digest = short_hash([values.bytes()]);
            _ = write!(list, ".. {} in all, sha256 {digest:016x}", values.len());
            break;
        }
        list += &number::print(dtype, bytes);
    }
    list + "]"
}

/// Names values after their scope or call, with a counter for each such stem, so that an edit renames few other values.
#[derive(Default)]
struct NameGenerator<'a> {
    ports: HashSet<&'a str>,
    taken: HashSet<String>,
    counts: HashMap<String, usize>,
}

impl NameGenerator<'_> {
    fn next(&mut self, port: Option<&String>, origin: &Origin) -> String {
        if let Some(port) =
            port.filter(|port| !port.is_empty() && port.chars().all(is_name_char) && self.taken.insert((*port).clone()))
        {
            return port.clone();
        }
        let label = origin.scope.rsplit('/').next().filter(|scope| !scope.is_empty()).unwrap_or(&origin.call);
        let mut stem = if origin.phase == Phase::Backward { "d_" } else { "" }.to_owned();
        stem.extend(
            label.chars().take(STEM_CHARACTERS).map(|character| if is_name_char(character) { character } else { '_' }),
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
        Self::with_values_in(None, trace, detail)
    }

    pub(super) fn with_values_in(values_file: Option<&ValuesFile>, trace: &Trace, detail: Detail) -> Self {
        let dag = &trace.dag;
        let writer = StatementWriter { trace, detail, values_file, broadcast_sources: broadcast_sources(&trace.dag) };
        let effects = writer.effects();
        let ops = writer.listed_ops(&effects);

        let ports = dag.ids().filter_map(|id| writer.port(id)).map(String::as_str).collect();
        let mut names = NameGenerator { ports, ..NameGenerator::default() };
        let mut statement_indices = vec![0; dag.len()];
        ops.iter().rev().enumerate().for_each(|(index, (id, ..))| statement_indices[id.index()] = index);
        let resolve = |rest: Vec<NodeFragment>| {
            let each = rest.into_iter().map(|fragment| match fragment {
                NodeFragment::Node(id) => Fragment::Value(statement_indices[id.index()]),
                NodeFragment::Text(text) => Fragment::Text(text),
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
            let stream = if let Op::Uniform { stream, .. } = node.op { Some(stream) } else { None };
            let defines = Some((name, format!("{}{:?}", node.dtype, node.shape)));
            Statement {
                defines,
                word,
                port: port.cloned(),
                rest: resolve(rest),
                origin: node.origin.clone(),
                round: node.round,
                node: Some(id),
                stream,
            }
        });
        let effects = effects.into_iter().map(|EffectStatement { word, port, rest, origin }| Statement {
            defines: None,
            word,
            port,
            rest: resolve(rest),
            origin: origin.clone(),
            round: Round::NONE,
            node: None,
            stream: None,
        });
        Self { statements: ops.chain(effects).collect() }
    }

    /// One statement, such as `%y: f32[8] = mul %x, 0.5`.
    pub fn line(&self, index: usize) -> String {
        let statement = &self.statements[index];
        let mut line = statement.defines.as_ref().map_or(String::new(), |(name, kind)| format!("%{name}: {kind} = "));
        line += statement.word;
        for fragment in &statement.rest {
            match fragment {
                Fragment::Value(index) => {
                    line.extend(["%", self.statements[*index].defines.as_ref().map_or("", |(name, _)| name)])
                }
                Fragment::Text(text) => line += text,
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
        for (index, Statement { word, origin, round, .. }) in self.statements.iter().enumerate() {
            let closes = ["set", "output", "print"].contains(word);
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
            text.extend([if closes { "" } else { "  " }, &self.line(index), "\n"]);
        }
        text
    }
}
