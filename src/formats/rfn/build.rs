//! Records the statements of a `.rfn` file into a graph.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use super::syntax::{LineCursor, Parsed, StatementArgs, SyntaxError, Token};
use super::values_file::ValuesReader;
use super::vocabulary::{self, element};
use super::{MAX_BYTES, VERSION, number, too_large};
use crate::base::random::Packing;
use crate::base::{DType, Error, HostTensor, Label, Result, Shape, Site, Value, nearest, shape};
use crate::graph::{
    CheckKind, Fan, Graph, Init, Misfit, Mistake, NodeId, Op, Origin, Phase, Recorded, Role, Round, Table, Tensor,
    TensorType, Var, View,
};

pub(super) const MAX_LINES: usize = 1 << 22;
/// The limit on each part of an `@` line, which is copied into the report of every op below it.
pub(super) const MAX_HEADER_BYTES: usize = 1 << 10;

/// `folder` is where the files lie that the text may name.
pub(super) fn graph(file: &str, folder: Option<&Path>, text: &str) -> Result<Graph> {
    let lines =
        || text.trim_start_matches('\u{feff}').split('\n').flat_map(|line| line.trim_end_matches('\r').split('\r'));
    if text.len() > MAX_BYTES || lines().nth(MAX_LINES + 1).is_some() {
        return Err(Error::InvalidFile { path: file.into(), reason: too_large() });
    }
    let graph = Graph::new();
    let mut reader = GraphReader {
        graph: &graph,
        file: file.into(),
        section: FileSection::BeforeVersion,
        header: None,
        values: HashMap::new(),
        variables: HashMap::new(),
        tables: HashMap::new(),
        claimed: HashSet::new(),
        node_lines: Vec::new(),
        values_files: ValuesReader::new(folder),
    };
    let mut last_number = 1;
    let mut last_line = "";
    for (number, line) in (1..).zip(lines()) {
        let mut cursor = LineCursor::new(line);
        if !cursor.is_at_end() {
            reader.line(number as u32, cursor).map_err(|error| error.into_error(file, number, line))?;
            reader.node_lines.push((graph.node_count(), number));
            last_number = number;
            last_line = line;
        }
    }
    let reason = match reader.section {
        FileSection::AfterEnd => {
            let Some((id, reason)) = graph.loop_fault() else { return Ok(graph) };
            let number = reader.node_lines.partition_point(|&(count, _)| count <= id.index());
            let number = reader.node_lines[number].1;
            let line = lines().nth(number - 1).unwrap_or_default();
            return Err(SyntaxError { span: 0..line.len(), reason: reason.to_owned() }.into_error(file, number, line));
        }
        FileSection::BeforeVersion => format!("the text is empty; a graph starts with `rfn {VERSION}`"),
        FileSection::Body => "the last line is not `end`, so the file may be cut short".to_owned(),
    };
    Err(SyntaxError { span: last_line.len()..last_line.len(), reason }.into_error(file, last_number, last_line))
}

enum FileSection {
    BeforeVersion,
    Body,
    AfterEnd,
}

