//! Chooses between a generated product and cuBLASLt's, and the tiles of the former, by a model of their time.
//!
//! A small product is bound by the way from the L2 cache to each multiprocessor, and not by arithmetic. The constants
//! are fitted to an H100. They depend on nothing but the shapes, so equal programs get equal sums.

use super::{Product, Target};
use crate::base::DType;

/// How a generated product is spread over a block's warps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tiles {
    /// The rows and the columns of the result that a warp owns, in eights.
    pub eights: [usize; 2],
    /// The warps that lie down a block's tile, across it, and along `k`.
    pub warps: [usize; 3],
    /// The slices of `k` that a warp loads before it multiplies any.
    pub ahead: usize,
}

/// A warp takes this much of each row and column at a time.
const SLICE_BYTES: usize = 64;
const MULTIPROCESSORS: usize = 132;
/// What the partial sums of a block may take of shared memory.
const SHARED_BYTES: usize = 40 << 10;

impl Tiles {
    /// The rows and the columns of a block's tile.
    pub fn sides(self) -> [usize; 2] {
        [0, 1].map(|axis| 8 * self.eights[axis] * self.warps[axis])
    }

    pub fn threads(self) -> usize {
        32 * self.warps.iter().product::<usize>()
    }

    pub fn blocks(self, product: &Product) -> usize {
        let [rows, columns] = self.sides();
        product.batch * product.m.div_ceil(rows) * product.n.div_ceil(columns)
    }

    /// The room for the sums of all warps, whose rows are padded.
    pub fn shared_bytes(self) -> usize {
        let [rows, columns] = self.sides();
        self.warps[2] * rows * (columns + 4) * size_of::<f32>()
    }

    /// The estimated nanoseconds of a launch.
    pub(super) fn time(self, product: &Product) -> usize {
        let [rows, columns] = self.sides();
        let [down, across, along] = self.warps;
        let line = (product.k * product.dtype.size()).next_multiple_of(SLICE_BYTES);
        let blocks = self.blocks(product);
        let rounds = line.div_ceil(SLICE_BYTES * along * self.ahead);
        let waves = blocks.div_ceil(MULTIPROCESSORS);
        let turns = rounds * self.ahead;
        let [tall, wide] = self.eights;
        // The right operand is mostly a weight, which arrives while the launch waits.
        let awaited = rows * line;
        let loaded = (across * rows + down * columns) * line;
        let summed = along * rows * columns;
        let multiplied = along * turns * rows * columns / 64;
        // With half of the multiprocessors free, the next kernel gets through its own start undisturbed.
        let crowding = 6 * blocks.min(MULTIPROCESSORS).saturating_sub(MULTIPROCESSORS / 2) + blocks / 4;
        let each = 125 + awaited / 540 + loaded / 200 + summed / 32 + multiplied;
        500 + 170 * rounds
            + 12 * (tall + wide) * turns
            + waves * each
            + blocks * (rows + columns) * line / 20000
            + crowding
    }
}

fn candidates(product: &Product) -> impl Iterator<Item = Tiles> {
    let slices = (product.k * product.dtype.size()).div_ceil(SLICE_BYTES);
    // Two 16-bit neighbours make the smallest load.
    let least_rows = if product.left.column_major && product.dtype != DType::F32 { 2 } else { 1 };
    let eights = [[1, 2], [2, 2], [1, 4], [2, 4], [4, 4]].into_iter().filter(move |eights| eights[0] >= least_rows);
    let warps = (0..60).map(|each| [1 << (each % 3), 1 << (each / 3 % 4), 1 << (each / 12)]);
    let all = eights.flat_map(move |eights| warps.clone().map(move |warps| Tiles { eights, warps, ahead: 1 }));
    all.filter_map(move |tiles| {
        let along = tiles.warps[2];
        // Half of a multiprocessor's registers stay free for the next kernel.
        let registers = (32768 / tiles.threads()).min(160).checked_sub(24 + 2 * tiles.eights[0] * tiles.eights[1])?;
        let most = registers / (4 * (tiles.eights[0] + tiles.eights[1]));
        let fits = most > 0 && tiles.threads() <= 512 && along < 2 * slices && tiles.shared_bytes() <= SHARED_BYTES;
        let turns = slices.div_ceil(along);
        fits.then(|| Tiles { ahead: turns.div_ceil(turns.div_ceil(most)), ..tiles })
    })
}

/// The tiles of a product that is better generated.
pub(super) fn choose(product: &Product, target: Target) -> Option<Tiles> {
    // What cuBLASLt takes at the least, with a launch for the work that a generated kernel would have taken in.
    let library = match product.dtype {
        DType::F32 if product.tf32 => 7500 + product.k.min(2048),
        DType::BF16 | DType::F16 => 3900,
        _ => return None,
    };
    let terms = [product.batch, product.m, product.n, product.k].into_iter().fold(1, usize::saturating_mul);
    if terms > 1 << 30 || !matches!(target, Target::Sm(80..)) {
        return None;
    }
    candidates(product).min_by_key(|tiles| tiles.time(product)).filter(|tiles| tiles.time(product) <= library)
}

/// Tiles that each hold whole rows, if they lose less to `free` ones than the launch that they save.
pub(super) fn of_whole_rows(product: &Product, free: Tiles) -> Option<Tiles> {
    let whole = candidates(product).filter(|tiles| tiles.sides()[1] >= product.n && product.batch == 1);
    let whole = whole.filter(|tiles| tiles.threads() >= 4 * tiles.sides()[0]);
    whole.min_by_key(|tiles| tiles.time(product)).filter(|tiles| tiles.time(product) <= free.time(product) + 400)
}
