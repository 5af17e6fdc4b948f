//! C++ for single expressions.

use std::collections::HashMap;

use crate::base::{DType, Value};
use crate::compile::{Atom, Effect, Expr, Index, Kernel, POINT, Param, ValueId};
use crate::graph::{Binary, Compare, Unary};

/// The type of an element in memory. For a wide type, it is also the type of a register.
pub(super) fn type_name(dtype: DType) -> &'static str {
    match dtype {
        DType::F32 => "float",
        DType::F64 => "double",
        DType::BF16 | DType::F16 => "u16",
        DType::I32 => "int",
        DType::I64 => "i64",
        DType::U8 => "u8",
        DType::Bool => "bool",
    }
}

pub(super) fn literal(value: Value, dtype: DType) -> String {
    match (value, dtype) {
        (Value::Float(x), DType::F32) if x.is_finite() => format!("{:?}f", x as f32),
        (Value::Float(x), DType::F32) => format!("__uint_as_float({:#x}u)", (x as f32).to_bits()),
        (Value::Float(x), _) if x.is_finite() => format!("{x:?}"),
        (Value::Float(x), _) => format!("__longlong_as_double((i64){:#x}ull)", x.to_bits()),
        (Value::Int(x), DType::Bool) => (x != 0).to_string(),
        (Value::Int(i64::MIN), _) => "(i64)(1ull << 63)".to_owned(),
        (Value::Int(x), _) => format!("{x}ll"),
    }
}

pub(super) fn widen(dtype: DType, stored: &str) -> String {
    match dtype {
        DType::BF16 | DType::F16 => format!("from_{dtype}({stored})"),
        _ => stored.to_owned(),
    }
}

pub(super) fn narrow(dtype: DType, wide: &str) -> String {
    match dtype {
        DType::BF16 | DType::F16 => format!("to_{dtype}({wide})"),
        DType::I32 | DType::U8 => format!("({}){wide}", type_name(dtype)),
        _ => wide.to_owned(),
    }
}

/// Like [`narrow`], for a value that has been rounded already.
pub(super) fn stored(dtype: DType, wide: &str) -> String {
    if dtype == DType::BF16 { format!("(u16)(__float_as_uint({wide}) >> 16)") } else { narrow(dtype, wide) }
}

/// Writes the expressions of one kernel, given the C++ name of each value.
pub(super) struct Printer<'a> {
    pub kernel: &'a Kernel,
    pub names: Vec<String>,
    /// The registers that hold what some loads give.
    pub fetched: HashMap<ValueId, String>,
}

