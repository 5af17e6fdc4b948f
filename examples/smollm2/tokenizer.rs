//! SmolLM2's tokenizer: byte-level BPE as in GPT-2, but with a token for each digit.

use std::collections::HashMap;

use serde_json::Value;
use tiktoken_rs::CoreBPE;

use crate::Fallible;

/// How a text is cut before any bytes are merged.
const PIECES: &str = r"\p{N}|'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+";
/// BPE's time grows with the square of a run of spaces or letters, so it gets no more at once.
const MAX_BYTES: usize = 1 << 14;

pub struct Tokenizer {
    bpe: CoreBPE,
    /// The bytes of each token.
    tokens: Vec<Vec<u8>>,
}

impl Tokenizer {
    /// From the text of `tokenizer.json`, whose ids are in the order of the merges.
    pub fn new(json: &[u8]) -> Fallible<Self> {
        // The file spells a printable byte as itself, and the others as the characters from 256 on.
        let (printable, others): (Vec<u8>, Vec<u8>) =
            (0..=255).partition(|byte| matches!(byte, 33..=126 | 161..=172 | 174..));
        let spellings = printable.into_iter().map(|byte| (char::from(byte), byte)).chain(('\u{100}'..).zip(others));
        let bytes = HashMap::<_, _>::from_iter(spellings);
        let ids: HashMap<String, usize> = serde_json::from_value(
            serde_json::from_slice::<Value>(json)?.pointer_mut("/model/vocab").ok_or("it has no vocabulary")?.take(),
        )?;
        let mut tokens = vec![Vec::new(); ids.len()];
        for (token, id) in ids {
            let spelled = token.chars().map(|letter| bytes.get(&letter).copied()).collect::<Option<_>>();
            *tokens.get_mut(id).ok_or("its ids have gaps")? = spelled.ok_or("it is not of a byte-level BPE")?;
        }
        // Some bytes have no token. They get ids after the last, and are then dropped.
        let stand_ins = (0..=255).map(|byte| vec![byte]).zip(tokens.len() as u32..);
        let ranks = stand_ins.chain(tokens.iter().cloned().zip(0..)).collect();
        Ok(Self { bpe: CoreBPE::new(ranks, Default::default(), PIECES)?, tokens })
    }

    pub fn encode(&self, mut text: &str) -> Vec<i64> {
        let pieces = std::iter::from_fn(|| {
            let piece;
            (piece, text) = text.split_at(text.floor_char_boundary(MAX_BYTES));
            (!piece.is_empty()).then_some(piece)
        });
        let ids = pieces.flat_map(|piece| self.bpe.encode_ordinary(piece));
        ids.filter(|&id| (id as usize) < self.tokens.len()).map(i64::from).collect()
    }

    pub fn decode(&self, ids: &[i64]) -> String {
        let bytes = ids.iter().filter_map(|&id| self.tokens.get(id as usize)).flatten();
        String::from_utf8_lossy(&Vec::from_iter(bytes.copied())).into_owned()
    }
}