struct GraphReader<'g, 't> {
    graph: &'g Graph,
    file: Arc<str>,
    section: FileSection,
    /// The origin and the round that the last `@` line gave.
    header: Option<(Origin, Round)>,
    values: HashMap<&'t str, Tensor<'g>>,
    /// Keyed by `%name`, like `values` and `tables`.
    variables: HashMap<&'t str, Var<'g>>,
    tables: HashMap<&'t str, Table<'g>>,
    /// The names that have been declared or set, each with the kind of statement that did so.
    claimed: HashSet<(&'static str, String)>,
    /// How many nodes there were after each line, with its number.
    node_lines: Vec<(usize, usize)>,
    values_files: ValuesReader<'t>,
}

impl<'g, 't> GraphReader<'g, 't> {
    fn line(&mut self, number: u32, mut cursor: LineCursor<'t>) -> Parsed<()> {
        let site = Site::new(self.file.clone(), number);
        match self.section {
            FileSection::BeforeVersion => {
                if !cursor.eat("rfn") {
                    return Err(cursor.error(format!("a graph starts with `rfn {VERSION}`")));
                }
                let version = cursor.token("the format's version")?;
                if !(1..=VERSION).contains(&version.integer()?) {
                    return Err(version.error(format!(
                        "this Refrain reads versions 1 to {VERSION}; a later one needs a newer Refrain"
                    )));
                }
                self.section = FileSection::Body;
            }
            FileSection::AfterEnd => return Err(cursor.error("only comments may follow `end`")),
            FileSection::Body if cursor.eat("end") => self.section = FileSection::AfterEnd,
            FileSection::Body if cursor.eat("@") => self.header = Some(header(&mut cursor, site)?),
            FileSection::Body => {
                let first = cursor.token("a statement, such as `%y = exp %x`")?;
                let declared = (first.name().is_some() && cursor.eat(":")).then(|| cursor.tensor_type()).transpose()?;
                let declared = declared.map(|(dtype, shape)| TensorType { dtype, shape });
                let keyword = if first.name().is_some() {
                    cursor.expect("=").and_then(|()| cursor.token("an op"))?
                } else {
                    first
                };
                let (origin, round) = self.header.clone().unwrap_or_else(|| {
                    let call = Label::Shared(keyword.text.into());
                    (Origin { call, scope: "".into(), site, phase: Phase::Forward }, Round::NONE)
                });
                let graph = self.graph;
                graph.with_provenance(origin, round, || match first.name() {
                    Some(_) => self.define(first, declared, keyword, cursor.arguments()?),
                    None => self.effect(keyword, &mut cursor),
                })?;
            }
        }
        cursor.finish()
    }

    /// Turns a mistake in `result`, or one that the graph has kept, into an error at `token`.
    fn report_at<T>(&self, token: Token<'_>, result: Recorded<T>) -> Parsed<T> {
        let earlier = self.graph.check().err();
        match (result, earlier) {
            (_, Some(error)) => Err(token.error(error.without_place())),
            (Ok(value), None) => Ok(value),
            (Err(mistake), None) => Err(token.error(self.graph.describe(mistake))),
        }
    }

    /// Fails if `name` has been used by this `kind` of statement before.
    fn claim(&mut self, token: Token<'_>, kind: &'static str, name: &str) -> Parsed<()> {
        if self.claimed.insert((kind, name.to_owned())) {
            Ok(())
        } else {
            Err(token.error(format!("this name is {kind} twice")))
        }
    }

