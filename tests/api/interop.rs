//! Steps and tensors beside plain cudarc. Each test has a process of its own, since cudarc may wait for the whole device.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaFunction, CudaGraph, CudaStream, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use refrain::nn::{Layer, Linear};
use refrain::optim::{AdamW, Optimizer};
use refrain::{CustomOp, DType, Device, Engine, Error, Execution, Graph, Init, Precision, Target};

use crate::support::{DELAY, child, engine, fill_late, floats, late, on_device, passes, refused, role, skip};

/// Waits 50 ms, and then sets `*to = *from + 1`.
const LATE_SUCCESSOR: &str = "
    .version 7.0
    .target sm_70
    .address_size 64
    .visible .entry late_successor(.param .u64 from, .param .u64 to) {
        .reg .u64 start, now, address;
        .reg .f32 value;
        .reg .pred early;
        ld.param.u64 address, [from];
        ld.volatile.global.f32 value, [address];
        add.f32 value, value, 0f3F800000;
        mov.u64 start, %globaltimer;
    again:
        mov.u64 now, %globaltimer;
        sub.u64 now, now, start;
        setp.lt.u64 early, now, 50000000;
        @early bra again;
        ld.param.u64 address, [to];
        st.global.f32 [address], value;
        ret;
    }";

/// A stream of cudarc's, in the process that is to run the test.
fn own_stream(test: &str) -> Option<Arc<CudaStream>> {
    let device = Device::best().unwrap();
    if device.target() == Target::Cpu {
        skip(&format!("interop::{test}, which needs a GPU"));
    } else if role().is_none() {
        passes(&mut child(&format!("interop::{test}"), ""));
    } else {
        let context = CudaContext::new(device.to_string().strip_prefix("cuda:").unwrap().parse().unwrap()).unwrap();
        // SAFETY: the tests order their own work.
        unsafe { context.disable_event_tracking() };
        return Some(context.new_stream().unwrap());
    }
    None
}

fn raw(stream: &CudaStream) -> *mut c_void {
    stream.cu_stream().cast()
}

fn successor(stream: &CudaStream) -> CudaFunction {
    stream.context().load_module(Ptx::from_src(LATE_SUCCESSOR)).unwrap().load_function("late_successor").unwrap()
}

fn launch(stream: &CudaStream, function: &CudaFunction, from: u64, to: u64) {
    let one = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };
    // SAFETY: every caller passes the addresses of two floats.
    unsafe { stream.launch_builder(function).arg(&from).arg(&to).launch(one) }.unwrap();
}

/// Captures in the strictest mode, in which any thread's allocation or wait would break the capture.
fn captured(stream: &Arc<CudaStream>, work: impl FnOnce()) -> CudaGraph {
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    work();
    stream.end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH).unwrap().unwrap()
}

fn run(graph: &CudaGraph, stream: &CudaStream) {
    graph.launch().and_then(|()| stream.synchronize()).unwrap();
}

#[test]
fn an_engine_without_a_gpu_refuses_a_stream() {
    let engine = Engine::new(Device::cpu()).unwrap();
    let mut step = engine.capture(&Graph::new()).unwrap();
    let mut tensor = engine.zeros(DType::U8, [1]).unwrap();
    // SAFETY: the stream is not looked at.
    unsafe {
        refused(step.record_into(std::ptr::null_mut()), "not on a GPU");
        refused(step.replay_on(std::ptr::null_mut()), "not on a GPU");
        refused(tensor.on_stream(std::ptr::null_mut(), drop), "not on a GPU");
    }
}

