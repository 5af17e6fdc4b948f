//! Which stage reads what another has written. Nothing else orders stages, since a buffer has enough slots for no write to wait for a read.

use super::TripMemory;
use super::trip::UnplacedStage;
use crate::compile::ir::{Access, keep_to_units};
use crate::compile::{GeneratedGemmArgs, Region};

pub(super) struct Dependency {
    pub writer: usize,
    pub reader: usize,
    /// The reader's argument.
    pub arg: usize,
    /// How many stages after the writer the reader runs, which may be in the next trip.
    pub distance: usize,
    write: Access<TripMemory>,
    /// There is none for the right operand of a single matmul, which all rows read.
    read: Option<Access<TripMemory>>,
    /// Whether a GEMM reads it as an operand, and so in other tiles than those of its result.
    pub is_operand: bool,
}

pub(super) fn of(stages: &[UnplacedStage]) -> Vec<Dependency> {
    let accesses = Vec::from_iter(stages.iter().map(|stage| Access::all(&stage.kernel, stage.kernel_args())));
    let mut dependencies = Vec::new();
    for (reader, stage) in stages.iter().enumerate() {
        let first_arg = stage.args.len() - stage.kernel.params.len();
        let GeneratedGemmArgs { left, right, .. } = GeneratedGemmArgs::POSITIONS;
        let operands = stage.gemm.iter().flat_map(|gemm| {
            let of_side = |(side, arg): (usize, usize)| {
                (arg, stage.args[arg].region().and_then(|region| Access::of_operand(gemm, side, region)))
            };
            [left, right].into_iter().enumerate().map(of_side)
        });
        let loads = accesses[reader].iter().filter(|access| !access.region.written);
        for (arg, read) in operands.chain(loads.map(|load| (first_arg + load.param, Some(load.clone())))) {
            let Some(region) = stage.args[arg].region() else { continue };
            let source = Region { space: region.space.as_written(), ..region.clone() };
            let trips_back = usize::from(source.space != region.space);
            for (writer, own) in accesses.iter().enumerate() {
                let writes = own.iter().filter(|access| access.region.written && access.region.overlaps(&source));
                dependencies.extend(writes.map(|write| Dependency {
                    writer,
                    reader,
                    arg,
                    distance: reader + trips_back * stages.len() - writer,
                    write: write.clone(),
                    read: read.clone(),
                    is_operand: arg < first_arg,
                }));
            }
        }
    }
    dependencies
}

impl Dependency {
    pub fn memory(&self) -> TripMemory {
        self.write.region.space
    }

    /// If both stages are cut into `rows`, whether each reads only what its own row has written.
    pub fn keeps_to_rows(&self, rows: usize) -> bool {
        let keeps = |access: &Access<TripMemory>| access.keeps_to_rows(rows, access.region.space.bytes);
        rows == 1 || (keeps(&self.write) && self.read.as_ref().is_some_and(keeps))
    }

    /// The same for each unit of each row, where gates have `width` units.
    pub fn keeps_to_units(&self, rows: usize, width: usize) -> bool {
        !self.is_operand && self.read.as_ref().is_some_and(|read| keep_to_units([&self.write, read], rows, width))
    }
}
