//! The values of settings. Each parser takes trimmed lower-case text, and its error says what was expected.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use tracing::level_filters::LevelFilter;

use crate::backend::cpu::SimdLimit;

/// The listed numbers of each kind of device. A kind that is not named has all of its devices selected.
#[derive(Default)]
pub(super) struct Selection(BTreeMap<String, Vec<usize>>);

impl Selection {
    /// The selection, and the negative numbers that it leaves out. `-1` alone thus selects no GPU.
    pub fn parse(list: &str, is_kind: impl Fn(&str) -> bool) -> Result<(Self, Vec<i64>), String> {
        let mut kinds = BTreeMap::<_, Vec<_>>::new();
        let mut skipped = Vec::new();
        for entry in list.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
            let (kind, number) = entry.split_once(':').unwrap_or(("cuda", entry));
            let Some(number) = number.parse::<i64>().ok().filter(|_| is_kind(kind)) else {
                return Err(format!(
                    "{entry:?} is neither a GPU's number, nor a number after `cuda:` or a plug-in's name"
                ));
            };
            let listed = kinds.entry(kind.to_owned()).or_default();
            match usize::try_from(number) {
                Ok(number) => listed.extend((!listed.contains(&number)).then_some(number)),
                Err(_) => skipped.push(number),
            }
        }
        Ok((Self(kinds), skipped))
    }

    pub fn of(&self, kind: &str) -> Option<&[usize]> {
        self.0.get(kind).map(Vec::as_slice)
    }
}

pub(super) fn count(text: &str, max: usize) -> Result<NonZeroUsize, String> {
    let count = text.parse().ok().filter(|count: &NonZeroUsize| count.get() <= max);
    count.ok_or_else(|| format!("expected a whole number from 1 to {max}"))
}

pub(super) fn switch(text: &str) -> Result<bool, String> {
    match text {
        "1" | "true" | "on" | "yes" => Ok(true),
        "0" | "false" | "off" | "no" => Ok(false),
        _ => Err("expected true or false".to_owned()),
    }
}

pub(super) fn simd_limit(text: &str) -> Result<SimdLimit, String> {
    match text {
        "baseline" => Ok(SimdLimit::Baseline),
        "avx2" => Ok(SimdLimit::Avx2),
        "avx512" => Ok(SimdLimit::Avx512),
        _ => Err("expected avx512, avx2 or baseline".to_owned()),
    }
}

pub(super) fn level(text: &str) -> Result<LevelFilter, String> {
    let level = text.parse().ok().filter(|_| text.starts_with(char::is_alphabetic));
    level.ok_or_else(|| "expected off, error, warn, info, debug or trace".to_owned())
}

pub(super) fn bytes(text: &str) -> Result<usize, String> {
    let (digits, unit) = text.split_at(text.find(|character: char| !character.is_ascii_digit()).unwrap_or(text.len()));
    let factor = match unit.trim_start() {
        "" | "b" => Some(1),
        unit => {
            ["k", "m", "g", "t"].into_iter().zip(1..).find_map(|(prefix, power)| match unit.strip_prefix(prefix)? {
                "ib" => Some(1024_usize.pow(power)),
                "b" => Some(1000_usize.pow(power)),
                _ => None,
            })
        }
    };
    let bytes = factor.and_then(|factor| digits.parse::<usize>().ok()?.checked_mul(factor));
    bytes.ok_or_else(|| "expected a whole number of bytes, or of a unit such as MiB or GB".to_owned())
}
