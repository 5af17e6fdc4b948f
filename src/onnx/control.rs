//! Records `If`, `Loop` and `Scan`. What the import knows is decided here, and the rest on the device.

use super::call::{ImportedValue, NodeContext, is_same_dtype};
use super::file::{OnnxNode, Subgraph};
use super::import::Importer;
use super::ops::{BRANCHES, MAX_TRIPS};
use crate::base::{DType, HostTensor, Value};
use crate::graph::{Loop, Mistake, Recorded, Tensor};

/// A `Loop` of up to so many trips is written out, as the compiler would do anyway. Its values may then change their shapes.
const MAX_WRITTEN_OUT: usize = 32;

type Values<'g> = Vec<ImportedValue<'g>>;
type Carried<'g> = Vec<Tensor<'g>>;

fn of_tensors<'g>(tensors: impl IntoIterator<Item = Tensor<'g>>) -> Values<'g> {
    tensors.into_iter().map(|tensor| ImportedValue::computed(tensor).with_depends_on_inputs(true)).collect()
}

fn number<'g>(dtype: DType, value: usize) -> ImportedValue<'g> {
    ImportedValue::known(HostTensor::collect(dtype, [Value::Int(value as i64)].into_iter()).reshaped(&[]))
}

fn within_limit(trips: usize) -> Recorded<usize> {
    let too_many = || Mistake::argument(format!("it passes the limit of {MAX_TRIPS} trips"));
    (trips <= MAX_TRIPS).then_some(trips).ok_or_else(too_many)
}

fn subgraph<'a>(node: &'a OnnxNode, name: &str) -> &'a Subgraph {
    node.graph(name).expect("the reader has seen it")
}

impl<'a, 'g> Importer<'a, 'g> {
    /// The outputs of a node, if it is one of the three.
    pub(super) fn record_control(&mut self, node: &'a OnnxNode) -> Option<Recorded<Values<'g>>> {
        Some(match node.operator.name {
            "If" => self.record_if(node),
            "Loop" => self.record_loop(node),
            "Scan" => self.record_scan(node),
            _ => return None,
        })
    }

    fn inputs(&self, node: &OnnxNode, indices: std::ops::Range<usize>) -> Recorded<Values<'g>> {
        let call = self.context(node);
        indices.map(|index| call.required(index).cloned()).collect()
    }

