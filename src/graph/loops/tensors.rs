//! Nests of tensors, which loops and `cond` take apart and put together again.

use crate::graph::Tensor;

/// What a loop can carry, take rows of, or stack, and what [`cond`](crate::Graph::cond) can give: a [`Tensor`], `()`, or an
/// array, a `Vec` or a tuple of up to four of these.
pub trait Tensors<'g>: sealed::Nest<'g> {}

impl<'g, T: sealed::Nest<'g>> Tensors<'g> for T {}

pub(super) fn flatten<'g>(nest: &impl Tensors<'g>) -> Vec<Tensor<'g>> {
    let mut all = Vec::new();
    nest.map_tensors(&mut |tensor| {
        all.push(tensor);
        tensor
    });
    all
}

/// A nest like `like`, of these tensors. After a mistake there are too few, and the rest are invalid.
pub(super) fn unflatten<'g, T: Tensors<'g>>(like: &T, tensors: Vec<Tensor<'g>>) -> T {
    let mut tensors = tensors.into_iter();
    like.map_tensors(&mut |old| tensors.next().unwrap_or(Tensor::invalid(old.graph())))
}

mod sealed {
    use crate::graph::Tensor;

    type Change<'a, 'g> = &'a mut dyn FnMut(Tensor<'g>) -> Tensor<'g>;

    pub trait Nest<'g>: Sized {
        fn map_tensors(&self, change: Change<'_, 'g>) -> Self;
    }

    impl<'g> Nest<'g> for Tensor<'g> {
        fn map_tensors(&self, change: Change<'_, 'g>) -> Self {
            change(*self)
        }
    }

    impl<'g> Nest<'g> for () {
        fn map_tensors(&self, _: Change<'_, 'g>) -> Self {}
    }

    impl<'g, T: Nest<'g>, const N: usize> Nest<'g> for [T; N] {
        fn map_tensors(&self, change: Change<'_, 'g>) -> Self {
            self.each_ref().map(|each| each.map_tensors(change))
        }
    }

    impl<'g, T: Nest<'g>> Nest<'g> for Vec<T> {
        fn map_tensors(&self, change: Change<'_, 'g>) -> Self {
            self.iter().map(|each| each.map_tensors(change)).collect()
        }
    }

    macro_rules! tuple {
        ($($part:ident $position:tt),*) => {
            impl<'g, $($part: Nest<'g>),*> Nest<'g> for ($($part,)*) {
                fn map_tensors(&self, change: Change<'_, 'g>) -> Self {
                    ($(self.$position.map_tensors(change),)*)
                }
            }
        };
    }

    tuple!(A 0, B 1);
    tuple!(A 0, B 1, C 2);
    tuple!(A 0, B 1, C 2, D 3);
}
