//! Scans: each element of the result combines all elements up to it. `ops/cumulative.rs` has the public methods.

use super::{Backprop, CoarseOp, Cost, Fold};
use crate::base::Value;
use crate::base::shape::Lanes;
use crate::graph::infer::{Declared, Inferred, exactly, is_wide_number, require};
use crate::graph::naive::{ErrorModel, Evaluated, elements};
use crate::graph::scalar::CompensatedSum;
use crate::graph::{Node, Recorded, Setting, SettingReader, Tensor};

/// The most roundings in a running sum, however long it is. A GPU has these within a warp's scan, and what a back end
/// carries along the lane is more exact than the type.
const MAX_ROUNDINGS: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scan {
    pub axis: usize,
    pub kind: ScanKind,
    /// Whether it runs from the end of the axis. Only the compiler makes such a scan, and only of a fold.
    pub reversed: bool,
}

/// Products and recurrences of floats are carried in `f64`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ScanKind {
    /// The running fold of one operand.
    Fold(Fold),
    /// `h[t] = factors[t] * h[t - 1] + terms[t]`, from `h[0] = terms[0]`. The operands are the terms and the factors.
    /// Its gradient is another one, and so is that of a running product, with no division by an element that may be 0.
    Linear,
}

impl ScanKind {
    const ALL: [Self; 4] = [Self::Fold(Fold::Sum), Self::Fold(Fold::Prod), Self::Fold(Fold::Max), Self::Linear];

    pub fn name(self) -> &'static str {
        match self {
            Self::Fold(fold) => ["cumsum", "cumprod", "cummax"][fold as usize],
            Self::Linear => "linear_recurrence",
        }
    }
}

impl Tensor<'_> {
    /// The running fold of this tensor, which has a wide type.
    pub(in crate::graph) fn scan(self, axis: usize, fold: Fold) -> Recorded<Self> {
        self.graph().apply(Scan { axis, kind: ScanKind::Fold(fold), reversed: false }, &[self])
    }

    /// A [`ScanKind::Linear`] with these terms.
    pub(in crate::graph) fn linear_recurrence(self, axis: usize, factors: Self) -> Recorded<Self> {
        self.graph().apply(Scan { axis, kind: ScanKind::Linear, reversed: false }, &[self, factors])
    }

    /// Each element's predecessor along `axis`. The first element gets `first`.
    pub(in crate::graph) fn predecessors(self, axis: usize, first: f64) -> Recorded<Self> {
        let earlier = self.gather_unchecked(axis, self.graph().arange(self.size(axis)) - 1)?;
        let shifted = self.positions(axis)?.eq(0).if_else(first, earlier);
        shifted.with_rule(&[self], &[], true, move |gradient, _, _| {
            let later = gradient.graph().call("shift", || Ok(gradient.flip(axis).predecessors(axis, 0.0)?.flip(axis)));
            vec![later]
        })
    }

    /// The scan's position of the last maximum so far, given the running `maxima`.
    pub(in crate::graph) fn positions_of_maxima(self, axis: usize, maxima: Self) -> Recorded<Self> {
        (self.eq(maxima) | self.isnan()).if_else(self.positions(axis)?, 0).scan(axis, Fold::Max)
    }
}

impl Scan {
    /// The scan of each element's value, as `number` takes it.
    fn run(&self, operands: &[Evaluated<'_>], number: fn(Value) -> Value) -> Vec<Value> {
        let lanes = Lanes::along(&operands[0].0.shape, self.axis);
        let mut results: Vec<_> = operands[0].1.iter().copied().map(number).collect();
        let mut running = CompensatedSum::default();
        for (point, step) in elements(lanes) {
            let at = |step: usize| lanes.position(point, if self.reversed { lanes.len - 1 - step } else { step });
            let position = at(step);
            if step == 0 {
                running = CompensatedSum::default();
            }
            results[position] = match (self.kind, results[position]) {
                (ScanKind::Fold(Fold::Sum), Value::Float(term)) => Value::Float(running.add(term)),
                (_, term) if step == 0 => term,
                (ScanKind::Fold(fold), term) => fold.apply(results[at(step - 1)], term),
                (ScanKind::Linear, term) => {
                    let factor = number(operands[1].1[position]).float();
                    Value::Float(factor * results[at(step - 1)].float() + term.float())
                }
            };
        }
        results
    }
}

impl CoarseOp for Scan {
    fn name(&self) -> &'static str {
        self.kind.name()
    }