#[test]
fn a_callers_graph_keeps_the_counters_that_were_recorded() {
    const COUNTERS: [&str; 3] = ["num_updates", "num_accumulates", "old_num_accumulates"];
    let Some(stream) = own_stream("a_callers_graph_keeps_the_counters_that_were_recorded") else { return };
    let engine = engine();
    let g = Graph::new();
    COUNTERS.iter().for_each(|name| g.state(name, DType::I64, [], Init::Zeros).set(g.scalar(name, DType::I64)));
    let mut step = engine.capture(&g).unwrap();
    let mut values = Box::new([16_385_i64, 7, 1 << 40]);
    let recorded = *values;
    let churn = || {
        let mut slots: Vec<_> = (0..3000).map(|i| engine.pinned::<i64>([1 + i % 300]).unwrap()).collect();
        slots.iter_mut().for_each(|slot| slot.as_mut_slice().unwrap().fill(-1));
    };
    let graph = captured(&stream, || {
        COUNTERS.iter().zip(*values).for_each(|(name, value)| step.set(name, value).unwrap());
        // SAFETY: each launch below is waited for.
        unsafe { step.record_into(raw(&stream)) }.unwrap();
        values.fill(-1);
        COUNTERS.iter().zip(*values).for_each(|(name, value)| step.set(name, value).unwrap());
        drop(step);
        churn();
    });
    for _ in 0..3 {
        churn();
        engine.release_memory().unwrap();
        COUNTERS.iter().for_each(|name| engine.write(name, &[0_i64]).unwrap());
        run(&graph, &stream);
        assert_eq!(COUNTERS.map(|name| engine.read::<i64>(name).unwrap()[0]), recorded);
    }
    drop(engine);
    run(&graph, &stream);
}

#[test]
fn a_recorded_training_step_has_the_bits_of_a_replayed_one() {
    let Some(stream) = own_stream("a_recorded_training_step_has_the_bits_of_a_replayed_one") else { return };
    for precision in [Precision::Strict, Precision::Bf16] {
        let trained = |is_recorded: bool| {
            let engine = engine();
            let g = Graph::new();
            let evaluation = Graph::new();
            let hidden = Linear::new("hidden", 96, 64);
            let head = Linear::new("head", 64, 4);
            let logits = |x| head.forward(hidden.forward(x).tanh());
            let loss = g
                .with_precision(precision, || logits(g.input("x", DType::F32, [64, 96])))
                .cross_entropy(g.input("y", DType::I64, [64]));
            AdamW::new(g.scalar("lr", DType::F32)).minimize(loss);
            g.output("loss", loss);
            let ones = evaluation.ones(DType::F32, [8, 96]);
            evaluation.output("y", evaluation.with_precision(precision, || hidden.forward(ones)).cast(DType::F32));
            let [mut step, mut evaluation] = [&g, &evaluation].map(|g| engine.capture(g).unwrap());
            let x = on_device(&engine, &Vec::from_iter((0..64 * 96).map(|i| (i % 13) as f32 / 13.0)), &[64, 96]);
            let mut y = engine.zeros(DType::I64, [64]).unwrap();
            let mut loss = engine.zeros(DType::F32, []).unwrap();
            let supply = |step: &mut refrain::Step, y: &_, loss: &mut _| {
                step.set("lr", 0.01)
                    .and_then(|()| step.feed_device("x", &x))
                    .and_then(|()| step.feed_device("y", y))
                    .unwrap();
                step.output_to("loss", loss).unwrap();
            };
            let graph = is_recorded.then(|| {
                captured(&stream, || {
                    supply(&mut step, &y, &mut loss);
                    // SAFETY: each launch below is waited for.
                    unsafe { step.record_into(raw(&stream)) }.unwrap();
                })
            });
            let rounds = [1, 2, 9, 3].map(|label: i64| {
                y.upload_host(&refrain::HostTensor::new(&[label; 64], [64]).unwrap(), refrain::After::Uses).unwrap();
                engine.sync_all().unwrap();
                match &graph {
                    Some(graph) => run(graph, &stream),
                    None => {
                        supply(&mut step, &y, &mut loss);
                        _ = step.replay().unwrap().wait();
                    }
                }
                let failure = engine.sync();
                assert_eq!(
                    matches!(failure, Err(Error::IndexOutOfRange { index: 9, launch: 0, .. })),
                    is_recorded && label == 9
                );
                (floats(&loss), evaluation.replay().unwrap().vec::<f32>("y").unwrap())
            });
            assert!(rounds[1] == rounds[2] && rounds[2] != rounds[3], "only the bad label changes nothing");
            rounds
        };
        assert!(trained(true) == trained(false), "{precision:?}");
    }
}

