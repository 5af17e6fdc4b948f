//! Finds the nodes that compute a model's own loss, which stay in `f32` under mixed precision.
//!
//! A file may spell a loss as one operator or as many, and does not mark it. But a loss comes after the last product,
//! and is built around a sum, a logarithm or the like.

use super::file::OnnxFile;
use super::ops::InputUse;

/// What a node's results lead to without passing through a product.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum LeadsTo {
    OnlyProducts,
    Output,
    /// An operator that is part of a loss, which may be the node's own, and from there an output.
    Loss,
}

/// What each of the file's nodes leads to.
pub(super) fn find(file: &OnnxFile) -> Vec<LeadsTo> {
    let mut of_values = vec![LeadsTo::OnlyProducts; file.names.len()];
    let mut of_nodes = vec![LeadsTo::OnlyProducts; file.nodes.len()];
    file.outputs.iter().for_each(|&value| of_values[value] = LeadsTo::Output);
    for (node, leads_to) in file.nodes.iter().zip(&mut of_nodes).rev() {
        *leads_to = node.outputs.iter().flatten().map(|&value| of_values[value]).fold(*leads_to, Ord::max);
        if node.operator.is_loss_part && *leads_to == LeadsTo::Output {
            *leads_to = LeadsTo::Loss;
        }
        for (index, value) in node.given_inputs() {
            if !node.operator.is_product && node.operator.input_use(index) != Some(InputUse::TypeOnly) {
                of_values[value] = of_values[value].max(*leads_to);
            }
        }
    }
    of_nodes
}
