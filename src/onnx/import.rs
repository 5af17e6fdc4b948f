//! Records a model's nodes in a graph.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::rc::Rc;

use super::call::{ImportedValue, NodeContext, is_same_dtype};
use super::file::{Initializer, InitializerRole, OnnxNode};
use super::fold::ConstantFolder;
use super::loss_nodes::{self, LeadsTo};
use super::{Input, Model};
use crate::base::DType;
use crate::base::{Label, shape};
use crate::graph::{Graph, Init, Mistake, Origin, Precision, Recorded, Role, Tensor};

/// The most ops that one recording of a model may add.
const MAX_OPS: usize = 1_000_000;
/// A node's result has at most `2^MAX_RESULT_BITS` elements, which is 64 GiB of `f32`. Memory alone is no limit, since
/// a result that is fused into its consumer takes none. A file of a few bytes could otherwise compute for hours.
const MAX_RESULT_BITS: u32 = 34;

pub(super) struct Importer<'a, 'g> {
    pub model: &'a Model,
    pub graph: &'g Graph,
    pub values: Vec<ImportedValue<'g>>,
    /// The nodes of each subgraph, in order. Those of the model itself are at 0.
    subgraphs: Rc<HashMap<usize, Vec<(&'a OnnxNode, LeadsTo)>>>,
    origin: Origin,
    /// The innermost node that has made a mistake.
    blamed: Rc<OnceCell<String>>,
    constant_folder: ConstantFolder,
    /// The number of nodes in the graph before the import.
    initial_node_count: usize,
    /// The tensors in all sequences, and the nodes and the values of subgraphs, which count towards [`MAX_OPS`].
    other_work: usize,
}

/// Records `model` on `inputs`. Returns its outputs, or `None` after a mistake.
#[track_caller]
pub(super) fn record<'g>(model: &Model, graph: &'g Graph, inputs: &[Tensor<'g>]) -> Option<Vec<Tensor<'g>>> {
    let file = &model.file;
    let values = vec![ImportedValue::default(); model.file.names.len()];
    let mut subgraphs = HashMap::<_, Vec<_>>::new();
    for (node, leads_to) in file.nodes.iter().zip(loss_nodes::find(file)) {
        subgraphs.entry(node.subgraph).or_default().push((node, leads_to));
    }
    let initial_node_count = graph.node_count();
    let mut importer = graph.attempt_for(model.created_at, model.prefix.trim_end_matches('.'), "onnx", || {
        let mut importer = Importer {
            model,
            graph,
            values,
            subgraphs: subgraphs.into(),
            origin: Origin { site: file.site.clone(), ..graph.origin_in_scope("", "onnx") },
            blamed: Rc::default(),
            constant_folder: ConstantFolder::default(),
            initial_node_count,
            other_work: 0,
        };
        importer.set_inputs(inputs)?;
        graph.with_origin(importer.origin.clone(), || {
            file.initializers.iter().try_for_each(|initializer| importer.declare(initializer))
        })?;
        Ok(importer)
    })?;
    importer.record_subgraph(0).ok()?;
    let outputs = || file.outputs.iter().map(|&value| importer.values[value].tensor(graph)).collect();
    graph.attempt_about(importer.origin.clone(), || "an ONNX output".to_owned(), outputs)
}

impl<'a, 'g> Importer<'a, 'g> {
    pub fn context<'s>(&'s self, node: &'s OnnxNode) -> NodeContext<'s, 'g> {
        let inputs = node.inputs.iter().map(|value| value.map(|value| &self.values[value])).collect();
        let mode = self.graph.mode().or(self.model.mode);
        NodeContext { graph: self.graph, node, opset: self.model.file.opset, mode, inputs }
    }

    pub fn record_subgraph(&mut self, number: usize) -> Recorded<()> {
        self.graph.check().map_err(|_| Mistake::Earlier)?;
        let (subgraphs, blamed) = (self.subgraphs.clone(), self.blamed.clone());
        for &(node, leads_to) in subgraphs.get(&number).into_iter().flatten() {
            let scopes = [&*self.origin.scope, &node.scope].into_iter().filter(|part| !part.is_empty());
            let scope = Vec::from_iter(scopes).join("/").into();
            let call = Label::Static(node.operator.name);
            let origin = Origin { call, scope, site: node.site.clone(), phase: self.origin.phase };
            let title = || blamed.get_or_init(|| node.title()).clone();
            self.other_work += usize::from(number > 0);
            self.graph.attempt_about(origin, title, || self.record_node(node, leads_to)).ok_or(Mistake::Earlier)?;
        }
        Ok(())
    }

    /// Adds to the work that counts towards [`MAX_OPS`].
    pub fn spend(&mut self, work: usize) -> Recorded<()> {
        self.other_work += work;
        match self.graph.node_count() - self.initial_node_count + self.other_work > MAX_OPS {
            true => Err(Mistake::argument(format!("the model passes the limit of {MAX_OPS} ops"))),
            false => Ok(()),
        }
    }

    fn set_inputs(&mut self, inputs: &[Tensor<'g>]) -> Recorded<()> {
        let open: Vec<_> = self.model.unbound_inputs().collect();
        let mut sizes = self.model.sizes.clone();
        if open.len() != inputs.len() {
            let names: Vec<_> = open.iter().take(8).map(|(_, input)| input.name()).collect();
            let wanted = open.len();
            let given = inputs.len();
            return Err(Mistake::argument(format!("the model takes {wanted} inputs, {names:?}, and not {given}")));
        }
        for ((value, input @ Input { dtype, .. }), &tensor) in open.into_iter().zip(inputs) {
            if self.model.file.has_to_be_known[*value] {
                let has_branches = self.model.file.nodes.iter().any(|node| node.operator.name == "If");
                let what = if has_branches { "a shape or the branch of an If" } else { "a shape" };
                return Err(Mistake::argument(format!("the values of {input} decide {what}, so `bind` it")));
            }
            if !is_same_dtype(self.graph, *dtype, self.graph.own(tensor)?.dtype()) {
                return Err(Mistake::dtype(input, tensor.dtype()));
            }
            input.unify(&tensor.dims()?, &mut sizes)?;
            self.values[*value] = ImportedValue::computed(tensor).with_depends_on_inputs(true);
        }
        self.model.bound.iter().for_each(|(&value, values)| self.values[value] = ImportedValue::known(values.clone()));
        Ok(())
    }

    fn declare(&mut self, initializer: &Initializer) -> Recorded<()> {
        let Initializer { value, tensor, .. } = initializer;
        let model = self.model;
        let role = model.role(initializer);
        let graph = self.graph;
        self.values[*value] = ImportedValue::known(tensor.clone());
        let variable_role = match role {
            InitializerRole::Constant => return Ok(()),
            InitializerRole::Param => Role::Param,
            InitializerRole::RunningStat | InitializerRole::State => Role::State,
            InitializerRole::Data => Role::Data,
        };
        let name = model.port(initializer).name;
        let init = Init::Values(tensor.reshaped(&[tensor.len()]));
        let variable = graph.user_variable(variable_role, &name, tensor.dtype(), tensor.shape(), init);
        variable.claim(
            model.owner,
            "belongs to another layer; give the model a `prefix`, or clone it to share its weights",
        )?;
        model.aliases(*value).iter().try_for_each(|aliases| variable.add_aliases(aliases))?;
        let is_frozen = model.is_frozen(*value);
        if is_frozen && variable_role == Role::Param {
            graph.freeze([variable]);
        }
        if !model.file.decides_shapes[*value] {
            self.values[*value] = ImportedValue::computed(variable.get());
            self.values[*value].statistic = (role == InitializerRole::RunningStat && !is_frozen).then_some(variable);
        }
        Ok(())
    }

    fn record_node(&mut self, node: &'a OnnxNode, leads_to: LeadsTo) -> Recorded<()> {
        let file = &self.model.file;
        if !node.inputs.is_empty() && node.operator.input_use(node.inputs.len() - 1).is_none() {
            return Err(Mistake::argument(format!("{} inputs are too many", node.inputs.len())));
        }
        let copied = node.dependencies().next().filter(|_| node.operator.is_identity).map(|value| &self.values[value]);
        let sequence = copied.filter(|value| value.sequence.is_some()).map(|value| Ok(vec![value.clone()]));
        if let Some(results) = sequence.or_else(|| self.record_control(node)) {
            return self.define_outputs(node, results?);
        }
        let mut folder = std::mem::take(&mut self.constant_folder);
        let call = self.context(node);
        let decides_shapes = node.outputs.iter().flatten().any(|&value| file.decides_shapes[value]);
        let depends_on_inputs = call.inputs.iter().flatten().any(|input| input.depends_on_inputs);
        let mut results: Vec<_> = match folder.fold(&call, decides_shapes)? {
            Some(known) => known.into_iter().map(ImportedValue::known).collect(),
            None => record_operator(&call, leads_to)?
                .into_iter()
                .map(|tensor| ImportedValue::computed(tensor).with_depends_on_inputs(depends_on_inputs))
                .collect(),
        };
        let depends_on_reduction = node.operator.name.starts_with("Reduce")
            || call.inputs.iter().flatten().any(|input| input.depends_on_reduction);
        results.iter_mut().for_each(|result| result.depends_on_reduction = depends_on_reduction);
        self.constant_folder = folder;
        let mut shapes = results.iter().flat_map(ImportedValue::dtype_and_shape).map(|(_, shape)| shape);
        if let Some(shape) = shapes.find(|dims| shape::count(dims) > 1 << MAX_RESULT_BITS) {
            return Err(Mistake::argument(format!(
                "its result {shape:?} passes the limit of 2^{MAX_RESULT_BITS} elements"
            )));
        }
        if node.operator.gives_sequence {
            self.other_work += results.len();
            results = vec![ImportedValue::sequence(results).with_depends_on_inputs(depends_on_inputs)];
        }
        if node.outputs.iter().skip(results.len()).any(Option::is_some) {
            return Err(Mistake::argument(format!("it has {} outputs, and not {}", results.len(), node.outputs.len())));
        }
        self.define_outputs(node, results)
    }

    fn define_outputs(&mut self, node: &OnnxNode, results: Vec<ImportedValue<'g>>) -> Recorded<()> {
        for (value, result) in node.outputs.iter().zip(results) {
            value.iter().for_each(|&value| self.values[value] = result.clone());
        }
        self.spend(0)
    }
}

/// Records a node's operator. Under mixed precision, one that is part of a loss computes in `f32`.
fn record_operator<'g>(call: &NodeContext<'_, 'g>, leads_to: LeadsTo) -> Recorded<Vec<Tensor<'g>>> {
    let operator = call.node.operator;
    if call.graph.precision().narrow().is_none() {
        return (operator.record)(call);
    }
    if leads_to == LeadsTo::OnlyProducts {
        return narrow_bias_sum(call).map_or_else(|| (operator.record)(call), |sum| Ok(vec![sum]));
    }
    if operator.is_product || leads_to == LeadsTo::Output {
        let results = (operator.record)(call)?;
        if !is_rounded_sum(call, &results) {
            return Ok(results);
        }
    }
    let widened: Vec<_> = call.inputs.iter().map(|input| input.map(ImportedValue::widened)).collect();
    let inputs = widened.iter().map(Option::as_ref).collect();
    let call = NodeContext { graph: call.graph, node: call.node, opset: call.opset, mode: call.mode, inputs };
    match operator.is_product {
        true => call.graph.with_precision(Precision::Strict, || (operator.record)(&call)),
        false => (operator.record)(&call),
    }
}

/// A linear layer is exported as a `MatMul` and an `Add`. Its result keeps 16 bits, as that of a `Gemm` does.
fn narrow_bias_sum<'g>(call: &NodeContext<'_, 'g>) -> Option<Tensor<'g>> {
    let [Some(first), Some(second)] = call.inputs[..] else { return None };
    (call.node.operator.name == "Add" && first.depends_on_inputs != second.depends_on_inputs).then_some(())?;
    let [x, bias] = [second, first].map(|input| call.input(usize::from(input.depends_on_inputs)).ok());
    let (x, bias) = x.zip(bias)?;
    let is_bias =
        bias.dtype() == DType::F32 && x.shape().len() > 1 && x.shape().last_chunk::<1>()? == &bias.shape()[..];
    (is_bias && x.dtype().is_float() && x.dtype().size() == 2).then(|| x + bias.cast(x.dtype()))
}

/// Whether a node has made one 16-bit number out of activations. That is a sum which is spelled as a pool or a product.
fn is_rounded_sum(call: &NodeContext<'_, '_>, results: &[Tensor<'_>]) -> bool {
    let inputs = || call.inputs.iter().flatten();
    results.iter().all(|result| result.numel() == 1 && result.dtype().size() == 2)
        && inputs().all(|input| input.depends_on_inputs || input.known.is_some())
        && inputs().flat_map(|input| input.dtype_and_shape()).any(|(_, dims)| shape::count(&dims) > 1)
}
