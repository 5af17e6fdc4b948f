//! The kernel that stands in for cuBLASLt, which a recent GPU never needs by itself.

use std::collections::HashSet;
use std::io::Write;

use super::engine;
use crate::backend::cuda::WITHOUT_CUBLAS_ALGORITHMS;
use crate::base::DType;
use crate::compile::{GemmOutputs, OpWork, Target, plan};
use crate::graph::{Graph, Init, Precision, Tensor};
use crate::inspect::{Check, Feeds};
use crate::nn::{Layer, Linear};

fn noise<'g>(g: &'g Graph, name: &str, dtype: DType, shape: &[usize]) -> Tensor<'g> {
    g.state(name, dtype, shape, Init::Normal { mean: 0.0, std: 1.0 }).get()
}

/// Matmuls that go to cuBLASLt, in every type, layout and epilogue, with sizes that fill no whole tile.
fn record_matmuls(g: &Graph) {
    g.with_precision(Precision::Strict, || {
        for dtype in [DType::F32, DType::F64] {
            let noise = |name: &str, shape: &[usize]| noise(g, &format!("{name}.{dtype}"), dtype, shape);
            let [left, right] = [noise("left", &[70, 37]), noise("right", &[37, 131])];
            let sum = left.matmul(right) + noise("bias", &[131]) + noise("addend", &[70, 131]);
            g.output(format!("sum.{dtype}"), sum);
            g.output(format!("transposed.{dtype}"), right.transpose(0, 1).matmul(left.transpose(0, 1)));
            g.output(format!("batch.{dtype}"), noise("lefts", &[3, 65, 17]).matmul(noise("rights", &[3, 17, 5])));
        }
    });
    for (name, precision) in [("bf16", Precision::Bf16), ("f16", Precision::F16)] {
        let x = noise(g, &format!("x.{name}"), DType::F32, &[8, 16384]);
        let up = Linear::new(format!("up.{name}"), 16384, 24);
        let [kept, dropped] =
            g.with_precision(precision, || [up.forward(x), up.forward(-x)].map(|sum| (sum, sum.gelu_tanh())));
        g.output(format!("sum.{name}"), kept.0);
        g.output(format!("gelu.{name}"), kept.1);
        g.output(format!("only gelu.{name}"), dropped.1);

        let down = Linear::new(format!("down.{name}"), 64, 72);
        let y = g.with_precision(precision, || down.forward(noise(g, &format!("h.{name}"), DType::F32, &[48, 64])));
        let grads = y.tanh().sum_all().param_grads();
        for param in g.params(format!("down.{name}.")) {
            g.output(format!("gradient of {}", param.name()), grads.get(param).unwrap());
        }
    }
}

#[test]
fn our_own_kernel_does_every_matmul_that_cublas_cannot() {
    let g = Graph::new();
    record_matmuls(&g);
    let plan = plan(&g.trace().unwrap(), Target::Sm(90).into());
    let gemms = plan.launches.iter().filter_map(|launch| match launch.work.op()? {
        OpWork::Gemm(gemm) => Some(gemm),
        _ => None,
    });
    let outputs: HashSet<_> = gemms.clone().map(|gemm| gemm.outputs).collect();
    let all = [GemmOutputs::Sum, GemmOutputs::Gelu, GemmOutputs::GeluAndSum, GemmOutputs::SumAndRowSums];
    assert_eq!(outputs, HashSet::from(all));
    assert_eq!(gemms.clone().map(|gemm| gemm.dtype).collect::<HashSet<_>>().len(), 4);
    assert!(gemms.clone().any(|gemm| gemm.bias && gemm.addend) && gemms.clone().any(|gemm| gemm.batch > 1));

    let engine = engine();
    WITHOUT_CUBLAS_ALGORITHMS.set(true);
    let step = engine.capture(&g).unwrap();
    if !engine.device().is_cuda() {
        return std::io::stderr()
            .write_all(b"skipped: running the stand-in for cuBLASLt, which needs a GPU\n")
            .unwrap();
    }
    let kernels = step.driver_dot().unwrap();
    assert!(kernels.matches("plain_gemm").count() >= gemms.count(), "{kernels}");
    let verdict = Check::new().steps(1).run(&engine, &g, &Feeds::new(&g).unwrap()).unwrap();
    assert!(verdict.mismatch().is_none(), "{verdict}");
}
