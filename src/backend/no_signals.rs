//! Only Linux has a report of fatal signals.

use std::sync::Arc;

pub(crate) fn set_reporting(is_on: bool) {
    if is_on {
        tracing::warn!("fatal signals are reported only on Linux");
    }
}

pub(crate) fn note_launch(_: &Arc<str>, _: u64) {}
