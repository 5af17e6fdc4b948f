//! A matmul with an epilogue: the work that a GEMM can do on its result. Only the compiler makes this op.

use super::{Backprop, Coarse, CoarseOp, Cost, matmul};
use crate::base::Value;
use crate::graph::infer::{Declared, Inferred, Misfit, require};
use crate::graph::naive::{ErrorModel, Evaluated, floats};
use crate::graph::{GELU_TANH, Node, Precision, Recorded, Setting, SettingReader, Tensor, TensorType};

/// `left · right + bias + addend`, rounded once, for two matrices.
///
/// Operands: left, right, then a bias with one element for each column, then an addend of the result's size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Epilogue {
    pub part: EpiloguePart,
    pub precision: Precision,
    pub bias: bool,
    pub addend: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum EpiloguePart {
    Sum,
    /// `gelu_tanh` of the sum.
    Gelu,
    /// The sum of each row of the left operand: a bias's gradient, beside its weight's.
    RowSums,
}

impl CoarseOp for Epilogue {
    fn name(&self) -> &'static str {
        match self.part {
            EpiloguePart::Sum => "matmul",
            EpiloguePart::Gelu => "gelu_tanh",
            EpiloguePart::RowSums => "sum",
        }
    }

    fn signature(&self) -> &'static str {
        "takes two matrices of one type, then any bias, then any addend"
    }

    fn result_type(&self, operands: &[&Node], _: Declared<'_>) -> Inferred {
        let [left, right, terms @ ..] = operands else { return Err(Misfit::Operands) };
        let [m, k] = left.dims()?;
        let [depth, n] = right.dims()?;
        let counts = self.bias.then_some(n).into_iter().chain(self.addend.then_some(m * n));
        require(k == depth && terms.iter().map(|term| term.count()).eq(counts))?;
        require(operands.iter().all(|operand| operand.dtype == left.dtype))?;
        Ok(TensorType::new(left.dtype, &[m, if self.part == EpiloguePart::RowSums { 1 } else { n }]))
    }

    fn cost(&self, operands: &[&Node], results: &[&Node]) -> Cost {
        // Only matrices count. A bias and the row sums are small beside them.
        let matrices = [&operands[..2], &operands[2 + usize::from(self.bias)..]].concat();
        let is_matrix = |part: &&Node| part.op != Self { part: EpiloguePart::RowSums, ..*self }.into();
        let results: Vec<_> = results.iter().copied().filter(is_matrix).collect();
        Cost::of_moving(&matrices, &results).with_flops(matmul::flops(operands[0], operands[1]))
    }

    fn words() -> Vec<&'static str> {
        Vec::new()
    }

    fn read<R: SettingReader>(_: usize, _: &mut R) -> Result<Self, R::Error> {
        unreachable!("it has no words")
    }

    fn settings(&self) -> Vec<(&'static str, Setting)> {
        let of_matmul = (self.part != EpiloguePart::Sum).then_some(("epilogue_of", Setting::Word("matmul")));
        let terms = [Setting::flag("bias", self.bias), Setting::flag("addend", self.addend)];
        [of_matmul].into_iter().chain(terms).chain([Setting::precision(self.precision)]).flatten().collect()
    }

    fn gradient<'g>(&self, _: Backprop<'_, 'g>, _: usize) -> Recorded<Option<Tensor<'g>>> {
        unreachable!("the compiler makes it after all gradients are taken")
    }

    fn evaluate(&self, operands: &[Evaluated<'_>], _: &Node) -> Vec<Value> {
        if self.part == EpiloguePart::RowSums {
            let (left, values) = operands[0];
            return floats(values.chunks(left.shape[1]).map(|row| row.iter().map(|value| value.float()).sum()));
        }
        let mut sums = matmul::multiply(operands[0], operands[1]);
        for (_, terms) in &operands[2..] {
            sums.iter_mut().zip(terms.iter().cycle()).for_each(|(sum, term)| *sum += term.float());
        }
        if self.part == EpiloguePart::Gelu {
            let [a, b] = GELU_TANH;
            sums.iter_mut().for_each(|x| *x /= 1.0 + (-a * (*x + b * x.powi(3))).exp());
        }
        floats(sums)
    }

    fn error_model(&self, operands: &[Evaluated<'_>], _: &Node, _: bool) -> ErrorModel {
        // The bias and the addend are two more terms.
        let depth = operands[0].0.shape[1] + 2;
        match self.part {
            EpiloguePart::Gelu => ErrorModel::GeluOfDot { sum: Self { part: EpiloguePart::Sum, ..*self }, depth },
            EpiloguePart::Sum | EpiloguePart::RowSums => ErrorModel::Dot { depth },
        }
    }

    fn precision(&self) -> Option<Precision> {
        Some(self.precision)
    }

    fn first_part(&self) -> Option<Coarse> {
        Some(Coarse::Epilogue(Self { part: EpiloguePart::Sum, ..*self }))
    }
}
