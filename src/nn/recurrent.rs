//! GRU and LSTM layers.

use super::Layer;
use super::parameters::LayerVariables;
use super::recurrence::{Recurrence, length_mask};
use crate::base::DType;
use crate::graph::{Graph, Init, Mistake, Recorded, Tensor, Var};

/// The most cells that one call may record: layers times directions times the time steps that are written out.
const MAX_CELLS: usize = 1 << 16;

/// One time step: computes the next state from the gate pre-activations of the input and of the hidden state, and from
/// the previous state. A state is `N` tensors, of which the first is the hidden state.
type CellFn<const N: usize> = for<'g> fn(Tensor<'g>, Tensor<'g>, [Tensor<'g>; N]) -> [Tensor<'g>; N];

pub(crate) fn gru<'g>(input: Tensor<'g>, hidden: Tensor<'g>, [state]: [Tensor<'g>; 1]) -> [Tensor<'g>; 1] {
    let input = input.chunk(3, -1);
    let hidden = hidden.chunk(3, -1);
    let [reset, update] = [0, 1].map(|gate| (input[gate] + hidden[gate]).sigmoid());
    let new = (input[2] + reset * hidden[2]).tanh();
    [new + update * (state - new)]
}

pub(crate) fn lstm<'g>(
    input_gates: Tensor<'g>,
    hidden_gates: Tensor<'g>,
    [_, cell]: [Tensor<'g>; 2],
) -> [Tensor<'g>; 2] {
    let gates = (input_gates + hidden_gates).chunk(4, -1);
    let cell = gates[1].sigmoid() * cell + gates[0].sigmoid() * gates[2].tanh();
    [gates[3].sigmoid() * cell.tanh(), cell]
}

/// The settings and the forward pass that `Gru` and `Lstm` share.
#[derive(Clone, Debug)]
struct RnnStack {
    parameters: LayerVariables,
    inputs: usize,
    width: usize,
    gates: usize,
    layers: usize,
    directions: usize,
    dropout: f64,
    has_bias: bool,
    init: Init,
    bias_init: Init,
}

