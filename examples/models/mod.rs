//! The models that the examples, the benchmarks and the tests share. Their parameters have the names
//! of their PyTorch twins in `benches/peers/torch_steps.py`.

pub mod cnn;
pub mod gpt;
pub mod mlp;
pub mod rnn;
