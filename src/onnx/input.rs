//! The inputs of a model, whose sizes may be symbolic.

use std::collections::BTreeMap;
use std::fmt;

use crate::base::{DType, Printable};
use crate::graph::{Mistake, Recorded};

/// An input of a [`Model`](super::Model). It prints as `"x" (f32[batch, 784])`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Input {
    pub(super) name: String,
    pub(super) dtype: DType,
    pub(super) shape: Option<Vec<Size>>,
    pub(super) decides_shapes: bool,
}

/// The size of one axis of an [`Input`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Size {
    /// A size that the file fixes.
    Fixed(usize),
    /// A symbolic size, which is the same wherever its name appears. An axis that the file leaves blank is named
    /// `<input>:<axis>`.
    Named(String),
}

impl Size {
    pub(super) fn name(&self) -> Option<&str> {
        if let Self::Named(name) = self { Some(name) } else { None }
    }

    pub(super) fn resolved(&self, sizes: &BTreeMap<String, usize>) -> Self {
        self.name().and_then(|name| sizes.get(name)).map_or_else(|| self.clone(), |&size| Self::Fixed(size))
    }
}

impl Input {
    /// The name in the file.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis, or `None` if the file does not even give the number of axes.
    pub fn shape(&self) -> Option<&[Size]> {
        self.shape.as_deref()
    }

    /// The shape, if every size is fixed.
    pub fn fixed_shape(&self) -> Option<Vec<usize>> {
        self.shape()?.iter().map(|size| if let Size::Fixed(size) = size { Some(*size) } else { None }).collect()
    }

    /// Whether the input's values decide a shape, as the sizes of a `Reshape` do. Shapes are static in a graph, so such
    /// an input has to be [bound](super::Model::bind). It is also true of an input that only chooses the branch of an `If`.
    /// That one may be left unbound if both branches give the same shapes, and the device then decides.
    pub fn decides_shapes(&self) -> bool {
        self.decides_shapes
    }

    /// Checks the shape `found` against the declared one, and enters the values that it gives to symbolic sizes in
    /// `sizes`.
    pub(super) fn unify(&self, found: &[usize], sizes: &mut BTreeMap<String, usize>) -> Recorded<()> {
        let Some(declared) = self.shape() else { return Ok(()) };
        let mistake = || Mistake::shape(self.to_string(), found);
        if declared.len() != found.len() {
            return Err(mistake());
        }
        declared.iter().zip(found).try_for_each(|(size, &found)| match size {
            Size::Fixed(size) if *size == found => Ok(()),
            Size::Fixed(_) => {
                Err(mistake().advise("the file fixes that size; an export with `dynamic_shapes` leaves it open"))
            }
            Size::Named(name) => match *sizes.entry(name.clone()).or_insert(found) {
                size if size == found => Ok(()),
                size => Err(mistake().advise(format!("{name:?} is {size} elsewhere"))),
            },
        })
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => size.fmt(f),
            Self::Named(name) => Printable(name).fmt(f),
        }
    }
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes = self.shape().map(|shape| shape.iter().map(Size::to_string).collect::<Vec<_>>().join(", "));
        write!(f, "{:?} ({}[{}])", self.name, self.dtype, sizes.as_deref().unwrap_or(".."))
    }
}
