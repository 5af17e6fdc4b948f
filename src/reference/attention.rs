//! Attention, one row of scores at a time, with a bound on the error of each result.

use super::{Argument, tabulate};
use crate::base::DType;
use crate::base::random::{self, DIGITS};
use crate::graph::{Attended, Attention, AttentionPart, Node};

/// How inexact a correct back end may be. All but `least` are relative.
#[derive(Clone, Copy, Default)]
pub(super) struct Errors {
    /// Of an operation in the wide type.
    pub epsilon: f64,
    /// Of a term of a product of two operands.
    pub product: f64,
    /// Of a term of a product with the weights, which are rounded first.
    pub weight: f64,
    /// What a weight may lose by underflow.
    pub least: f64,
}

/// A number, and a bound on its error.
type Inexact = (f64, f64);

struct Problem<'a> {
    op: &'a Attention,
    all: Attended<Argument<'a>>,
    errors: Errors,
}

/// The elements of one position and head.
fn row<'a>((node, values): Argument<'a>, [batch, position, head]: [usize; 3]) -> impl Iterator<Item = f64> + 'a {
    let start = ((batch * node.shape[1] + position) * node.shape[2] + head) * node.shape[3];
    values[start..][..node.shape[3]].iter().map(|value| value.float())
}

pub(super) fn evaluate(op: &Attention, node: &Node, operands: &[Argument<'_>], errors: Errors) -> Vec<Inexact> {
    let all = op.operands(operands).expect("the node was admitted");
    let problem = Problem { op, all, errors };
    let q = &all.q.0.shape;
    let k = &all.k.0.shape;
    let group = q[2] / k[2];
    let size = node.shape[3];
    let start = |[batch, position, head]: [usize; 3]| match op.part {
        AttentionPart::Statistics => ((batch * q[2] + head) * q[1] + position) * size,
        _ => ((batch * node.shape[1] + position) * node.shape[2] + head) * size,
    };
    // Each head of the keys has results of its own.
    let shares = tabulate(q[0] * k[2], node.count() * k[1].min(64), |number| {
        let batch = number / k[2];
        let shared = number % k[2];
        let mut rows = std::collections::HashMap::<usize, Vec<Inexact>>::new();
        for (head, query) in
            (shared * group..(shared + 1) * group).flat_map(|head| (0..q[1]).map(move |query| (head, query)))
        {
            let own = [batch, query, head];
            let of_key = |key: usize| [batch, key, shared];
            if op.part == AttentionPart::Statistics {
                rows.insert(start(own), problem.statistics(&problem.scores(own, shared)).into());
                continue;
            }
            for (key, (factor, error)) in problem.factors(own, shared).into_iter().enumerate() {
                let (target, source, from) = match (op.part, all.backward) {
                    (AttentionPart::ValueGradient, Some([gradient, ..])) => (of_key(key), gradient, own),
                    (AttentionPart::KeyGradient, _) => (of_key(key), all.q, own),
                    (AttentionPart::QueryGradient, _) => (own, all.k, of_key(key)),
                    _ => (own, all.v, of_key(key)),
                };
                let error = error + factor.abs() * (errors.weight + (group * q[1] + k[1]) as f64 * errors.epsilon);
                let sums = rows.entry(start(target)).or_insert_with(|| vec![(0.0, 0.0); size]);
                for ((sum, bound), term) in sums.iter_mut().zip(row(source, from)) {
                    (*sum, *bound) = (*sum + factor * term, *bound + error * term.abs());
                }
            }
        }
        rows
    });
    let mut results = vec![(0.0, 0.0); node.count()];
    shares.into_iter().flatten().for_each(|(start, row)| results[start..][..size].copy_from_slice(&row));
    results
}

impl Problem<'_> {
    fn dot(&self, a: impl Iterator<Item = f64>, b: impl Iterator<Item = f64>) -> Inexact {
        let (sum, size, terms) = a
            .zip(b)
            .fold((0.0, 0.0, 4.0), |(sum, size, terms), (a, b)| (sum + a * b, size + (a * b).abs(), terms + 1.0));
        (sum, size * (self.errors.product + terms * self.errors.epsilon))
    }

    /// The number of a query among `[batch, heads, queries]`.
    fn number(&self, [batch, query, head]: [usize; 3]) -> usize {
        (batch * self.all.q.0.shape[2] + head) * self.all.q.0.shape[1] + query
    }

    fn scores(&self, own: [usize; 3], shared: usize) -> Vec<Inexact> {
        let Attended { q, k, mask, .. } = self.all;
        let scale = self.op.scale.float();
        let keys = k.0.shape[1];
        let score = |key: usize| {
            let (product, error) = self.dot(row(q, own), row(k, [own[0], key, shared]));
            let added = match mask.map(|(node, values)| (node.dtype, values[self.number(own) * keys + key])) {
                _ if self.op.causal && key > own[1] => return (f64::NEG_INFINITY, 0.0),
                Some((DType::Bool, sees)) if !sees.is_true() => return (f64::NEG_INFINITY, 0.0),
                Some((DType::Bool, _)) | None => 0.0,
                Some((_, added)) => added.float(),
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

    /// The largest score, and the sum of the exponentials of the scores less that.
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
            // A back end's sum is of the scores less its own peak.
            _ if total.0.is_nan() => [(peak, f64::INFINITY), (inverse, 0.0)],
            _ => [(peak, highest - peak), (inverse, (inverse + error) * (highest - peak).exp() - inverse)],
        }
    }

    /// For each key, what a row of an operand is multiplied by on its way into the result.
    fn factors(&self, own: [usize; 3], shared: usize) -> Vec<Inexact> {
        let scores = self.scores(own, shared);
        let number = self.number(own);
        let least = self.errors.least;
        let (peak, inverse) = match self.all.backward {
            Some([_, (_, known), _]) => (known[2 * number].float(), (known[2 * number + 1].float(), 0.0)),
            None => {
                let (peak, total) = self.peak_and_total(&scores);
                (peak, if total.0 == 0.0 { (0.0, 0.0) } else { reciprocal(total) })
            }
        };
        let factor = |(key, &score): (usize, &Inexact)| {
            let weight = times(self.exponential(score, peak), inverse);
            let kept = self.kept(own, key);
            let Some([gradient, _, (_, products)]) =
                self.all.backward.filter(|_| self.op.part != AttentionPart::ValueGradient)
            else {
                return (weight.0 * kept, (weight.1 + least) * kept);
            };
            let (of_weight, error) = self.dot(row(gradient, own), row(self.all.v, [own[0], key, shared]));
            let of_weight = kept * of_weight;
            let product = products[number].float();
            let difference =
                (of_weight - product, kept * error + self.errors.epsilon * (of_weight.abs() + product.abs()));
            let (of_score, error) = times((weight.0, weight.1 + least), difference);
            let scale = self.op.scale.float();
            (scale * of_score, scale.abs() * (error + least))
        };
        scores.iter().enumerate().map(factor).collect()
    }

    /// What dropout multiplies a weight by.
    fn kept(&self, own: [usize; 3], key: usize) -> f64 {
        let Some((stream, numbers)) = self.op.stream.zip(self.all.dropout) else { return 1.0 };
        let [least, seed, draws] = numbers.map(|(_, values)| values[0].int());
        let queries = self.all.q.0.shape[1];
        let bits = |place| random::bits(seed as u64, draws as u64, random::first_place(stream) + place);
        let digit =
            random::score_digit(bits, self.number(own) / queries, [queries, self.all.k.0.shape[1]], [own[1], key]);
        if digit >= least { DIGITS as f64 / (DIGITS as f64 - least as f64) } else { 0.0 }
    }
}

fn times((a, a_error): Inexact, (b, b_error): Inexact) -> Inexact {
    (a * b, a.abs() * b_error + b.abs() * a_error + a_error * b_error)
}

fn reciprocal((x, error): Inexact) -> Inexact {
    (x.recip(), if error < x { (x - error).recip() - x.recip() } else { f64::INFINITY })
}
