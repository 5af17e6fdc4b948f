//! RNN, GRU and LSTM. The input of all time steps is projected by one matmul, before the loop.

use super::InputUse::{self, Coefficient, Data, NoGradient, Weight};
use super::control::MAX_TRIPS;
use super::operator::RecordFn;
use super::{NodeContext, Operator, Outputs, op};
use crate::graph::{Mistake, Recorded, Tensor};
use crate::nn::{Recurrence, length_mask};

/// The input, its weights, the state's weights, the biases, the lengths, the two first states, and the peepholes.
const INPUTS: &[InputUse] = &[Data, Weight, Weight, Weight, NoGradient, Coefficient, Coefficient, Weight];
/// The first is only a GRU's, and the last only an LSTM's.
const ATTRIBUTES: &[&str] = &[
    "linear_before_reset",
    "activation_alpha",
    "activation_beta",
    "activations",
    "clip",
    "direction",
    "hidden_size",
    "layout",
    "input_forget",
];

pub(super) const OPERATORS: &[Operator] = &[
    recurrent("RNN", 6, ATTRIBUTES.split_at(8).0.split_at(1).1, |c| unroll(c, CellKind::Rnn)),
    recurrent("GRU", 6, ATTRIBUTES.split_at(8).0, |c| unroll(c, CellKind::Gru)),
    recurrent("LSTM", 8, ATTRIBUTES.split_at(1).1, |c| unroll(c, CellKind::Lstm)),
];

const fn recurrent(name: &'static str, inputs: usize, attributes: &'static [&str], record: RecordFn) -> Operator {
    op(name, INPUTS.split_at(inputs).0, attributes, record)
        .with_choices(&[("direction", &["forward", "reverse", "bidirectional"])])
        .product()
}

/// An activation's name, the defaults of as many of alpha and beta as it takes, and its function of them.
type ActivationRow = (&'static str, &'static [f32], ActivationFn);
type ActivationFn = for<'g> fn(Tensor<'g>, [f64; 2]) -> Tensor<'g>;

const ACTIVATIONS: &[ActivationRow] = &[
    ("Relu", &[], |x, _| x.relu()),
    ("Tanh", &[], |x, _| x.tanh()),
    ("Sigmoid", &[], |x, _| x.sigmoid()),
    ("Softsign", &[], |x, _| x.softsign()),
    ("Softplus", &[], |x, _| x.softplus()),
    ("LeakyRelu", &[0.01], |x, [alpha, _]| x.leaky_relu(alpha)),
    ("ThresholdedRelu", &[1.0], |x, [alpha, _]| x.gt(alpha).if_else(x, 0)),
    ("Elu", &[1.0], |x, [alpha, _]| x.elu(alpha)),
    ("Affine", &[1.0, 0.0], |x, [alpha, beta]| x * alpha + beta),
    ("ScaledTanh", &[1.0, 1.0], |x, [alpha, beta]| (x * beta).tanh() * alpha),
    ("HardSigmoid", &[0.2, 0.5], |x, [alpha, beta]| (x * alpha + beta).clamp(0, 1)),
];

pub(super) fn find_activation(name: &str) -> Option<&'static ActivationRow> {
    ACTIVATIONS.iter().find(|(own, ..)| own.eq_ignore_ascii_case(name))
}

/// The activations of all directions, each with its alpha and beta. Those that take one use up the lists in order.
fn activations(c: &NodeContext<'_, '_>, defaults: &[&str]) -> Recorded<Vec<(ActivationFn, [f64; 2])>> {
    let names = c.texts("activations")?.map_or(defaults.to_vec(), |names| names.iter().map(String::as_str).collect());
    if names.len() < defaults.len() {
        return Err(Mistake::argument(format!("it needs {} activations, and names {}", defaults.len(), names.len())));
    }
    let mut lists =
        [c.floats("activation_alpha")?, c.floats("activation_beta")?].map(|list| list.unwrap_or_default().iter());
    let rows = names.into_iter().filter_map(find_activation).map(|&(_, defaults, function)| {
        let settings = [0, 1].map(|which| defaults.get(which).map_or(0.0, |own| *lists[which].next().unwrap_or(own)));
        (function, settings.map(f64::from))
    });
    Ok(rows.collect())
}

