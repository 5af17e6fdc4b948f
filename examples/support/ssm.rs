//! A selective state-space layer, as in Mamba, without its short convolution.

use refrain::nn::{Layer, Linear};
use refrain::{DType, Init, Tensor};

pub struct SelectiveSsm {
    name: String,
    states: usize,
    input: Linear,
    selection: Linear,
    output: Linear,
}

impl SelectiveSsm {
    pub fn new(name: &str, width: usize, states: usize) -> Self {
        let linear = |part, outputs| Linear::new(format!("{name}.{part}"), width, outputs);
        Self {
            name: name.to_owned(),
            states,
            input: linear("input", 2 * width),
            selection: linear("selection", width + 2 * states),
            output: linear("output", width),
        }
    }
}

impl Layer for SelectiveSsm {
    /// It takes and gives `[time, batch, width]`.
    fn forward<'g>(&self, x: Tensor<'g>) -> Tensor<'g> {
        let g = x.graph();
        let (batch, width, states) = (x.size(1), x.size(2), self.states);
        let halves = self.input.forward(x).silu().chunk(2, -1);
        let (signal, gate) = (halves[0], halves[1]);
        // Each input chooses how much time passes, what is written to the state, and what is read from it.
        let chosen = self.selection.forward(signal);
        let elapsed = (chosen.narrow(2, 0, width) - 3.0).softplus();
        let [write, read] = [0, 1].map(|part| chosen.narrow(2, width + part * states, states).unsqueeze(2));
        let decay = -g
            .param(
                format!("{}.log_decay", self.name),
                DType::F32,
                [width, states],
                Init::Uniform { low: -2.0, high: 1.0 },
            )
            .get()
            .exp();

        let rows = [signal.unsqueeze(3), elapsed.unsqueeze(3), write, read];
        let (_, read_out) =
            g.scan(g.zeros(DType::F32, [batch, width, states]), rows, |state, [signal, elapsed, write, read]| {
                let state = (elapsed * decay).exp() * state + elapsed * signal * write;
                (state, (state * read).sum(-1))
            });
        self.output.forward((read_out + signal) * gate)
    }
}
