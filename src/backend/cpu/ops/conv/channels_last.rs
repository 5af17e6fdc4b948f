//! Convolutions with their channels last. Only a GPU's plan has them, which tests run on the CPU, so this just transposes.

use bytemuck::Zeroable;

use crate::base::shape;
use crate::compile::ConvKernel;

/// Runs `convolve` on copies in NCHW.
///
/// # Safety
/// `addresses` are those of the input, the weight and the output, of which only the result is written.
pub(super) unsafe fn run<T: Copy + Zeroable>(
    conv: &ConvKernel,
    addresses: [usize; 3],
    convolve: &mut dyn FnMut([usize; 3]),
) {
    let sizes = [conv.input, conv.weight, conv.output];
    let strides = conv.op.layout.strides(sizes);
    let element = |tensor: usize, mut number: usize| {
        let mut position = 0;
        for (size, stride) in sizes[tensor].into_iter().zip(strides[tensor]).rev() {
            position += number % size * stride;
            number /= size;
        }
        (addresses[tensor] as *mut T).wrapping_add(position)
    };
    let result = conv.op.part as usize;
    let mut copies = sizes.map(|sizes| vec![T::zeroed(); shape::count(&sizes)]);
    for tensor in (0..3).filter(|&tensor| tensor != result) {
        // SAFETY: the element lies in the operand.
        copies[tensor].iter_mut().enumerate().for_each(|(number, copy)| *copy = unsafe { *element(tensor, number) });
    }
    convolve(copies.each_mut().map(|copy| copy.as_mut_ptr() as usize));
    // SAFETY: the element lies in the result.
    copies[result].iter().enumerate().for_each(|(number, &value)| unsafe { *element(result, number) = value });
}
