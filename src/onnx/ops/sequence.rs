//! The two operators on sequences that PyTorch writes for `split` and `chunk`. A sequence exists only during the import.

use super::Slot::{Data, Known};
use super::{Call, Operator, Outputs, one, op};
use crate::graph::Mistake;

const MAX_PARTS: usize = 1 << 16;

pub(super) const OPERATORS: &[Operator] = &[
    op("SplitToSequence", &[Data, Known], &["axis", "keepdims"], split),
    op("SequenceAt", &[Data, Known], &[], |c| one(c.chosen_part()?.tensor(c.graph)?)),
];

fn split<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let x = c.input(0)?;
    let given = c.held(1).map(|_| c.integers(1)).transpose()?;
    let axis = c.axis(x, 0)?;
    let total = x.size(axis) as i64;
    let drops_axis = given.is_none() && !c.flag("keepdims", true)?;
    let lengths: Vec<_> = match (given, c.literal(1).map_or(1, |each| each.int())) {
        (Some(lengths), _) if c.literal(1).is_none() => lengths,
        (_, each @ ..1) => return Err(Mistake::argument(format!("there are no parts of length {each}"))),
        (_, each) => (0..total).step_by(each as usize).map(|at| each.min(total - at)).take(MAX_PARTS + 1).collect(),
    };
    if lengths.len() > MAX_PARTS {
        return Err(Mistake::argument(format!("it passes the limit of {MAX_PARTS} parts")));
    }
    Ok(x.split(lengths, axis).into_iter().map(|part| if drops_axis { part.squeeze(axis) } else { part }).collect())
}