    fn signature(&self) -> &'static str {
        match self.kind {
            ScanKind::Fold(_) => "takes one f32, f64 or i64 operand, and keeps its type and shape",
            ScanKind::Linear => "takes terms and factors of one shape, both f32 or both f64",
        }
    }

    fn result_type(&self, operands: &[&Node], _: Declared<'_>) -> Inferred {
        let x = match self.kind {
            ScanKind::Fold(_) => exactly::<1>(operands)?[0],
            ScanKind::Linear => {
                let [terms, factors] = exactly(operands)?;
                require(terms.dtype.is_float() && factors.is(terms.dtype, &terms.shape))?;
                terms
            }
        };
        require(self.axis < x.shape.len() && is_wide_number(x.dtype))?;
        Ok(x.tensor_type())
    }

    fn cost(&self, operands: &[&Node], results: &[&Node]) -> Cost {
        Cost::of_moving(operands, results).with_flops((operands.len() * operands[0].count()) as u128)
    }

    fn words() -> Vec<&'static str> {
        ScanKind::ALL.map(ScanKind::name).into()
    }

    fn read<R: SettingReader>(word: usize, settings: &mut R) -> Result<Self, R::Error> {
        Ok(Self { axis: settings.axis()?, kind: ScanKind::ALL[word], reversed: false })
    }

    fn settings(&self) -> Vec<(&'static str, Setting)> {
        [("axis", Setting::Integer(self.axis))].into_iter().chain(Setting::flag("reversed", self.reversed)).collect()
    }

    fn gradient<'g>(&self, node: Backprop<'_, 'g>, position: usize) -> Recorded<Option<Tensor<'g>>> {
        let Backprop { operands, result, gradient } = node;
        let axis = self.axis;
        // What each element of the result contributes, directly and through all later ones.
        let totals = |factors: Tensor<'g>| {
            Ok(gradient.flip(axis).linear_recurrence(axis, factors.flip(axis).predecessors(axis, 0.0)?)?.flip(axis))
        };
        Ok(Some(match self.kind {
            ScanKind::Fold(Fold::Sum) => gradient.flip(axis).cumsum(axis).flip(axis),
            ScanKind::Fold(Fold::Prod) => totals(operands[0])? * result.predecessors(axis, 1.0)?,
            ScanKind::Fold(Fold::Max) => {
                gradient.scatter_add_zeros(axis, operands[0].positions_of_maxima(axis, result)?, result.size(axis))?
            }
            ScanKind::Linear if position == 0 => totals(operands[1])?,
            ScanKind::Linear => totals(operands[1])? * result.predecessors(axis, 0.0)?,
        }))
    }

    fn evaluate(&self, operands: &[Evaluated<'_>], _: &Node) -> Vec<Value> {
        self.run(operands, |value| value)
    }

    fn error_model(&self, operands: &[Evaluated<'_>], result: &Node, _: bool) -> ErrorModel {
        let len = result.shape[self.axis];
        match self.kind {
            ScanKind::Fold(Fold::Sum) => ErrorModel::Sum { terms: len.min(MAX_ROUNDINGS) },
            ScanKind::Fold(Fold::Prod) | ScanKind::Linear if result.dtype.is_float() => {
                let magnitudes = self.run(operands, |value| Value::Float(value.float().abs()));
                ErrorModel::Bounds(
                    magnitudes.iter().map(|size| size.float() * 2.0 * len as f64 * f64::EPSILON).collect(),
                )
            }
            ScanKind::Fold(_) | ScanKind::Linear => ErrorModel::Exact,
        }
    }
}