impl Printer<'_> {
    /// Arithmetic is unsigned: a negative term wraps, and the sum comes out right.
    pub fn index(&self, index: &Index) -> String {
        let mut text = if index.offset() != 0 || index.terms().is_empty() {
            format!("idx({})", index.offset())
        } else {
            String::new()
        };
        for (atom, factor) in index.terms() {
            text += match (text.is_empty(), *factor < 0) {
                (true, false) => "",
                (true, true) => "0 - ",
                (false, false) => " + ",
                (false, true) => " - ",
            };
            text += &match atom {
                Atom::Axis { axis: POINT, .. } => "p".to_owned(),
                Atom::Axis { .. } => "r".to_owned(),
                Atom::Value { value, .. } => format!("idx({})", self.names[*value]),
                Atom::Digit { of, divisor, size } => {
                    let whole = self.index(of);
                    let whole = if whole.contains(' ') { format!("({whole})") } else { whole };
                    let shifted = if *divisor > 1 { format!("{whole} / {divisor}") } else { whole };
                    if atom.wraps() { format!("{shifted} % {size}") } else { shifted }
                }
            };
            if factor.abs() != 1 {
                text += &format!(" * {}", factor.abs());
            }
        }
        text
    }

    pub fn stored_type(&self, param: usize) -> DType {
        match self.kernel.params[param] {
            Param::Buffer { dtype, .. } => dtype,
            Param::Number => DType::I64,
        }
    }

    /// Any value but a reduction.
    pub fn value(&self, id: ValueId) -> String {
        let dtype = self.kernel.values[id].dtype;
        let name = |id: &ValueId| self.names[*id].as_str();
        match &self.kernel.values[id].expr {
            Expr::Literal(value) => literal(*value, dtype),
            Expr::Number(param) => format!("a{param}"),
            Expr::Load { param, .. } if self.fetched.contains_key(&id) => {
                widen(self.stored_type(*param), &self.fetched[&id])
            }
            Expr::Load { param, index } => widen(self.stored_type(*param), &format!("a{param}[{}]", self.index(index))),
            Expr::Position(index) => self.index(index),
            Expr::Convert(x) if dtype == DType::I64 => format!("to_i64({})", name(x)),
            Expr::Convert(x) => format!("({}){}", type_name(dtype), name(x)),
            Expr::Narrow(DType::BF16, x) => format!("round_bf16({})", name(x)),
            Expr::Narrow(to, x) => widen(*to, &narrow(*to, name(x))),
            Expr::Unary(op, x) => unary(*op, dtype, name(x)),
            Expr::Binary(op, a, b) => binary(*op, dtype, name(a), name(b)),
            Expr::Compare(op, a, b) => {
                let symbol = match op {
                    Compare::Eq => "==",
                    Compare::Ne => "!=",
                    Compare::Lt => "<",
                    Compare::Le => "<=",
                };
                format!("{} {symbol} {}", name(a), name(b))
            }
            Expr::Select(mask, a, b) => format!("{} ? {} : {}", name(mask), name(a), name(b)),
            Expr::Uniform { seed, draw, place, precision } => {
                format!("uniform<{}, {precision}>({}, {}, {})", type_name(dtype), name(seed), name(draw), name(place))
            }
            Expr::Reduce(..) => unreachable!("a reduction is a loop, not an expression"),
        }
    }

    pub fn effect(&self, effect: &Effect) -> String {
        let names = &self.names;
        match effect {
            Effect::Store { param, index, value, .. } => {
                format!("a{param}[{}] = {};", self.index(index), stored(self.stored_type(*param), &names[*value]))
            }
            Effect::Check { failed, key, witness, .. } => {
                format!("if ({}) fail(latch, {}, {});", names[*failed], names[*key], names[*witness])
            }
        }
    }
}

fn unary(op: Unary, dtype: DType, x: &str) -> String {
    match (op, dtype.is_float()) {
        (Unary::Not, _) => format!("!{x}"),
        (Unary::Neg, true) => format!("-{x}"),
        (Unary::Neg, false) => format!("0 - (u64){x}"),
        (Unary::Abs, true) => format!("fabs({x})"),
        (Unary::Abs, false) => format!("{x} < 0 ? 0 - (u64){x} : (u64){x}"),
        (Unary::Round, _) => format!("rint({x})"),
        (Unary::Rsqrt, _) => format!("1 / sqrt({x})"),
        _ => format!("{}({x})", op.name()),
    }
}

pub(super) fn binary(op: Binary, dtype: DType, a: &str, b: &str) -> String {
    let symbol = match op {
        Binary::Add => "+",
        Binary::Sub => "-",
        Binary::Mul => "*",
        Binary::Div if dtype.is_float() => "/",
        Binary::Div => return format!("floor_div({a}, {b})"),
        Binary::And => "&",
        Binary::Or => "|",
        Binary::Rem | Binary::Pow | Binary::Atan2 | Binary::Max | Binary::Min => {
            return format!("{}({a}, {b})", op.name());
        }
    };
    // Signed overflow is undefined in C++, and ours wraps.
    if dtype == DType::I64 { format!("(u64){a} {symbol} (u64){b}") } else { format!("{a} {symbol} {b}") }
}