    fn table(&self, token: Token<'_>) -> Option<Table<'g>> {
        self.tables.get(token.name()?).copied()
    }

    fn value(&self, token: Token<'_>) -> Parsed<Tensor<'g>> {
        if self.table(token).is_some() {
            return Err(token.error("only a `gather` on axis 0 reads a table, and only a `put` writes it"));
        }
        let name = token.name().ok_or_else(|| token.error("expected a value, such as `%x`"))?;
        self.values.get(name).copied().ok_or_else(|| {
            let hint = nearest(name, self.values.keys().copied())
                .map_or(String::new(), |name| format!("; did you mean `%{name}`?"));
            token.error(format!("no line above defines this{hint}"))
        })
    }

    fn salt(&self, arguments: &mut StatementArgs<'t>) -> Parsed<Option<NodeId>> {
        let Some(token) = arguments.take("salt") else { return Ok(None) };
        let salt = Some(self.value(token)?).filter(|salt| salt.dtype() == DType::I64 && salt.ndim() == 0);
        self.report_at(token, salt.ok_or_else(|| token.error("expected an i64[]"))?.id()).map(Some)
    }

    /// Records `%name = op ..`.
    fn define(
        &mut self,
        target: Token<'t>,
        declared: Option<TensorType>,
        keyword: Token<'t>,
        mut arguments: StatementArgs<'t>,
    ) -> Parsed<()> {
        let name = &target.text[1..];
        if self.values.contains_key(name) {
            return Err(target.error("this value is defined twice"));
        }
        let value = if vocabulary::LEAVES.contains(&keyword.text) {
            if let Some(operand) = arguments.operands.first() {
                return Err(operand.error(format!("`{}` takes only settings, as `key=value`", keyword.text)));
            }
            self.leaf(target, declared.ok_or_else(|| vocabulary::missing_type(keyword))?, keyword, &mut arguments)?
        } else {
            self.computed(declared, keyword, &mut arguments)?
        };
        self.values.insert(name, value);
        arguments.finish(keyword)
    }

    /// Records a value that has no operands.
    fn leaf(
        &mut self,
        target: Token<'t>,
        TensorType { dtype, shape }: TensorType,
        keyword: Token<'t>,
        arguments: &mut StatementArgs<'t>,
    ) -> Parsed<Tensor<'g>> {
        let graph = self.graph;
        let op = match keyword.text {
            "iota" => Op::Iota,
            "fill" => Op::Literal(element(dtype, arguments.require(keyword, "value")?)?),
            "constant" => Op::Constant(match self.stored_values(dtype, &shape, keyword, arguments)? {
                Some(values) => values,
                None => elements(dtype, &shape, arguments.require(keyword, "values")?)?,
            }),
            "uniform" => {
                let stream = arguments.take("stream").map(Token::integer).transpose()?;
                let packing = match arguments.take("packing") {
                    None => Packing::None,
                    Some(word) if word.text == "neighbours" => Packing::Neighbours,
                    Some(word) if word.text == "scores" => Packing::Scores,
                    Some(word) => return Err(word.error("expected neighbours or scores")),
                };
                let drawn =
                    graph.with_salt(self.salt(arguments)?, || graph.uniform_from(stream, packing, dtype, &shape));
                return self.report_at(keyword, drawn);
            }
            _ => {
                let name = arguments.take("name").map_or(Ok(target.text[1..].to_owned()), Token::string)?;
                let role = [Role::Param, Role::State, Role::Data, Role::Table]
                    .into_iter()
                    .find(|role| role.name() == keyword.text);
                self.claim(target, if role.is_some() { "declared" } else { "given" }, &name)?;
                let value = match role {
                    Some(role) => {
                        let stored = self.stored_values(dtype, &shape, keyword, arguments)?.map(Init::Values);
                        let init = stored.map_or_else(|| init(dtype, &shape, keyword, arguments), Ok)?;
                        let variable = graph.user_variable(role, &name, dtype, &shape, init);
                        match role {
                            Role::Table => _ = self.tables.insert(&target.text[1..], Table(variable)),
                            _ => _ = self.variables.insert(&target.text[1..], variable),
                        }
                        variable.get()
                    }
                    None if keyword.text == "input" => graph.input(name, dtype, &shape[..]),
                    None if shape.is_empty() => graph.scalar(name, dtype),
                    None => return Err(keyword.error("a scalar has the shape `[]`; a tensor is an `input`")),
                };
                return self.report_at(keyword, Ok(value));
            }
        };
        self.report_at(keyword, graph.try_push(op, Some(&TensorType { dtype, shape }), &[]))?
            .map_err(|_| keyword.error("`iota` is i64"))
    }

    /// The values that `file=` and `key=` name, if the statement has those.
    fn stored_values(
        &mut self,
        dtype: DType,
        shape: &[usize],
        keyword: Token<'t>,
        arguments: &mut StatementArgs<'t>,
    ) -> Parsed<Option<HostTensor>> {
        let Some(file) = arguments.take("file") else { return Ok(None) };
        self.values_files.read(file, arguments.require(keyword, "key")?, dtype, shape).map(Some)
    }

    /// Records an op on operands, which it broadcasts first if the op allows that.
    fn computed(
        &self,
        declared: Option<TensorType>,
        keyword: Token<'t>,
        arguments: &mut StatementArgs<'t>,
    ) -> Parsed<Tensor<'g>> {
        let first = arguments.operands.first().copied();
        let table = first.and_then(|token| self.table(token)).filter(|_| keyword.text == "gather");
        let named = arguments.operands.iter().enumerate().map(|(position, &token)| match table {
            Some(table) if position == 0 => Ok(Some(table.0.get())),
            _ => token.name().map(|_| self.value(token)).transpose(),
        });
        let named = named.collect::<Parsed<Vec<_>>>()?;
        let op = vocabulary::op(keyword, arguments, named.first().copied().flatten().map_or(0, Tensor::ndim))?;
        let error = |misfit: Misfit| match misfit {
            Misfit::Undeclared => vocabulary::missing_type(keyword),
            Misfit::Operands => operands_error(keyword, &op, &named, declared.as_ref()),
        };
        let mut operands = Vec::new();
        if broadcasts(&op) {
            let common = common_type(&op, &named, declared.as_ref()).map_err(error)?;
            for (position, (&token, &value)) in arguments.operands.iter().zip(&named).enumerate() {
                let dtype = if op == Op::Select && position == 0 { DType::Bool } else { common.dtype };
                if op == Op::Gate && position == 0 {
                    operands.push(self.value(token)?);
                    continue;
                }
                let value = match value {
                    Some(value) => value,
                    None => self.report_at(token, self.graph.literal(element(dtype, token)?, dtype, &[]))?,
                };
                // The op itself does the last step of an explicit broadcast.
                let aligned = [vec![1; common.shape.len().saturating_sub(value.ndim())], value.shape()].concat();
                let shape = if op == Op::View(View::Broadcast) { &aligned } else { &common.shape[..] };
                operands.push(value.expand_to(shape).map_err(|_| error(Misfit::Operands))?);
            }
        } else {
            for (&token, &value) in arguments.operands.iter().zip(&named) {
                let table = value.filter(|_| op == Op::Gather { axis: 0 });
                operands.push(table.map_or_else(|| self.value(token), Ok)?);
            }
        }
        if op.stream().is_some() {
            let stream = self.graph.with_salt(self.salt(arguments)?, || self.graph.random_stream(op.stream()));
            operands.extend(self.report_at(keyword, stream)?.1);
        }
        self.report_at(keyword, self.graph.try_push(op.clone(), declared.as_ref(), &operands))?.map_err(error)
    }