impl RnnStack {
    /// The two weights and then the two biases of one of the `layers * directions` cells.
    #[track_caller]
    fn variables<'g>(&self, graph: &'g Graph, cell: usize) -> Vec<Var<'g>> {
        let layer = cell / self.directions;
        let direction = ["", "_reverse"][cell % self.directions];
        let inputs = if layer == 0 { self.inputs } else { self.width.saturating_mul(self.directions) };
        let rows = self.width.saturating_mul(self.gates);
        let parts = [
            ("weight_ih", &[rows, inputs][..]),
            ("weight_hh", &[rows, self.width]),
            ("bias_ih", &[rows]),
            ("bias_hh", &[rows]),
        ];
        let mut variables = Vec::new();
        for (part, shape) in &parts[..if self.has_bias { 4 } else { 2 }] {
            let init = if shape.len() == 1 { &self.bias_init } else { &self.init };
            variables.push(self.parameters.declare(graph, &format!("{part}_l{layer}{direction}"), shape, init));
        }
        variables
    }

    /// `layers * directions`, after checking that they can be recorded over `time` steps.
    fn cell_count(&self, time: usize) -> Recorded<usize> {
        let cells = self.layers.saturating_mul(self.directions);
        if self.width == 0 || !(1..=MAX_CELLS).contains(&cells.saturating_mul(Recurrence::recorded_steps(time))) {
            return Err(Mistake::argument(format!(
                "{} layers of width {} over {time} time steps must make 1 to {MAX_CELLS} cells, none of them empty",
                self.layers, self.width
            )));
        }
        Ok(cells)
    }

    fn unroll<'g, const N: usize>(
        &self,
        cell: CellFn<N>,
        mut x: Tensor<'g>,
        initial: Option<[Tensor<'g>; N]>,
        lengths: Option<Tensor<'g>>,
    ) -> Recorded<(Tensor<'g>, [Tensor<'g>; N])> {
        let graph = x.graph();
        let [batch, time, _] = x.dims()?[..] else {
            let mistake = Mistake::shape("`[batch, time, inputs]`", &x.dims()?);
            return Err(mistake.advise("add a missing axis with `unsqueeze`"));
        };
        self.parameters.expect_input(x, self.inputs)?;
        if !(0.0..=1.0).contains(&self.dropout) {
            return Err(Mistake::argument(format!("the dropout {} is outside 0..=1", self.dropout)));
        }
        let shape = [self.cell_count(time)?, batch, self.width];
        let initial = initial.unwrap_or([graph.zeros(x.dtype(), shape); N]);
        for part in initial {
            if *graph.own(part)?.dims()? != shape {
                return Err(Mistake::shape(format!("a state of shape {shape:?}"), &part.dims()?));
            }
            self.parameters.expect_input(part, self.width)?;
        }
        // Under mixed precision only the matmuls run in 16 bits. The state keeps the parameters' type.
        let initial = initial.map(|part| part.cast(self.parameters.dtype));
        let is_valid = lengths.map(|lengths| length_mask(graph.own(lengths)?, batch, time)).transpose()?;
        if let Some(is_valid) = is_valid {
            // Padding may hold anything, and a NaN in it would reach the gradients.
            x = is_valid.if_else(x, 0);
        }

        let mut final_states = Vec::new();
        for layer in 0..self.layers {
            x = if layer > 0 && self.dropout != 0.0 { x.dropout(self.dropout) } else { x };
            let mut outputs = Vec::new();
            for cell_index in layer * self.directions..(layer + 1) * self.directions {
                let variables = self.variables(graph, cell_index);
                let affine = |x: Tensor<'g>, which: usize| {
                    let projected = x.matmul(variables[which].get().t()).cast(self.parameters.dtype);
                    variables.get(2 + which).map_or(projected, |&bias| projected + bias)
                };
                let wide = |x: Tensor<'g>| x.cast(x.dtype().wide());
                let recurrence = Recurrence {
                    time_axis: 1,
                    is_reversed: cell_index % self.directions == 1,
                    is_valid,
                    project: &|x| affine(x, 0),
                    cell: &|input, state| {
                        let previous = std::array::from_fn(|i| wide(state[i]));
                        cell(wide(input), wide(affine(state[0], 1)), previous).into()
                    },
                };
                let (hidden, state) = recurrence.run(x, initial.map(|part| part.select(0, cell_index)).into());
                outputs.push(hidden);
                final_states.push(state);
            }
            x = graph.concat(&outputs, -1);
        }
        Ok((x, std::array::from_fn(|i| graph.stack(&final_states.iter().map(|state| state[i]).collect::<Vec<_>>(), 0))))
    }
}

