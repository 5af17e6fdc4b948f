//! Recognises what PyTorch's exporter spells with several nodes, where the nodes alone do not say enough.
//!
//! The last node of an idiom gets an operator that no file can name. Pruning then drops what it does not read.

use super::file::{Attribute, OnnxFile, OnnxNode, OnnxValueId};
use super::ops::{InputUse, Operator, idiom};
use crate::base::HostTensor;

/// The longest chain of casts and reshapes that is looked through. The nodes are not yet known to be free of cycles.
const MAX_COPIES: usize = 8;

/// A node's new operator and inputs.
type IdiomCall = (&'static Operator, Vec<OnnxValueId>);

struct IdiomMatcher<'a> {
    producers: Vec<Option<&'a OnnxNode>>,
    stored: Vec<Option<&'a HostTensor>>,
}

/// Replaces the idioms. Returns the number of `NonZero` nodes that are part of none.
pub(super) fn replace(file: &mut OnnxFile) -> usize {
    let mut matcher = IdiomMatcher { producers: vec![None; file.names.len()], stored: vec![None; file.names.len()] };
    for node in &file.nodes {
        node.outputs.iter().flatten().for_each(|&value| matcher.producers[value] = Some(node));
    }
    file.initializers.iter().for_each(|initializer| matcher.stored[initializer.value] = Some(&initializer.tensor));
    let find = |node| matcher.dropout(node).or_else(|| matcher.masked_assignment(node));
    let replacements: Vec<_> = file.nodes.iter().map(find).collect();
    for (node, replacement) in file.nodes.iter_mut().zip(replacements) {
        if let Some((operator, inputs)) = replacement {
            node.operator = operator;
            node.inputs = inputs.into_iter().map(Some).collect();
        }
    }
    let count = |name| file.nodes.iter().filter(|node| node.operator.name == name).count();
    count("NonZero").saturating_sub(count(idiom::MASKED_ASSIGNMENT.name))
}

/// The inputs of a node, if it has this operator and exactly `N` of them.
fn inputs_of<const N: usize>(node: &OnnxNode, name: &str) -> Option<[OnnxValueId; N]> {
    let inputs = (node.operator.name == name).then(|| node.inputs.iter().copied().collect::<Option<Vec<_>>>())?;
    inputs?.try_into().ok()
}

impl IdiomMatcher<'_> {
    /// The value that `value` is a copy of in another shape or type, or else itself.
    fn original(&self, value: OnnxValueId) -> OnnxValueId {
        let source = |&value: &OnnxValueId| {
            *self.producers[value]
                .filter(|node| node.operator.input_use(0) == Some(InputUse::Copied))?
                .inputs
                .first()?
        };
        std::iter::successors(Some(value), source).take(MAX_COPIES).last().unwrap_or(value)
    }

    fn producer(&self, value: OnnxValueId) -> Option<&OnnxNode> {
        self.producers[self.original(value)]
    }

    /// The value of a constant with one element.
    fn number(&self, value: OnnxValueId) -> Option<f64> {
        let node = self.producer(value);
        if let Some(&Attribute::Float(number)) = node.and_then(|node| node.attribute("value_float")) {
            return Some(number.into());
        }
        let tensor = self.stored[self.original(value)].or_else(|| node?.constant())?;
        Some(tensor.values().next().filter(|_| tensor.len() == 1)?.float())
    }

    fn is_unit_uniform(&self, value: OnnxValueId) -> bool {
        self.producer(value).is_some_and(|node| {
            let is = |name, default| {
                node.attribute(name).is_none_or(|own| matches!(own, &Attribute::Float(x) if x == default))
            };
            node.operator.name.starts_with("RandomUniform") && is("low", 0.0) && is("high", 1.0)
        })
    }

    /// The `p` of a random mask that is `rand < p` or `floor(rand + p)`.
    fn keep_probability(&self, mask: OnnxValueId) -> Option<f64> {
        let node = self.producer(mask)?;
        let [drawn, p] = inputs_of(node, "Less").or_else(|| {
            let [sum] = inputs_of(node, "Floor")?;
            let [first, second] = inputs_of(self.producer(sum)?, "Add")?;
            Some(if self.is_unit_uniform(first) { [first, second] } else { [second, first] })
        })?;
        self.number(p).filter(|_| self.is_unit_uniform(drawn))
    }

    /// `mask / p` or `x / p * mask`, with a mask that keeps the share `p`. In-place dropout, `Dropout2d` and drop-path
    /// are exported that way, and have to stop under `Mode::Eval`.
    fn dropout(&self, node: &OnnxNode) -> Option<IdiomCall> {
        // A 16-bit model rounds the divisor.
        let fits =
            |mask, divisor| Some((self.number(divisor)? / self.keep_probability(mask)? - 1.0).abs() < 1.0 / 256.0);
        if let Some([mask, divisor]) = inputs_of(node, "Div") {
            return fits(mask, divisor)?.then(|| (&idiom::SCALED_MASK, vec![mask, divisor]));
        }
        let [first, second] = inputs_of(node, "Mul")?;
        [[first, second], [second, first]].into_iter().find_map(|[scaled, mask]| {
            let [x, divisor] = inputs_of(self.producers[scaled]?, "Div")?;
            fits(mask, divisor)?.then(|| (&idiom::DROP_PATH, vec![scaled, mask, x]))
        })
    }

    /// `x[mask] = value`, which is a `ScatterND` of copies of the value to the positions that `NonZero` lists.
    fn masked_assignment(&self, node: &OnnxNode) -> Option<IdiomCall> {
        let [x, positions, updates] = inputs_of(node, "ScatterND")?;
        let transpose = self.producers[positions]?;
        let [listed] = inputs_of(transpose, "Transpose")?;
        let [mask] = inputs_of(self.producers[listed]?, "NonZero")?;
        let copies = inputs_of(self.producers[updates]?, "Reshape").map_or(updates, |[copies, _]| copies);
        let [value, _] = inputs_of(self.producers[copies]?, "Expand")?;
        let expanded = self.producers[mask].and_then(|node| inputs_of(node, "Expand"));
        let swaps_axes =
            transpose.attribute("perm").is_none_or(|perm| matches!(perm, Attribute::Ints(axes) if *axes == [1, 0]));
        swaps_axes
            .then(|| (&idiom::MASKED_ASSIGNMENT, vec![x, mask, value, expanded.map_or(mask, |[narrow, _]| narrow)]))
    }
}
