use super::*;
use crate::base::DType;
use crate::compile::ConvMethod;
use crate::graph::{Conv, ConvPart, Precision};

/// Strides may exceed the image, and the padding the filter.
fn random_kernel(random: &mut fastrand::Rng, part: ConvPart) -> ConvKernel {
    let mut pair = |sizes: std::ops::Range<usize>| [(); 2].map(|()| random.usize(sizes.clone()));
    let [taps, stride, padding, dilation, spare] = [1..5, 1..5, 0..4, 1..4, 0..8].map(&mut pair);
    let [filters, channels] = pair(1..40);
    let reach = |axis: usize| (taps[axis] - 1) * dilation[axis] + 1;
    let [height, width] = [0, 1].map(|axis| reach(axis).saturating_sub(2 * padding[axis]).max(1) + spare[axis]);
    let out = |axis: usize, size: usize| (size + 2 * padding[axis] - reach(axis)) / stride[axis] + 1;
    let batch = random.usize(1..4);
    let layout = ConvLayout::ChannelsFirst;
    ConvKernel {
        op: Conv { part, layout, precision: Precision::Strict, stride, padding, dilation, groups: 1 },
        dtype: DType::F32,
        tf32: false,
        input: [batch, channels, height, width],
        weight: [filters, channels, taps[0], taps[1]],
        output: [batch, filters, out(0, height), out(1, width)],
        splits: 1,
        method: ConvMethod::Library,
    }
}

#[test]
fn an_indirect_gemm_gives_what_im2col_does() {
    let team = Team::start(3).unwrap();
    let mut random = fastrand::Rng::with_seed(0);
    for part in [ConvPart::Input, ConvPart::Weight, ConvPart::Output].into_iter().cycle().take(300) {
        let conv = random_kernel(&mut random, part);
        // Small integers give the same sums in any order.
        let mut found = [conv.input, conv.weight, conv.output]
            .map(|sizes| Vec::from_iter((0..shape::count(&sizes)).map(|_| f32::from(random.i8(-4..=4)))));
        let mut expected = found.clone();
        let addresses = |tensors: &mut [Vec<f32>; 3]| tensors.each_mut().map(|tensor| tensor.as_mut_ptr() as usize);
        let (indirect, dense) = (IndirectConv::new(&conv).unwrap(), DenseConv::new(&conv).unwrap());
        let mut reserved = vec![0xff; indirect.reserved_bytes(size_of::<f32>()).max(dense.reserved_bytes(&team))];
        // SAFETY: the tensors have the kernel's sizes.
        unsafe {
            indirect.run::<f32>(&team, addresses(&mut found), &mut reserved);
            dense.run::<f32>(&team, addresses(&mut expected), &mut reserved);
        }
        assert!(found == expected, "{conv:?}");
    }
}
