//! What the layers with variables have in common.

use crate::base::DType;
use crate::graph::{Graph, Init, Mistake, Owner, Recorded, Tensor, Var};

/// A layer's name and type, and an identity that only its clones share.
#[derive(Clone, Debug)]
pub(super) struct Parameters {
    name: String,
    pub dtype: DType,
    owner: Owner,
}

impl Parameters {
    pub fn new(name: &str) -> Self {
        Self { name: name.to_owned(), dtype: DType::F32, owner: Owner::unique() }
    }

    /// Declares the parameter `<layer>.<part>`.
    #[track_caller]
    pub fn declare<'g>(&self, graph: &'g Graph, part: &str, shape: &[usize], init: &Init) -> Var<'g> {
        let name = if self.name.is_empty() { part.to_owned() } else { format!("{}.{part}", self.name) };
        let variable = graph.param(name, self.dtype, shape, init.clone());
        let reason = "belongs to another layer; rename one, or clone the layer to share its weights";
        graph.attempt("param", || variable.claim(self.owner, reason));
        variable
    }

    /// Records `body` under the layer's name and the caller's line.
    #[track_caller]
    pub fn record<'g>(
        &self,
        call: &'static str,
        graph: &'g Graph,
        body: impl FnOnce() -> Recorded<Tensor<'g>>,
    ) -> Tensor<'g> {
        graph.attempt_in_scope(&self.name, call, body).unwrap_or(Tensor::invalid(graph))
    }

    /// Checks that `input` has the layer's type, and `width` elements along its last axis.
    pub fn expect_input(&self, input: Tensor<'_>, width: usize) -> Recorded<()> {
        let dims = input.dims()?;
        if dims.last() != Some(&width) {
            return Err(Mistake::shape(format!("a last axis of size {width}"), &dims));
        }
        if input.dtype() != self.dtype {
            return Err(Mistake::dtype(format!("{}, the layer's `dtype`", self.dtype), input.dtype()));
        }
        Ok(())
    }
}