    /// Records a `set`, `put`, `output`, `print` or `fail_if`.
    fn effect(&mut self, keyword: Token<'t>, cursor: &mut LineCursor<'t>) -> Parsed<()> {
        let graph = self.graph;
        let subject = match keyword.text {
            "set" | "put" | "output" | "print" => {
                Some(cursor.token("a name").and_then(|name| cursor.expect("=").map(|()| name))?)
            }
            "fail_if" => None,
            _ => {
                return Err(keyword
                    .error("a line starts with `%name`, `set`, `put`, `output`, `print`, `fail_if`, `@` or `end`"));
            }
        };
        let mut arguments = cursor.arguments()?;
        let [operand] = arguments.operands[..] else {
            return Err(keyword.error(format!("`{}` takes one value", keyword.text)));
        };
        let value = self.value(operand)?;
        let recorded = match subject {
            Some(name) if keyword.text == "set" => {
                let variable = name.name().and_then(|name| self.variables.get(name)).copied();
                let variable =
                    variable.ok_or_else(|| name.error("expected a `param`, `state` or `data` from a line above"))?;
                self.claim(name, "set", name.text)?;
                if value.shape() != variable.shape() {
                    return self
                        .report_at(operand, Err(Mistake::shape(format!("{:?}", variable.shape()), &value.shape())));
                }
                variable.set(value);
                Ok(())
            }
            Some(name) if keyword.text == "put" => {
                let table = self.table(name).ok_or_else(|| name.error("expected a `table` from a line above"))?;
                let count = self.report_at(operand, table.expect_rows("the values", value))?;
                let token = arguments.require(keyword, "rows")?;
                let rows = self.value(token)?;
                if rows.dtype() != DType::I64 || rows.shape() != [count] {
                    return Err(token.error(format!("expected i64[{count}], with a number for each row of the values")));
                }
                table.add_write(rows, value)
            }
            Some(name) => {
                let name = name.string()?;
                let taken = arguments.take("if").map(|flag| self.value(flag)).transpose()?;
                if keyword.text == "print" {
                    value.add_print(&name, taken)
                } else {
                    graph.output(&name, value);
                    taken.map_or(Ok(()), |taken| graph.try_flag(&name, taken))
                }
            }
            None => {
                let index = arguments.take("index").map(|index| self.value(index)).transpose()?;
                let size = if index.is_none() { arguments.take("size") } else { None };
                let size = size.map(|size| self.value(size)).transpose()?;
                let kind = match (index, arguments.take("because")) {
                    (None, None) if size.is_some() => {
                        CheckKind::Capacity { capacity: arguments.require(keyword, "capacity")?.integer()? }
                    }
                    (Some(_), None) => CheckKind::Index { bound: arguments.require(keyword, "bound")?.integer()? },
                    (None, Some(cause)) if cause.text == "not_finite" => CheckKind::Finite,
                    (None, Some(cause)) if cause.text == "zero_divisor" => CheckKind::Divisor,
                    (_, Some(cause)) => {
                        return Err(cause.error("expected `not_finite` or `zero_divisor`, and no `index`"));
                    }
                    (None, None) => CheckKind::Required { message: arguments.require(keyword, "message")?.string()? },
                };
                graph.try_check(kind, value, index.or(size))
            }
        };
        self.report_at(operand, recorded).and_then(|()| arguments.finish(keyword))
    }
}

/// Whether a file may give the op numbers as operands, and tensors that still have to be broadcast.
fn broadcasts(op: &Op) -> bool {
    matches!(op, Op::Binary(_) | Op::Compare(_) | Op::Select | Op::Gate | Op::View(View::Broadcast))
}

/// For an op that [`broadcasts`], the type of its literal operands and the shape that all operands are broadcast to. An
/// operand is `None` if it is a literal.
fn common_type(op: &Op, operands: &[Option<Tensor<'_>>], declared: Option<&TensorType>) -> Result<TensorType, Misfit> {
    let has_condition = matches!(op, Op::Select | Op::Gate);
    let named = operands.iter().skip(has_condition.into()).flatten().next().map(|operand| operand.dtype());
    match declared {
        // A comparison's own type says nothing of its operands.
        Some(result) if matches!(op, Op::Compare(_)) => {
            Ok(TensorType::new(named.ok_or(Misfit::Operands)?, &result.shape))
        }
        Some(result) => Ok(result.clone()),
        None => {
            let dtype = named.ok_or(Misfit::Undeclared)?;
            let mut shapes = operands.iter().flatten().map(|operand| operand.shape());
            let shape = shapes.try_fold(Shape::new(), |common, shape| shape::broadcast(&common, &shape));
            Ok(TensorType { dtype, shape: shape.ok_or(Misfit::Operands)? })
        }
    }
}

fn operands_error(
    keyword: Token<'_>,
    op: &Op,
    operands: &[Option<Tensor<'_>>],
    declared: Option<&TensorType>,
) -> SyntaxError {
    const LISTED: usize = 8;
    let describe =
        |x: &Option<Tensor<'_>>| x.map_or("a number".to_owned(), |x| format!("{}{:?}", x.dtype(), x.shape()));
    let types: Vec<_> = operands.iter().take(LISTED).map(describe).collect();
    let result = declared.map_or(String::new(), |result| format!(" to give {}{:?}", result.dtype, result.shape));
    keyword.error(format!("`{}` {}, but has ({}){result}", keyword.text, op.signature(), types.join(", ")))
}

/// `[gradient of | recomputed] call [in "scope"] [round 1] [at "file":12]`
fn header(cursor: &mut LineCursor<'_>, default_site: Site) -> Parsed<(Origin, Round)> {
    let backward = cursor.eat("gradient");
    let is_recomputed = if backward { cursor.expect("of").map(|()| false)? } else { cursor.eat("recomputed") };
    let call = cursor.token("the name of a call")?;
    if !call.text.chars().all(super::syntax::is_name_char) || ["gradient", "recomputed"].contains(&call.text) {
        return Err(call.error("expected the name of a call, as in `@ linear in \"scope\"`"));
    }
    let mut after = |keyword: &str, wanted: &str| cursor.eat(keyword).then(|| cursor.token(wanted)).transpose();
    let scope: Arc<str> = after("in", "a scope in quotes")?.map(Token::string).transpose()?.unwrap_or_default().into();
    let round = Round(after("round", "a number")?.map_or(Ok(is_recomputed.into()), Token::integer)?);
    let phase = match round {
        _ if backward => Phase::Backward,
        Round::NONE => Phase::Forward,
        _ => Phase::Recomputed,
    };
    let site = match after("at", "a file in quotes")?.map(Token::string).transpose()? {
        Some(file) => Site::new(file.into(), cursor.expect(":").and_then(|()| cursor.token("a line")?.integer())?),
        None => default_site,
    };
    let origin = Origin { call: Label::Shared(call.text.into()), scope, site, phase };
    if !has_short_header(&origin) {
        return Err(call.error(format!("a call, a scope or a file name has at most {MAX_HEADER_BYTES} bytes")));
    }
    Ok((origin, round))
}

pub(super) fn has_short_header(origin: &Origin) -> bool {
    [&origin.call, &*origin.scope, origin.site.file()].iter().all(|text| text.len() <= MAX_HEADER_BYTES)
}

fn elements(dtype: DType, shape: &[usize], list: Token<'_>) -> Parsed<HostTensor> {
    let mut bytes = Vec::new();
    list.each(|item| {
        let start = bytes.len();
        bytes.resize(start + dtype.size(), 0);
        number::parse(dtype, item.text, &mut bytes[start..]).map_err(|reason| item.error(reason))
    })?;
    let count = bytes.len() / dtype.size();
    if shape.iter().try_fold(1_usize, |count, &size| count.checked_mul(size)) != Some(count) {
        return Err(list.error(format!("{count} values do not fill the shape {shape:?}")));
    }
    Ok(HostTensor::from_bytes(dtype, &[count], bytes))
}

fn init(dtype: DType, shape: &[usize], keyword: Token<'_>, arguments: &mut StatementArgs<'_>) -> Parsed<Init> {
    let float = |token| element(DType::F64, token).map(Value::float);
    Ok(if let Some(name) = arguments.take("init") {
        named_init(name, arguments)?
    } else if let Some(value) = arguments.take("value") {
        match element(dtype, value)? {
            Value::Int(x) if Value::Float(x as f64).fit(dtype) != Some(Value::Int(x)) => {
                return Err(value.error("`value=` holds 53 significant bits; give this one with `values=[..]`"));
            }
            exact => Init::Constant(exact.float()),
        }
    } else if let Some(values) = arguments.take("values") {
        Init::Values(elements(dtype, shape, values)?)
    } else if let Some(low) = arguments.take("low") {
        Init::Uniform { low: float(low)?, high: float(arguments.require(keyword, "high")?)? }
    } else if let Some(mean) = arguments.take("mean") {
        Init::Normal { mean: float(mean)?, std: float(arguments.require(keyword, "std")?)? }
    } else if let Some(std) = arguments.take("std") {
        Init::Normal { mean: 0.0, std: float(std)? }
    } else {
        arguments.take("copy").map(Token::string).transpose()?.map_or(Init::Zeros, Init::CopyOf)
    })
}

/// `init=NAME`, whose settings have PyTorch's defaults.
fn named_init(name: Token<'_>, arguments: &mut StatementArgs<'_>) -> Parsed<Init> {
    let is_kaiming = name.text.starts_with("kaiming");
    let mode = match is_kaiming.then(|| arguments.take("mode")).flatten() {
        Some(mode) if mode.text == "fan_out" => Fan::Out,
        Some(mode) if mode.text != "fan_in" => return Err(mode.error("the modes are fan_in and fan_out")),
        _ => Fan::In,
    };
    let mut float =
        |key, default| arguments.take(key).map_or(Ok(default), |token| element(DType::F64, token).map(Value::float));
    Ok(match name.text {
        "trunc_normal" => Init::TruncNormal {
            mean: float("mean", 0.0)?,
            std: float("std", 1.0)?,
            low: float("low", -2.0)?,
            high: float("high", 2.0)?,
        },
        "xavier_uniform" => Init::XavierUniform { gain: float("gain", 1.0)? },
        "xavier_normal" => Init::XavierNormal { gain: float("gain", 1.0)? },
        "kaiming_uniform" => Init::KaimingUniform { gain: float("gain", 2_f64.sqrt())?, mode },
        "kaiming_normal" => Init::KaimingNormal { gain: float("gain", 2_f64.sqrt())?, mode },
        "orthogonal" => Init::Orthogonal { gain: float("gain", 1.0)? },
        _ => {
            let names = "trunc_normal, xavier_uniform, xavier_normal, kaiming_uniform, kaiming_normal and orthogonal";
            return Err(name.error(format!("the initialisers are {names}")));
        }
    })
}
