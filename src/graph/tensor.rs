//! The `Tensor` handle. Its ops are in `ops/`.

use std::fmt;

use super::{Graph, Mistake, Node, NodeId, Op, Recorded};
use crate::base::{DType, Dim, Shape};

/// A handle to an immutable value in a [`Graph`].
///
/// Methods have PyTorch's names and meanings. Broadcasting is NumPy's, types are promoted as in
/// PyTorch, and a negative axis counts from the end. A tensor holds no numbers while it is being
/// recorded: name it with [`Graph::output`] and read it from a [`Run`](crate::Run).
#[derive(Clone, Copy)]
#[must_use = "a tensor has no effect until it is an output or a variable's new value"]
pub struct Tensor<'g> {
    graph: &'g Graph,
    /// `None` if the op that made it was a mistake.
    id: Option<NodeId>,
}

impl<'g> Tensor<'g> {
    pub(super) fn new(graph: &'g Graph, id: NodeId) -> Self {
        Self { graph, id: Some(id) }
    }

    pub(crate) fn invalid(graph: &'g Graph) -> Self {
        Self { graph, id: None }
    }

    /// The graph that this tensor belongs to.
    pub fn graph(self) -> &'g Graph {
        self.graph
    }

    /// The size of each axis. The result of a mistake has no axes.
    pub fn shape(self) -> Vec<usize> {
        self.inspect(|node| node.shape.to_vec()).unwrap_or_default()
    }

    /// The size of one axis. An axis that does not exist is a mistake, and gives 1.
    #[track_caller]
    pub fn size(self, axis: impl Dim) -> usize {
        self.graph.attempt("size", || Ok(self.dims()?[self.axis(axis)?])).unwrap_or(1)
    }

    /// The number of axes.
    pub fn ndim(self) -> usize {
        self.inspect(|node| node.shape.len()).unwrap_or(0)
    }

    /// The number of elements.
    pub fn numel(self) -> usize {
        self.inspect(Node::count).unwrap_or(1)
    }

    /// The element type.
    pub fn dtype(self) -> DType {
        self.inspect(|node| node.dtype).unwrap_or(DType::F32)
    }

    /// The same value, through which no gradient flows.
    #[track_caller]
    pub fn detach(self) -> Self {
        self.graph.call("detach", || self.graph.apply(Op::Detach, &[self]))
    }

    pub(crate) fn id(self) -> Recorded<NodeId> {
        self.id.ok_or(Mistake::Earlier)
    }

    pub(super) fn inspect<T>(self, look: impl FnOnce(&Node) -> T) -> Recorded<T> {
        Ok(look(&self.graph.state.borrow().trace.dag[self.id()?]))
    }

    pub(crate) fn dims(self) -> Recorded<Shape> {
        self.inspect(|node| node.shape.clone())
    }

    /// Resolves an axis that may count from the end.
    pub(crate) fn axis(self, axis: impl Dim) -> Recorded<usize> {
        axis_among(axis, self.dims()?.len())
    }

    /// This tensor, if its type is a float.
    pub(crate) fn expect_float(self) -> Recorded<Self> {
        let dtype = self.inspect(|node| node.dtype)?;
        if dtype.is_float() { Ok(self) } else { Err(Mistake::dtype("a float type", dtype)) }
    }

    /// Computes `body` in `f32` if this is a 16-bit float, and rounds only the result.
    pub(crate) fn widened(self, body: impl FnOnce(Self) -> Recorded<Self>) -> Recorded<Self> {
        let dtype = self.expect_float()?.dtype();
        Ok(body(self.cast(dtype.wide()))?.cast(dtype))
    }
}

pub(super) fn axis_among(axis: impl Dim, rank: usize) -> Recorded<usize> {
    let axis = axis.to_i64();
    let rank = rank as i64;
    if (-rank..rank).contains(&axis) {
        Ok(axis.rem_euclid(rank) as usize)
    } else {
        let advice = match rank {
            0 => "a single number has none, so add one with `unsqueeze`".to_owned(),
            _ => format!("use 0 to {}, or -1 to -{rank} from the end", rank - 1),
        };
        Err(Mistake::argument(format!("there is no axis {axis} among {rank} axes; {advice}")))
    }
}

impl fmt::Debug for Tensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.id {
            Some(id) => write!(f, "Tensor(%{}: {}{:?})", id.index(), self.dtype(), self.shape()),
            None => f.write_str("Tensor(invalid)"),
        }
    }
}
