//! Typed C++ expressions. Each knows its type and its precedence, which decide its conversions and its parentheses.

use std::fmt;

use crate::base::{DType, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CppType {
    /// An element as it lies in memory. For a wide type, that is also how a register holds it.
    Element(DType),
    /// A position in a buffer: `idx`, which a kernel defines as an unsigned type that is large enough.
    Index,
    U32,
    U64,
}

impl From<DType> for CppType {
    fn from(dtype: DType) -> Self {
        Self::Element(dtype)
    }
}

impl fmt::Display for CppType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Element(DType::F32) => "float",
            Self::Element(DType::F64) => "double",
            Self::Element(DType::BF16 | DType::F16) => "u16",
            Self::Element(DType::I32) => "int",
            Self::Element(DType::I64) => "i64",
            Self::Element(DType::U8) => "u8",
            Self::Element(DType::Bool) => "bool",
            Self::Index => "idx",
            Self::U32 => "u32",
            Self::U64 => "u64",
        })
    }
}

/// How tightly an expression binds, from the loosest on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Precedence {
    Conditional,
    BitOr,
    BitAnd,
    Equality,
    Relational,
    Shift,
    Additive,
    Multiplicative,
    Prefix,
    Postfix,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Infix {
    Or,
    And,
    Eq,
    Ne,
    Lt,
    Le,
    ShiftRight,
    Add,
    Sub,
    Mul,
    Div,
    Rem,
}

