//! How the `train_text` example reads a text and cuts it into batches.

#[path = "../../examples/support/corpus.rs"]
mod example;

use example::{Corpus, PADDING, decode_text};

const TEXT: &str = "Où est le café?\nIl est là.\n";

#[test]
fn the_ways_of_saving_a_text_give_the_same_tokens() {
    let utf16 = |unit: fn(u16) -> [u8; 2]| format!("\u{feff}{TEXT}").encode_utf16().flat_map(unit).collect::<Vec<_>>();

    let marked = format!("\u{feff}{}", TEXT.replace('\n', "\r\n")).into_bytes();
    let directory = tempfile::tempdir().unwrap();
    for bytes in
        [TEXT.into(), marked, TEXT.replace('\n', "\r").into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]
    {
        std::fs::write(directory.path().join("text"), bytes).unwrap();
        let corpus = Corpus::load(Some(&directory.path().join("text")), 4).unwrap();
        assert_eq!(corpus.decode(corpus.training()), TEXT[..TEXT.len() - 2]);
    }
}

#[test]
fn what_is_no_usable_text_is_refused_by_name() {
    assert!(decode_text(b"a\0b\0").unwrap_err().contains("NUL"));
    assert_eq!(decode_text(b"caf\xe9 noir").unwrap(), "caf\u{fffd} noir", "a stray byte costs only itself");
    assert!(Corpus::load(Some("absent.txt".as_ref()), 4).err().unwrap().starts_with("absent.txt: "));
    assert!(Corpus::new("short".into(), TEXT, 64).err().unwrap().contains("at least 73"));
    assert!(Corpus::load(None, 64).unwrap().vocab() > 80, "the default is the crate's own sources");
}

#[test]
fn batches_keep_the_two_parts_apart_and_cover_the_held_out_one_once() {
    for len in [20, 57, 100, 333] {
        let corpus = Corpus::new(String::new(), &('A'..).take(len).collect::<String>(), 17).unwrap();
        let split = corpus.training().len() as i64;
        assert!(corpus.training_batches(3, 17, 0).take(50).flatten().all(|token| token < split));
        let mut labels = Vec::new();
        for (windows, count) in corpus.held_out_batches(2, 4) {
            let own: Vec<_> =
                windows.chunks(5).flat_map(|window| &window[1..]).copied().filter(|&token| token != PADDING).collect();
            assert_eq!((windows.len(), own.len()), (10, count));
            labels.extend(own);
        }
        assert_eq!(labels, (split + 1..len as i64).collect::<Vec<_>>());
    }
}
