//! The examples as modules, for the steps that they record. `.ci/run` runs each as a program.

#![allow(dead_code, clippy::duplicate_mod)]

#[path = "../../examples/classify.rs"]
pub mod classify;
#[path = "../../examples/gan.rs"]
pub mod gan;
#[path = "../../examples/models/gpt2.rs"]
pub mod gpt2;
#[path = "../../examples/support/llama.rs"]
pub mod llama;
#[path = "../../examples/lora.rs"]
pub mod lora;
#[path = "../../examples/pinn.rs"]
pub mod pinn;
#[path = "../../examples/sequences.rs"]
pub mod sequences;
#[path = "../../examples/train_text.rs"]
pub mod train_text;