macro_rules! recurrent {
    ($(#[$doc:meta])* $type:ident $call:literal, gates: $gates:literal) => {
        $(#[$doc])*
        ///
        /// It takes `[batch, time, inputs]`, as PyTorch's does with `batch_first`, and gives
        /// `[batch, time, directions * width]`. Its parameters are `<name>.weight_ih_l0`, `weight_hh_l0`,
        /// `bias_ih_l0`, `bias_hh_l0` and so on, which start uniform within `±1 / sqrt(width)`.
        #[derive(Clone, Debug)]
        #[must_use]
        pub struct $type(RnnStack);

        impl $type {
            /// One `f32` layer that runs forwards.
            #[track_caller]
            pub fn new(name: impl AsRef<str>, inputs: usize, width: usize) -> Self {
                let bound = 1.0 / (width.max(1) as f64).sqrt();
                Self(RnnStack {
                    parameters: LayerVariables::new(name.as_ref()),
                    inputs,
                    width,
                    gates: $gates,
                    layers: 1,
                    directions: 1,
                    dropout: 0.0,
                    has_bias: true,
                    init: Init::Uniform { low: -bound, high: bound },
                    bias_init: Init::Uniform { low: -bound, high: bound },
                })
            }

            /// Stacks this many layers.
            #[doc(alias = "num_layers")]
            pub fn layers(self, layers: usize) -> Self {
                Self(RnnStack { layers, ..self.0 })
            }

            /// Also runs each layer backwards, with parameters whose names end in `_reverse`.
            pub fn bidirectional(self) -> Self {
                Self(RnnStack { directions: 2, ..self.0 })
            }

            /// Applies [`Tensor::dropout`] between the layers.
            pub fn dropout(self, p: f64) -> Self {
                Self(RnnStack { dropout: p, ..self.0 })
            }

            /// Leaves the biases out.
            pub fn no_bias(self) -> Self {
                Self(RnnStack { has_bias: false, ..self.0 })
            }

            /// Sets the element type of the parameters, which the input has to match.
            pub fn dtype(mut self, dtype: DType) -> Self {
                self.0.parameters.dtype = dtype;
                self
            }

            /// Sets the initializer of every parameter. A Xavier, Kaiming or orthogonal one is for the weights alone.
            pub fn init(self, init: Init) -> Self {
                let bias_init = if init.gain().is_some() { self.0.bias_init } else { init.clone() };
                Self(RnnStack { init, bias_init, ..self.0 })
            }

            /// Sets the initializer of the biases. Call it after [`init`](Self::init).
            pub fn bias_init(self, bias_init: Init) -> Self {
                Self(RnnStack { bias_init, ..self.0 })
            }

            /// All parameters in PyTorch's order, declared in `graph`.
            #[track_caller]
            pub fn weights<'g>(&self, graph: &'g Graph) -> Vec<Var<'g>> {
                let all = || Ok((0..self.0.cell_count(1)?).flat_map(|cell| self.0.variables(graph, cell)).collect());
                self.0.parameters.attempt($call, graph, all).unwrap_or_default()
            }
        }

        impl Layer for $type {
            /// The outputs, from an initial state of zeros.
            #[track_caller]
            fn forward<'g>(&self, input: Tensor<'g>) -> Tensor<'g> {
                self.unroll(input, None, None).0
            }
        }
    };
}

recurrent!(
    /// Gated recurrent units.
    Gru "gru", gates: 3
);

recurrent!(
    /// Long short-term memory.
    Lstm "lstm", gates: 4
);

impl Gru {
    /// Returns the outputs and the final state. The initial `state` has shape `[layers * directions, batch, width]`,
    /// and defaults to zeros.
    ///
    /// With `lengths`, one integer for each sequence, the steps beyond a length give zeros and leave the
    /// state alone, as with PyTorch's packed sequences.
    #[track_caller]
    pub fn unroll<'g>(
        &self,
        input: Tensor<'g>,
        state: Option<Tensor<'g>>,
        lengths: Option<Tensor<'g>>,
    ) -> (Tensor<'g>, Tensor<'g>) {
        let graph = input.graph();
        let state = state.map(|state| [state]);
        let result = self.0.parameters.attempt("gru", graph, || self.0.unroll(gru, input, state, lengths));
        result.map_or((Tensor::invalid(graph), Tensor::invalid(graph)), |(outputs, [state])| (outputs, state))
    }
}

impl Lstm {
    /// Like [`Gru::unroll`], with the pair of the hidden state and the cell state as the state.
    #[track_caller]
    pub fn unroll<'g>(
        &self,
        input: Tensor<'g>,
        state: Option<(Tensor<'g>, Tensor<'g>)>,
        lengths: Option<Tensor<'g>>,
    ) -> (Tensor<'g>, (Tensor<'g>, Tensor<'g>)) {
        let graph = input.graph();
        let state = state.map(Into::into);
        let result = self.0.parameters.attempt("lstm", graph, || self.0.unroll(lstm, input, state, lengths));
        let (outputs, state) = result.unwrap_or((Tensor::invalid(graph), [Tensor::invalid(graph); 2]));
        (outputs, state.into())
    }
}