#[test]
fn a_callers_graph_gives_its_memory_back() {
    let Some(stream) = own_stream("a_callers_graph_gives_its_memory_back") else { return };
    let engine = engine();
    let g = Graph::new();
    g.output("y", g.input("x", DType::F32, [1 << 16]) + 1);
    let start = engine.memory().device;
    let mut step = engine.capture(&g).unwrap();
    let mut x = engine.zeros(DType::F32, [1 << 16]).unwrap();
    // SAFETY: each launch below is waited for.
    let graph = unsafe {
        refused(step.record_into(raw(&stream)), "in no capture");
        captured(&stream, || {
            assert!(matches!(step.replay_on(raw(&stream)), Err(Error::CaptureInProgress { .. })));
            step.feed("x", &[0.0_f32; 1 << 16]).unwrap();
            refused(step.record_into(raw(&stream)), "`feed_device`");
            step.feed_device("x", &x).unwrap();
            refused(step.record_into(raw(&stream)), "`output_to`");
            step.output_to("y", &mut x).unwrap();
            (0..3).for_each(|_| step.record_into(raw(&stream)).unwrap());
        })
    };
    engine.sync_all().unwrap();
    (0..2).for_each(|_| run(&graph, &stream));
    assert!(floats(&x) == [6.0; 1 << 16]);
    drop((step, x));
    assert!(engine.memory().device >= start + (4 << 18));
    drop(graph);
    let deadline = Instant::now() + Duration::from_secs(20);
    while engine.sync().map(|()| engine.memory().device).unwrap() != start {
        assert!(Instant::now() < deadline, "{:?}", engine.memory());
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn stream_work_becomes_a_node() {
    let Some(stream) = own_stream("stream_work_becomes_a_node") else { return };
    let context = stream.context().clone();
    let function = successor(&stream);
    let op = CustomOp::new("successor", |_, _| unreachable!()).input(DType::F32, []).output(DType::F32, []);
    // SAFETY: the work only launches a kernel that reads the input and writes the output.
    let op = unsafe {
        op.stream_work(move |stream, addresses| {
            launch(&context.wrap_borrowed_stream(stream.cast()), &function, addresses[0], addresses[1]);
            Ok(())
        })
    };
    let g = Graph::new();
    g.output("y", g.custom(&op, &[g.scalar("x", DType::F32) * 2])[0] * 10);
    for execution in [Execution::Graph, Execution::Stream] {
        let mut step = engine().capture_with(&g, execution).unwrap();
        let runs = [1, 2, 3].map(|x| step.set("x", x).and_then(|()| step.replay()).unwrap());
        assert_eq!(runs.map(|run| run.item::<f32>("y").unwrap()), [30.0, 50.0, 70.0]);
    }
}

#[test]
fn steps_and_tensors_are_ordered_with_a_callers_stream() {
    let Some(stream) = own_stream("steps_and_tensors_are_ordered_with_a_callers_stream") else { return };
    let engine = engine();
    let function = successor(&stream);
    let g = Graph::new();
    g.output("y", late(g.scalar("x", DType::F32)));
    let mut step = engine.capture(&g).unwrap();
    let mut tensor = engine.zeros(DType::F32, []).unwrap();
    // SAFETY: the stream is alive, and the kernel has one float to work on.
    unsafe {
        for value in [1.0, 5.0] {
            fill_late(&mut tensor, value);
            tensor.on_stream(raw(&stream), |address| launch(&stream, &function, address, address)).unwrap();
            assert_eq!(floats(&tensor), [value + 1.0]);
        }
        let start = Instant::now();
        tensor.on_stream(raw(&stream), |address| launch(&stream, &function, address, address)).unwrap();
        step.set("x", 1).and_then(|()| step.replay_on(raw(&stream))).unwrap();
        stream.synchronize().unwrap();
        assert!(start.elapsed() >= 2 * DELAY, "the stream and the launch have waited for each other");
    }
}
