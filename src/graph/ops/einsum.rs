//! Einstein summation, as a sequence of batched matmuls in the order that takes the fewest multiplications.

use crate::base::shape;
use crate::graph::{Graph, Mistake, Recorded, Tensor};

/// Up to this many operands, every order of contraction is considered. With more, the cheapest pair goes first.
const MAX_EXACT_OPERANDS: usize = 8;
const MAX_OPERANDS: usize = 64;
/// Subscripts below this are the axes of `...`, and the others are letters.
const FIRST_LETTER: usize = b'A' as usize;

/// A set of subscripts, with a bit for each.
type Subscripts = u128;

/// A tensor with a subscript for each axis. None occurs twice.
#[derive(Clone)]
struct Factor<'g> {
    tensor: Tensor<'g>,
    axes: Vec<usize>,
}

fn set_of(axes: &[usize]) -> Subscripts {
    axes.iter().fold(0, |set, axis| set | 1 << axis)
}

fn members(set: Subscripts) -> impl Iterator<Item = usize> {
    (0..Subscripts::BITS as usize).filter(move |subscript| set >> subscript & 1 == 1)
}

impl Graph {
    /// The sum of products that `equation` describes, as in `"bhqd,bhkd->bhqk"`. Without `->`, the result has the letters
    /// that occur once, in alphabetical order. `...` stands for any other axes, and sizes of 1 broadcast.
    ///
    /// Up to 8 operands are contracted in the order with the fewest multiplications, and up to 64 greedily.
    #[track_caller]
    pub fn einsum<'g>(&'g self, equation: &str, operands: &[Tensor<'g>]) -> Tensor<'g> {
        self.call("einsum", || {
            let ranks = operands.iter().map(|&x| Ok(self.own(x)?.dims()?.len())).collect::<Recorded<Vec<_>>>()?;
            let (inputs, output) =
                parse(equation, &ranks).map_err(|reason| Mistake::argument(format!("in {equation:?}, {reason}")))?;
            let dtype =
                operands.iter().try_fold(operands[0].dtype(), |dtype, x| self.joined_dtype(dtype, x.dtype()))?;
            let sizes = sizes(&inputs, operands)?;
            let factors = inputs.into_iter().zip(operands).map(|(axes, x)| Factor::new(x.cast(dtype), axes, &sizes));
            let result = contract_all(factors.collect(), set_of(&output), &sizes)?;
            result.summed_to(set_of(&output)).arranged(&output.chunks(1).collect::<Vec<_>>())
        })
    }
}

/// The subscripts of each operand's axes, and of the result's.
fn parse(equation: &str, ranks: &[usize]) -> Result<(Vec<Vec<usize>>, Vec<usize>), String> {
    let equation: String = equation.split_whitespace().collect();
    let (left, right) = equation.split_once("->").map_or((&*equation, None), |(left, right)| (left, Some(right)));
    let terms = Vec::from_iter(left.split(','));
    if terms.len() != ranks.len() || terms.len() > MAX_OPERANDS {
        return Err(format!("{} terms stand for {} operands; the limit is {MAX_OPERANDS}", terms.len(), ranks.len()));
    }
    let spare = |term: &str, rank: usize| if term.contains("...") { (rank + 3).saturating_sub(term.len()) } else { 0 };
    let broadcast = terms.iter().zip(ranks).map(|(term, &rank)| spare(term, rank)).fold(0, usize::max);
    // An operand with fewer axes in its `...` has the last ones.
    let subscripts = |term: &str, spare: usize| {
        let (before, dots, after) =
            term.split_once("...").map_or((term, 0, ""), |(before, after)| (before, spare, after));
        match before.chars().chain(after.chars()).find(|letter| !letter.is_ascii_alphabetic()) {
            Some(other) => Err(format!("{other:?} is not a letter, or part of one `...`")),
            None => {
                let dots = broadcast - dots..broadcast;
                Ok(Vec::from_iter(before.bytes().map(usize::from).chain(dots).chain(after.bytes().map(usize::from))))
            }
        }
    };
    let mut inputs = Vec::new();
    for (term, &rank) in terms.iter().zip(ranks) {
        let axes = subscripts(term, spare(term, rank))?;
        if axes.len() != rank {
            return Err(format!("{term:?} stands for an operand of {rank} axes"));
        }
        inputs.push(axes);
    }
    let all = inputs.concat();
    let output = match right {
        Some(term) => subscripts(term, broadcast)?,
        None => members(set_of(&all))
            .filter(|&subscript| subscript < FIRST_LETTER || all.iter().filter(|&&own| own == subscript).count() == 1)
            .collect(),
    };
    if set_of(&output).count_ones() as usize != output.len() || set_of(&output) & !set_of(&all) != 0 {
        return Err("the result has a letter twice, or one that no operand has".to_owned());
    }
    Ok((inputs, output))
}

/// The size of each subscript.
fn sizes(inputs: &[Vec<usize>], operands: &[Tensor<'_>]) -> Recorded<Vec<usize>> {
    let mut sizes = vec![1; Subscripts::BITS as usize];
    for (axes, x) in inputs.iter().zip(operands) {
        let dims = x.dims()?;
        for (&subscript, &size) in axes.iter().zip(&dims) {
            let first = axes.iter().zip(&dims).find(|(own, _)| **own == subscript).map_or(size, |(_, &first)| first);
            let known = if first == size { sizes[subscript] } else { first };
            if first != size || ![1, size].contains(&known) && size != 1 {
                let name = if subscript < FIRST_LETTER { "...".to_owned() } else { char::from(subscript as u8).into() };
                return Err(Mistake::shape(format!("size {known} for `{name}`"), &dims));
            }
            if size != 1 {
                sizes[subscript] = size;
            }
        }
    }
    Ok(sizes)
}

fn contract_all<'g>(mut factors: Vec<Factor<'g>>, output: Subscripts, sizes: &[usize]) -> Recorded<Factor<'g>> {
    let work = |set: Subscripts| members(set).map(|subscript| sizes[subscript] as f64).product::<f64>();
    while factors.len() > MAX_EXACT_OPERANDS {
        let sets = Vec::from_iter(factors.iter().map(|factor| set_of(&factor.axes)));
        let pairs = (0..sets.len()).flat_map(|second| (0..second).map(move |first| (first, second)));
        // An outer product is the last resort.
        let cost = |&(a, b): &(usize, usize)| (sets[a] & sets[b] == 0, work(sets[a] | sets[b]).to_bits());
        let (first, second) = pairs.min_by_key(cost).expect("there are several");
        let pair = [factors.remove(second), factors.remove(first)];
        let needed = factors.iter().fold(output, |set, factor| set | set_of(&factor.axes));
        factors.push(pair[1].contract(&pair[0], needed)?);
    }
    // For each group of factors, with a bit for each: the subscripts that its product keeps, and its best split.
    let all = (1_usize << factors.len()) - 1;
    let used = |group: usize| members(group as Subscripts).fold(0, |set, factor| set | set_of(&factors[factor].axes));
    let kept = Vec::from_iter((0..=all).map(|group| used(group) & (output | used(all ^ group))));
    let mut best = vec![(0.0, 0); all + 1];
    for group in (1..=all).filter(|group| !group.is_power_of_two()) {
        let parts = (1..group).filter(|&part| part & !group == 0 && part < group ^ part);
        let costs =
            parts.map(|part| (best[part].0 + best[group ^ part].0 + work(kept[part] | kept[group ^ part]), part));
        best[group] = costs.min_by(|a, b| a.0.total_cmp(&b.0)).expect("a group of several splits");
    }
    product(&factors, all, &|group| (best[group].1, kept[group]))
}

