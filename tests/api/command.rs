//! The `refrain` command. `REFRAIN_BIN` names it where it is not at the path that cargo built it to.

#![cfg(feature = "cli")]

use std::process::Command;

use serde_json::Value;

/// The exit code, the output and the errors.
fn refrain(device: Option<&str>, args: &[&str]) -> (i32, String, String) {
    let mut command = Command::new(std::env::var_os("REFRAIN_BIN").unwrap_or(env!("CARGO_BIN_EXE_refrain").into()));
    let output = command
        .env_remove("REFRAIN_DEVICE")
        .envs(device.map(|name| ("REFRAIN_DEVICE", name)))
        .args(args)
        .output()
        .unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

#[test]
fn the_default_device_is_the_first_gpu_or_the_cpu_with_a_warning() {
    let (code, output, errors) = refrain(None, &["devices", "--json"]);
    let first = &serde_json::from_str::<Value>(&output).unwrap()["devices"][0];
    assert_eq!((code, &first["default"]), (0, &Value::Bool(true)));
    assert_eq!(errors.contains("running on the CPU"), first["name"] == "cpu");
}

#[test]
fn refrain_device_is_obeyed_or_refused() {
    let (code, output, errors) = refrain(Some(" CPU"), &["devices"]);
    assert!(code == 0 && output.contains("* cpu") && errors.is_empty(), "{output}{errors}");
    for (name, reason) in [("tpu", "REFRAIN_DEVICE"), ("cuda:-1", "cuda:<number>"), ("cuda:999", "driver")] {
        let (code, _, errors) = refrain(Some(name), &["devices"]);
        assert!(code == 1 && errors.contains(reason), "{name}: {errors}");
    }
}

#[test]
fn misuse_exits_with_2() {
    assert_eq!([refrain(None, &[]).0, refrain(None, &["devices", "--yaml"]).0], [2, 2]);
}
