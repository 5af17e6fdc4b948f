//! Where an element of a random tensor finds its bits, as indices that a kernel computes.

use crate::base::random::{self, DIGIT_BITS, NEIGHBOUR_BITS, PACKED, Packing};
use crate::compile::Index;
use crate::graph::Node;

pub(super) struct RandomBits {
    /// The draw, counted from the op's first.
    pub place: Index,
    /// Where a packed value's bits start in that draw.
    pub shift: Option<Index>,
    pub precision: u32,
}

impl RandomBits {
    pub fn of(node: &Node, packing: Packing, position: &Index) -> Self {
        match packing {
            Packing::None => Self { place: position.clone(), shift: None, precision: random::precision(node.dtype) },
            Packing::Neighbours => {
                let (place, neighbour) = position.div_rem(PACKED);
                let shift = Index::default().plus(&neighbour, NEIGHBOUR_BITS.into());
                Self { place, shift: Some(shift), precision: NEIGHBOUR_BITS }
            }
            Packing::Scores => Self::of_score(*node.shape.last_chunk().expect("scores are matrices"), position),
        }
    }

    /// As [`random::score_digit`] has them.
    fn of_score(sides: [usize; 2], position: &Index) -> Self {
        let (row, key) = position.div_rem(sides[1].max(1));
        let (mut place, query) = row.div_rem(sides[0].max(1));
        let mut digit = Index::default();
        for (at, side) in [query, key].into_iter().zip(sides) {
            let (block, within) = at.div_rem(16);
            let (half, lane) = within.div_rem(8);
            place = lane.plus(&block, 8).plus(&place, side.div_ceil(16) as i64 * 8);
            digit = half.plus(&digit, 2);
        }
        let bits = i64::from(DIGIT_BITS);
        Self { place, shift: Some(Index::default().shifted(64 - bits).plus(&digit, -bits)), precision: DIGIT_BITS }
    }
}