    fn tensors(&self, values: &[ImportedValue<'g>]) -> Recorded<Vec<Tensor<'g>>> {
        values.iter().map(|value| value.tensor(self.graph)).collect()
    }

    /// Records a subgraph on these arguments, and gives its outputs.
    fn call(&mut self, subgraph: &Subgraph, arguments: Values<'g>) -> Recorded<Values<'g>> {
        subgraph.arguments.iter().zip(arguments).for_each(|(&value, given)| self.values[value] = given);
        self.spend(1 + subgraph.arguments.len() + subgraph.outputs.len())?;
        self.record_subgraph(subgraph.number)?;
        Ok(subgraph.outputs.iter().map(|&value| self.values[value].clone()).collect())
    }

    /// Keeps the mistake of a closure that cannot return one.
    fn or_nothing<T: Default>(&self, result: Recorded<T>) -> T {
        self.graph.attempt("onnx", || result).unwrap_or_default()
    }

    fn record_if(&mut self, node: &OnnxNode) -> Recorded<Values<'g>> {
        let graph = self.graph;
        let [then, otherwise] = [0, 1].map(|branch| subgraph(node, BRANCHES[branch]));
        let condition = self.context(node).required(0)?.clone();
        if let Some(holds) = condition.as_condition() {
            return self.call(if holds { then } else { otherwise }, Vec::new());
        }
        let importer = std::cell::RefCell::new(self);
        let branch = |subgraph| {
            let importer = &mut *importer.borrow_mut();
            let results = importer.call(subgraph, Vec::new()).and_then(|values| importer.tensors(&values));
            // Under mixed precision, only one of the branches may end in a matmul.
            let is_mixed = graph.precision().narrow().is_some();
            let widened = |x: Tensor<'g>| if is_mixed && x.dtype().is_float() { x.cast(x.dtype().wide()) } else { x };
            Vec::from_iter(importer.or_nothing(results).into_iter().map(widened))
        };
        Ok(of_tensors(graph.cond(condition.tensor(graph)?.cast(DType::Bool), || branch(then), || branch(otherwise))))
    }

    /// One trip on the device: the next carries, and the body's other outputs. The carries are its outputs from `start` on.
    fn trip(
        &mut self,
        body: &Subgraph,
        arguments: Values<'g>,
        carries: &[Tensor<'g>],
        start: usize,
    ) -> [Carried<'g>; 2] {
        let outputs = self.call(body, arguments).and_then(|values| self.tensors(&values));
        let mut others = self.or_nothing(outputs);
        let next = Vec::from_iter(others.drain(start.min(others.len())..(start + carries.len()).min(others.len())));
        let like = |(next, carry): (Tensor<'g>, &Tensor<'g>)| {
            if is_same_dtype(self.graph, next.dtype(), carry.dtype()) { next.cast(carry.dtype()) } else { next }
        };
        [next.into_iter().zip(carries).map(like).collect(), others]
    }

    fn record_loop(&mut self, node: &'a OnnxNode) -> Recorded<Values<'g>> {
        let graph = self.graph;
        let body = subgraph(node, "body");
        let states = node.first_states();
        let first = self.inputs(node, states.clone())?;
        let call = self.context(node);
        let [limit, condition] = [0, 1].map(|index| call.value(index).cloned());
        let known_limit = match &limit {
            Some(limit) if limit.known.is_some() => Some(call.known_scalar(0)?.int().max(0) as usize),
            _ => None,
        };
        let starts = condition.as_ref().map_or(Some(true), ImportedValue::as_condition);
        let decides = node.inputs[states.end].is_some();
        let count = if starts == Some(false) { Some(0) } else { known_limit.filter(|_| starts.is_some() && !decides) };
        let stacks = node.outputs.iter().skip(states.len()).any(Option::is_some);

        let mut own = body.arguments[..1].iter().chain(&body.arguments[2..]).chain(node.outputs.iter().flatten());
        let needs_values = own.any(|&value| self.model.file.has_to_be_known[value]);
        let has_sequence = first.iter().any(|value| value.sequence.is_some());
        if needs_values || has_sequence || count.map_or(stacks, |count| (1..=MAX_WRITTEN_OUT).contains(&count)) {
            let limit = if limit.is_none() { Some(usize::MAX) } else { known_limit };
            return self.write_out(node, limit, starts, first);
        }

        let first = self.tensors(&first)?;
        let limit = limit.map(|limit| limit.tensor(graph)?.cast(DType::I64).reshape_to(&[])).transpose()?;
        let starts =
            condition.map(|condition| condition.tensor(graph)?.cast(DType::Bool).reshape_to(&[])).transpose()?;
        let starts = starts.unwrap_or_else(|| graph.ones(DType::Bool, []));
        // The next carries, whether to go on, and what is stacked.
        let mut trip = |index: Tensor<'g>, carries: Carried<'g>| {
            let arguments = [of_tensors([index]), vec![number(DType::Bool, 1)], of_tensors(carries.clone())].concat();
            let [next, others] = self.trip(body, arguments, &carries, 1);
            let goes_on = others.first().filter(|_| decides).map(|goes_on| goes_on.cast(DType::Bool).reshape([0; 0]));
            (
                next,
                goes_on.unwrap_or_else(|| graph.ones(DType::Bool, [])),
                others.into_iter().skip(1).collect::<Vec<_>>(),
            )
        };
        if let Some(count) = count {
            let (last, stacks) = graph.scan(first, graph.arange(within_limit(count)?), |carries, index| {
                let (next, _, results) = trip(index, carries);
                (next, results)
            });
            return Ok(of_tensors([last, stacks].concat()));
        }
        // With a known limit, trips that may be skipped let a gradient pass.
        if let Some(limit) = known_limit.filter(|&limit| limit <= MAX_TRIPS) {
            let ((_, last), ()) = graph.scan((starts, first), graph.arange(limit), |(goes_on, carries), index| {
                let taken = || {
                    let (next, goes_on, _) = trip(index, carries.clone());
                    (goes_on, next)
                };
                (graph.cond(goes_on, taken, || (goes_on, carries.clone())), ())
            });
            return Ok(of_tensors(last));
        }
        let holds = |&(index, goes_on, _): &(Tensor<'g>, Tensor<'g>, Carried<'g>)| {
            limit.map_or(goes_on, |limit| goes_on & index.lt(limit))
        };
        let last =
            graph.while_loop(MAX_TRIPS, (graph.zeros(DType::I64, []), starts, first), holds, |(index, _, carries)| {
                let (next, goes_on, _) = trip(index, carries);
                (index + 1, goes_on, next)
            });
        graph.require(!holds(&last), format!("a Loop passes the limit of {MAX_TRIPS} trips"));
        Ok(of_tensors(last.2))
    }

    /// Records a `Loop` trip by trip. `None` stands for a limit or a first condition that is not known.
    fn write_out(
        &mut self,
        node: &OnnxNode,
        limit: Option<usize>,
        mut goes_on: Option<bool>,
        mut carried: Values<'g>,
    ) -> Recorded<Values<'g>> {
        let unknown = || {
            Mistake::argument(
                "its number of trips decides a shape, so it has to follow from shapes and small constants alone",
            )
        };
        let body = subgraph(node, "body");
        let decides = node.inputs[node.first_states().end].is_some();
        let count = carried.len();
        let mut stacks = vec![Vec::new(); node.outputs.len().saturating_sub(count)];
        for index in 0..limit.ok_or_else(unknown)? {
            if !goes_on.ok_or_else(unknown)? {
                break;
            }
            within_limit(index + 1)?;
            let outputs =
                self.call(body, [vec![number(DType::I64, index), number(DType::Bool, 1)], carried].concat())?;
            goes_on = if decides { outputs[0].as_condition() } else { goes_on };
            carried = outputs[1..=count].to_vec();
            for (stack, result) in stacks.iter_mut().zip(&outputs[1 + count..]) {
                stack.push(result.tensor(self.graph)?);
            }
        }
        if stacks.iter().any(Vec::is_empty) {
            return Err(Mistake::argument("it makes no trip, so its stacked outputs have no known shape"));
        }
        Ok([carried, of_tensors(stacks.iter().map(|stack| self.graph.stack(stack, 0)))].concat())
    }

    fn record_scan(&mut self, node: &'a OnnxNode) -> Recorded<Values<'g>> {
        let body = subgraph(node, "body");
        let states = node.first_states().len();
        let call = self.context(node);
        let rows = body.arguments.len() - states;
        if call.int("num_scan_inputs")? != Some(rows as i64) || rows == 0 || body.outputs.len() < states {
            return Err(Mistake::argument("its `num_scan_inputs` does not fit its body"));
        }
        let [of_inputs, of_outputs] =
            [("input", rows), ("output", body.outputs.len() - states)].map(|(kind, count)| {
                let [axes, directions] =
                    ["axes", "directions"].map(|what| setting(&call, &format!("scan_{kind}_{what}"), count));
                Ok(Vec::from_iter(axes?.into_iter().zip(directions?)))
            });
        let (of_inputs, of_outputs) = (of_inputs?, of_outputs?);
        let mut first = self.tensors(&self.inputs(node, 0..states + rows)?)?;
        // Only what runs against the first input has to be flipped.
        let is_reversed = of_inputs[0].1 != 0;
        let flipped = |x: Tensor<'g>, direction: i64| if (direction != 0) == is_reversed { x } else { x.flip(0) };
        let rows = first.split_off(states).into_iter().zip(of_inputs);
        let rows = rows.map(|(x, (axis, direction))| Ok(flipped(moved(x, x.axis(axis)?, 0), direction)));
        let rows = rows.collect::<Recorded<Vec<_>>>()?;
        within_limit(rows[0].dims()?.first().copied().unwrap_or(0))?;
        let settings = if is_reversed { Loop::new().reverse() } else { Loop::new() };
        let (last, stacks) = settings.scan(self.graph, first, rows, |carries: Carried<'g>, row| {
            self.trip(body, of_tensors([&carries[..], &row].concat()), &carries, 0).into()
        });
        let stacks = stacks.into_iter().zip(of_outputs);
        let stacks = stacks.map(|(x, (axis, direction))| Ok(moved(flipped(x, direction), 0, x.axis(axis)?)));
        Ok(of_tensors([last, stacks.collect::<Recorded<_>>()?].concat()))
    }
}

/// A list with one integer for each of `count` tensors. They are 0 by default.
fn setting(call: &NodeContext<'_, '_>, name: &str, count: usize) -> Recorded<Vec<i64>> {
    let list = call.ints(name)?.map_or(vec![0; count], <[_]>::to_vec);
    (list.len() == count)
        .then_some(list)
        .ok_or_else(|| Mistake::argument(format!("its `{name}` needs {count} entries")))
}

/// `x` with its axis `from` at `to`, and the others in their order.
fn moved(x: Tensor<'_>, from: usize, to: usize) -> Tensor<'_> {
    let mut order = Vec::from_iter((0..x.ndim()).filter(|&axis| axis != from));
    order.insert(to, from);
    x.permute(order)
}
