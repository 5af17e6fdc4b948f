//! The benchmarks' training steps, with the sizes of `peers/workloads.py`.

use refrain::nn::Layer;
use refrain::optim::{AdamW, Optimizer};
use refrain::{DType, Graph, Precision};

use crate::models::gpt::{Gpt, Sizes};
use crate::models::{mlp::Mlp, rnn::Rnn};

pub struct Workload {
    pub name: &'static str,
    model: Box<dyn Layer>,
    /// Features are `f32`, and tokens `i64`.
    pub input: (DType, [usize; 2]),
    pub labels: Vec<usize>,
    pub classes: usize,
}

pub fn all() -> [Workload; 3] {
    let text = |name, model, shape: [usize; 2]| Workload {
        name,
        model,
        input: (DType::I64, shape),
        labels: shape.to_vec(),
        classes: 256,
    };
    let mlp = Box::new(Mlp::new(&[784, 256, 256, 10], DType::F32));
    [
        Workload { name: "mlp", model: mlp, input: (DType::F32, [128, 784]), labels: vec![128], classes: 10 },
        text("rnn", Box::new(Rnn::new(256, 256, DType::F32)), [64, 32]),
        text(
            "gpt-tiny",
            Box::new(Gpt::new(Sizes { vocab: 256, width: 128, layers: 4, heads: 4, context: 64 }, DType::F32)),
            [16, 64],
        ),
    ]
}

impl Workload {
    /// Forward, backward and AdamW, with inputs `x` and `y`, the scalar `lr` and the output `loss`.
    pub fn record(&self) -> Graph {
        let g = Graph::new();
        let (x, y) = (g.input("x", self.input.0, self.input.1), g.input("y", DType::I64, &self.labels));
        let loss = g.with_precision(Precision::Tf32, || self.model.forward(x)).cross_entropy(y);
        AdamW::new(g.scalar("lr", DType::F32)).betas(0.9, 0.95).eps(1e-8).weight_decay(0.01).minimize(loss);
        g.output("loss", loss);
        g
    }
}
