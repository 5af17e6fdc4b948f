//! The loads that wait for a capture to declare their variables. Their tensors stay in their files until then.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use super::LoadReport;
use super::source::{HeldKey, LoadSource, LoadTarget, Supply, mismatch, read_value};
use crate::base::{Result, inserted, zeroed_bytes};
use crate::formats::safetensors::StoredTensor;
use crate::graph::is_reserved;

/// The tensors of loaded checkpoints that no variable has claimed yet.
#[derive(Clone, Default)]
pub(in crate::runtime) struct PendingTensors {
    /// The latest first.
    sources: Vec<LoadSource>,
    pub(super) report: LoadReport,
}

impl PendingTensors {
    /// One load alone, which has just been opened.
    pub(super) fn new(source: LoadSource, report: LoadReport) -> Self {
        Self { sources: vec![source], report }
    }

    pub fn has_value_for(&self, target: LoadTarget<'_>) -> bool {
        matches!(self.tensors_of(target), Ok(Some(_)))
    }

    /// The bytes for some elements of a variable, or `None` if it keeps its own value.
    pub fn value_of(&self, target: LoadTarget<'_>, elements: Range<usize>) -> Result<Option<Vec<u8>>> {
        let Some(tensors) = self.tensors_of(target)? else { return Ok(None) };
        let mut bytes = zeroed_bytes(elements.len() * target.port.dtype.size())?;
        read_value(&tensors, target.port, elements.start, &mut bytes).map(|()| Some(bytes))
    }

    pub(super) fn tensors_of(&self, target: LoadTarget<'_>) -> Result<Option<Vec<&StoredTensor>>> {
        Ok(match self.supply(target)? {
            Some((_, Supply::Tensors(tensors))) => Some(tensors),
            Some((_, Supply::Skipped(_))) | None => None,
        })
    }

    /// What the latest load that fits a variable has for it, or else the latest that skips it.
    fn supply(&self, target: LoadTarget<'_>) -> Result<Option<(&LoadSource, Supply<'_>)>> {
        let mut skipped = None;
        for source in &self.sources {
            match source.supply(target) {
                Ok(Some(supply @ Supply::Tensors(_))) => return Ok(Some((source, supply))),
                _ if skipped.is_some() => {}
                supply => skipped = supply?.map(|supply| (source, supply)),
            }
        }
        Ok(skipped)
    }

    /// Checks the loads together against `targets`, but for the values. Returns what is still pending once those
    /// variables have taken their tensors.
    pub fn remaining_after(&self, targets: &[LoadTarget<'_>]) -> Result<Self> {
        let mut remaining = self.clone();
        let mut lacking = Vec::new();
        let mut scales = Vec::new();
        for &target in targets {
            let name = target.port.name.clone();
            match self.supply(target)? {
                Some((source, Supply::Tensors(tensors))) => {
                    scales.extend(source.scale_of(tensors[0]).map(|scale| (source, target, scale)));
                    remaining.report.loaded.extend(Some(name).filter(|name| !is_reserved(name)));
                }
                Some((_, Supply::Skipped(shape))) => {
                    remaining.report.mismatched.insert(name, [shape.to_vec(), target.port.shape.to_vec()]);
                }
                None => lacking.push(target),
            }
        }
        self.expect_each_to_match(targets, &lacking)?;
        for &target in &lacking {
            if let Some(source) = self.sources.iter().find(|source| source.requires(target)) {
                return Err(source.lacks(target, targets));
            }
        }
        let used: HashSet<_> = remaining.sources.iter_mut().flat_map(|source| source.hand_over(targets)).collect();
        if let Some((source, target, scale)) = scales.into_iter().find(|(.., scale)| !used.contains(scale)) {
            let reason =
                format!("its 8-bit floats are scaled by {scale:?}, which no variable takes; dequantize the file");
            return Err(mismatch(&source.path, target.port, reason, None));
        }
        remaining.sources.retain(|source| source.requires_any || !source.keys.is_empty());
        remaining.report.unused.retain(|key| !used.contains(key));
        remaining.report.note_missing(&lacking);
        Ok(remaining)
    }

    /// Fails if a load matches none of a model's variables. Its keys are then wrong, even if it may lack some. An
    /// earlier load passes if it could have changed nothing, so that a later one can correct it.
    fn expect_each_to_match(&self, targets: &[LoadTarget<'_>], lacking: &[LoadTarget<'_>]) -> Result<()> {
        let Some(&first_param) = targets.iter().find(|target| target.is_param) else { return Ok(()) };
        let unchecked =
            self.sources.iter().enumerate().filter(|(_, source)| source.requires_any && !source.is_superseded);
        for (age, source) in unchecked.filter(|(_, source)| !source.matches_any(targets)) {
            let is_wanted = |target: &&LoadTarget| {
                source.requires(**target) || target.is_param && !source.keys_of(**target).is_empty()
            };
            let wanted = lacking.iter().find(is_wanted);
            let is_over_older = self.sources[age + 1..].iter().any(|older| older.matches_any(targets));
            if age == 0 || wanted.is_some() || is_over_older && source.prefix_hint(targets).is_some() {
                return Err(source.matches_nothing(wanted.copied().unwrap_or(first_param), targets));
            }
        }
        Ok(())
    }

    /// Each pending tensor, by its key in the file that it came from.
    pub(super) fn unclaimed(&self) -> BTreeMap<&String, &HeldKey> {
        let selected = self.sources.iter().rev().flat_map(|source| {
            source.keys.iter().filter(|(key, held)| held.taken_by.is_some() || source.options.keys.may_select(key))
        });
        inserted(selected)
    }

    /// Adds what remains of a later load. Its tensors replace earlier ones of the same key and shape.
    pub(super) fn extend(&mut self, mut later: Self) {
        // Loads that wait for the same capture share a report.
        let is_waiting = |pending: &Self| pending.sources.first().is_some_and(|source| source.requires_any);
        if is_waiting(self) && is_waiting(&later) {
            let is_same_path = self.sources[0].path == later.sources[0].path;
            later.report.add_earlier(std::mem::take(&mut self.report), is_same_path);
        }
        for source in &later.sources {
            for earlier in self.sources.iter_mut().filter(|earlier| earlier.path == source.path) {
                earlier.is_superseded = true;
                earlier.requires_params &= !(source.options.allows_missing && source.options.keys.selects_all());
            }
            for earlier in
                self.sources.iter_mut().filter(|earlier| earlier.options.keys.same_naming(&source.options.keys))
            {
                let count = earlier.keys.len();
                earlier.keys.retain(|key, held| {
                    let newer = source.keys.get(key).filter(|_| source.options.keys.may_select(key));
                    newer.is_none_or(|newer| newer.tensor.shape() != held.tensor.shape())
                });
                earlier.is_superseded |= earlier.keys.len() < count;
            }
        }
        later.sources.extend(self.sources.drain(..).filter(|earlier| !earlier.keys.is_empty()));
        *self = later;
    }
}
