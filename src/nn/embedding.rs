use super::Layer;
use super::parameters::LayerVariables;
use crate::base::DType;
use crate::graph::{Graph, Init, Tensor, Var};

/// Looks indices up in the table `<name>.weight`, of shape `[rows, width]`, which is initialized from a standard normal
/// distribution. An index outside the table fails the launch.
#[derive(Clone, Debug)]
#[must_use]
pub struct Embedding {
    parameters: LayerVariables,
    shape: [usize; 2],
    weight: Init,
}

impl Embedding {
    /// An `f32` table.
    #[track_caller]
    pub fn new(name: impl AsRef<str>, rows: usize, width: usize) -> Self {
        Self {
            parameters: LayerVariables::new(name.as_ref()),
            shape: [rows, width],
            weight: Init::Normal { mean: 0.0, std: 1.0 },
        }
    }

    /// Sets the type of the table.
    pub fn dtype(mut self, dtype: DType) -> Self {
        self.parameters.dtype = dtype;
        self
    }

    /// Sets the table's initializer.
    pub fn init(self, weight: Init) -> Self {
        Self { weight, ..self }
    }

    /// The table, declared in `graph`.
    #[track_caller]
    pub fn weight<'g>(&self, graph: &'g Graph) -> Var<'g> {
        self.parameters.declare(graph, "weight", &self.shape, &self.weight)
    }
}

impl Layer for Embedding {
    #[track_caller]
    fn forward<'g>(&self, input: Tensor<'g>) -> Tensor<'g> {
        let graph = input.graph();
        self.parameters.record("embedding", graph, || Ok(self.weight(graph).get().index_select(0, input)))
    }
}
