//! An engine's variables. Each has its own memory, which never moves.

use std::collections::BTreeMap;

use super::allocator::Allocator;
use super::checkpoint::Held;
use crate::backend::Span;
use crate::base::{DType, Error, Result, Shape};
use crate::graph::{DRAWS, Port, SEED, Variable};

#[derive(Clone)]
pub(super) struct Stored {
    pub port: Port,
    pub is_param: bool,
    pub memory: Span,
}

pub(super) struct Variables {
    by_name: BTreeMap<String, Stored>,
    /// Loaded values for variables that are yet to come.
    pub held: Held,
}

impl Variables {
    /// Only the generator, with a seed of 0.
    pub fn new(allocator: &Allocator) -> Result<Self> {
        let mut variables = Self { by_name: BTreeMap::new(), held: Held::default() };
        for name in [SEED, DRAWS] {
            let port = Port { name: name.to_owned(), dtype: DType::I64, shape: Shape::new() };
            variables.insert(Stored { port, is_param: false, memory: allocator.device_with(&0_i64.to_ne_bytes())? });
        }
        Ok(variables)
    }

    pub fn insert(&mut self, stored: Stored) {
        self.by_name.insert(stored.port.name.clone(), stored);
    }

    /// In order of name.
    pub fn all(&self) -> impl Iterator<Item = &Stored> {
        self.by_name.values()
    }

    pub fn get(&self, name: &str) -> Result<&Stored> {
        self.by_name.get(name).ok_or_else(|| {
            let declared = self.by_name.keys().map(String::as_str).filter(|name| ![SEED, DRAWS].contains(name));
            Error::unknown("variable", name, declared)
        })
    }

    /// The variable that a graph's declaration refers to, unless it is new.
    pub fn matching(&self, declared: &Variable) -> Result<Option<Stored>> {
        let Some(stored) = self.by_name.get(&declared.port.name) else { return Ok(None) };
        let (what, at) = (format!("variable {:?}", declared.port.name), declared.site.clone());
        let Port { dtype, shape, .. } = &stored.port;
        if *dtype != declared.port.dtype {
            let expected = format!("{dtype}, its type in this engine");
            return Err(Error::DTypeMismatch { what, expected, found: declared.port.dtype, at });
        }
        if *shape != declared.port.shape {
            let expected = format!("shape {shape:?}, which it has in this engine");
            return Err(Error::ShapeMismatch { what, expected, found: declared.port.shape.to_vec(), at });
        }
        Ok(Some(stored.clone()))
    }
}
