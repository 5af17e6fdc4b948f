//! The keywords and settings of the ops in a `.rfn` file. A coarse op has its own, in its file under `graph/coarse/`.

use super::number;
use super::syntax::{Parsed, StatementArgs, SyntaxError, Token};
use crate::base::{DType, Shape, Value, nearest};
use crate::graph::{Binary, Coarse, Compare, Op, Reduce, Setting, SettingReader, Unary, View};

/// The keywords of values that have no operands.
pub(super) const LEAVES: [&str; 10] =
    ["input", "scalar", "param", "state", "data", "table", "constant", "fill", "iota", "uniform"];

/// The keywords of the ops that have settings, and that are neither reductions nor coarse.
const WITH_SETTINGS: [&str; 5] = ["permute", "slice", "concat", "gather", "slice_scatter"];

fn plain_ops() -> impl Iterator<Item = Op> {
    let others = [Op::Detach, Op::Cast, Op::Select, Op::Gate, Op::View(View::Reshape), Op::View(View::Broadcast)];
    (Binary::ALL.iter().copied().map(Op::Binary).chain(others))
        .chain(Unary::ALL.iter().copied().filter(|op| op.approximation_error(0.0, 0.0).is_none()).map(Op::Unary))
        .chain(Compare::ALL.iter().copied().map(Op::Compare))
}

/// The op for `keyword`, whose first operand has `rank` axes. It takes the op's settings out of `arguments`.
pub(super) fn op<'t>(keyword: Token<'t>, arguments: &mut StatementArgs<'t>, rank: usize) -> Parsed<Op> {
    let mut settings = StatementSettings { keyword, arguments, rank };
    if let Some(op) = plain_ops().find(|op| op.name() == keyword.text) {
        return Ok(op);
    }
    if let Some(op) = Coarse::read(keyword.text, &mut settings) {
        return op.map(Op::Coarse);
    }
    if let Some(&kind) = Reduce::ALL.iter().find(|kind| kind.name() == keyword.text) {
        let token = settings.arguments.require(keyword, "axes")?;
        return match settings.axes(token)?[..] {
            ref axes @ [first, ..] if axes.iter().copied().eq(first..first + axes.len()) => {
                Ok(Op::Reduce { kind, axes: first..first + axes.len() })
            }
            _ => Err(token.error("expected neighbouring axes, in order; `permute` others first")),
        };
    }
    Ok(match keyword.text {
        "permute" => {
            let order = settings.arguments.require(keyword, "order")?;
            Op::View(View::Permute(settings.axes(order)?))
        }
        "slice" => Op::View(View::Slice {
            axis: settings.axis()?,
            start: settings.integer("start")?.unwrap_or(0),
            step: settings.integer("step")?.unwrap_or(1),
        }),
        "concat" => Op::Concat { axis: settings.axis()? },
        "gather" => Op::Gather { axis: settings.axis()? },
        "slice_scatter" => Op::SliceScatter { axis: settings.axis()? },
        "custom" => return Err(keyword.error("a custom op's code is in its program, so no file can hold one")),
        _ => {
            let words = plain_ops().map(|op| op.name()).chain(Reduce::ALL.iter().map(|kind| kind.name()));
            let hint = nearest(keyword.text, words.chain(LEAVES).chain(WITH_SETTINGS).chain(Coarse::words()));
            let hint = hint.map_or(String::new(), |hint| format!("; did you mean `{hint}`?"));
            return Err(keyword.error(format!("there is no such op{hint}")));
        }
    })
}

/// The ` key=value` pairs of a coarse op.
pub(super) fn print_settings(op: &Coarse) -> String {
    let pairs = op.settings().into_iter().map(|(key, setting)| match setting {
        Setting::Word(word) => format!(" {key}={word}"),
        Setting::Integer(integer) => format!(" {key}={integer}"),
        Setting::Pair(pair) => format!(" {key}={pair:?}"),
        Setting::Float(value) => format!(" {key}={}", number::print_value(DType::F64, value)),
        Setting::Text(text) => format!(" {key}={text:?}"),
    });
    pairs.collect()
}

pub(super) fn missing_type(keyword: Token<'_>) -> SyntaxError {
    keyword.error(format!("`{0}` needs the type of its result, as in `%y: f32[2, 3] = {0} ..`", keyword.text))
}

/// The `key=value` pairs that follow `keyword`, whose first operand has `rank` axes.
struct StatementSettings<'a, 't> {
    keyword: Token<'t>,
    arguments: &'a mut StatementArgs<'t>,
    rank: usize,
}

impl StatementSettings<'_, '_> {
    fn resolve_axis(&self, token: Token<'_>, axis: i64) -> Parsed<usize> {
        match self.rank as i64 {
            rank if (-rank..rank).contains(&axis) => Ok(axis.rem_euclid(rank) as usize),
            rank => Err(token.error(format!("there is no axis {axis} among the {rank} of the first operand"))),
        }
    }

    fn axes(&self, token: Token<'_>) -> Parsed<Shape> {
        token.integers()?.into_iter().map(|axis| self.resolve_axis(token, axis)).collect()
    }
}

impl SettingReader for StatementSettings<'_, '_> {
    type Error = SyntaxError;

    fn operand_count(&self) -> usize {
        self.arguments.operands.len()
    }

    fn axis(&mut self) -> Parsed<usize> {
        let token = self.arguments.require(self.keyword, "axis")?;
        self.resolve_axis(token, token.integer()?)
    }

    fn integer<T: std::str::FromStr>(&mut self, key: &str) -> Parsed<Option<T>> {
        self.arguments.take(key).map(Token::integer).transpose()
    }

    fn pair(&mut self, key: &str) -> Parsed<Option<[usize; 2]>> {
        let Some(token) = self.arguments.take(key) else { return Ok(None) };
        token.integers()?.try_into().map(Some).map_err(|_| token.error("expected two numbers"))
    }

    fn float(&mut self, key: &str) -> Parsed<Option<Value>> {
        self.arguments.take(key).map(|token| element(DType::F64, token)).transpose()
    }

    fn choice(&mut self, key: &str, words: &[&str]) -> Parsed<Option<usize>> {
        let Some(token) = self.arguments.take(key) else { return Ok(None) };
        let (last, others) = words.split_last().expect("there is a choice");
        let chosen = words.iter().position(|&word| word == token.text);
        chosen.map(Some).ok_or_else(|| token.error(format!("expected `{}` or `{last}`", others.join("`, `"))))
    }

    fn missing(&self, key: &str) -> SyntaxError {
        self.keyword.missing_setting(key)
    }
}

/// A single number of this type.
pub(super) fn element(dtype: DType, token: Token<'_>) -> Parsed<Value> {
    let bytes = &mut [0; 8][..dtype.size()];
    number::parse(dtype, token.text, bytes).map_err(|reason| token.error(reason))?;
    Ok(Value::read(dtype, bytes))
}