#[derive(Clone, Copy, PartialEq)]
enum CellKind {
    Rnn,
    Gru,
    Lstm,
}

/// One direction of a node. It computes in at least `f32`, apart from its matmuls.
struct RecurrentCell<'a, 'g> {
    kind: CellKind,
    activations: &'a [(ActivationFn, [f64; 2])],
    clip: Option<f64>,
    /// The state's weights, as `[width, gates * width]`.
    weights: Tensor<'g>,
    /// For a GRU that resets its state before the matmul: the weights of its gates, and those of its candidate.
    split_weights: Option<[Tensor<'g>; 2]>,
    /// For any other GRU: the state's bias, which the reset gate scales too.
    bias: Option<Tensor<'g>>,
    /// An LSTM's weights from its cell state to the input, output and forget gates.
    peepholes: Option<Vec<Tensor<'g>>>,
    /// Whether an LSTM's forget gate is 1 minus its input gate.
    is_coupled: bool,
}

fn wide(x: Tensor<'_>) -> Tensor<'_> {
    x.cast(x.dtype().wide())
}

impl<'g> RecurrentCell<'_, 'g> {
    fn activate(&self, which: usize, x: Tensor<'g>) -> Tensor<'g> {
        let (function, settings) = self.activations[which];
        // As in onnxruntime, an LSTM's cell state is not clipped.
        function(self.clip.filter(|_| which < 2).map_or(x, |bound| x.clamp(-bound, bound)), settings)
    }

    /// The next state, from one time step of the projected input.
    fn step(&self, input: Tensor<'g>, state: &[Tensor<'g>]) -> Vec<Tensor<'g>> {
        let projected = wide(state[0].matmul(self.split_weights.map_or(self.weights, |[gates, _]| gates)));
        match self.kind {
            CellKind::Rnn => vec![self.activate(0, input + projected)],
            CellKind::Gru => {
                let width = state[0].size(1);
                let part = |all: Tensor<'g>, gate: usize| all.narrow(1, gate * width, width);
                let projected = self.bias.map_or(projected, |bias| projected + bias);
                let [update, reset] = [0, 1].map(|gate| self.activate(0, part(input, gate) + part(projected, gate)));
                let recalled = match self.split_weights {
                    Some([_, weights]) => wide((reset * state[0]).cast(state[0].dtype()).matmul(weights)),
                    None => reset * part(projected, 2),
                };
                let new = self.activate(1, part(input, 2) + recalled);
                vec![new + update * (wide(state[0]) - new)]
            }
            CellKind::Lstm => {
                let gates = (input + projected).unflatten(1, [4, state[0].size(1)]);
                let gate = |which: usize, cell: Tensor<'g>| {
                    let own = gates.select(1, which);
                    self.activate(0, self.peepholes.as_ref().map_or(own, |weights| own + weights[which] * cell))
                };
                let cell = wide(state[1]);
                let admitted = gate(0, cell);
                let kept = if self.is_coupled { 1.0 - admitted } else { gate(2, cell) };
                let cell = kept * cell + admitted * self.activate(1, gates.select(1, 3));
                vec![gate(1, cell) * self.activate(2, cell), cell]
            }
        }
    }
}

