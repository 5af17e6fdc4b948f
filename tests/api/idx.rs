//! How the `classify` example reads IDX files.

#[path = "../../examples/support/idx.rs"]
mod example;

use std::io::Write;

use example::Images;

fn idx(shape: &[u32], data: &[u8]) -> Vec<u8> {
    [0, 0, 8, shape.len() as u8]
        .into_iter()
        .chain(shape.iter().flat_map(|size| size.to_be_bytes()))
        .chain(data.iter().copied())
        .collect()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap()
}

fn load(name: &str, images: &[u8], labels: &[u8]) -> Result<Images, String> {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join(name), images)
        .and(std::fs::write(directory.path().join("train-labels-idx1-ubyte"), labels))
        .unwrap();
    Images::load(directory.path(), "train")
}

const NAME: &str = "train-images-idx3-ubyte";

#[test]
fn plain_and_gzipped_files_give_the_same_images_whatever_their_names_say() {
    let images = idx(&[2, 1, 3], &[1, 2, 3, 4, 5, 6]);
    let labels = idx(&[2], &[9, 0]);
    let zipped = format!("{NAME}.gz");
    for (name, bytes) in [
        (NAME, images.clone()),
        (&zipped, gzip(&images)),
        (&zipped, images.clone()),
        ("train-images.idx3-ubyte", gzip(&images)),
    ] {
        let loaded = load(name, &bytes, &labels).unwrap();
        assert_eq!(
            (loaded.len(), loaded.pixels_each(), loaded.batch(&[1, 0])),
            (2, 3, (vec![4, 5, 6, 1, 2, 3], vec![0, 9]))
        );
    }
}

#[test]
fn a_damaged_file_is_refused_by_name() {
    let images = idx(&[2, 1, 3], &[0; 6]);
    let labels = idx(&[2], &[0; 2]);
    let mut corrupt = gzip(&images);
    *corrupt.iter_mut().nth_back(5).unwrap() ^= 1;
    for (name, images, labels, cause) in [
        ("other", &images[..], &labels[..], "has no train-images"),
        (NAME, &images[..20], &labels, "claims 6"),
        (NAME, &images[..5], &labels, "header"),
        (NAME, &[&images[..], &[0]].concat(), &labels, "more follow"),
        (NAME, &corrupt, &labels, "checksum"),
        (NAME, &labels, &labels, "3 axes"),
        (NAME, &idx(&[u32::MAX; 3], &[]), &labels, "limit"),
        (NAME, &idx(&[0, 1, 3], &[]), &labels, "empty"),
        (NAME, &images, &idx(&[3], &[0; 3]), "2 images but 3 labels"),
    ] {
        let error = load(name, images, labels).err().unwrap();
        assert!(error.contains(cause), "{cause} is not in {error}");
    }
}
