//! C++ for the scalar expressions of a fused kernel. The loop counters are `p`, the point, and `r`, the step of its lane.

use std::collections::HashMap;

use super::vectorize::{AccessPattern, Vectorizer};
use crate::base::DType;
use crate::codegen::cpp::{Cpp, CppType, Infix};
use crate::compile::{Atom, Effect, Expr, FusedKernel, Index, POINT, ValueId};
use crate::graph::{Binary, Compare, Unary};

/// Where a thread holds a value.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Register {
    /// In a constant, which is declared where it is computed.
    Scalar,
    /// In an element of an array that has been declared before: one for each element `j` of a vector, for each of the
    /// thread's iterations `i`, or for both.
    PerElement,
    PerIteration,
    PerIterationAndElement,
}

pub(super) fn counter_name(counter: usize) -> &'static str {
    if counter == POINT { "p" } else { "r" }
}

pub(super) struct ExprPrinter<'a> {
    kernel: &'a FusedKernel,
    pub vectorizer: Vectorizer<'a>,
    /// For each value.
    pub registers: Vec<Register>,
    /// The registers that hold what some loads give, as it lies in memory.
    pub preloaded: HashMap<ValueId, Cpp>,
}

impl<'a> ExprPrinter<'a> {
    pub fn new(kernel: &'a FusedKernel, vector: usize) -> Self {
        Self {
            kernel,
            vectorizer: Vectorizer::new(kernel, vector),
            registers: vec![Register::Scalar; kernel.values.len()],
            preloaded: HashMap::new(),
        }
    }

    /// The register that holds a value.
    pub fn name(&self, id: ValueId) -> Cpp {
        let subscripts = match self.registers[id] {
            Register::Scalar => "",
            Register::PerElement => "[j]",
            Register::PerIteration => "[i]",
            Register::PerIterationAndElement => "[i][j]",
        };
        Cpp::atom(format_args!("v{id}{subscripts}"), self.kernel.values[id].dtype)
    }

    /// The statement that gives a value's register its contents.
    pub fn assignment(&self, id: ValueId, value: &Cpp) -> String {
        let name = self.name(id);
        assert_eq!(name.ty(), value.ty(), "a value has the type of its register");
        match self.registers[id] {
            Register::Scalar => format!("const {} {name} = {value};", name.ty()),
            Register::PerElement | Register::PerIteration | Register::PerIterationAndElement => {
                format!("{name} = {value};")
            }
        }
    }

    pub fn index(&self, index: &Index) -> Cpp {
        self.index_at(index, false)
    }

    /// At the current element, or `at_start` of its vector. The arithmetic is unsigned: a negative term wraps, and the sum
    /// comes out right.
    fn index_at(&self, index: &Index, at_start: bool) -> Cpp {
        let has_offset = index.offset() != 0 || index.terms().is_empty();
        let mut sum = has_offset.then(|| Cpp::atom(format_args!("idx({})", index.offset()), CppType::Index));
        for (atom, factor) in index.terms() {
            let atom = self.atom(atom, at_start);
            let term = if factor.abs() == 1 { atom } else { atom.with_number(Infix::Mul, factor.unsigned_abs()) };
            sum = Some(match (sum, *factor < 0) {
                (None, false) => term,
                (None, true) => Cpp::atom(0, CppType::Index).infix(Infix::Sub, &term),
                (Some(sum), false) => sum.infix(Infix::Add, &term),
                (Some(sum), true) => sum.infix(Infix::Sub, &term),
            });
        }
        sum.expect("it has an offset or a term")
    }

    fn atom(&self, atom: &Atom, at_start: bool) -> Cpp {
        let pattern = self.vectorizer.of_atom(atom);
        match *atom {
            Atom::Axis { axis, .. } if at_start && pattern == AccessPattern::Contiguous => {
                Cpp::atom(format_args!("{}0", counter_name(axis)), CppType::Index)
            }
            // NVRTC would divide again for each element of a vector.
            Atom::Digit { .. } if !at_start && self.vectorizer.is_vector() && pattern != AccessPattern::Strided => {
                let start = self.atom(atom, true);
                if pattern == AccessPattern::Broadcast {
                    start
                } else {
                    start.infix(Infix::Add, &Cpp::atom("j", CppType::Index))
                }
            }
            // It would not see either that some neighbours share such a digit, and with it all that depends on that.
            Atom::Digit { ref of, divisor, size } if !at_start && self.vectorizer.splits_vector(atom) => {
                let within = Cpp::atom("j", CppType::Index).with_number(Infix::Div, divisor as u64);
                if atom.wraps() {
                    return within.with_number(Infix::Rem, size as u64);
                }
                self.index_at(of, true).with_number(Infix::Div, divisor as u64).infix(Infix::Add, &within)
            }
            Atom::Axis { axis, .. } => Cpp::atom(counter_name(axis), CppType::Index),
            Atom::Value { value, .. } => self.name(value).cast(CppType::Index),
            Atom::Digit { ref of, divisor, size } => {
                let number = self.index_at(of, at_start);
                let quotient = if divisor > 1 { number.with_number(Infix::Div, divisor as u64) } else { number };
                if atom.wraps() { quotient.with_number(Infix::Rem, size as u64) } else { quotient }
            }
        }
    }