fn unroll<'g>(c: &NodeContext<'_, 'g>, kind: CellKind) -> Outputs<'g> {
    let graph = c.graph;
    let (gates, states, default_activations): (usize, usize, &[&str]) = match kind {
        CellKind::Rnn => (1, 1, &["Tanh"]),
        CellKind::Gru => (3, 1, &["Sigmoid", "Tanh"]),
        CellKind::Lstm => (4, 2, &["Sigmoid", "Tanh", "Tanh"]),
    };
    let direction = c.choice("direction")?;
    let directions = 1 + usize::from(direction == "bidirectional");
    let activations = activations(c, &default_activations.repeat(directions))?;
    // With `layout`, the batch is the first axis of the input, the states and the outputs.
    let is_batch_first = c.flag("layout", false)?;
    let swapped = |x: Tensor<'g>| if is_batch_first { x.transpose(0, 1) } else { x };
    let mut x = swapped(c.float_input(0)?);
    let [time, batch, inputs] = x.dims()?[..] else { return Err(Mistake::shape("an input of three axes", &x.dims()?)) };
    let width = c.int("hidden_size")?.map_or(c.input(2)?.size(-1), |width| width.max(0) as usize);
    if width == 0 || time > MAX_TRIPS {
        return Err(Mistake::argument(format!(
            "it needs a width of 1 or more and at most {MAX_TRIPS} time steps, and has {width} and {time}"
        )));
    }
    let rows = width.saturating_mul(gates);
    let checked = |index, shape: &[usize]| c.shaped_input(index, shape).and_then(|_| c.input_like(index, c.input(0)?));
    let optional = |index, shape: &[usize]| c.value(index).map(|_| checked(index, shape)).transpose();
    let input_weights = checked(1, &[directions, rows, inputs])?;
    let state_weights = checked(2, &[directions, rows, width])?;
    let biases = optional(3, &[directions, 2 * rows])?;
    let peepholes = optional(7, &[directions, 3 * width])?;
    // Under mixed precision only the matmuls run in 16 bits. The state keeps the weights' type.
    let dtype = state_weights.dtype();
    let state_shape = if is_batch_first { [batch, directions, width] } else { [directions, batch, width] };
    let first_state = |index| Ok(optional(index, &state_shape)?.unwrap_or_else(|| graph.zeros(dtype, state_shape)));
    let initial = (5..5 + states).map(first_state).collect::<Recorded<Vec<_>>>()?;
    let is_valid = c.optional_input(4)?.map(|lengths| length_mask(lengths, batch, time)).transpose()?;
    if let Some(is_valid) = is_valid {
        // Padding may hold anything, and a NaN in it would reach the gradients.
        x = is_valid.transpose(0, 1).if_else(x, 0);
    }

    let resets_projection = c.flag("linear_before_reset", false)?;
    let mut results = vec![Vec::new(); 1 + states];
    for (index, activations) in activations.chunks(default_activations.len()).take(directions).enumerate() {
        let biases = biases.map(|both| [0, rows].map(|start| wide(both.select(0, index).narrow(0, start, rows))));
        let input_bias = biases.map(|[own, of_state]| if resets_projection { own } else { own + of_state });
        let project = |x: Tensor<'g>| {
            let projected = wide(x.matmul(input_weights.select(0, index).t()));
            input_bias.map_or(projected, |bias| projected + bias)
        };
        let weights = state_weights.select(0, index).t();
        let cell = RecurrentCell {
            kind,
            activations,
            clip: c.float("clip")?,
            weights,
            split_weights: (kind == CellKind::Gru && !resets_projection)
                .then(|| [weights.narrow(1, 0, 2 * width), weights.narrow(1, 2 * width, width)]),
            bias: biases.filter(|_| resets_projection).map(|[_, of_state]| of_state),
            peepholes: peepholes
                .map(|all| Vec::from_iter((0..3).map(|gate| all.select(0, index).narrow(0, gate * width, width)))),
            is_coupled: c.flag("input_forget", false)?,
        };
        let state = initial.iter().map(|&part| swapped(part).select(0, index).cast(dtype)).collect();
        let is_reversed = index == 1 || direction == "reverse";
        let cell = &|input, state: &[_]| cell.step(input, state);
        let (hidden, state) = Recurrence { time_axis: 0, is_reversed, is_valid, project: &project, cell }.run(x, state);
        results[0].push(hidden);
        results[1..].iter_mut().zip(state).for_each(|(all, part)| all.push(part));
    }
    let outputs = graph.stack(&results[0], 1);
    let outputs = if is_batch_first { outputs.permute([2, 0, 1, 3]) } else { outputs };
    Ok([outputs].into_iter().chain(results[1..].iter().map(|parts| swapped(graph.stack(parts, 0)))).collect())
}
