//! Names the format of a file that was given in place of a safetensors file, for the error message.

/// How many of a file's first bytes [`describe`] needs.
pub(super) const START_BYTES: u64 = 512;

/// What a file that starts with these bytes seems to be, and how to convert it.
pub(super) fn describe(start: &[u8]) -> Option<&'static str> {
    Some(match start {
        // A length and the start of a header: a safetensors file, though a damaged one.
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => return None,
        [b'P', b'K', 3, 4, ..] => {
            "a zip archive, such as a `torch.save` or .npz file; convert it with `safetensors.torch.save_file` or \
             `safetensors.numpy.save_file`"
        }
        [0x80, 2..=5, ..] => {
            "a Python pickle, such as an old `torch.save` file; convert it with `safetensors.torch.save_file`"
        }
        [0x08, 1..=0x1f, 0x12 | 0x3a | 0x42, ..] => "an ONNX model or another protobuf message",
        [0x1f, 0x8b, ..] => "a gzip archive; unpack it first",
        [0, 0, 0x08..=0x0e, 1..=4, ..] => "an IDX file; convert it with `numpy.save`",
        [0xff, 0xd8, 0xff, ..] | [0x89, b'P', b'N', b'G', ..] => "an image; save its pixels with `numpy.save`",
        _ if start.starts_with(super::npy::MAGIC) => "a .npy file, which does not name its tensor",
        _ if start.starts_with(b"\x89HDF") => "an HDF5 file, such as Keras writes; read it with `h5py` and convert it",
        _ if start.starts_with(b"GGUF") => "a GGUF file; use the safetensors release of the model",
        _ if start.starts_with(b"PAR1") => "a Parquet table; save its columns with `numpy.save`",
        _ if start.starts_with(b"ARROW1") => "an Arrow table; save its columns with `numpy.save`",
        _ if start.starts_with(b"version https://git-lfs") => "a Git LFS pointer; fetch the file with `git lfs pull`",
        _ => return describe_text(start),
    })
}

fn describe_text(start: &[u8]) -> Option<&'static str> {
    let text = String::from_utf8_lossy(start);
    let has_control = text.contains(|character: char| character.is_control() && !character.is_whitespace());
    if has_control || !text.contains(|character: char| character.is_ascii_graphic()) {
        return None;
    }
    Some(match text.trim_start().chars().next()? {
        '{' | '[' => "JSON text",
        '<' => "HTML or XML text, as a failed download leaves",
        _ if text.contains([',', ';', '\t']) => {
            "CSV text; read it with `numpy.loadtxt`, and write it with `numpy.save`"
        }
        _ => "text, such as CSV; read it with `numpy.loadtxt`, and write it with `numpy.save`",
    })
}
