//! `SaveOptions` and `LoadOptions`.

use std::fmt;
use std::sync::Arc;

use crate::base::DType;

type NameFn<T> = Option<Arc<dyn Fn(&str) -> T + Send + Sync>>;

/// Which variables are saved or loaded, and under which keys.
#[derive(Clone, Default)]
pub(super) struct Keys {
    only: NameFn<bool>,
    rename: NameFn<String>,
}

impl Keys {
    /// The key for each of a variable's names, or none if `only` accepts none of them.
    pub fn keys_of<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Vec<String> {
        let names = Vec::from_iter(names);
        if self.only.as_ref().is_some_and(|only| !names.iter().any(|name| only(name))) {
            return Vec::new();
        }
        names.iter().map(|name| self.key_of(name)).collect()
    }

    pub fn key_of(&self, name: &str) -> String {
        self.rename.as_ref().map_or_else(|| name.to_owned(), |rename| rename(name))
    }

    /// Whether a variable that `only` accepts may have this key.
    pub fn may_select(&self, key: &str) -> bool {
        self.rename.is_some() || self.only.as_ref().is_none_or(|only| only(key))
    }

    /// Whether the same key is known to mean the same variable in `self` and in `other`.
    pub fn same_naming(&self, other: &Self) -> bool {
        match (&self.rename, &other.rename) {
            (Some(rename), Some(other_rename)) => Arc::ptr_eq(rename, other_rename) && other.only.is_none(),
            (rename, other_rename) => rename.is_none() && other_rename.is_none(),
        }
    }

    pub fn selects_all(&self) -> bool {
        self.only.is_none()
    }
}

impl fmt::Debug for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keys").field("only", &self.only.is_some()).field("rename", &self.rename.is_some()).finish()
    }
}

/// What [`Engine::save_with`](crate::Engine::save_with) writes. The default is every variable, as it is.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SaveOptions {
    pub(super) keys: Keys,
    pub(super) float: Option<DType>,
    pub(super) shard_bytes: Option<usize>,
}

/// What [`Engine::load_with`](crate::Engine::load_with) takes. The default is every variable, as it is.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct LoadOptions {
    pub(super) keys: Keys,
    pub(super) converts_floats: bool,
    pub(super) allows_missing: bool,
    pub(super) skips_mismatched: bool,
}

macro_rules! impl_key_options {
    ($($options:ident)*) => {$(
        impl $options {
            /// Every variable, under its own name and in its own type.
            pub fn new() -> Self {
                Self::default()
            }

            /// Takes only the variables whose names `accept` returns true for. It must not call the engine.
            pub fn only(mut self, accept: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
                self.keys.only = Some(Arc::new(accept));
                self
            }

            /// Maps each variable's name to its key in the file. It must not call the engine.
            pub fn rename(mut self, key: impl Fn(&str) -> String + Send + Sync + 'static) -> Self {
                self.keys.rename = Some(Arc::new(key));
                self
            }
        }
    )*};
}

impl_key_options!(SaveOptions LoadOptions);

impl SaveOptions {
    /// Writes every float as this type. It is an error if a finite value overflows it.
    pub fn float(self, dtype: DType) -> Self {
        Self { float: Some(dtype), ..self }
    }

    /// Writes shards of at most this size and their index, as Hugging Face's `save_pretrained` does. A larger tensor gets a
    /// shard of its own. The path is then a folder, which must not hold safetensors files yet.
    #[doc(alias = "max_shard_size")]
    pub fn shard_bytes(self, bytes: usize) -> Self {
        Self { shard_bytes: Some(bytes), ..self }
    }
}

impl LoadOptions {
    /// Converts floats of another type than their variable's, including 8-bit ones. It is an error if a finite value
    /// overflows.
    pub fn convert_floats(self) -> Self {
        Self { converts_floats: true, ..self }
    }

    /// Leaves the variables that the file lacks as they are. The [report](crate::Engine::load_report) lists them.
    /// A file that matches no variable is still an error.
    pub fn allow_missing(self) -> Self {
        Self { allows_missing: true, ..self }
    }

    /// Leaves a variable as it is if its tensor has another shape, as a head for other classes does. The
    /// [report](crate::Engine::load_report) lists them.
    pub fn skip_mismatched(self) -> Self {
        Self { skips_mismatched: true, ..self }
    }
}
