use std::collections::BTreeSet;

use crate::base::{Error, Result};
use crate::graph::IGNORED;

/// The most tokens in a batch.
const MAX_TOKENS: usize = 1 << 28;

/// A batch of rows that each hold several documents. Every field has `[rows, length]` elements.
///
/// ```
/// let batches = refrain::nn::Packed::batches([&[5, 6, 7][..], &[8, 9]], [1, 6])?;
/// assert_eq!(batches[0].tokens, [5, 6, 7, 8, 9, 0]);
/// assert_eq!(batches[0].targets, [6, 7, -100, 9, -100, -100]);
/// assert_eq!(batches[0].positions, [0, 1, 2, 0, 1, 0]);
/// assert_eq!(batches[0].segments, [0, 0, 0, 1, 1, 2]);
/// # Ok::<(), refrain::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Packed {
    /// The tokens, and zeros where a row is not full.
    pub tokens: Vec<i64>,
    /// The next token of the same document, or else -100, which [`cross_entropy`](crate::Tensor::cross_entropy) ignores.
    pub targets: Vec<i64>,
    /// Each token's place in its document, for [`Rotary`](super::Rotary).
    pub positions: Vec<i64>,
    /// The number of each token's document within its row, for [`Attention::segments`](super::Attention::segments). Each token of
    /// padding has its own, so that attention spends no work on it.
    pub segments: Vec<i64>,
}

/// As much of a document as fits in a row, and the token that follows it.
type Piece<'d> = (&'d [i64], i64);

impl Packed {
    /// Packs all `documents` into batches of `[rows, length]`, which is at most 2^28 tokens.
    ///
    /// Each document in turn goes into the fullest row that has room for it. One that is longer than a row is cut into several.
    /// A batch in which no token has a target would have no loss, and is left out.
    pub fn batches<'d, D>(documents: impl IntoIterator<Item = &'d D>, [rows, length]: [usize; 2]) -> Result<Vec<Self>>
    where
        D: AsRef<[i64]> + ?Sized + 'd,
    {
        if !(1..=MAX_TOKENS).contains(&rows.saturating_mul(length)) {
            let reason = format!("a batch has from 1 to {MAX_TOKENS} tokens, and not {rows} rows of {length}");
            return Err(Error::argument("the shape", reason));
        }
        let mut filled: Vec<Vec<Piece<'d>>> = Vec::new();
        let mut rows_by_room = BTreeSet::new();
        for document in documents.into_iter().map(D::as_ref) {
            for (number, tokens) in document.chunks(length).enumerate() {
                let (room, row) =
                    rows_by_room.range((tokens.len(), 0)..).next().copied().unwrap_or((length, filled.len()));
                rows_by_room.remove(&(room, row));
                rows_by_room.insert((room - tokens.len(), row));
                filled.resize_with(filled.len().max(row + 1), Vec::new);
                filled[row].push((tokens, document.get((number + 1) * length).copied().unwrap_or(IGNORED)));
            }
        }
        filled.resize_with(filled.len().next_multiple_of(rows), Vec::new);
        let batches = filled.chunks(rows).map(|batch| Self::of_rows(batch, length));
        Ok(batches.filter(|batch| batch.targets.iter().any(|&target| target != IGNORED)).collect())
    }

    /// Whether each token has a target, and so counts in the loss.
    pub fn loss_mask(&self) -> Vec<bool> {
        self.targets.iter().map(|&target| target != IGNORED).collect()
    }

    fn of_rows(rows: &[Vec<Piece<'_>>], length: usize) -> Self {
        let mut batch = Self::default();
        for pieces in rows {
            let room = length - pieces.iter().map(|(tokens, _)| tokens.len()).sum::<usize>();
            let padding = std::iter::repeat_n((&[0][..], IGNORED), room);
            for (segment, (tokens, next)) in (0..).zip(pieces.iter().copied().chain(padding)) {
                batch.tokens.extend(tokens);
                batch.targets.extend(tokens[1..].iter().chain([&next]));
                batch.positions.extend(0..tokens.len() as i64);
                batch.segments.resize(batch.tokens.len(), segment);
            }
        }
        batch
    }
}
