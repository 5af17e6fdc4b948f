//! Arithmetic, comparisons, logic and casts.

use crate::base::{DType, Value};
use crate::graph::operand::broadcast_together;
use crate::graph::{Binary, CheckKind, Compare, Graph, Mistake, Op, Operand, Recorded, Tensor, Term, Unary};

/// The type that an op on floats promotes `dtype` to.
pub(super) fn float_or_f32(dtype: DType) -> DType {
    if dtype.is_float() { dtype } else { DType::F32 }
}

/// The logical op that an arithmetic op means on booleans, if there is one.
fn on_booleans(op: Binary) -> Binary {
    match op {
        Binary::Mul | Binary::Min => Binary::And,
        Binary::Add | Binary::Max => Binary::Or,
        _ => op,
    }
}

/// The result type of `op` on operands that are promoted to `common`.
fn binary_dtype(op: Binary, common: DType) -> Recorded<DType> {
    match op {
        Binary::Div | Binary::Atan2 => Ok(float_or_f32(common)),
        _ if op.accepts(common) => Ok(common),
        Binary::Pow => Err(Mistake::dtype("a float, or an integer base under a literal of at least 0", common)),
        Binary::And | Binary::Or => Err(Mistake::dtype("bool", common)),
        _ => Err(Mistake::dtype("a number type", common)),
    }
}

impl Term<'_> {
    /// Whether this is a single number that is not of the result's type. Arithmetic takes it in the wide type, since it
    /// may not fit a 16-bit float where the result does, as in `x * 65536.0`.
    fn is_number_beside(self, dtype: DType) -> bool {
        !matches!(self, Term::Tensor(tensor) if tensor.ndim() > 0 || tensor.dtype() == dtype)
    }
}

impl Graph {
    /// Applies `op` in `dtype`, after broadcasting.
    fn apply_as<'g>(&'g self, op: Op, dtype: DType, a: Term<'g>, b: Term<'g>) -> Recorded<Tensor<'g>> {
        self.apply(op, &broadcast_together([a.to(self, dtype)?, b.to(self, dtype)?])?)
    }

    /// A binary op under PyTorch's type rules.
    #[track_caller]
    pub(super) fn binary<'g>(&'g self, op: Binary, a: Term<'g>, b: Term<'g>) -> Tensor<'g> {
        self.call(op.name(), || {
            let common = a.common_dtype(b);
            let op = if common == DType::Bool { on_booleans(op) } else { op };
            let dtype = binary_dtype(op, common)?;
            if op == Binary::Rem && dtype.is_integer() {
                self.require_divisor(b, dtype)?;
            }
            let has_number = a.is_number_beside(dtype) || b.is_number_beside(dtype);
            let wide = if dtype.is_float() && has_number { dtype.wide() } else { dtype };
            Ok(self.apply_as(Op::Binary(op), wide, a, b)?.cast(dtype))
        })
    }

    fn require_divisor<'g>(&'g self, divisor: Term<'g>, dtype: DType) -> Recorded<()> {
        match divisor {
            Term::Literal(value) if value.is_true() => Ok(()),
            Term::Literal(_) => Err(Mistake::argument("an integer cannot be divided by 0")),
            Term::Tensor(_) => self.fail_where(CheckKind::Divisor, divisor.to(self, dtype)?.eq(0), None),
        }
    }

    #[track_caller]
    fn compare<'g>(&'g self, call: &'static str, op: Compare, a: impl Operand<'g>, b: impl Operand<'g>) -> Tensor<'g> {
        let a = Term::of(a);
        let b = Term::of(b);
        self.call(call, || {
            // Integers compare as `i64`, so that a literal outside the range of their own type keeps its value.
            let dtype = Some(a.common_dtype(b)).filter(|dtype| dtype.is_float()).unwrap_or(DType::I64);
            self.apply_as(Op::Compare(op), dtype, a, b)
        })
    }
}

macro_rules! unary {
    ($($(#[$doc:meta])* $method:ident $op:ident)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $method(self) -> Self {
            self.unary(Unary::$op)
        }
    )*};
}

macro_rules! binary {
    ($($(#[$doc:meta])* $method:ident $op:ident)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $method(self, other: impl Operand<'g>) -> Self {
            self.graph().binary(Binary::$op, Term::of(self), Term::of(other))
        }
    )*};
}

