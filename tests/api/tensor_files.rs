//! Tensors in `.npy` and safetensors files.

use std::collections::BTreeMap;

use refrain::{DType, HostTensor, f16};

/// A version 1 file with this dictionary, as NumPy pads it.
pub fn npy(dictionary: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{dictionary:<117}\n");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat()
}

pub fn dictionary(descr: &str, fortran: &str, shape: &str) -> String {
    format!("{{'descr': '{descr}', 'fortran_order': {fortran}, 'shape': {shape}, }}")
}

fn load(bytes: &[u8]) -> refrain::Result<HostTensor> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    HostTensor::load(&file, "x")
}

#[test]
fn any_type_byte_order_and_layout_gives_the_same_values() {
    let expected = HostTensor::new(&Vec::from_iter(0..24), [2, 3, 4]).unwrap();
    let encode = |kind: &str, value: u8| match kind {
        "f2" => f16::from(value).to_le_bytes().to_vec(),
        "f4" => f32::from(value).to_le_bytes().to_vec(),
        "f8" => f64::from(value).to_le_bytes().to_vec(),
        _ => u64::from(value).to_le_bytes()[..kind[1..].parse().unwrap()].to_vec(),
    };
    for kind in ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"] {
        for (order, fortran) in [('<', "False"), ('>', "False"), ('<', "True"), ('>', "True")] {
            let values = (0..24).map(|i| if fortran == "True" { i % 2 * 12 + i / 2 % 3 * 4 + i / 6 } else { i });
            let mut data: Vec<_> = values.map(|value| encode(kind, value)).collect();
            data.iter_mut().filter(|_| order == '>').for_each(|element| element.reverse());
            let file = npy(&dictionary(&format!("{order}{kind}"), fortran, "(2, 3, 4)"), &data.concat());
            assert_eq!(load(&file).unwrap().convert(DType::I32).unwrap(), expected, "{order}{kind} {fortran}");
        }
    }
    let other_writer = npy(r#"{"shape":(2L,),"fortran_order":False,"descr":"|i1"}"#, &[0xff, 2]);
    let version_2 = [b"\x93NUMPY\x02\x00", &other_writer[8..10], &[0, 0], &other_writer[10..]].concat();
    assert_eq!([other_writer, version_2].map(|file| load(&file).unwrap().to_vec::<i64>().unwrap()), [[-1, 2]; 2]);
    assert_eq!(load(&npy(&dictionary("|b1", "False", "()"), &[2])), HostTensor::new(&[true], []));
    assert_eq!(load(&npy(&dictionary("<f4", "True", "(0, 3)"), &[])), HostTensor::new::<f32>(&[], [0, 3]));
}

#[test]
fn a_value_that_does_not_fit_is_an_error() {
    let floats = |value: f64| HostTensor::new(&[0.0, value], [2]).unwrap();
    for (tensor, dtype) in [
        (floats(1e39), DType::F32),
        (floats(0.5), DType::I64),
        (floats(f64::NAN), DType::I32),
        (floats(2.0), DType::Bool),
        (HostTensor::new(&[0, 1_i64 << 31], [2]).unwrap(), DType::I32),
    ] {
        assert!(
            tensor.convert(dtype).unwrap_err().to_string().contains(&format!("at position 1 does not fit {dtype}"))
        );
    }
    assert_eq!(floats(0.1).to_vec::<f32>().unwrap(), [0.0, 0.1]);
}

#[test]
fn what_cannot_be_read_is_refused_by_its_cause() {
    let plain = |descr, shape, data: &[u8]| npy(&dictionary(descr, "False", shape), data);
    for (bytes, cause) in [
        (plain("<f4", "(3,)", &[0; 8]), "cut short: the shape [3] needs 12 bytes, and 8 are left"),
        (plain("<f4", "(1,)", &[0; 8]), "4 bytes follow"),
        (plain("<f4", "(1000000, 1000000)", &[]), "cut short"),
        (plain("<f4", "(99999999999, 99999999999)", &[]), "2^40 elements"),
        (plain("<f4", &format!("({})", "1, ".repeat(17)), &[0; 4]), "16 axes"),
        (plain("<f4", &"(".repeat(30_000), &[]), "flat tuple"),
        (plain("<f4", "(-1,)", &[]), "flat tuple"),
        (plain("=f4", "()", &[0; 4]), "which order"),
        (plain("<c8", "()", &[0; 8]), "astype"),
        (plain("|O", "()", &[]), "astype"),
        (plain("<u8", "(1,)", &[0xff; 8]), "does not fit i64"),
        (npy("{'descr': [('a', '<f4')], 'fortran_order': False, 'shape': ()}", &[]), "named fields"),
        (npy("{'descr': '<f4', 'shape': (), 'shape': (), 'fortran_order': False}", &[0; 4]), "\"shape\" once"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff".to_vec(), "beyond the limit"),
        (b"\x93NUMPY\x04\x00".to_vec(), "version 4"),
        (b"PK\x03\x04 and so on".to_vec(), ".npz"),
        (b"1.0, 2.0, 3.0\n".to_vec(), "no .npy file"),
    ] {
        let message = load(&bytes).unwrap_err().to_string();
        assert!(message.contains(cause), "{cause} is not in {message}");
    }
}

#[test]
fn safetensors_come_back_by_key_and_no_mutation_panics() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("t");
    let x = HostTensor::new(&[1.5, 2.5], [2, 1]).unwrap();
    let flags = HostTensor::new(&[true], []).unwrap();
    let tensors = BTreeMap::from([("flags".to_owned(), flags), ("x".to_owned(), x.clone())]);
    HostTensor::save_all(&path, &tensors).unwrap();
    assert_eq!((HostTensor::load_all(&path).unwrap(), HostTensor::load(&path, "x").unwrap()), (tensors, x));
    assert!(
        HostTensor::load(&path, "y")
            .unwrap_err()
            .to_string()
            .contains(r#"no tensor "y"; its keys start with ["flags", "x"]"#)
    );

    let mut random = fastrand::Rng::with_seed(0);
    let mut read = 0;
    for source in [std::fs::read(&path).unwrap(), npy(&dictionary(">i2", "True", "(2, 3)"), &[1; 12])] {
        for _ in 0..3000 {
            let mut bytes = source.clone();
            let place = random.usize(..source.len());
            match random.usize(..4) {
                0 => bytes.truncate(place),
                1 => bytes[place] = random.u8(..),
                2 => bytes[place] = random.u8(b'0'..=b'9'),
                _ => bytes[place] = source[random.usize(..source.len())],
            }
            read += usize::from(load(&bytes).and_then(|tensor| tensor.to_vec::<f64>()).is_ok());
        }
    }
    assert!((500..5000).contains(&read), "{read}");
}
