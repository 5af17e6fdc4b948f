//! `TensorProto`. `tests/oracles` has TensorFlow's own cases.

#![cfg(feature = "cli")]

use refrain::{DType, Error, Graph, HostTensor, ProtoFault};

use crate::command::program;
use crate::support::{engine, fill_late};

/// `f32[2]`, with no values yet.
const PAIR: [u8; 8] = [0x08, 1, 0x12, 4, 0x12, 2, 0x08, 2];

fn decoded(parts: &[&[u8]]) -> Result<Vec<f64>, ProtoFault> {
    match HostTensor::from_proto(&parts.concat(), 1 << 20) {
        Ok(tensor) => Ok(tensor.to_vec().unwrap()),
        Err(Error::InvalidProto { kind, .. }) => Err(kind),
        Err(other) => panic!("{other}"),
    }
}

#[test]
fn the_device_encodes_behind_a_slow_launch() {
    let engine = engine();
    let mut tensor = engine.zeros(DType::F32, [2]).unwrap();
    fill_late(&mut tensor, 1.0);
    let all = [tensor.to_proto(), tensor.to_dead_proto(), engine.zeros(DType::U8, [0, 3]).unwrap().to_proto()];
    let [live, dead, empty] = all.map(|transfer| transfer.unwrap().wait().unwrap());
    assert_eq!(live, [&PAIR[..], &[0x22, 8], &1_f32.to_le_bytes(), &1_f32.to_le_bytes()].concat());
    assert_eq!((&dead[..], decoded(&[&dead])), (&PAIR[..], Ok(vec![0.0; 2])));
    assert_eq!(empty, [0x08, 4, 0x12, 6, 0x12, 0, 0x12, 2, 0x08, 3]);
}

#[test]
fn fields_merge_repeat_and_are_passed_over_as_in_protobuf() {
    let [one, two] = [1_f32, 2.0].map(f32::to_le_bytes);
    assert_eq!(decoded(&[&[0x2d], &one, &PAIR, &[0x2a, 8], &two, &one]), Ok(vec![1.0, 2.0]), "unpacked, then packed");
    assert_eq!(decoded(&[&PAIR, &PAIR, &[0x2d], &two]), Ok(vec![2.0; 4]), "two shapes join");
    assert_eq!(
        decoded(&[&PAIR, &[0x08, 10, 0x58, 0x80, 2, 0x58, 0]]),
        Ok(vec![1.0, 0.0]),
        "the last type, and 256 is true"
    );
    assert_eq!(decoded(&[&PAIR, &[0x22, 1, 0, 0x22, 0, 0x2d], &one]), Ok(vec![1.0; 2]), "the last content is empty");
    assert_eq!(decoded(&[&PAIR, &[0x28, 5, 0x7b, 0x08, 9, 0x7c]]), Ok(vec![0.0; 2]), "a wrong wire type, and a group");
    assert_eq!(decoded(&[&PAIR, &[0x32, 3, 0, 0, 0]]), Err(ProtoFault::Malformed), "another type's list is cut");
    assert_eq!(decoded(&[&[0x08, 34]]), Err(ProtoFault::InvalidDType));
}

#[test]
fn a_few_bytes_cannot_demand_much_memory_or_stack() {
    let huge = [0x08, 2, 0x12, 9, 0x12, 7, 0x08, 0x80, 0x80, 0x80, 0x80, 0x80, 0x10];
    assert_eq!(decoded(&[&huge]), Err(ProtoFault::TooLarge));
    assert!(HostTensor::from_proto(&PAIR, 8).is_ok() && HostTensor::from_proto(&PAIR, 7).is_err());
    assert_eq!(decoded(&[&PAIR, &[0x7b; 1 << 20]]), Err(ProtoFault::Malformed));
    assert_eq!(decoded(&[&PAIR, &[0x12, 4, 0x12, 2, 0x08, 1].repeat(100_000)]), Err(ProtoFault::InvalidShape));
    assert_eq!(
        decoded(&[&PAIR, &[0x22, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x7f]]),
        Err(ProtoFault::Malformed)
    );
}

#[test]
fn damaged_messages_are_refused_or_encode_again() {
    let mut random = fastrand::Rng::with_seed(3);
    let mut accepted = 0;
    let whole = HostTensor::new(&[1_i32, -2, 3, 4, 5, 6], [2, 1, 3]).unwrap().to_proto().unwrap();
    for _ in 0..20_000 {
        let mut message = whole[..random.usize(1..=whole.len())].to_vec();
        for _ in 0..random.usize(..3) {
            let place = random.usize(..message.len());
            message[place] = random.u8(..);
        }
        if let Ok(tensor) = HostTensor::from_proto(&message, 1 << 16) {
            assert!(HostTensor::from_proto(&tensor.to_proto().unwrap(), 1 << 16).unwrap() == tensor);
            accepted += 1;
        }
    }
    assert!((100..19_000).contains(&accepted));
}

#[test]
fn the_command_reads_and_writes_them() {
    let folder = tempfile::tempdir().unwrap();
    let g = Graph::new();
    let single = Graph::new();
    let x = g.input("x", DType::F32, [2]);
    g.output("a=b", x * 2);
    g.when(x.sum_all().lt(0), || g.output("never", x));
    single.output("y", -single.input("x", DType::F32, [2]));
    let path = |name: &str| folder.path().join(name);
    g.save(path("g.rfn")).and_then(|()| single.save(path("single.rfn"))).unwrap();
    std::fs::write(path("x.pb"), HostTensor::new(&[1.0_f32, 2.0, 3.0, 4.0], [2, 2]).unwrap().to_proto().unwrap())
        .unwrap();
    std::fs::write(path("cut.pb"), &PAIR[..5]).unwrap();
    let run = |args: &str| {
        let output = program().current_dir(folder.path()).arg("run").args(args.split(' ')).output().unwrap();
        (output.status.code().unwrap(), String::from_utf8_lossy(&output.stderr).into_owned())
    };
    let read = |name| std::fs::read(path(name)).unwrap();

    assert_eq!(run("g.rfn --feed x=x.pb --proto a=b=y.pb --proto never=dead.pb").0, 0);
    assert_eq!((decoded(&[&read("y.pb")]), read("dead.pb")), (Ok(vec![6.0, 8.0]), PAIR.to_vec()));
    assert_eq!(run("single.rfn --feed x=x.pb --out all.pb").0, 0);
    assert_eq!(decoded(&[&read("all.pb")]), Ok(vec![-1.0, -2.0, -3.0, -4.0]));
    for (args, code, words) in [
        ("g.rfn --feed x=cut.pb", 1, "cut.pb: invalid TensorProto"),
        ("g.rfn --feed x.pb", 2, "write --feed NAME="),
        ("g.rfn --feed x=x.pb --out two.pb", 2, "holds one tensor"),
        ("g.rfn --feed x=x.pb --proto z=z.pb", 2, "not NAME=FILE"),
        ("g.rfn --feed x=x.pb --proto never=x.pb", 2, "named twice"),
    ] {
        let (found, text) = run(args);
        assert!(found == code && text.contains(words), "{args}: {text}");
    }
}
