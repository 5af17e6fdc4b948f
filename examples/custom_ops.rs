//! Four ways to work with other CUDA code: your own kernel as a node, cudarc stream work as a node, a step ordered with
//! your stream, and a step inside your own CUDA graph. With no GPU, the two ops run their CPU versions.

use std::error::Error;

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, result};
use refrain::optim::{Optimizer, Sgd};
use refrain::{CustomOp, DType, Device, DeviceTensor, Engine, Graph, Init, Kernel, Step};

const COUNT: usize = 1000;

/// `x + sin(x)^2`, with its derivative as a second output.
fn snake() -> CustomOp {
    const SOURCE: &str = r#"
        extern "C" __global__ void snake(const float* x, float* y, float* slope, long long count) {
          const long long i = blockIdx.x * blockDim.x + threadIdx.x;
          if (i >= count) return;
          y[i] = x[i] + sinf(x[i]) * sinf(x[i]);
          slope[i] = 1 + sinf(2 * x[i]);
        }"#;
    let op = CustomOp::new("snake", |inputs, outputs| {
        let x = inputs[0].as_slice::<f32>()?;
        outputs[0].as_mut_slice()?.iter_mut().zip(x).for_each(|(y, x)| *y = x + x.sin().powi(2));
        outputs[1].as_mut_slice()?.iter_mut().zip(x).for_each(|(derivative, x)| *derivative = 1.0 + (2.0 * x).sin());
        Ok(())
    });
    let op = op.input(DType::F32, [COUNT]).output(DType::F32, [COUNT]).output(DType::F32, [COUNT]);
    let kernel = Kernel::new(SOURCE, "snake", [COUNT.div_ceil(256) as u32, 1, 1], [256, 1, 1]).numbers([COUNT as i64]);
    // SAFETY: the kernel reads and writes the first `count` elements, which are all that there are.
    unsafe { op.kernel(kernel) }.gradient(|grad, _, outputs| vec![grad * outputs[1]])
}

/// Swaps the halves of a vector, by two of cudarc's copies.
fn swap_halves() -> CustomOp {
    const HALF: usize = COUNT / 2 * size_of::<f32>();
    let op = CustomOp::new("swap halves", |inputs, outputs| {
        let swapped = outputs[0].as_mut_slice::<f32>()?;
        swapped.copy_from_slice(inputs[0].as_slice()?);
        swapped.rotate_left(COUNT / 2);
        Ok(())
    });
    // SAFETY: the two copies only read the input, and fill the output.
    unsafe {
        op.input(DType::F32, [COUNT]).output(DType::F32, [COUNT]).stream_work(|stream, addresses| {
            let from = addresses[0];
            let to = addresses[1];
            result::memcpy_dtod_async(to, from + HALF as u64, HALF, stream.cast())?;
            Ok(result::memcpy_dtod_async(to + HALF as u64, from, HALF, stream.cast())?)
        })
    }
}

fn expect_below(what: &str, loss: &DeviceTensor, bound: f32) -> Result<f32, Box<dyn Error>> {
    let loss = loss.to_host()?.wait()?.to_vec::<f32>()?[0];
    println!("{what}: loss {loss:.2e}");
    if loss < bound { Ok(loss) } else { Err(format!("the loss has not fallen below {bound}").into()) }
}

fn beside_cudarc(engine: &Engine, step: &mut Step, loss: &mut DeviceTensor, before: f32) -> Result<(), Box<dyn Error>> {
    let Some(ordinal) = engine.device().to_string().strip_prefix("cuda:").map(str::parse) else { return Ok(()) };
    let stream = CudaContext::new(ordinal?)?.new_stream()?;
    let raw = stream.cu_stream().cast();

    step.output_to("loss", loss)?;
    // SAFETY: the stream is alive.
    unsafe { step.replay_on(raw)? };
    stream.synchronize()?;
    let before = expect_below("ordered with our stream", loss, before)?;

    step.output_to("loss", loss)?;
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    // SAFETY: the engine is idle while the graph runs, and the graph's launches are on one stream.
    unsafe { step.record_into(raw)? };
    let graph = stream.end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)?;
    let graph = graph.ok_or("the capture is empty")?;
    engine.sync_all()?;
    (0..20).try_for_each(|_| graph.launch())?;
    stream.synchronize()?;
    expect_below("inside our graph", loss, before).map(drop)
}

fn main() -> Result<(), Box<dyn Error>> {
    let g = Graph::new();
    let w = g.param("w", DType::F32, [COUNT], Init::Zeros);
    let wanted = g.custom(&swap_halves(), &[g.arange(COUNT).cast(DType::F32) / COUNT as f64])[0];
    let loss = (g.custom(&snake(), &[w.get()])[0] - wanted).square().sum_all();
    Sgd::new(0.02).minimize(loss);
    g.output("loss", loss);

    let engine = Engine::new(Device::best()?)?;
    let mut step = engine.capture(&g)?;
    let mut loss = engine.zeros(DType::F32, [])?;
    for _ in 0..80 {
        step.output_to("loss", &mut loss)?;
        step.replay()?;
    }
    let reached = expect_below("replayed", &loss, 0.01)?;
    beside_cudarc(&engine, &mut step, &mut loss, reached)
}