impl<'g> Tensor<'g> {
    #[track_caller]
    pub(super) fn unary(self, op: Unary) -> Self {
        self.graph().call(op.name(), || {
            let dtype = self.inspect(|node| node.dtype)?;
            let operand = match op {
                _ if op.accepts(dtype) => self,
                Unary::Not => return Err(Mistake::dtype("bool", dtype)),
                Unary::Neg => return Err(Mistake::dtype("a number type", dtype)),
                Unary::Abs | Unary::Sign | Unary::Floor | Unary::Ceil | Unary::Round | Unary::Trunc => return Ok(self),
                _ => self.cast(DType::F32),
            };
            self.graph().apply(Op::Unary(op), &[operand])
        })
    }

    unary! {
        /// The absolute value.
        abs Abs
        /// -1, 0 or 1. NaN gives 0.
        sign Sign
        /// Rounds down.
        floor Floor
        /// Rounds up.
        ceil Ceil
        /// Rounds to the nearest integer, and halves to the even one.
        round Round
        /// Rounds towards zero.
        trunc Trunc
        /// `e` to the power of each element.
        exp Exp
        /// `exp(x) - 1`, accurate near 0.
        expm1 Expm1
        /// The natural logarithm.
        log Log
        /// `log(1 + x)`, accurate near 0.
        log1p Log1p
        /// The logarithm to base 2, exact at the powers of 2.
        log2 Log2
        /// The logarithm to base 10, exact at the powers of 10.
        log10 Log10
        /// The square root.
        sqrt Sqrt
        /// `1 / sqrt(x)`.
        rsqrt Rsqrt
        /// The sine, of radians.
        sin Sin
        /// The cosine, of radians.
        cos Cos
        /// The tangent, of radians.
        tan Tan
        /// The inverse sine.
        asin Asin
        /// The inverse cosine.
        acos Acos
        /// The inverse tangent.
        atan Atan
        /// The hyperbolic sine.
        sinh Sinh
        /// The hyperbolic cosine.
        cosh Cosh
        /// The hyperbolic tangent.
        tanh Tanh
        /// The error function.
        erf Erf
        /// `1 - erf(x)`, accurate for large `x`.
        erfc Erfc
        /// The inverse of [`erf`](Self::erf).
        erfinv Erfinv
        /// The logarithm of the gamma function's absolute value.
        lgamma Lgamma
        /// The inverse hyperbolic sine.
        asinh Asinh
        /// The inverse hyperbolic cosine.
        acosh Acosh
        /// The inverse hyperbolic tangent.
        atanh Atanh
        /// `1 / (1 + exp(-x))`.
        sigmoid Sigmoid
    }

    binary! {
        /// The larger of each pair, or NaN if either is. Equal elements share the gradient.
        maximum Max
        /// The smaller of each pair, or NaN if either is. Equal elements share the gradient.
        minimum Min
        /// The angle of the point whose y is this tensor and whose x is `other`.
        atan2 Atan2
        /// The remainder of [`floor_divide`](Self::floor_divide), with the divisor's sign. Also `%`.
        remainder Rem
    }

    /// Divides and rounds down. An integer divisor of 0 fails the launch.
    #[track_caller]
    pub fn floor_divide(self, other: impl Operand<'g>) -> Self {
        let graph = self.graph();
        let a = Term::of(self);
        let b = Term::of(other);
        graph.call("floor_divide", || match a.common_dtype(b) {
            dtype @ (DType::I32 | DType::I64 | DType::U8) => {
                graph.require_divisor(b, dtype).and_then(|()| graph.apply_as(Op::Binary(Binary::Div), dtype, a, b))
            }
            dtype @ (DType::F16 | DType::BF16 | DType::F32 | DType::F64) => {
                let [a, b] = [a, b].map(|term| {
                    let rounded = if term.is_number_beside(dtype) { dtype.wide() } else { dtype };
                    Ok(term.to(graph, rounded)?.cast(dtype.wide()))
                });
                let [a, b] = broadcast_together([a?, b?])?;
                Ok(a.floored_quotient(b).cast(dtype))
            }
            DType::Bool => Err(Mistake::dtype("a number type", DType::Bool)),
        })
    }

