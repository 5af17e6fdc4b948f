//! Compares ops with the results and gradients that `tests/pytorch/recording.py` wrote from PyTorch.

use std::collections::{BTreeMap, BTreeSet};

use refrain::inspect::{Dump, Stage};
use refrain::{DType, Graph, HostTensor, Init, Tensor};

use crate::support::{assert_close, run_once};

/// A case's name in the file, and the op on its operands.
pub type Recorded = (&'static str, for<'g> fn(&[Tensor<'g>]) -> Tensor<'g>);

/// Runs every case of `tests/pytorch/FILE.safetensors` in `f64` and in `f32`, by way of the graph's `.rfn` text.
pub fn assert_matches_pytorch(file: &str, cases: &[Recorded]) {
    let tensors: BTreeMap<_, _> = HostTensor::load_all(format!("tests/pytorch/{file}.safetensors")).unwrap();
    let names = BTreeSet::from_iter(tensors.keys().filter_map(|key| key.strip_suffix("/result")));
    assert_eq!(BTreeSet::from_iter(cases.iter().map(|case| case.0)), names);

    for (dtype, tolerance) in [(DType::F64, 1e-11), (DType::F32, 2e-5)] {
        let g = Graph::new();
        cases.iter().for_each(|case| record(&g, dtype, case, &tensors));
        let run = run_once(&Graph::parse(&Dump::new(Stage::Graph).render(&g).unwrap()).unwrap());
        for output in g.outputs() {
            let want = &tensors[output.name()];
            let what = format!("{} in {dtype}", output.name());
            assert_eq!(output.shape(), want.shape(), "{what}");
            assert_close(&what, &run.vec(output.name()).unwrap(), &numbers(want), tolerance);
        }
    }
}

fn numbers(tensor: &HostTensor) -> Vec<f64> {
    tensor.convert(DType::F64).unwrap().to_vec().unwrap()
}

fn record(g: &Graph, float: DType, &(name, op): &Recorded, tensors: &BTreeMap<String, HostTensor>) {
    let like = |tensor: &HostTensor| if tensor.dtype().is_float() { float } else { tensor.dtype() };
    let stored = (0..).map_while(|number| tensors.get_key_value(&format!("{name}/operand{number}")));
    let operands = Vec::from_iter(
        stored.map(|(key, values)| g.state(key, like(values), values.shape(), Init::values(&numbers(values))).get()),
    );
    let result = op(&operands);
    g.check().unwrap_or_else(|error| panic!("{name}: {error}"));
    assert_eq!(result.dtype(), like(&tensors[&format!("{name}/result")]), "{name}");
    g.output(format!("{name}/result"), result.cast(DType::F64));

    let weights = g.arange(result.numel()).cast(DType::F64).cos().cast(float);
    let loss = (result.flatten(0) * weights).sum_all();
    for (number, &operand) in operands.iter().enumerate() {
        let key = format!("{name}/gradient{number}");
        if tensors.contains_key(&key) {
            g.output(key, loss.grad(operand).cast(DType::F64));
        }
    }
}
