//! The reference for attention. It takes one row of scores at a time, and bounds the error of each result.

use super::{AttentionOp, AttentionOperands, AttentionPart, BackwardOperands, DropoutOperands};
use crate::base::DType;
use crate::base::random::{self, DIGITS};
use crate::graph::Node;
use crate::graph::naive::{Evaluated, Spacing, TF32_ERROR, tabulate};

/// How inexact a correct back end may be. All but `underflow` are relative.
#[derive(Clone, Copy, Default)]
struct Errors {
    /// The error of an operation in the wide type.
    epsilon: f64,
    /// The error of a term of a matmul of two operands.
    matmul: f64,
    /// The error of a term of a matmul with the attention weights, which are rounded first.
    weight: f64,
    /// What a weight may lose by underflow.
    underflow: f64,
}

pub(super) fn values(op: &AttentionOp, operands: &[Evaluated<'_>], result: &Node) -> Vec<f64> {
    evaluate(op, result, operands, Errors::default()).into_iter().map(|(value, _)| value).collect()
}

pub(super) fn error_bounds(op: &AttentionOp, operands: &[Evaluated<'_>], result: &Node, tf32: bool) -> Vec<f64> {
    let wide = Spacing::of(result.dtype.wide());
    let narrow = Spacing::of(operands[0].0.dtype);
    let matmul = if tf32 { TF32_ERROR } else { 0.0 };
    let errors =
        Errors { epsilon: wide.epsilon, matmul, weight: narrow.epsilon + matmul, underflow: wide.tiny + narrow.tiny };
    evaluate(op, result, operands, errors).into_iter().map(|(_, bound)| bound).collect()
}

/// A number, and a bound on its error.
type Inexact = (f64, f64);

struct ReferenceAttention<'a> {
    op: &'a AttentionOp,
    operands: AttentionOperands<Evaluated<'a>>,
    errors: Errors,
}

/// The elements of one position and head.
fn row<'a>((node, values): Evaluated<'a>, [batch, position, head]: [usize; 3]) -> impl Iterator<Item = f64> + 'a {
    let start = ((batch * node.shape[1] + position) * node.shape[2] + head) * node.shape[3];
    values[start..][..node.shape[3]].iter().map(|value| value.float())
}

