//! The errors for keys that a checkpoint lacks, with the prefix or the spelling that would match.

use std::collections::{BTreeMap, BTreeSet};

use super::source::{LoadSource, LoadTarget, mismatch};
use crate::base::{Error, inserted, nearest};

impl LoadSource {
    /// The error for a variable that the checkpoint has to supply, and does not.
    pub(super) fn lacks(&self, target: LoadTarget<'_>, targets: &[LoadTarget<'_>]) -> Error {
        let advice = "see `only`, `rename` and `allow_missing` of `LoadOptions`, and `Var::alias` for a tied weight";
        mismatch(&self.path, target.port, self.no_key(target, targets), Some(advice))
    }

    /// The error for a checkpoint that has a key for none of `targets`. It is about `target`, which is one of them.
    pub(super) fn matches_nothing(&self, target: LoadTarget<'_>, targets: &[LoadTarget<'_>]) -> Error {
        let prefix = self.prefix_hint(targets);
        let advice = prefix.as_ref().map(|_| "`LoadOptions::rename` maps names to keys");
        let keys: Vec<_> = self.keys.keys().take(4).collect();
        let hint = prefix.unwrap_or_else(|| format!("its keys start with {keys:?}"));
        let reason = format!("{}, and nothing in it is loaded into any variable; {hint}", self.no_key(target, targets));
        mismatch(&self.path, target.port, reason, advice)
    }

    /// Names the prefix that makes the most keys match, if it is added to the variables' names or dropped from them.
    pub(super) fn prefix_hint(&self, targets: &[LoadTarget<'_>]) -> Option<String> {
        let wanted = self.wanted_keys(targets);
        let in_file = best_prefix(self.keys.keys(), |rest| wanted.contains(rest));
        let in_model = best_prefix(&wanted, |rest| self.keys.contains_key(rest));
        if in_file.map(|(count, _)| count) >= in_model.map(|(count, _)| count) {
            in_file.map(|(_, prefix)| format!("its keys have the prefix {prefix:?}, which the variables lack"))
        } else {
            in_model.map(|(_, prefix)| format!("the variables have the prefix {prefix:?}, which its keys lack"))
        }
    }

    fn wanted_keys(&self, targets: &[LoadTarget<'_>]) -> BTreeSet<String> {
        inserted(targets.iter().flat_map(|&target| self.keys_of(target)))
    }

    fn no_key(&self, target: LoadTarget<'_>, targets: &[LoadTarget<'_>]) -> String {
        let Some(key) = self.keys_of(target).into_iter().next() else { return "`only` excludes it".to_owned() };
        let wanted = self.wanted_keys(targets);
        let spare = || self.keys.keys().filter(|other| !wanted.contains(*other)).map(String::as_str);
        let similar = spare().find(|other| other.ends_with(&key) || key.ends_with(other));
        let hint = similar.or_else(|| nearest(&key, spare())).map(|other| format!(", but has {other:?}"));
        format!("it has no key {key:?}{}", hint.unwrap_or_default())
    }
}

/// The prefix without which the most of `names` are known, and how many those are.
fn best_prefix<'a>(
    names: impl IntoIterator<Item = &'a String>,
    is_known: impl Fn(&str) -> bool,
) -> Option<(usize, &'a str)> {
    /// How many parts of a name a prefix may have.
    const MAX_PARTS: usize = 8;
    let mut counts = BTreeMap::new();
    for name in names {
        let splits = name.match_indices(['.', '/']).take(MAX_PARTS).map(|(end, _)| name.split_at(end + 1));
        splits.filter(|(_, rest)| is_known(rest)).for_each(|(prefix, _)| *counts.entry(prefix).or_insert(0) += 1);
    }
    counts.into_iter().map(|(prefix, count)| (count, prefix)).max()
}
