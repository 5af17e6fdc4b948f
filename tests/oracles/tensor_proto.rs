//! Messages that TensorFlow wrote, and what it makes of them.
//!
//! `cases.json` lists each `file` with its `refusal`, or else with its `dtype`, its `shape`, its elements as `data_hex`,
//! and the message that TensorFlow writes for it as `encoded_hex`.

use refrain::{Device, Engine, Error, HostTensor, ProtoFault};
use serde_json::Value;

#[test]
fn tensor_protos_match_tensorflow() {
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    let engine = Engine::new(Device::best().unwrap()).unwrap();
    for list in crate::cases("tensor_proto", "json") {
        let cases: Vec<Value> = serde_json::from_slice(&std::fs::read(&list).unwrap()).unwrap();
        for case in &cases {
            let file = case["file"].as_str().unwrap();
            let text = |key: &str| case[key].as_str().unwrap();
            let decoded = HostTensor::from_proto(&std::fs::read(list.with_file_name(file)).unwrap(), 1 << 30);
            if let Some(refusal) = case["refusal"].as_str() {
                let expected = match refusal {
                    "malformed" => ProtoFault::Malformed,
                    "invalid_dtype" => ProtoFault::InvalidDType,
                    "unsupported_dtype" => ProtoFault::UnsupportedDType,
                    "invalid_shape" => ProtoFault::InvalidShape,
                    "content_size" => ProtoFault::ContentSize,
                    "invalid_bool" => ProtoFault::InvalidBool,
                    other => panic!("unknown refusal {other}"),
                };
                assert!(
                    matches!(decoded, Err(Error::InvalidProto { kind, .. }) if kind == expected),
                    "{file}: {decoded:?}"
                );
                continue;
            }
            let tensor = decoded.unwrap_or_else(|error| panic!("{file}: {error}"));
            assert_eq!(
                (&*tensor.dtype().to_string(), &Value::from(tensor.shape())),
                (text("dtype"), &case["shape"]),
                "{file}"
            );
            let from_device = engine.upload(&tensor).unwrap().to_proto().unwrap().wait();
            for message in [tensor.to_proto(), from_device].map(|message| hex(&message.unwrap())) {
                assert!(message == text("encoded_hex") && message.ends_with(text("data_hex")), "{file}: {message}");
            }
        }
        println!("{} TensorProto cases on {}", cases.len(), engine.device());
    }
}
