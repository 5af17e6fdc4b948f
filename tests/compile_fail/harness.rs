//! Checks that `misuse.rs` fails to compile, with the errors in `misuse.stderr`.

use std::io::Write;
use std::process::Command;

#[test]
fn h8_reading_a_tensor_or_racing_a_launch_does_not_compile() {
    if Command::new("cargo").arg("--version").output().is_err() || std::env::var_os("CARGO_MANIFEST_DIR").is_none() {
        // The test harness would capture `eprintln!`.
        return std::io::stderr().write_all(b"skipped: the compile-fail cases, which run only under cargo\n").unwrap();
    }
    trybuild::TestCases::new().compile_fail("misuse.rs");
}
