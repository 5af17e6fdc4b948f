//! Joins two neighbouring sums or products into one instruction. Such an op costs its loads and its store, and the
//! pair needs neither for the value in between. Each op still rounds on its own.

use super::registers::Registers;
use crate::base::DType;
use crate::compile::{Effect, Expr, Kernel, ValueId};
use crate::graph::Binary;

/// `(a inner b) outer c`, or `c outer (a inner b)` if it `is_swapped`.
#[derive(Clone, Copy)]
pub(super) struct Pair {
    inner: Binary,
    outer: Binary,
    is_swapped: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Role {
    Single,
    /// Its only user computes it.
    Inner,
    /// With `a`, `b` and `c`.
    Outer(Pair, [ValueId; 3]),
}

/// The role of each value.
pub(super) fn find(kernel: &Kernel) -> Vec<Role> {
    let (values, mut uses) = (&kernel.values, vec![0; kernel.values.len()]);
    let operands = values.iter().map(|value| value.expr.operands()).chain(kernel.effects.iter().map(Effect::operands));
    operands.flatten().for_each(|id| uses[id] += 1);
    let simple = |id: ValueId| match values[id].expr {
        Expr::Binary(op @ (Binary::Add | Binary::Sub | Binary::Mul), a, b) if values[id].dtype == DType::F32 => {
            Some((op, a, b))
        }
        _ => None,
    };
    let mut roles = vec![Role::Single; values.len()];
    for id in 0..values.len() {
        let Some((outer, left, right)) = simple(id) else { continue };
        for (joined, c, is_swapped) in [(left, right, false), (right, left, true)] {
            if let (Some((inner, a, b)), Role::Single, 1) = (simple(joined), roles[joined], uses[joined])
                && values[joined].reach == values[id].reach
            {
                (roles[joined], roles[id]) = (Role::Inner, Role::Outer(Pair { inner, outer, is_swapped }, [a, b, c]));
                break;
            }
        }
    }
    roles
}

impl Pair {
    #[inline(always)]
    pub fn compute(self, registers: &mut Registers<'_>, to: usize, from: [usize; 3], len: usize) {
        macro_rules! after {
            ($inner:tt) => {
                match (self.outer, self.is_swapped) {
                    (Binary::Add, _) => registers.zip3(to, from, len, |a: f32, b: f32, c: f32| (a $inner b) + c),
                    (Binary::Sub, false) => registers.zip3(to, from, len, |a: f32, b: f32, c: f32| (a $inner b) - c),
                    (Binary::Sub, true) => registers.zip3(to, from, len, |a: f32, b: f32, c: f32| c - (a $inner b)),
                    _ => registers.zip3(to, from, len, |a: f32, b: f32, c: f32| (a $inner b) * c),
                }
            };
        }
        match self.inner {
            Binary::Add => after!(+),
            Binary::Sub => after!(-),
            _ => after!(*),
        }
    }
}