/// The product of a group of factors. `plan` gives a group's first part, and the subscripts that it keeps.
fn product<'g>(
    factors: &[Factor<'g>],
    group: usize,
    plan: &dyn Fn(usize) -> (usize, Subscripts),
) -> Recorded<Factor<'g>> {
    if group.is_power_of_two() {
        return Ok(factors[group.ilog2() as usize].clone());
    }
    let (part, kept) = plan(group);
    product(factors, part, plan)?.contract(&product(factors, group ^ part, plan)?, kept)
}

impl<'g> Factor<'g> {
    /// Takes the diagonal of a repeated subscript, and drops the axes that broadcast.
    fn new(mut tensor: Tensor<'g>, mut axes: Vec<usize>, sizes: &[usize]) -> Self {
        let repeated = |axes: &[usize]| {
            (0..axes.len())
                .find_map(|second| Some((axes[..second].iter().position(|&own| own == axes[second])?, second)))
        };
        while let Some((first, second)) = repeated(&axes) {
            tensor = tensor.diagonal(0, first, second);
            axes.remove(second);
            axes[first..].rotate_left(1);
        }
        for axis in (0..axes.len()).rev() {
            if tensor.size(axis) != sizes[axes[axis]] {
                tensor = tensor.squeeze(axis);
                axes.remove(axis);
            }
        }
        Self { tensor, axes }
    }

