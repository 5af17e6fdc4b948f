//! Operands that may be tensors or literals, with type promotion and broadcasting.

use super::{Graph, Mistake, Recorded, Tensor, Var};
use crate::base::{DType, Shape, Value, shape};

/// A tensor, a variable's current value, or an `f64` or `i64` literal.
///
/// A literal is a constant of the graph. Whatever may change between launches is a
/// [`scalar`](Graph::scalar).
pub trait Operand<'g>: sealed::IntoTerm<'g> {}

impl<'g, T: sealed::IntoTerm<'g>> Operand<'g> for T {}

mod sealed {
    /// A [`Term`](super::Term) that users can neither name nor build.
    #[derive(Debug)]
    pub struct Sealed<'g>(pub(super) super::Term<'g>);

    pub trait IntoTerm<'g>: Copy {
        fn sealed(self) -> Sealed<'g>;
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Term<'g> {
    Tensor(Tensor<'g>),
    Literal(Value),
}

macro_rules! operands {
    ($($rust:ty => $term:expr),*) => {$(
        impl<'g> sealed::IntoTerm<'g> for $rust {
            fn sealed(self) -> sealed::Sealed<'g> {
                sealed::Sealed($term(self))
            }
        }
    )*};
}

operands!(
    Term<'g> => std::convert::identity,
    Tensor<'g> => Term::Tensor,
    Var<'g> => |var: Var<'g>| Term::Tensor(var.get()),
    f64 => |x| Term::Literal(Value::Float(x)),
    i64 => |x| Term::Literal(Value::Int(x))
);

impl<'g> Term<'g> {
    pub fn of(operand: impl Operand<'g>) -> Self {
        operand.sealed().0
    }

    pub fn literal(self) -> Option<f64> {
        match self {
            Self::Literal(value) => Some(value.float()),
            Self::Tensor(_) => None,
        }
    }

    pub fn tensor(self) -> Option<Tensor<'g>> {
        if let Self::Tensor(tensor) = self { Some(tensor) } else { None }
    }

    /// As a tensor of `dtype`. A literal rounds to a float type, but must fit an integer type.
    pub fn to(self, graph: &'g Graph, dtype: DType) -> Recorded<Tensor<'g>> {
        match self {
            Self::Tensor(tensor) => Ok(graph.own(tensor)?.cast(dtype)),
            Self::Literal(value) if dtype.is_float() || value.fit(dtype).is_some() => graph.literal(value, dtype, &[]),
            Self::Literal(value) => Err(Mistake::argument(format!("the literal {value} does not fit {dtype}"))),
        }
    }

    /// As a tensor of its own type: `f32` or `i64` for a literal.
    pub fn to_tensor(self, graph: &'g Graph) -> Recorded<Tensor<'g>> {
        self.to(graph, self.dtype())
    }

    fn dtype(self) -> DType {
        match self {
            Self::Literal(Value::Float(_)) => DType::F32,
            Self::Literal(Value::Int(_)) => DType::I64,
            Self::Tensor(tensor) => tensor.dtype(),
        }
    }

    /// The operand's priority in type promotion: first by the class of its type, then by what kind of operand it is.
    fn priority(self) -> (u8, u8) {
        let class = 2 * u8::from(self.dtype().is_float()) + u8::from(self.dtype().is_integer());
        let kind = match self {
            Self::Literal(_) => 0,
            Self::Tensor(tensor) if tensor.ndim() == 0 => 1,
            Self::Tensor(_) => 2,
        };
        (class, kind)
    }

    /// PyTorch's promotion: floats beat integers, which beat booleans. Within such a class, tensors
    /// with axes beat single numbers, which beat literals. After that the wider type wins.
    pub fn common_dtype(self, other: Self) -> DType {
        let left = self.dtype();
        let right = other.dtype();
        match self.priority().cmp(&other.priority()).then(left.size().cmp(&right.size())) {
            std::cmp::Ordering::Greater => left,
            std::cmp::Ordering::Less => right,
            std::cmp::Ordering::Equal if left == right => left,
            std::cmp::Ordering::Equal => DType::F32,
        }
    }
}

/// Broadcasts tensors to their common shape.
pub(super) fn broadcast_together<'g, const N: usize>(mut tensors: [Tensor<'g>; N]) -> Recorded<[Tensor<'g>; N]> {
    let mut common = Shape::new();
    for tensor in tensors {
        let dims = tensor.dims()?;
        common = shape::broadcast(&common, &dims).ok_or_else(|| {
            Mistake::shape(format!("a shape that broadcasts with {common:?}"), &dims)
                .advise("axes line up from the last, so add one of size 1 with `unsqueeze`, or `reshape`")
        })?;
    }
    for tensor in &mut tensors {
        *tensor = tensor.expand_to(&common)?;
    }
    Ok(tensors)
}