    /// An element of a parameter's buffer.
    pub fn element(&self, param: usize, index: &Cpp) -> Cpp {
        Cpp::atom(format_args!("a{param}[{index}]"), self.kernel.params[param].dtype())
    }

    /// Any value but a reduction.
    pub fn value(&self, id: ValueId) -> Cpp {
        let dtype = self.kernel.values[id].dtype;
        let name = |id: &ValueId| self.name(*id);
        match &self.kernel.values[id].expr {
            Expr::Literal(value) => Cpp::literal(*value, dtype),
            Expr::Number(param) => Cpp::atom(format_args!("a{param}"), DType::I64).bits_as(dtype),
            Expr::Load { param, index } => match self.preloaded.get(&id) {
                Some(register) => register.widened(),
                None => self.element(*param, &self.index(index)).widened(),
            },
            Expr::Position(index) => self.index(index).cast(dtype),
            Expr::Convert(x) if dtype == DType::I64 => Cpp::call("to_i64", &[&name(x)], dtype),
            Expr::Convert(x) => name(x).cast(dtype),
            Expr::Narrow(to, x) if *to == DType::BF16 => Cpp::call("round_bf16", &[&name(x)], dtype),
            Expr::Narrow(to, x) => name(x).narrowed(*to).widened(),
            Expr::Unary(op, x) => unary(*op, &name(x)),
            Expr::Binary(op, a, b) => binary(*op, &name(a), &name(b)),
            Expr::Compare(op, a, b) => {
                let operator = match op {
                    Compare::Eq => Infix::Eq,
                    Compare::Ne => Infix::Ne,
                    Compare::Lt => Infix::Lt,
                    Compare::Le => Infix::Le,
                };
                name(a).infix(operator, &name(b))
            }
            Expr::Select(mask, a, b) => name(mask).select(&name(a), &name(b)),
            Expr::Uniform { seed, counter, position, precision, shift: Some(shift) } => {
                let function = format!("packed_uniform<{precision}>");
                Cpp::call(&function, &[&name(seed), &name(counter), &name(position), &name(shift)], dtype)
            }
            Expr::Uniform { seed, counter, position, precision, shift: None } => {
                let function = format!("uniform<{}, {precision}>", CppType::from(dtype));
                Cpp::call(&function, &[&name(seed), &name(counter), &name(position)], dtype)
            }
            Expr::Reduce(..) => unreachable!("a reduction is a loop, not an expression"),
        }
    }

    /// The statement of an effect.
    pub fn effect(&self, effect: &Effect) -> String {
        match *effect {
            Effect::Store { param, ref index, value, .. } => {
                let element = self.element(param, &self.index(index));
                format!("{element} = {};", self.name(value).stored_as(element.dtype()))
            }
            Effect::Check { failed, key, witness, .. } => {
                format!("if ({}) fail(latch, {}, {});", self.name(failed), self.name(key), self.name(witness))
            }
        }
    }
}

fn unary(op: Unary, x: &Cpp) -> Cpp {
    let dtype = x.dtype();
    let call = |function| Cpp::call(function, &[x], dtype);
    let wrapping_neg = || Cpp::atom(0, CppType::U64).infix(Infix::Sub, &x.cast(CppType::U64));
    match op {
        Unary::Not => x.prefixed('!'),
        Unary::Neg if dtype.is_float() => x.prefixed('-'),
        Unary::Neg => wrapping_neg().cast(dtype),
        Unary::Abs if dtype.is_float() => call("fabs"),
        Unary::Abs => x.with_number(Infix::Lt, 0).select(&wrapping_neg(), &x.cast(CppType::U64)).cast(dtype),
        Unary::Round => call("rint"),
        Unary::Log2 => call("binary_log"),
        Unary::Log10 => call("decimal_log"),
        Unary::Lgamma => call("log_gamma"),
        Unary::Rsqrt => Cpp::atom(1, dtype).infix(Infix::Div, &call("sqrt")),
        // CUDA or the prelude has a function of the op's name.
        _ => call(op.name()),
    }
}

pub(super) fn binary(op: Binary, a: &Cpp, b: &Cpp) -> Cpp {
    let dtype = a.dtype();
    let operator = match op {
        Binary::Add => Infix::Add,
        Binary::Sub => Infix::Sub,
        Binary::Mul => Infix::Mul,
        Binary::Div if dtype.is_float() => Infix::Div,
        Binary::Div => return Cpp::call("floor_div", &[a, b], dtype),
        Binary::And => Infix::And,
        Binary::Or => Infix::Or,
        Binary::Rem | Binary::Pow | Binary::Atan2 | Binary::Max | Binary::Min => {
            return Cpp::call(op.name(), &[a, b], dtype);
        }
    };
    // Signed overflow is undefined in C++, and ours wraps.
    let arithmetic = if dtype == DType::I64 { CppType::U64 } else { dtype.into() };
    a.cast(arithmetic).infix(operator, &b.cast(arithmetic)).cast(dtype)
}
