//! The last step of `fuse`: moves sums of columns into a row kernel or a persistent GEMM that has their terms anyway.
//!
//! The gradients of biases and of a norm's weights then need no pass over memory of their own. `lower` has cut those sums into
//! chunks of rows that suit such a *host*.

use std::collections::BTreeSet;

use super::groups::{FusionGroups, GroupId, GroupKind, LIMITS};
use crate::base::shape::Lanes;
use crate::base::{DType, SharedSort};
use crate::compile::{Assignment, ColumnSums, Destination};
use crate::graph::{Op, Reduce};

/// Each takes up to 16 registers of a thread.
const MAX_SUMS: usize = 4;

impl FusionGroups<'_> {
    pub(super) fn move_column_sums(&mut self) {
        for id in 0..self.groups.len() {
            let Some((lanes, moved)) = self.as_column_sums(id) else { continue };
            let group = &self.groups[id];
            let dependencies =
                BTreeSet::from_iter(self.producers_of(&group.reads).into_iter().filter(|&own| own != id));
            let readers = group.reads.iter().filter_map(|node| self.readers.get(node)).flatten();
            let mut hosts =
                Vec::from_iter(dependencies.iter().copied().chain(readers.map(|&reader| self.current(reader))));
            // A row kernel has the instructions to spare.
            hosts.order_by_key(|&host| self.groups[host].persistent.is_some());
            // The host's level stays, so all that the sums wait for has to lie below it, and all their users above.
            let is_in_order = |host: GroupId| {
                let level = self.groups[host].level;
                level <= group.level && dependencies.iter().all(|&own| own == host || self.groups[own].level < level)
            };
            let Some(host) =
                hosts.into_iter().find(|&host| is_in_order(host) && self.can_host(host, id, lanes, &moved))
            else {
                continue;
            };
            // Its assignments may read the host's, and so have to come after them.
            let last = self.groups.len() * (1 + self.groups[id].level);
            if let GroupKind::Kernel { assignments, .. } = &mut self.groups[id].kind {
                *assignments = (last..).zip(moved).collect();
            }
            let lanes = self.groups[host].lanes().expect("it is a kernel");
            self.merge(id, host, lanes);
        }
    }

    /// Whether sums stay out of the kernel of a map that a row kernel is going to take in, since that can host them too.
    pub(super) fn leaves_to_rows(&self, sums: GroupId, map: GroupId) -> bool {
        let map = &self.groups[map];
        let feeds_rows = map.shuns_epilogues && map.lanes().is_some_and(|lanes| lanes.len <= 1);
        feeds_rows && self.as_column_sums(sums).is_some_and(|(lanes, _)| ColumnSums::ROW_LENS.contains(&lanes.inner))
    }

    /// The loops of a large column kernel and its assignments for a host, if it has only sums, and maps of their terms.
    fn as_column_sums(&self, id: GroupId) -> Option<(Lanes, Vec<Assignment>)> {
        let dag = &self.context.trace.dag;
        let group = &self.groups[id];
        let lanes = group.lanes().filter(|lanes| lanes.inner > 1 && ColumnSums::CHUNKS.contains(&lanes.len))?;
        let is_large = lanes.elements() > 2 * self.machine.gpu()?.latency_bound_elements();
        let moved = |Assignment { node, to }| match (&dag[node].op, to) {
            (Op::Reduce { kind, .. }, Destination::Realized) => {
                let is_sum = *kind == Reduce::Sum && dag[node].dtype == DType::F32 && !group.reads.contains(&node);
                is_sum.then_some(Assignment { node, to: Destination::ColumnSums })
            }
            (_, Destination::Realized | Destination::ConcatSlice { .. }) if dag[node].count() == lanes.elements() => {
                Some(Assignment { node, to })
            }
            _ => None,
        };
        let assignments = is_large.then(|| group.assignments())?;
        Some((lanes, assignments.into_iter().map(moved).collect::<Option<_>>()?))
    }

    fn can_host(&self, host: GroupId, sums: GroupId, lanes: Lanes, moved: &[Assignment]) -> bool {
        let dag = &self.context.trace.dag;
        let [own, other] = [&self.groups[host], &self.groups[sums]];
        let (GroupKind::Kernel { lanes: loops, size, .. }, GroupKind::Kernel { size: added, .. }) =
            (&own.kind, &other.kind)
        else {
            return false;
        };
        let rows = lanes.outer * lanes.len;
        let has_shape = match (own.persistent, self.machine.gpu()) {
            (Some((gemm, tiling)), Some(gpu)) => {
                [gemm.m, gemm.n, tiling.warp_rows()] == [rows, lanes.inner, lanes.len]
                    && gemm.grouped.is_none()
                    && gpu.epilogue_pays(&gemm, tiling, size.instructions + added.instructions)
            }
            _ => {
                *loops == Lanes { outer: rows, len: lanes.inner, inner: 1 } && ColumnSums::ROW_LENS.contains(&loops.len)
            }
        };
        let fits = || {
            let all = own.assignments().into_iter().chain(moved.iter().copied());
            let all_sums = Vec::from_iter(all.filter(|each| each.to == Destination::ColumnSums));
            all_sums.len() <= MAX_SUMS
                && all_sums.iter().all(|each| Assignment::realized(each.node).lanes(dag) == lanes)
                && !all_sums.iter().any(|each| other.reads.contains(&each.node))
                && size.values + added.values <= LIMITS.values
                && size.buffers + added.buffers + own.reads.union(&other.reads).count() <= LIMITS.buffers
        };
        let is_in_step =
            |&each: &Assignment| [host, sums].iter().all(|&id| self.reads_at_own_position(each, id, *loops));
        has_shape && (&own.guard, own.round) == (&other.guard, other.round) && fits() && moved.iter().all(is_in_step)
    }
}
