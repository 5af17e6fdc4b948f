//! The operators on sequences that PyTorch writes for `split`, `chunk`, `hstack` and lists. A sequence exists only during the import.

use super::InputUse::{Data, DecidesShape, TypeOnly, Variadic};
use super::{NodeContext, Operator, Outputs, one, op};
use crate::base::{DType, HostTensor, Value};
use crate::graph::Mistake;

const MAX_PARTS: usize = 1 << 16;

pub(super) const OPERATORS: &[Operator] = &[
    op("SplitToSequence", &[Data, DecidesShape], &["axis", "keepdims"], split).sequence(),
    op("SequenceConstruct", &[Variadic], &[], |c| c.all_inputs()).sequence(),
    // The reader has repeated the body for each element, and made the results the node's inputs.
    op("SequenceMap", &[Variadic], &["body"], |c| c.all_inputs()).sequence(),
    op("SequenceAt", &[Data, DecidesShape], &[], |c| one(c.sequence_element()?.tensor(c.graph)?))
        .with_known_result(|c| Ok(c.sequence_element()?.known.clone())),
    op("SequenceEmpty", &[], &["dtype"], |_| Ok(Vec::new())).sequence(),
    op("SequenceInsert", &[Data, Data, DecidesShape], &[], insert).sequence(),
    op("SequenceLength", &[TypeOnly], &[], |_| unreachable!("it is always known")).with_known_result(|c| {
        Ok(Some(HostTensor::collect(DType::I64, [Value::Int(c.sequence()?.len() as i64)].into_iter()).reshaped(&[])))
    }),
    op("ConcatFromSequence", &[Data], &["axis", "new_axis"], |c| {
        let (parts, axis) = (tensors(c)?, c.int("axis")?.unwrap_or(0));
        one(if c.flag("new_axis", false)? { c.graph.stack(&parts, axis) } else { c.graph.concat(&parts, axis) })
    }),
];

fn tensors<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    c.sequence()?.iter().map(|element| element.tensor(c.graph)).collect()
}

fn insert<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let mut all = tensors(c)?;
    let count = all.len() as i64;
    let position = c.value(2).map_or(Ok(count), |_| c.known_scalar(2).map(Value::int))?;
    if !(-count..=count).contains(&position) {
        return Err(Mistake::argument(format!("there is no place {position} among {count} tensors")));
    }
    all.insert((if position < 0 { position + count } else { position }) as usize, c.input(1)?);
    Ok(all)
}

fn split<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let x = c.input(0)?;
    let given = c.value(1).map(|_| c.known_integers(1)).transpose()?;
    let axis = c.axis(x, 0)?;
    let total = x.size(axis) as i64;
    let drops_axis = given.is_none() && !c.flag("keepdims", true)?;
    let lengths: Vec<_> = match (given, c.literal(1).map_or(1, |length| length.int())) {
        (Some(lengths), _) if c.literal(1).is_none() => lengths,
        (_, length @ ..1) => return Err(Mistake::argument(format!("there are no parts of length {length}"))),
        (_, length) => {
            (0..total).step_by(length as usize).map(|start| length.min(total - start)).take(MAX_PARTS + 1).collect()
        }
    };
    if lengths.len() > MAX_PARTS {
        return Err(Mistake::argument(format!("it passes the limit of {MAX_PARTS} parts")));
    }
    Ok(x.split(lengths, axis).into_iter().map(|part| if drops_axis { part.squeeze(axis) } else { part }).collect())
}
