//! An engine's variables. Each has its own memory, which never moves.
//!
//! - this file: the variables by name
//! - `rounded_copies`: the low-precision copies of parameters, and which are stale
//! - `averaging`: swapping averaged weights in and out

mod averaging;
mod rounded_copies;

use std::collections::BTreeMap;
use std::ops::Range;

pub(super) use self::rounded_copies::RoundedCopies;
use crate::backend::Span;
use crate::base::{DType, Error, Result, Shape, Site};
use crate::graph::{DRAWS, Port, Role, SEED, Share, TiedNames, Variable};
use crate::runtime::checkpoint::PendingTensors;
use crate::runtime::memory::Allocator;

#[derive(Clone)]
pub(super) struct StoredVariable {
    pub port: Port,
    pub role: Role,
    pub memory: Span,
    pub share: Option<Share>,
}

impl StoredVariable {
    /// Its port as it was declared, even if it is sharded.
    pub fn whole(&self) -> Port {
        Share::whole(self.share.as_ref(), &self.port)
    }

    /// Those of the whole variable that this rank holds.
    pub fn elements(&self) -> Range<usize> {
        self.share.as_ref().map_or(0..self.port.count(), |share| share.elements.clone())
    }

    /// Those elements alone, as a variable of their own.
    pub fn without_padding(&self) -> Self {
        let Some(share) = &self.share else { return self.clone() };
        let port = Port { shape: [share.elements.len()][..].into(), ..self.port.clone() };
        Self { memory: self.memory.slice(0, port.bytes()), port, role: self.role, share: None }
    }
}

pub(super) struct Variables {
    by_name: BTreeMap<String, StoredVariable>,
    /// The aliases that graphs have given each variable.
    pub aliases: BTreeMap<String, TiedNames>,
    /// Tensors from checkpoints whose variables do not exist yet.
    pub pending: PendingTensors,
    pub rounded_copies: RoundedCopies,
}

impl Variables {
    /// Starts with only the random generator's seed and counter, both 0.
    pub fn new(allocator: &Allocator) -> Result<Self> {
        let mut variables = Self {
            by_name: BTreeMap::new(),
            aliases: BTreeMap::new(),
            pending: PendingTensors::default(),
            rounded_copies: RoundedCopies::default(),
        };
        for name in [SEED, DRAWS] {
            let port = Port { name: name.to_owned(), dtype: DType::I64, shape: Shape::new() };
            variables.insert(StoredVariable {
                port,
                role: Role::State,
                memory: allocator.alloc_device_copy_of(&0_i64.to_ne_bytes())?,
                share: None,
            });
        }
        Ok(variables)
    }

    pub fn insert(&mut self, stored: StoredVariable) {
        self.by_name.insert(stored.port.name.clone(), stored);
    }

    pub fn add_aliases(&mut self, declared: &Variable) {
        self.aliases.entry(declared.port.name.clone()).or_default().merge(&declared.aliases);
    }

    pub fn contains(&self, name: &str) -> bool {
        self.by_name.contains_key(name)
    }

    /// The variables that belong in a checkpoint, in order of name.
    pub fn saved(&self) -> impl Iterator<Item = &StoredVariable> {
        self.by_name.values().filter(|stored| stored.role != Role::Data)
    }

    /// A variable that this rank has whole.
    #[track_caller]
    pub fn get(&self, name: &str) -> Result<&StoredVariable> {
        let reason = "it is sharded, so this rank has only a part; make it an output of a step that all ranks replay";
        let whole = Some(self.find(name)?).filter(|stored| stored.share.is_none());
        whole.ok_or(Error::argument(format!("variable {name:?}"), reason))
    }

    #[track_caller]
    pub fn find(&self, name: &str) -> Result<&StoredVariable> {
        let at = Site::caller();
        self.by_name.get(name).ok_or_else(|| {
            let declared = self.by_name.keys().map(String::as_str).filter(|name| ![SEED, DRAWS].contains(name));
            Error::unknown("variable", name, declared, at)
        })
    }

    #[track_caller]
    pub fn expect_all(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<()> {
        // A loop, since `#[track_caller]` does not pass through a closure.
        for name in names {
            self.find(name.as_ref())?;
        }
        Ok(())
    }

    /// The existing variable that a graph's declaration refers to, or `None` if it is new. It fails if the two
    /// disagree.
    pub fn find_declared(&self, declared: &Variable) -> Result<Option<StoredVariable>> {
        if declared.role == Role::Copy {
            return Ok(self.rounded_copies.get(&declared.port.name).cloned());
        }
        let Some(stored) = self.by_name.get(&declared.port.name) else { return Ok(None) };
        let what = format!("variable {:?}", declared.port.name);
        let at = declared.site.clone();
        let Port { name, dtype, shape } = &stored.whole();
        let advice =
            Some("graphs on one engine share variables by name, so rename one or use another engine".to_owned());
        if (stored.role == Role::Data) != (declared.role == Role::Data) {
            let reason = format!("is {} in this engine, and cannot be both saved and not saved", stored.role.name());
            return Err(Error::NameConflict { name: name.clone(), reason, at });
        }
        if (stored.role == Role::Table) != (declared.role == Role::Table) {
            let reason =
                format!("is {} in this engine, and cannot be both on the device and on the host", stored.role.name());
            return Err(Error::NameConflict { name: name.clone(), reason, at });
        }
        if *dtype != declared.port.dtype {
            let expected = format!("{dtype}, its type in this engine");
            return Err(Error::DTypeMismatch { what, expected, found: declared.port.dtype, advice, at });
        }
        if *shape != declared.whole().shape || stored.share != declared.share {
            let expected = format!("shape {shape:?}, which it has in this engine");
            return Err(Error::ShapeMismatch { what, expected, found: declared.whole().shape.to_vec(), advice, at });
        }
        Ok(Some(stored.clone()))
    }
}
