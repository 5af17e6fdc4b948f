//! Labelled images in MNIST's IDX files, plain or gzipped.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

/// The most bytes that one file may unpack to.
const MAX_BYTES: usize = 2 << 30;

pub struct Images {
    pixels: Vec<u8>,
    labels: Vec<u8>,
}

impl Images {
    /// Reads the `train` or `t10k` split of the data set in `directory`.
    pub fn load(directory: &Path, split: &str) -> Result<Self, String> {
        let read = |kind: &str, rank: u8| {
            // Unpacking on some systems turns the dash before `idx` into a dot.
            let names = [("-", ""), ("-", ".gz"), (".", ""), (".", ".gz")]
                .map(|(separator, extension)| format!("{split}-{kind}{separator}idx{rank}-ubyte{extension}"));
            let found = names.iter().map(|name| directory.join(name)).find(|path| path.is_file());
            let path = found.ok_or_else(|| format!("{} has no {}, plain or gzipped", directory.display(), names[0]))?;
            read_idx(&path, rank).map_err(|error| format!("{}: {error}", path.display()))
        };
        let (count, pixels) = read("images", 3)?;
        let (_, labels) = read("labels", 1)?;
        if count != labels.len() {
            return Err(format!(
                "{} has {count} images but {} labels in its {split} files",
                directory.display(),
                labels.len()
            ));
        }
        Ok(Self { pixels, labels })
    }

    pub fn len(&self) -> usize {
        self.labels.len()
    }

    pub fn pixels_each(&self) -> usize {
        self.pixels.len() / self.len()
    }

    /// The pixels and the labels of some images.
    pub fn batch(&self, rows: &[usize]) -> (Vec<u8>, Vec<u8>) {
        let images: Vec<_> =
            rows.iter().map(|row| &self.pixels[row * self.pixels_each()..][..self.pixels_each()]).collect();
        (images.concat(), rows.iter().map(|&row| self.labels[row]).collect())
    }
}

/// The size of the first axis, and all elements.
fn read_idx(path: &Path, rank: u8) -> io::Result<(usize, Vec<u8>)> {
    let mut file = BufReader::new(File::open(path)?);
    // Browsers unpack a download and keep its name, so the content decides.
    let is_gzipped = file.fill_buf()?.starts_with(&[0x1f, 0x8b]);
    let mut reader: Box<dyn Read> =
        if is_gzipped { Box::new(flate2::bufread::MultiGzDecoder::new(file)) } else { Box::new(file) };

    let mut header = Vec::new();
    reader.by_ref().take(4 + 4 * u64::from(rank)).read_to_end(&mut header)?;
    let sizes: Vec<_> = match header.as_chunks::<4>().0.split_first() {
        Some((magic, sizes)) if *magic == [0, 0, 8, rank] && sizes.len() == usize::from(rank) => {
            sizes.iter().map(|&size| u32::from_be_bytes(size) as usize).collect()
        }
        _ => return Err(io::Error::other(format!("it lacks the header of an IDX file of bytes with {rank} axes"))),
    };
    let Some(count @ 1..=MAX_BYTES) = sizes.iter().try_fold(1_usize, |count, &size| count.checked_mul(size)) else {
        return Err(io::Error::other(format!(
            "its shape {sizes:?} is empty, or beyond the limit of {} GiB",
            MAX_BYTES >> 30
        )));
    };
    let mut elements = Vec::new();
    reader.take(count as u64 + 1).read_to_end(&mut elements)?;
    if elements.len() != count {
        let found = if elements.len() > count { "more".to_owned() } else { elements.len().to_string() };
        return Err(io::Error::other(format!("its header claims {count} bytes, and {found} follow")));
    }
    Ok((sizes[0], elements))
}
