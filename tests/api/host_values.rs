//! Values on their way in and out: initial values, and reading and printing results.

use refrain::{DType, Device, Engine, Graph, HostTensor, Init, bf16, f16};

use crate::support::{engine, refused, run_once};

const NORMAL: Init = Init::Normal { mean: 0.5, std: 2.0 };
const UNIFORM: Init = Init::Uniform { low: -1.0, high: 3.0 };

/// The initial values of a variable named `w`, at the seed 7.
fn initial<T: refrain::Element>(engine: Engine, dtype: DType, len: usize, init: &Init) -> Vec<T> {
    let g = Graph::new();
    g.param("w", dtype, [len], init.clone());
    engine.seed(7).and_then(|()| engine.capture(&g)).and_then(|_| engine.read("w")).unwrap()
}

#[test]
fn random_initial_values_depend_on_the_seed_the_name_and_the_position_alone() {
    const LEN: usize = 300_001;
    for init in [&NORMAL, &UNIFORM] {
        let exact = initial::<f64>(Engine::new(Device::cpu()).unwrap(), DType::F64, LEN, init);
        assert!(initial::<f64>(engine(), DType::F64, LEN, init) == exact);
        assert_eq!(initial::<f64>(engine(), DType::F64, 3, init), exact[..3]);
        let single: Vec<_> = exact.iter().map(|&x| x as f32).collect();
        assert!(initial::<f32>(engine(), DType::F32, LEN, init) == single);
        assert!(
            initial::<bf16>(engine(), DType::BF16, LEN, init).into_iter().eq(single.iter().map(|&x| bf16::from_f32(x)))
        );
        assert!(
            initial::<f16>(engine(), DType::F16, LEN, init).into_iter().eq(single.iter().map(|&x| f16::from_f32(x)))
        );

        let g = Graph::new();
        g.table("w", DType::F32, [LEN, 1], init.clone());
        let engine = engine();
        engine.seed(7).and_then(|()| engine.capture(&g)).unwrap();
        assert!(engine.read::<f32>("w").unwrap() == single);
    }
}

#[test]
fn random_initial_values_are_those_of_release_0_1() {
    assert_eq!(initial::<f32>(engine(), DType::F32, 4, &NORMAL), [-2.1848583, 1.1485605, 0.49843013, -0.090611145]);
    assert_eq!(initial::<f32>(engine(), DType::F32, 4, &UNIFORM), [1.3871787, 0.94304264, -0.7830788, -0.8465457]);
}

#[test]
fn long_given_and_copied_values_are_converted_to_their_end() {
    let values = Vec::from_iter(0..(1 << 19) + 3);
    let g = Graph::new();
    g.state("given", DType::F32, [values.len()], Init::values::<i32>(&values));
    g.state("copy", DType::I32, [values.len()], Init::CopyOf("given".to_owned()));
    let engine = engine();
    engine.capture(&g).unwrap();
    assert!(engine.read::<i32>("copy").unwrap() == values);
}

#[test]
fn data_says_what_to_use_in_place_of_a_random_initial_value() {
    let g = Graph::new();
    g.data("d", DType::F32, [2], UNIFORM);
    refused(g.check(), "use `state`, which is saved, or give the values with `Init::values`");
}

#[test]
fn a_host_tensor_shows_its_values() {
    let floats = HostTensor::new(&[0.1_f32, -2.0, f32::NAN, 1e-10], [2, 2]).unwrap();
    assert_eq!(format!("{floats:?}"), "f32[2, 2] [0.1, -2.0, NaN, 1e-10]");
    assert_eq!(format!("{floats:.2?}"), "f32[2, 2] [0.10, -2.00, NaN, 0.00]");
    assert_eq!(floats.to_string(), "f32[2, 2]");
    assert_eq!(format!("{:?}", HostTensor::new(&[true], []).unwrap()), "bool[] [true]");
    assert_eq!(format!("{:?}", HostTensor::new::<bf16>(&[], [0]).unwrap()), "bf16[0] []");
    let long = HostTensor::new(&Vec::from_iter(0..100_i64), [100]).unwrap();
    assert_eq!(format!("{long:?}"), "i64[100] [0, 1, 2, 3, 4, 5, 6, 7, .., 92, 93, 94, 95, 96, 97, 98, 99]");
}

#[test]
fn reading_another_type_says_how_to_convert() {
    let g = Graph::new();
    g.output("y", g.state("w", DType::BF16, [], Init::Constant(1.5)).get());
    let run = run_once(&g);
    refused(run.vec::<f32>("y"), "`run.tensor(\"y\")?.to_vec::<f32>()`");
    refused(run.item::<f64>("y"), "`run.tensor(\"y\")?.to_vec::<f64>()`");
    assert_eq!(run.tensor("y").unwrap().to_vec::<f32>(), Ok(vec![1.5]));
    let engine = engine();
    engine.capture(&g).unwrap();
    refused(engine.read::<f32>("w"), "?.to_vec::<f32>()`");
}
