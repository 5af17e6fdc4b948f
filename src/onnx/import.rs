//! Records a model's nodes in a graph.

use super::call::{Call, Held, is_alike};
use super::file::{Initializer, Node, Part};
use super::fold::Folder;
use super::{Input, Model};
use crate::base::{Label, shape};
use crate::graph::{Graph, Init, Mistake, Origin, Recorded, Role, Tensor};

/// The most ops that one recording of a model may add.
const MAX_OPS: usize = 1_000_000;
/// A node's result has at most 2^this elements, which is 64 GiB of `f32`. One that is fused into its reader takes no memory,
/// so a file of a few bytes could otherwise compute for hours.
const RESULT_BITS: u32 = 34;

struct Importer<'a, 'g> {
    model: &'a Model,
    graph: &'g Graph,
    values: Vec<Held<'g>>,
    folder: Folder,
    /// The size of the graph before.
    start: usize,
    /// The tensors in all sequences. They count as ops.
    parts: usize,
}

/// The outputs, or `None` after a mistake.
#[track_caller]
pub(super) fn record<'g>(model: &Model, graph: &'g Graph, inputs: &[Tensor<'g>]) -> Option<Vec<Tensor<'g>>> {
    let file = &model.file;
    let values = vec![Held::default(); model.file.names.len()];
    let mut importer =
        Importer { model, graph, values, folder: Folder::default(), start: graph.node_count(), parts: 0 };
    let whole = graph.attempt_for(model.made, model.prefix.trim_end_matches('.'), "onnx", || {
        importer.take(inputs)?;
        let whole = Origin { site: file.site.clone(), ..graph.origin_in_scope("", "onnx") };
        graph.with_origin(whole.clone(), || file.initializers.iter().try_for_each(|own| importer.declare(own)))?;
        Ok(whole)
    })?;
    graph.check().ok()?;
    for node in &file.nodes {
        let scope =
            [&*whole.scope, &node.scope].into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("/");
        let call = Label::Static(node.operator.name);
        let site = node.site.clone();
        let origin = Origin { call, scope: scope.into(), site, pass: whole.pass };
        graph.attempt_about(origin, || node.title(), || importer.node(node))?;
    }
    let outputs = || file.outputs.iter().map(|&value| importer.values[value].tensor(graph)).collect();
    graph.attempt_about(whole, || "an ONNX output".to_owned(), outputs)
}

impl<'g> Importer<'_, 'g> {
    fn take(&mut self, inputs: &[Tensor<'g>]) -> Recorded<()> {
        let open: Vec<_> = self.model.open_inputs().collect();
        let mut sizes = self.model.sizes.clone();
        if open.len() != inputs.len() {
            let names: Vec<_> = open.iter().take(8).map(|(_, input)| input.name()).collect();
            let wanted = open.len();
            let given = inputs.len();
            return Err(Mistake::argument(format!("the model takes {wanted} inputs, {names:?}, and not {given}")));
        }
        for ((value, input @ Input { dtype, .. }), &tensor) in open.into_iter().zip(inputs) {
            if input.decides_shapes {
                return Err(Mistake::argument(format!("the values of {input} decide a shape, so `bind` it")));
            }
            if !is_alike(self.graph, *dtype, self.graph.own(tensor)?.dtype()) {
                return Err(Mistake::dtype(input, tensor.dtype()));
            }
            input.fit(&tensor.dims()?, &mut sizes)?;
            self.values[*value] = Held::computed(tensor).following(true);
        }
        self.model.bound.iter().for_each(|(&value, values)| self.values[value] = Held::known(values.clone()));
        Ok(())
    }

    fn declare(&mut self, initializer: &Initializer) -> Recorded<()> {
        let Initializer { value, tensor, part, .. } = initializer;
        let model = self.model;
        let graph = self.graph;
        self.values[*value] = Held::known(tensor.clone());
        let role = match part {
            Part::Constant => return Ok(()),
            Part::Param => Role::Param,
            Part::Statistic | Part::State => Role::State,
            Part::Data => Role::Data,
        };
        let name = model.port(initializer).name;
        let init = Init::Values(tensor.reshaped(&[tensor.len()]));
        let variable = graph.user_variable(role, &name, tensor.dtype(), tensor.shape(), init);
        variable.claim(
            model.owner,
            "belongs to another layer; give the model a `prefix`, or clone it to share its weights",
        )?;
        let is_frozen = model.frozen.iter().any(|prefix| model.file.names[*value].starts_with(prefix));
        if is_frozen && role == Role::Param {
            graph.freeze([variable]);
        }
        if !model.file.decides_shapes[*value] {
            self.values[*value] = Held::computed(variable.get());
            self.values[*value].statistic = (*part == Part::Statistic && !is_frozen).then_some(variable);
        }
        Ok(())
    }

    fn node(&mut self, node: &Node) -> Recorded<()> {
        let file = &self.model.file;
        let graph = self.graph;
        if !node.inputs.is_empty() && node.operator.slot(node.inputs.len() - 1).is_none() {
            return Err(Mistake::argument(format!("{} inputs are too many", node.inputs.len())));
        }
        let inputs = node.inputs.iter().map(|value| value.map(|value| &self.values[value])).collect();
        let call = Call { graph, node, opset: file.opset, mode: graph.mode(), inputs };
        let is_needed = node.outputs.iter().flatten().any(|&value| file.decides_shapes[value]);
        let follows_inputs = call.inputs.iter().flatten().any(|input| input.follows_inputs);
        let mut results: Vec<_> = match self.folder.fold(&call, is_needed)? {
            Some(known) => known.into_iter().map(Held::known).collect(),
            None => (node.operator.record)(&call)?
                .into_iter()
                .map(|own| Held::computed(own).following(follows_inputs))
                .collect(),
        };
        let mut shapes = results.iter().flat_map(Held::kind).map(|(_, shape)| shape);
        if let Some(shape) = shapes.find(|own| shape::count(own) > 1 << RESULT_BITS) {
            return Err(Mistake::argument(format!(
                "its result {shape:?} passes the limit of 2^{RESULT_BITS} elements"
            )));
        }
        if node.operator.name == "SplitToSequence" {
            self.parts += results.len();
            results = vec![Held::sequence(results).following(follows_inputs)];
        }
        if node.outputs.iter().skip(results.len()).any(Option::is_some) {
            return Err(Mistake::argument(format!("it has {} outputs, and not {}", results.len(), node.outputs.len())));
        }
        for (value, result) in node.outputs.iter().zip(results) {
            value.iter().for_each(|&value| self.values[value] = result.clone());
        }
        if graph.node_count() - self.start + self.parts > MAX_OPS {
            return Err(Mistake::argument(format!("the model passes the limit of {MAX_OPS} ops")));
        }
        Ok(())
    }
}