    /// Its subscripts that are in `set`, in its own order.
    fn among(&self, set: Subscripts) -> Vec<usize> {
        self.axes.iter().copied().filter(|subscript| set >> subscript & 1 == 1).collect()
    }

    /// The axis of each of `subscripts`.
    fn find(&self, subscripts: &[usize]) -> Vec<usize> {
        subscripts.iter().filter_map(|subscript| self.axes.iter().position(|own| own == subscript)).collect()
    }

    fn sizes_of(&self, subscripts: &[usize]) -> Vec<usize> {
        self.find(subscripts).into_iter().map(|axis| self.tensor.size(axis)).collect()
    }

    fn summed_to(&self, kept: Subscripts) -> Self {
        match self.find(&self.among(!kept)) {
            summed if summed.is_empty() => self.clone(),
            summed => Self { tensor: self.tensor.sum(summed).cast(self.tensor.dtype()), axes: self.among(kept) },
        }
    }

    /// The tensor with one axis for each group of its subscripts.
    fn arranged(&self, groups: &[&[usize]]) -> Recorded<Tensor<'g>> {
        let merged = Vec::from_iter(groups.iter().map(|group| shape::count(&self.sizes_of(group))));
        self.tensor.permute(self.find(&groups.concat())).reshape_to(&merged)
    }

    /// The product of two factors, summed over all but `kept`.
    fn contract(&self, other: &Self, kept: Subscripts) -> Recorded<Self> {
        let common = set_of(&self.axes) & set_of(&other.axes);
        let left = self.summed_to(kept | common);
        let right = other.summed_to(kept | common);
        let batch = left.among(common & kept);
        let depth = left.among(common & !kept);
        let rows = left.among(!common);
        let columns = right.among(!common);
        let a = left.arranged(&[&batch, &rows, &depth])?;
        let b = right.arranged(&[&batch, &depth, &columns])?;
        // Outer and inner products are elementwise work, which fuses.
        let product = match [a.size(0), a.size(1), a.size(2), b.size(2)] {
            [_, _, 1, _] => a * b,
            [_, 1, _, 1] if a.dtype().is_float() => a.widened(|a| Ok((a * b.t()).sum(2)))?,
            [1, ..] => a.squeeze(0).matmul(b.squeeze(0)),
            _ => a.matmul(b),
        };
        let shape = [left.sizes_of(&batch), left.sizes_of(&rows), right.sizes_of(&columns)].concat();
        Ok(Self { tensor: product.reshape_to(&shape)?, axes: [batch, rows, columns].concat() })
    }
}
