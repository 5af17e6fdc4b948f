//! The `key=value` pairs in the text form of an op. `formats::rfn` turns them into text and back.

use super::Precision;
use crate::base::Value;

/// The value of one setting.
pub(crate) enum Setting {
    Word(&'static str),
    Integer(usize),
    Pair([usize; 2]),
    Float(Value),
    /// A string from the user, which is written in quotes.
    Text(String),
}

/// The settings of one statement. Each method consumes its setting, and any that is left over is an error.
pub(crate) trait SettingReader {
    type Error;

    /// How many operands the statement lists.
    fn operand_count(&self) -> usize;

    /// `axis=`, an axis of the first operand, which may count from the end.
    fn axis(&mut self) -> Result<usize, Self::Error>;

    fn integer<T: std::str::FromStr>(&mut self, key: &str) -> Result<Option<T>, Self::Error>;

    fn pair(&mut self, key: &str) -> Result<Option<[usize; 2]>, Self::Error>;

    fn float(&mut self, key: &str) -> Result<Option<Value>, Self::Error>;

    /// The position among `words` of the one that is given.
    fn choice(&mut self, key: &str, words: &[&str]) -> Result<Option<usize>, Self::Error>;

    /// The error for a setting that has no default and is not given.
    fn missing(&self, key: &str) -> Self::Error;

    /// `true` or `false`, which is the default.
    fn flag(&mut self, key: &str) -> Result<bool, Self::Error> {
        Ok(self.choice(key, &["false", "true"])? == Some(1))
    }

    /// `precision=tf32` or `strict`, which is the default.
    fn precision(&mut self) -> Result<Precision, Self::Error> {
        Ok(if self.choice("precision", &["strict", "tf32"])? == Some(1) { Precision::Tf32 } else { Precision::Strict })
    }
}

impl Setting {
    /// What [`SettingReader::flag`] reads.
    pub fn flag(key: &'static str, is_set: bool) -> Option<(&'static str, Self)> {
        is_set.then_some((key, Self::Word("true")))
    }

    /// What [`SettingReader::precision`] reads.
    pub fn precision(precision: Precision) -> Option<(&'static str, Self)> {
        (precision == Precision::Tf32).then_some(("precision", Self::Word("tf32")))
    }
}
