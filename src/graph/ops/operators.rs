//! Rust's operators on tensors and variables.

use std::ops::{
    Add, AddAssign, BitAnd, BitOr, BitXor, Div, DivAssign, Mul, MulAssign, Neg, Not, Rem, RemAssign, Sub, SubAssign,
};

use crate::graph::{Binary, Operand, Tensor, Term, Unary, Var};

macro_rules! operator {
    ($trait:ident $method:ident $op:ident for $($handle:ident)*) => {$(
        impl<'g, R: Operand<'g>> $trait<R> for $handle<'g> {
            type Output = Tensor<'g>;

            #[track_caller]
            fn $method(self, other: R) -> Tensor<'g> {
                self.graph().binary(Binary::$op, Term::of(self), Term::of(other))
            }
        }
    )*};
}

// Only `f64` may stand on the left: with a second float type, `(2.0 * x).relu()` would not compile.
macro_rules! literal_operator {
    ($trait:ident $method:ident for $($handle:ident)*) => {$(
        impl<'g> $trait<$handle<'g>> for f64 {
            type Output = Tensor<'g>;

            #[track_caller]
            fn $method(self, other: $handle<'g>) -> Tensor<'g> {
                other.graph().binary(Binary::$trait, Term::of(self), Term::of(other))
            }
        }
    )*};
}

macro_rules! arithmetic {
    ($($trait:ident $method:ident $assign_trait:ident $assign:ident),*) => {$(
        operator!($trait $method $trait for Tensor Var);
        literal_operator!($trait $method for Tensor Var);

        /// Points the handle at a new tensor. The old one keeps its value.
        impl<'g, R: Operand<'g>> $assign_trait<R> for Tensor<'g> {
            #[track_caller]
            fn $assign(&mut self, other: R) {
                *self = $trait::$method(*self, other);
            }
        }
    )*};
}

arithmetic!(
    Add add AddAssign add_assign,
    Sub sub SubAssign sub_assign,
    Mul mul MulAssign mul_assign,
    Div div DivAssign div_assign,
    Rem rem RemAssign rem_assign
);
operator!(BitAnd bitand And for Tensor Var);
operator!(BitOr bitor Or for Tensor Var);

macro_rules! exclusive_or {
    ($($handle:ident)*) => {$(
        impl<'g, R: Operand<'g>> BitXor<R> for $handle<'g> {
            type Output = Tensor<'g>;

            #[track_caller]
            fn bitxor(self, other: R) -> Tensor<'g> {
                let graph = self.graph();
                let own = Term::of(self);
                let other = Term::of(other);
                let mask = |term: Term<'g>| term.to_tensor(graph)?.expect_mask();
                graph.call("xor", || Ok(mask(own)?.ne(mask(other)?)))
            }
        }
    )*};
}

exclusive_or!(Tensor Var);

impl Neg for Tensor<'_> {
    type Output = Self;

    #[track_caller]
    fn neg(self) -> Self {
        self.unary(Unary::Neg)
    }
}

impl<'g> Neg for Var<'g> {
    type Output = Tensor<'g>;

    #[track_caller]
    fn neg(self) -> Tensor<'g> {
        -self.get()
    }
}

impl Not for Tensor<'_> {
    type Output = Self;

    #[track_caller]
    fn not(self) -> Self {
        self.unary(Unary::Not)
    }
}

impl<'g> Not for Var<'g> {
    type Output = Tensor<'g>;

    #[track_caller]
    fn not(self) -> Tensor<'g> {
        !self.get()
    }
}
