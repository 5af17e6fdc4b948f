//! Tensors in `.npz` files.

use std::collections::BTreeMap;
use std::io::Write;

use refrain::HostTensor;

use crate::support::refused;
use crate::tensor_files::{dictionary, npy};

/// A zip archive of these members, deflated or stored, with the zip64 records that NumPy writes for large arrays.
pub fn archive(members: &[(&str, &[u8])], is_deflated: bool) -> Vec<u8> {
    let words = |size: usize, words: &[usize]| {
        Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()[..size].to_vec()))
    };
    let mut file = Vec::new();
    let mut directory = Vec::new();
    for &(name, bytes) in members {
        let mut encoder = flate2::write::DeflateEncoder::new(Vec::new(), flate2::Compression::best());
        encoder.write_all(bytes).unwrap();
        let packed = if is_deflated { encoder.finish().unwrap() } else { bytes.to_vec() };
        let mut crc = flate2::Crc::new();
        crc.update(bytes);
        let fields = [
            words(2, &[45, 0, 8 * usize::from(is_deflated), 0, 33]),
            words(4, &[crc.sum() as usize, !0, !0]),
            words(2, &[name.len(), 20]),
        ];
        let fields = fields.concat();
        let named = [name.as_bytes(), &words(2, &[1, 16]), &words(8, &[bytes.len(), packed.len()])].concat();
        directory.extend([b"PK\x01\x02\x2d\x03", &fields[..], &[0; 10], &words(4, &[file.len()]), &named].concat());
        file.extend([b"PK\x03\x04", &fields[..], &named, &packed].concat());
    }
    let sizes = words(8, &[members.len(), members.len(), directory.len(), file.len()]);
    let end64 = [b"PK\x06\x06", &words(8, &[44])[..], &words(2, &[45, 45]), &[0; 8], &sizes].concat();
    let locator = [b"PK\x06\x07\0\0\0\0", &words(8, &[file.len() + directory.len()])[..], &words(4, &[1])].concat();
    [file, directory, end64, locator, [&b"PK\x05\x06\0\0\0\0"[..], &[0xff; 12], &[0; 2]].concat()].concat()
}

fn load_all(bytes: &[u8]) -> refrain::Result<BTreeMap<String, HostTensor>> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    HostTensor::load_all(&file)
}

fn bytes_npy(values: &[u8]) -> Vec<u8> {
    npy(&dictionary("|u1", "False", &format!("({},)", values.len())), values)
}

/// The samples are from `numpy.savez` and `savez_compressed`, of `x=numpy.arange(6.0).reshape(3, 2).T`,
/// `y=numpy.array([-1, 2], "i2")` and `names=numpy.array(["a", "b"])`.
#[test]
fn numpys_own_files_are_read_by_key() {
    for path in ["tests/samples/savez.npz", "tests/samples/savez_compressed.npz"] {
        assert_eq!(HostTensor::load(path, "x"), HostTensor::new(&[0.0, 2.0, 4.0, 1.0, 3.0, 5.0], [2, 3]));
        let some = HostTensor::load_some(path, |key| key != "names").unwrap();
        assert_eq!((some.len(), some["y"].to_vec::<i64>().unwrap()), (2, vec![-1, 2]));
        refused(HostTensor::load_all(path), "in \"names\", its elements are \"<U1\"");
        refused(HostTensor::load(path, "z"), r#"its keys start with ["names", "x", "y"]"#);
    }
}

#[test]
fn zip64_records_and_the_best_compression_are_read() {
    let zeros = vec![0; 1 << 22];
    for is_deflated in [false, true] {
        let members =
            [("größe/a.b.npy", &bytes_npy(&[1, 2])[..]), ("README", b"text"), ("zeros.npy", &bytes_npy(&zeros))];
        let tensors = load_all(&archive(&members, is_deflated)).unwrap();
        assert!(tensors.keys().eq(["größe/a.b", "zeros"]));
        assert!(
            tensors["größe/a.b"].to_vec::<u8>().unwrap() == [1, 2] && tensors["zeros"].to_vec::<u8>().unwrap() == zeros
        );
    }
    assert!(load_all(&[&b"PK\x05\x06"[..], &[0; 18]].concat()).unwrap().is_empty());
}

#[test]
fn damage_and_false_sizes_are_refused_by_their_cause() {
    let array = bytes_npy(&[7; 40]);
    let good = archive(&[("x.npy", &array)], false);
    let directory = good.windows(4).position(|word| word == b"PK\x01\x02").unwrap();
    let with = |place: usize, bytes: &[u8]| [&good[..place], bytes, &good[place + bytes.len()..]].concat();
    for (bytes, cause) in [
        (good[..good.len() - 30].to_vec(), "cut short or damaged"),
        (with(directory - 1, &[8]), "checksum"),
        (with(directory + 10, &[12]), "not NumPy's deflate"),
        (with(directory + 55, &(1_u64 << 39).to_le_bytes()), "cannot unpack to"),
        (with(directory + 63, &(1_u64 << 39).to_le_bytes()), "claim more bytes than it has"),
        (archive(&[("x.npy", &array), ("x.npy", &array)], true), "two arrays named \"x\""),
        (archive(&[("x.npy", &[&array[..], &[0; 1 << 20]].concat())], true), "bytes follow its array"),
        (archive(&[("x.npy", &npy(&dictionary("<f8", "False", "(1000000, 1000000)"), &[]))], true), "cut short"),
        (archive(&[("x.npy", b"1, 2, 3, 4, 5")], true), "does not start as a .npy file"),
        (archive(&[("model/data.pkl", b"")], false), "`torch.save`"),
    ] {
        refused(load_all(&bytes), cause);
    }
}

#[test]
fn no_mutation_panics_or_changes_a_value() {
    let mut random = fastrand::Rng::with_seed(0);
    for is_deflated in [false, true] {
        let source = archive(&[("x.npy", &bytes_npy(&[1, 2, 3]))], is_deflated);
        let mut read = 0;
        for _ in 0..1500 {
            let mut bytes = source.clone();
            bytes[random.usize(..source.len())] = [0, 0xff, random.u8(..)][random.usize(..3)];
            for tensor in load_all(&bytes).unwrap_or_default().into_values() {
                assert_eq!(Ok(tensor), HostTensor::new(&[1_u8, 2, 3], [3]));
                read += 1;
            }
        }
        assert!((100..1400).contains(&read), "{read}");
    }
}