    /// Python's `//` on floats. `floor(a / b)` would be one too large if the quotient rounds up to an integer, so this
    /// first subtracts the remainder of the truncated division, which is exact.
    fn floored_quotient(self, divisor: Self) -> Self {
        let magnitude = self.abs() % divisor.abs();
        let truncated = (self - self.lt(0).if_else(-magnitude, magnitude)) / divisor;
        let is_rounded_up = magnitude.ne(0) & (self.lt(0) ^ divisor.lt(0));
        let near = is_rounded_up.if_else(truncated - 1, truncated);
        let whole = (near - near.floor()).gt(0.5).if_else(near.ceil(), near);
        // The plain quotient gives a zero its sign, and is the result for a divisor of zero.
        (whole.eq(0) | divisor.eq(0)).if_else(self / divisor, whole).floor()
    }

    /// `%` on integers of one shape, for a caller that has a better message for a divisor of 0.
    pub(super) fn unchecked_remainder(self, divisor: Self) -> Recorded<Self> {
        self.graph().apply(Op::Binary(Binary::Rem), &[self, divisor])
    }

    /// Raises to a power. Integers stay integers under a non-negative integer literal.
    #[track_caller]
    pub fn pow(self, exponent: impl Operand<'g>) -> Self {
        let exponent = Term::of(exponent);
        self.graph().call("pow", || {
            Ok(match (exponent, exponent.literal()) {
                (Term::Literal(Value::Int(power @ 0..)), _) if self.dtype().is_integer() => self.pow_by_squaring(power),
                (_, Some(power @ (1.0 | 2.0))) => self.cast(float_or_f32(self.dtype())).pow_by_squaring(power as i64),
                (_, Some(3.0)) => self.cast(float_or_f32(self.dtype())).widened(|x| Ok(x.pow_by_squaring(3)))?,
                (_, Some(0.5)) => self.sqrt(),
                (_, Some(-0.5)) => self.rsqrt(),
                (_, Some(-1.0)) => self.reciprocal(),
                _ => self.graph().binary(Binary::Pow, Term::of(self), exponent),
            })
        })
    }

    fn pow_by_squaring(self, power: i64) -> Self {
        match power {
            0 => self.ones_like(),
            1 => self,
            _ if power % 2 == 0 => self.pow_by_squaring(power / 2).square(),
            _ => self.pow_by_squaring(power - 1) * self,
        }
    }

    /// Each element times itself.
    #[track_caller]
    pub fn square(self) -> Self {
        self.graph().call("square", || Ok(self * self))
    }

    /// `1 / x`.
    #[track_caller]
    pub fn reciprocal(self) -> Self {
        self.graph().call("reciprocal", || Ok(1.0 / self))
    }

    /// Limits each element to `low..=high`. An element on a bound keeps its whole gradient.
    #[track_caller]
    pub fn clamp(self, low: impl Operand<'g>, high: impl Operand<'g>) -> Self {
        self.graph().call("clamp", || Ok(self.clamp_min(low).clamp_max(high)))
    }

    /// Raises each element to at least `low`.
    #[track_caller]
    pub fn clamp_min(self, low: impl Operand<'g>) -> Self {
        self.graph().call("clamp_min", || Ok(self.clamped(self.lt(low), Term::of(low))))
    }

    /// Lowers each element to at most `high`.
    #[track_caller]
    pub fn clamp_max(self, high: impl Operand<'g>) -> Self {
        self.graph().call("clamp_max", || Ok(self.clamped(self.gt(high), Term::of(high))))
    }

    /// `bound` where `beyond` holds, and also where the bound is NaN.
    fn clamped(self, beyond: Self, bound: Term<'g>) -> Self {
        match bound {
            Term::Tensor(tensor) => (beyond | tensor.isnan()).if_else(bound, self),
            Term::Literal(value) if value.float().is_nan() => self + bound,
            Term::Literal(_) => beyond.if_else(bound, self),
        }
    }

    /// Where the elements are equal.
    #[track_caller]
    pub fn eq(self, other: impl Operand<'g>) -> Self {
        self.graph().compare("eq", Compare::Eq, self, other)
    }

    /// Where the elements differ.
    #[track_caller]
    pub fn ne(self, other: impl Operand<'g>) -> Self {
        self.graph().compare("ne", Compare::Ne, self, other)
    }

