//! The `attention-sums` pass: lets attention's backward pass sum the columns of its gradients, a block's rows at a time.
//!
//! The biases of q, k and v then need no pass over memory of their own. `lower` has cut their sums into such chunks.

use std::collections::HashMap;

use crate::base::DType;
use crate::base::shape::Lanes;
use crate::compile::ops::strides::unreshaped;
use crate::compile::{
    Arg, ArgList, Assignment, AttentionKernel, Buffer, Destination, GpuSpec, Launch, OpWork, Region, TakesArgs, Work,
};
use crate::graph::{Dag, NodeId, Op, Reduce};

pub(in crate::compile) fn sum_in_attention(
    dag: &Dag,
    launches: Vec<Launch<Buffer>>,
    gpu: GpuSpec,
) -> Vec<Launch<Buffer>> {
    let mut kept: Vec<Launch<Buffer>> = Vec::new();
    // For each buffer, the only launch that writes it.
    let mut writers = HashMap::<Buffer, Option<usize>>::new();
    for launch in launches {
        if let Some((sums, terms)) = as_column_sums(dag, &launch)
            && let Some(&Some(writer)) = writers.get(&Buffer::Node(terms))
            && let host = &mut kept[writer]
            && (&host.guard, host.round(dag)) == (&launch.guard, launch.round(dag))
            && add_sums(dag, host, [sums, terms], gpu).is_some()
        {
            let mut sums = Launch { args: Vec::new(), stops: Vec::new(), ..launch };
            sums.results[0].0.to = Destination::ColumnSums;
            host.absorb(sums);
            continue;
        }
        for region in launch.regions().filter(|region| region.written) {
            let writer = writers.entry(region.space).or_insert(Some(kept.len()));
            *writer = writer.filter(|&writer| writer == kept.len());
        }
        kept.push(launch);
    }
    kept
}

/// If a launch only sums chunks of the rows of a buffer in `f32`: the sums, and the node of that buffer.
fn as_column_sums(dag: &Dag, launch: &Launch<Buffer>) -> Option<(NodeId, NodeId)> {
    let [(result, guard)] = &launch.results[..] else { return None };
    let node = &dag[result.node];
    let is_sum = matches!(node.op, Op::Reduce { kind: Reduce::Sum, .. }) && node.dtype == DType::F32;
    (is_sum && result.to == Destination::Realized && guard.len() == launch.guard.len()).then_some(())?;
    Some((result.node, widened_terms(dag, dag.operand(result.node))?))
}

/// The node of which `id` is one cast, but for reshapes.
pub(in crate::compile) fn widened_terms(dag: &Dag, id: NodeId) -> Option<NodeId> {
    let cast = unreshaped(dag, id);
    (dag[cast].op == Op::Cast).then(|| unreshaped(dag, dag.operand(cast)))
}

/// Makes `host` write `sums` too, if it is attention and each of its positions is a row of `terms`.
fn add_sums(dag: &Dag, host: &mut Launch<Buffer>, [sums, terms]: [NodeId; 2], gpu: GpuSpec) -> Option<()> {
    let Some(OpWork::Attention(kernel)) = host.work.op() else { return None };
    let Lanes { len, inner: columns, .. } = Assignment::realized(sums).lanes(dag);
    (len == AttentionKernel::SUMMED_ROWS && kernel.output_gradient.is_some()).then_some(())?;

    let mut kernel = AttentionKernel::clone(kernel);
    let mut args = kernel.args(&host.args);
    let shapes = [
        [kernel.queries, kernel.heads, kernel.key_size],
        [kernel.keys, kernel.kv_heads, kernel.key_size],
        [kernel.keys, kernel.kv_heads, kernel.value_size],
    ];
    let results = [
        (&args.result, &mut args.result_sums),
        (&args.key_gradient, &mut args.key_sums),
        (&args.value_gradient, &mut args.value_sums),
    ];
    for (number, (result, own_sums)) in results.into_iter().enumerate() {
        let Some(Region { bytes, .. }) = result.region().filter(|region| region.space == Buffer::Node(terms)) else {
            continue;
        };
        let [positions, heads, size] = shapes[number];
        let [per_item, per_position, per_head] = kernel.results[number]?.strides;
        let first_column = bytes.start / kernel.dtype.size();
        let fits = AttentionKernel::can_sum(kernel.dtype, positions, gpu)
            && per_position == columns
            && (kernel.batch == 1 || per_item == positions * columns)
            && first_column + (heads - 1) * per_head + size <= columns;
        (fits && !kernel.sums[number]).then_some(())?;
        kernel.sums[number] = true;
        *own_sums = Arg::written(Buffer::Node(sums), first_column * DType::F32.size()..dag[sums].bytes());
    }
    host.work = Work::from(kernel);
    host.args = args.into_list();
    Some(())
}
