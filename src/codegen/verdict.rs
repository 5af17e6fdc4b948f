//! The two kernels around the all-reduce by which ranks agree to commit.

use super::text::{Text, emit};
use super::{Source, finish};
use crate::compile::Dissent;

pub(super) fn declare() -> Source {
    finish(Text::default(), "declare".to_owned(), 2, [1, 1], |text| {
        emit!(text, "i64* words = (i64*)args.at[0];");
        emit!(text, "words[0] = args.latch->key != 0, words[1] = args.at[1], words[2] = -(i64)args.at[1];");
    })
}

pub(super) fn concur() -> Source {
    finish(Text::default(), "concur".to_owned(), 2, [1, 1], |text| {
        emit!(text, "const i64* words = (const i64*)args.at[0];");
        let conditions = ["*(const volatile u8*)args.at[1] != 0", "words[1] != -words[2]", "words[0] != 0"];
        for (dissent, condition) in Dissent::ALL.into_iter().zip(conditions) {
            let clear = if dissent.overrules_checks() { "args.latch->key = 0, " } else { "" };
            emit!(text, "if ({condition}) return {clear}fail(args.latch, {}ll, 0);", dissent.key() as i64);
        }
    })
}