fn evaluate(op: &AttentionOp, node: &Node, operands: &[Evaluated<'_>], errors: Errors) -> Vec<Inexact> {
    let operands = op.operands(operands).expect("the node was admitted");
    let problem = ReferenceAttention { op, operands, errors };
    let q = &operands.q.0.shape;
    let k = &operands.k.0.shape;
    let group = q[2] / k[2];
    let size = node.shape[3];
    if let AttentionPart::MaskGradient { items } = op.part {
        let rows = tabulate(node.count() / size.max(1), node.count() * items, |row| {
            let [first, head, query] = [row / (q[1] * q[2]) * items, row / q[1] % q[2], row % q[1]];
            let mut sums = vec![(0.0, 0.0); size];
            for batch in first..first + items {
                for ((sum, bound), (term, error)) in
                    sums.iter_mut().zip(problem.factors([batch, query, head], head / group))
                {
                    *sum += term;
                    *bound += error + term.abs() * items as f64 * errors.epsilon;
                }
            }
            sums
        });
        return rows.concat();
    }
    let start = |[batch, position, head]: [usize; 3]| match op.part {
        AttentionPart::Statistics => ((batch * q[2] + head) * q[1] + position) * size,
        _ => ((batch * node.shape[1] + position) * node.shape[2] + head) * size,
    };
    // Each head of the keys has results of its own.
    let by_kv_head = tabulate(q[0] * k[2], node.count() * k[1].min(64), |number| {
        let batch = number / k[2];
        let kv_head = number % k[2];
        let mut rows = std::collections::HashMap::<usize, Vec<Inexact>>::new();
        for (head, query) in
            (kv_head * group..(kv_head + 1) * group).flat_map(|head| (0..q[1]).map(move |query| (head, query)))
        {
            let query_row = [batch, query, head];
            let key_row = |key: usize| [batch, key, kv_head];
            if op.part == AttentionPart::Statistics {
                rows.insert(start(query_row), problem.statistics(&problem.scores(query_row, kv_head)).into());
                continue;
            }
            for (key, (factor, error)) in problem.factors(query_row, kv_head).into_iter().enumerate() {
                let (target, source, from) = match (op.part, operands.backward) {
                    (AttentionPart::ValueGradient, Some(backward)) => {
                        (key_row(key), backward.output_gradient, query_row)
                    }
                    (AttentionPart::KeyGradient, _) => (key_row(key), operands.q, query_row),
                    (AttentionPart::QueryGradient, _) => (query_row, operands.k, key_row(key)),
                    _ => (query_row, operands.v, key_row(key)),
                };
                let error = error + factor.abs() * (errors.weight + (group * q[1] + k[1]) as f64 * errors.epsilon);
                let sums = rows.entry(start(target)).or_insert_with(|| vec![(0.0, 0.0); size]);
                for ((sum, bound), term) in sums.iter_mut().zip(row(source, from)) {
                    *sum += factor * term;
                    *bound += error * term.abs();
                }
            }
        }
        rows
    });
    let mut results = vec![(0.0, 0.0); node.count()];
    by_kv_head.into_iter().flatten().for_each(|(start, row)| results[start..][..size].copy_from_slice(&row));
    results
}

impl ReferenceAttention<'_> {
    fn dot(&self, a: impl Iterator<Item = f64>, b: impl Iterator<Item = f64>) -> Inexact {
        let (sum, size, terms) = a
            .zip(b)
            .fold((0.0, 0.0, 4.0), |(sum, size, terms), (a, b)| (sum + a * b, size + (a * b).abs(), terms + 1.0));
        (sum, size * (self.errors.matmul + terms * self.errors.epsilon))
    }

    /// The flat index of a query in `[batch, heads, queries]`.
    fn number(&self, [batch, query, head]: [usize; 3]) -> usize {
        (batch * self.operands.q.0.shape[2] + head) * self.operands.q.0.shape[1] + query
    }

    /// Whether a score lies within its span, and whether the mask applies to it.
    fn span(&self, [batch, query, _]: [usize; 3], key: usize) -> (bool, bool) {
        let Some((node, values)) = self.operands.spans else { return (true, true) };
        let (row, column) = if self.op.part.is_of_keys() { (key, query) } else { (query, key) };
        let span = &values[(batch * node.shape[1] + row) * node.shape[2]..][..node.shape[2]];
        ((span[0].int()..span[1].int()).contains(&(column as i64)), span.get(2).is_some_and(|flag| flag.is_true()))
    }

    fn scores(&self, query_row: [usize; 3], kv_head: usize) -> Vec<Inexact> {
        let AttentionOperands { q, k, mask, .. } = self.operands;
        let scale = self.op.scale.float();
        let keys = k.0.shape[1];
        let score = |key: usize| {
            let (product, error) = self.dot(row(q, query_row), row(k, [query_row[0], key, kv_head]));
            let (is_in_span, is_masked) = self.span(query_row, key);
            let added = match mask
                .filter(|_| is_masked)
                .map(|(node, values)| (node.dtype == DType::Bool, values[self.number(query_row) * keys + key]))
            {
                _ if !is_in_span || (self.op.causal && key > query_row[1]) => return (f64::NEG_INFINITY, 0.0),
                Some((true, sees)) if !sees.is_true() => return (f64::NEG_INFINITY, 0.0),
                Some((true, _)) | None => 0.0,
                Some((false, added)) => added.float(),
            };
            let score = scale * product + added;
            (
                score,
                if score == f64::NEG_INFINITY { 0.0 } else { scale.abs() * error + self.errors.epsilon * score.abs() },
            )
        };
        (0..keys).map(score).collect()
    }

    /// `exp(score - peak)`.
    fn exponential(&self, (score, error): Inexact, peak: f64) -> Inexact {
        if score == f64::NEG_INFINITY {
            return (0.0, 0.0);
        }
        let value = (score - peak).exp();
        let error = error + self.errors.epsilon * (4.0 * (score.abs() + peak.abs()) + 32.0);
        (value, (score - peak + error).exp() - value)
    }

    /// The largest score, and the sum of `exp(score - largest)`.
    fn peak_and_total(&self, scores: &[Inexact]) -> (f64, Inexact) {
        let peak = scores.iter().fold(f64::NEG_INFINITY, |peak, &(score, _)| peak.max(score));
        let terms = scores.iter().map(|&score| self.exponential(score, peak));
        let (total, error) = terms.fold((0.0, 0.0), |sum, term| (sum.0 + term.0, sum.1 + term.1));
        (peak, (total, error + total * scores.len() as f64 * self.errors.epsilon))
    }

    fn statistics(&self, scores: &[Inexact]) -> [Inexact; 2] {
        let (peak, total) = self.peak_and_total(scores);
        let highest = scores.iter().fold(peak, |highest, &(score, error)| highest.max(score + error));
        let (inverse, error) = reciprocal(total);
        match total.0 {
            0.0 => [(0.0, 0.0); 2],
            // A back end subtracts its own maximum, which may differ from this one by rounding.
            _ if total.0.is_nan() => [(peak, f64::INFINITY), (inverse, 0.0)],
            _ => [(peak, highest - peak), (inverse, (inverse + error) * (highest - peak).exp() - inverse)],
        }
    }

    /// For each key, the weight of an operand's row in the result, or the gradient of its score.
    fn factors(&self, query_row: [usize; 3], kv_head: usize) -> Vec<Inexact> {
        let scores = self.scores(query_row, kv_head);
        let number = self.number(query_row);
        let underflow = self.errors.underflow;
        let (peak, inverse) = match self.operands.backward {
            Some(BackwardOperands { statistics: (_, saved), .. }) => {
                (saved[2 * number].float(), (saved[2 * number + 1].float(), 0.0))
            }
            None => {
                let (peak, total) = self.peak_and_total(&scores);
                (peak, if total.0 == 0.0 { (0.0, 0.0) } else { reciprocal(total) })
            }
        };
        let factor = |(key, &score): (usize, &Inexact)| {
            let weight = times(self.exponential(score, peak), inverse);
            let kept = self.kept(query_row, key);
            let Some(BackwardOperands { output_gradient, delta: (_, deltas), .. }) =
                self.operands.backward.filter(|_| self.op.part != AttentionPart::ValueGradient)
            else {
                return (weight.0 * kept, (weight.1 + underflow) * kept);
            };
            let (weight_gradient, error) =
                self.dot(row(output_gradient, query_row), row(self.operands.v, [query_row[0], key, kv_head]));
            let weight_gradient = kept * weight_gradient;
            let delta = deltas[number].float();
            let difference =
                (weight_gradient - delta, kept * error + self.errors.epsilon * (weight_gradient.abs() + delta.abs()));
            let (score_gradient, error) = times((weight.0, weight.1 + underflow), difference);
            let scale =
                if matches!(self.op.part, AttentionPart::MaskGradient { .. }) { 1.0 } else { self.op.scale.float() };
            (scale * score_gradient, scale.abs() * (error + underflow))
        };
        scores.iter().enumerate().map(factor).collect()
    }

    /// What dropout multiplies a weight by.
    fn kept(&self, query_row: [usize; 3], key: usize) -> f64 {
        let Some((stream, numbers)) = self.op.stream.zip(self.operands.dropout) else { return 1.0 };
        let DropoutOperands { threshold, seed, counter } = numbers;
        let [threshold, seed, counter] = [threshold, seed, counter].map(|(_, values)| values[0].int());
        let queries = self.operands.q.0.shape[1];
        let bits = |place| random::bits(seed as u64, counter as u64, random::first_place(stream) + place);
        let digit = random::score_digit(
            bits,
            self.number(query_row) / queries,
            [queries, self.operands.k.0.shape[1]],
            [query_row[1], key],
        );
        if digit >= threshold { DIGITS as f64 / (DIGITS as f64 - threshold as f64) } else { 0.0 }
    }
}

fn times((a, a_error): Inexact, (b, b_error): Inexact) -> Inexact {
    (a * b, a.abs() * b_error + b.abs() * a_error + a_error * b_error)
}

fn reciprocal((x, error): Inexact) -> Inexact {
    (x.recip(), if error < x { (x - error).recip() - x.recip() } else { f64::INFINITY })
}
