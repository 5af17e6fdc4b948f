//! Tests of the public API. They run on the device that `REFRAIN_DEVICE` names, or else the best one.
//!
//! They are one binary, since each has to be linked and carried to a GPU host.

mod attention;
mod caches;
mod checkpoints;
mod command;
mod conditionals;
mod conventions;
mod convolutions;
mod corpus;
mod custom_ops;
mod diagnosis;
mod diffs;
mod dumps;
mod examples;
mod extending;
mod failures;
mod gradients;
mod hazards;
mod idx;
mod interop;
mod large_kernels;
mod layering;
mod layers;
mod limits;
mod manual;
mod mistakes;
mod mixed_precision;
#[path = "../../examples/models/mod.rs"]
mod models;
mod multi_rank;
mod newcomers;
mod onnx_command;
mod onnx_files;
mod onnx_models;
mod onnx_training;
mod onnx_training_command;
mod onnx_writer;
mod ops;
mod plans;
mod plugins;
mod pools;
mod processes;
mod profiles;
mod protos;
mod pytorch;
mod ranks;
mod recompute;
mod rfn;
mod rows;
mod runtime;
mod sampling;
mod saved_graphs;
mod sequential;
mod small_matmuls;
mod stages;
mod start_up;
mod support;
mod tables;
mod tensor_files;
mod tiles;
mod training_runs;
mod transfers;
mod unrolled;
#[path = "../../benches/workloads.rs"]
mod workloads;