impl Infix {
    fn syntax(self) -> (&'static str, Precedence) {
        match self {
            Self::Or => ("|", Precedence::BitOr),
            Self::And => ("&", Precedence::BitAnd),
            Self::Eq => ("==", Precedence::Equality),
            Self::Ne => ("!=", Precedence::Equality),
            Self::Lt => ("<", Precedence::Relational),
            Self::Le => ("<=", Precedence::Relational),
            Self::ShiftRight => (">>", Precedence::Shift),
            Self::Add => ("+", Precedence::Additive),
            Self::Sub => ("-", Precedence::Additive),
            Self::Mul => ("*", Precedence::Multiplicative),
            Self::Div => ("/", Precedence::Multiplicative),
            Self::Rem => ("%", Precedence::Multiplicative),
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Cpp {
    text: String,
    ty: CppType,
    precedence: Precedence,
}

impl fmt::Display for Cpp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl Cpp {
    /// A variable, a member, an element of an array, or a number without a sign.
    pub fn atom(text: impl fmt::Display, ty: impl Into<CppType>) -> Self {
        Self { text: text.to_string(), ty: ty.into(), precedence: Precedence::Postfix }
    }

    pub fn call(function: &str, arguments: &[&Self], ty: impl Into<CppType>) -> Self {
        let arguments: Vec<_> = arguments.iter().map(|argument| argument.text.as_str()).collect();
        Self::atom(format_args!("{function}({})", arguments.join(", ")), ty)
    }

    /// A value of a wide type, with all of its bits.
    pub fn literal(value: Value, dtype: DType) -> Self {
        let x = value.float();
        let text = match dtype {
            DType::F32 if x.is_finite() => format!("{:?}f", x as f32),
            DType::F32 => format!("__uint_as_float({:#x}u)", (x as f32).to_bits()),
            DType::F64 if x.is_finite() => format!("{x:?}"),
            DType::F64 => format!("__longlong_as_double((i64){:#x}ull)", x.to_bits()),
            DType::I64 if value.int() == i64::MIN => "(i64)(1ull << 63)".to_owned(),
            DType::I64 => format!("{}ll", value.int()),
            DType::Bool => value.is_true().to_string(),
            DType::BF16 | DType::F16 | DType::I32 | DType::U8 => unreachable!("registers hold wide types"),
        };
        Self { text, ty: dtype.into(), precedence: Precedence::Prefix }
    }

    pub fn ty(&self) -> CppType {
        self.ty
    }

    /// The type of an expression that is an element.
    pub fn dtype(&self) -> DType {
        let CppType::Element(dtype) = self.ty else { unreachable!("`{self}` is no element") };
        dtype
    }

    /// The text, in parentheses unless it binds at least as tightly as `precedence`.
    fn binding(&self, precedence: Precedence) -> String {
        if self.precedence >= precedence { self.text.clone() } else { format!("({self})") }
    }

    pub fn cast(&self, ty: impl Into<CppType>) -> Self {
        let ty = ty.into();
        if ty == self.ty {
            return self.clone();
        }
        Self { text: format!("({ty}){}", self.binding(Precedence::Prefix)), ty, precedence: Precedence::Prefix }
    }

    /// The value of a wide type whose bits this integer holds.
    pub fn bits_as(&self, dtype: DType) -> Self {
        match dtype {
            DType::F32 => Self::call("__uint_as_float", &[&self.cast(CppType::U32)], dtype),
            DType::F64 => Self::call("__longlong_as_double", &[self], dtype),
            DType::I64 | DType::Bool => self.cast(dtype),
            DType::BF16 | DType::F16 | DType::I32 | DType::U8 => unreachable!("registers hold wide types"),
        }
    }

    /// `-self` or `!self`.
    pub fn prefixed(&self, operator: char) -> Self {
        Self {
            text: format!("{operator}{}", self.binding(Precedence::Postfix)),
            precedence: Precedence::Prefix,
            ..*self
        }
    }

    /// Both sides have one type, so C++ converts neither.
    pub fn infix(&self, operator: Infix, right: &Self) -> Self {
        assert_eq!(self.ty, right.ty, "the operands of {operator:?} have one type");
        let (symbol, precedence) = operator.syntax();
        let compares = matches!(precedence, Precedence::Equality | Precedence::Relational);
        // Operators of one precedence group from the left.
        let right = if right.precedence > precedence { right.text.clone() } else { format!("({right})") };
        let text = format!("{} {symbol} {right}", self.binding(precedence));
        Self { text, ty: if compares { DType::Bool.into() } else { self.ty }, precedence }
    }

    /// [`infix`](Self::infix), with a number of this expression's type on the right.
    pub fn with_number(&self, operator: Infix, number: u64) -> Self {
        self.infix(operator, &Self::atom(number, self.ty))
    }

    /// `self ? then : otherwise`.
    pub fn select(&self, then: &Self, otherwise: &Self) -> Self {
        assert!(self.ty == DType::Bool.into() && then.ty == otherwise.ty, "a select is well typed");
        let text = format!("{} ? {then} : {otherwise}", self.binding(Precedence::BitOr));
        Self { text, ty: then.ty, precedence: Precedence::Conditional }
    }

    /// An element in its wide type.
    pub fn widened(&self) -> Self {
        match self.dtype() {
            DType::BF16 => Self::call("from_bf16", &[self], DType::F32),
            DType::F16 => Self::call("from_f16", &[self], DType::F32),
            DType::I32 | DType::U8 => self.cast(DType::I64),
            DType::F32 | DType::F64 | DType::I64 | DType::Bool => self.clone(),
        }
    }

    /// A value of a wide type as an element of `dtype`, rounded or wrapped.
    pub fn narrowed(&self, dtype: DType) -> Self {
        assert_eq!(self.dtype(), dtype.wide(), "a value is narrowed from its own wide type");
        match dtype {
            DType::BF16 => Self::call("to_bf16", &[self], dtype),
            DType::F16 => Self::call("to_f16", &[self], dtype),
            DType::I32 | DType::U8 | DType::F32 | DType::F64 | DType::I64 | DType::Bool => self.cast(dtype),
        }
    }

    /// [`narrowed`](Self::narrowed) for a value that has been rounded already, so that a `bf16` is just its upper half.
    pub fn stored_as(&self, dtype: DType) -> Self {
        if dtype != DType::BF16 {
            return self.narrowed(dtype);
        }
        Self::call("__float_as_uint", &[self], CppType::U32).with_number(Infix::ShiftRight, 16).cast(dtype)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parentheses_follow_precedence() {
        let [a, b] = ["a", "b"].map(|name| Cpp::atom(name, CppType::Index));
        let sum = a.infix(Infix::Add, &b);
        assert_eq!(sum.with_number(Infix::Div, 4).with_number(Infix::Rem, 3).to_string(), "(a + b) / 4 % 3");
        assert_eq!(sum.infix(Infix::Sub, &sum).to_string(), "a + b - (a + b)");
        assert_eq!(sum.cast(DType::I64).to_string(), "(i64)(a + b)");
        assert_eq!(Cpp::literal(Value::Float(-1.0), DType::F32).prefixed('-').to_string(), "-(-1.0f)");
        assert_eq!(a.infix(Infix::Lt, &b).select(&sum, &a).prefixed('-').to_string(), "-(a < b ? a + b : a)");
    }

    #[test]
    #[should_panic(expected = "have one type")]
    fn types_do_not_mix() {
        Cpp::atom("a", DType::F32).infix(Infix::Add, &Cpp::atom("b", DType::F64));
    }
}