    /// Where this tensor is less than `other`.
    #[track_caller]
    pub fn lt(self, other: impl Operand<'g>) -> Self {
        self.graph().compare("lt", Compare::Lt, self, other)
    }

    /// Where this tensor is at most `other`.
    #[track_caller]
    pub fn le(self, other: impl Operand<'g>) -> Self {
        self.graph().compare("le", Compare::Le, self, other)
    }

    /// Where this tensor is greater than `other`.
    #[track_caller]
    pub fn gt(self, other: impl Operand<'g>) -> Self {
        self.graph().compare("gt", Compare::Lt, other, self)
    }

    /// Where this tensor is at least `other`.
    #[track_caller]
    pub fn ge(self, other: impl Operand<'g>) -> Self {
        self.graph().compare("ge", Compare::Le, other, self)
    }

    /// Where the elements are NaN.
    #[track_caller]
    pub fn isnan(self) -> Self {
        self.graph().call("isnan", || Ok(self.ne(self)))
    }

    /// Where the elements are infinite.
    #[track_caller]
    pub fn isinf(self) -> Self {
        self.graph().call("isinf", || Ok(self.abs().eq(f64::INFINITY)))
    }

    /// Where the elements are neither NaN nor infinite.
    #[track_caller]
    pub fn isfinite(self) -> Self {
        self.graph().call("isfinite", || Ok(self.abs().lt(f64::INFINITY)))
    }

    /// Where both are non-zero. For two masks, `&` is the same.
    #[track_caller]
    pub fn logical_and(self, other: Self) -> Self {
        self.graph().call("logical_and", || Ok(self.cast(DType::Bool) & other.cast(DType::Bool)))
    }

    /// Where either is non-zero. For two masks, `|` is the same.
    #[track_caller]
    pub fn logical_or(self, other: Self) -> Self {
        self.graph().call("logical_or", || Ok(self.cast(DType::Bool) | other.cast(DType::Bool)))
    }

    /// Where exactly one is non-zero. For two masks, `^` is the same.
    #[track_caller]
    pub fn logical_xor(self, other: Self) -> Self {
        self.graph().call("logical_xor", || Ok(self.cast(DType::Bool).ne(other.cast(DType::Bool))))
    }

    /// Where the elements are zero. For a mask, `!` is the same.
    #[track_caller]
    pub fn logical_not(self) -> Self {
        self.graph().call("logical_not", || Ok(!self.cast(DType::Bool)))
    }

    /// `then` where this mask is true and `otherwise` elsewhere: PyTorch's `where`.
    #[track_caller]
    #[doc(alias = "where")]
    pub fn if_else(self, then: impl Operand<'g>, otherwise: impl Operand<'g>) -> Self {
        let graph = self.graph();
        let then = Term::of(then);
        let otherwise = Term::of(otherwise);
        graph.call("if_else", || {
            let dtype = then.common_dtype(otherwise);
            let operands =
                broadcast_together([self.expect_mask()?, then.to(graph, dtype)?, otherwise.to(graph, dtype)?])?;
            graph.apply(Op::Select, &operands)
        })
    }

    /// This tensor with `value`, in this tensor's type, wherever `mask` is true.
    #[track_caller]
    pub fn masked_fill(self, mask: Self, value: impl Operand<'g>) -> Self {
        let graph = self.graph();
        graph.call("masked_fill", || {
            let mask = graph.own(mask)?.expand_to(&self.dims()?)?;
            Ok(mask.if_else(Term::of(value).to(graph, self.dtype())?, self))
        })
    }

    /// Converts to another type. Floats become integers by truncation, and NaN becomes 0; integers
    /// that do not fit wrap. Anything but zero is true.
    #[track_caller]
    pub fn cast(self, dtype: DType) -> Self {
        self.graph().call("cast", || {
            let dims = self.dims()?;
            if dtype == self.dtype() { Ok(self) } else { self.graph().push(Op::Cast, dtype, &dims, &[self]) }
        })
    }

    /// PyTorch's name for [`cast`](Self::cast).
    #[track_caller]
    pub fn to(self, dtype: DType) -> Self {
        self.cast(dtype)
    }

    pub(crate) fn expect_mask(self) -> Recorded<Self> {
        let dtype = self.inspect(|node| node.dtype)?;
        if dtype == DType::Bool { Ok(self) } else { Err(Mistake::dtype("bool", dtype)) }
    }
}
