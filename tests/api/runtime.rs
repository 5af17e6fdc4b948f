//! Engines, their variables and their memory, across graphs and threads.

use refrain::{
    Config, CustomOp, DType, Device, DeviceTensor, Diagnosis, Engine, Error, Execution, Graph, HostTensor, Init,
    LoadOptions, Pinned, Port, Ranks, Run, SaveOptions, Step, StepCache, Transfer, inspect, nn, optim,
};

use crate::support::{engine, slow_zero};

#[test]
fn handles_cross_threads() {
    fn moved<T: Send>(_: Option<T>) {}
    fn shared<T: Send + Sync>(_: Option<T>) {}
    moved::<Graph>(None);
    shared::<(Engine, Step, Run, Pinned<f32>, Error, HostTensor, DeviceTensor, Transfer, StepCache<u8, ()>)>(None);
    shared::<(Device, Config, Ranks, SaveOptions, LoadOptions, CustomOp, Init, Port, Diagnosis)>(None);
    shared::<(nn::Sequential, nn::Parameter, nn::BatchNorm, nn::Conv2d, nn::Lstm, optim::Average, optim::Sums)>(None);
    shared::<(inspect::Feeds, inspect::Profile, inspect::Verdict, inspect::Difference)>(None);

    let engine = engine();
    let count_to_200 = || {
        let g = Graph::new();
        let count = g.state("count", DType::I64, [], Init::Zeros);
        g.output("ticket", count);
        count.set(count + 1 + slow_zero(&g).cast(DType::I64));
        let mut step = engine.capture(&g).unwrap();
        let runs: Vec<_> = (0..200).map(|_| step.replay().unwrap()).collect();
        runs.iter().map(|run| (run.number(), run.item::<i64>("ticket").unwrap())).collect::<Vec<_>>()
    };
    let mut tickets =
        std::thread::scope(|scope| [(); 3].map(|()| scope.spawn(count_to_200)).map(|thread| thread.join().unwrap()))
            .concat();
    tickets.sort_unstable();
    assert_eq!(tickets, (1..=600).zip(0..).collect::<Vec<_>>(), "launches take effect in one order");
}

#[test]
fn graphs_share_variables_by_name() {
    let engine = engine();
    let capture = |dtype, len, init| {
        let g = Graph::new();
        g.state("fresh", DType::F32, [], Init::Zeros);
        let w = g.state("w", dtype, [len], init);
        g.output("w", w);
        w.set(w + 1);
        engine.capture(&g)
    };
    let mut steps = [Init::Constant(1.0), Init::Constant(9.0)].map(|init| capture(DType::F32, 1, init).unwrap());
    assert_eq!([0, 1, 0].map(|i| steps[i].replay().unwrap().item::<f32>("w").unwrap()), [1.0, 2.0, 3.0]);
    steps[0].replay().and_then(|_| engine.write("w", &[-5.0_f32])).unwrap();
    assert_eq!(steps[1].replay().unwrap().item::<f32>("w").unwrap(), -5.0);
    assert!(
        matches!(capture(DType::F32, 2, Init::Zeros), Err(Error::ShapeMismatch { what, .. }) if what.contains("\"w\""))
    );
    assert!(matches!(capture(DType::F64, 1, Init::Zeros), Err(Error::DTypeMismatch { .. })));

    let g = Graph::new();
    g.state("w", DType::F32, [1], Init::Zeros);
    g.state("copy", DType::F64, [1], Init::CopyOf("w".into()));
    steps[0].replay().and_then(|_| engine.capture(&g)).unwrap();
    assert_eq!(engine.read::<f64>("copy").unwrap(), [-3.0]);
}

#[test]
fn an_initial_value_depends_only_on_the_seed_and_the_name() {
    let first = |seed, names: &[&str]| {
        let g = Graph::new();
        let engine = engine();
        names.iter().for_each(|name| _ = g.param(name, DType::F32, [8], Init::Uniform { low: 0.0, high: 1.0 }));
        engine.seed(seed).and_then(|()| engine.capture(&g)).unwrap();
        engine.read::<f32>(names[names.len() - 1]).unwrap()
    };
    assert_eq!(first(1, &["w"]), first(1, &["other", "w"]));
    assert_ne!(first(1, &["w"]), first(1, &["other"]));
    assert_ne!(first(1, &["w"]), first(2, &["w"]));
}

#[test]
fn a_stream_gives_the_bits_of_a_graph() {
    // `gpt-small` would take a CPU minutes, and `gpt2` has no launch of another kind. A race needs many tries.
    let (count, steps) = if engine().device().target() == refrain::Target::Cpu { (4, 3) } else { (usize::MAX, 100) };
    for workload in crate::workloads::all().into_iter().filter(|workload| workload.name != "gpt2").take(count) {
        let g = workload.record();
        let weights = [Execution::Graph, Execution::Stream].map(|execution| {
            let engine = engine();
            let mut random = fastrand::Rng::with_seed(0);
            let mut step = engine.capture_with(&g, execution).unwrap();
            let mut classes = |shape: &[usize]| {
                (0..shape.iter().product()).map(|_| random.i64(0..workload.classes as i64)).collect::<Vec<_>>()
            };
            for _ in 0..steps {
                let x = classes(&workload.input.1);
                match workload.input.0 {
                    DType::I64 => step.feed("x", &x).unwrap(),
                    _ => step.feed("x", &x.iter().map(|&x| x as f32 / 10.0).collect::<Vec<_>>()).unwrap(),
                }
                workload.labels.iter().for_each(|shape| step.feed("y", &classes(shape)).unwrap());
                step.set("lr", 1e-3).and_then(|()| step.replay()).unwrap();
            }
            g.params("").iter().flat_map(|param| engine.read::<f32>(&param.name()).unwrap()).collect::<Vec<_>>()
        });
        assert!(weights[0] == weights[1], "{}", workload.name);
    }
}

fn matmul_of_ones(engine: &Engine, side: usize) -> Step {
    let g = Graph::new();
    let ones = g.ones(DType::F32, [side, side]) * g.input("x", DType::F32, []);
    g.output("y", ones.matmul(ones).amax_all());
    engine.capture(&g).unwrap()
}

#[test]
fn steps_share_a_workspace_and_give_their_memory_back() {
    let engine = engine();
    let start = engine.memory();
    let mut steps = vec![matmul_of_ones(&engine, 64), matmul_of_ones(&engine, 512)];
    let with_two = engine.memory().device;
    steps.push(matmul_of_ones(&engine, 256));
    assert!(engine.memory().device - with_two < 256 * 256, "the third step fits the second one's workspace");

    let built = engine.memory();
    let runs: Vec<_> =
        (0..30).map(|i| steps[i % 3].feed("x", &[1.0_f32]).and_then(|()| steps[i % 3].replay()).unwrap()).collect();
    assert_eq!(engine.memory(), built, "replays allocate nothing");
    drop(steps);
    assert_eq!(
        runs.iter().map(|run| run.item::<f32>("y").unwrap()).collect::<Vec<_>>(),
        [64.0, 512.0, 256.0].repeat(10)
    );
    assert_eq!((engine.memory().device, engine.memory().pinned), (start.device, start.pinned));
}

#[test]
fn a_build_that_runs_out_of_memory_leaves_no_trace() {
    let g = Graph::new();
    let engine = engine();
    g.state("small", DType::F32, [4], Init::Zeros);
    g.state("huge", DType::F64, [1 << 40], Init::Zeros);
    let before = engine.memory().device;
    assert!(matches!(engine.capture(&g), Err(Error::OutOfMemory { needed, .. }) if needed == 8 << 40));
    assert!(matches!(engine.read::<f32>("small"), Err(Error::UnknownName { .. })));
    assert_eq!(engine.memory().device, before);
    let mut step = matmul_of_ones(&engine, 3);
    assert_eq!(step.feed("x", &[1.0_f32]).and_then(|()| step.replay()).unwrap().item::<f32>("y").unwrap(), 3.0);
}

#[test]
fn everything_may_be_dropped_with_a_launch_in_flight() {
    const LEN: usize = 1 << 20;
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let g = Graph::new();
        let engine = engine();
        g.output("y", g.input("x", DType::F32, [LEN]).amin_all() + slow_zero(&g));
        let mut step = engine.capture(&g).unwrap();
        let mut buffer = engine.pinned::<f32>([LEN]).unwrap();
        buffer.as_mut_slice().unwrap().fill(3.0);
        let run = step.feed_pinned("x", &buffer).and_then(|()| step.replay()).unwrap();
        step.feed_pinned("x", &buffer).unwrap();
        let mut owners: [Option<Box<dyn std::any::Any>>; 3] =
            [Some(Box::new(engine)), Some(Box::new(step)), Some(Box::new(buffer))];
        order.iter().for_each(|&i| owners[i] = None);
        assert_eq!(run.item::<f32>("y").unwrap(), 3.0);
    }
}

#[test]
fn a_buffer_of_another_engine_is_copied() {
    let g = Graph::new();
    g.output("y", g.input("x", DType::I64, [100, 100]).sum_all());
    let mut step = engine().capture(&g).unwrap();
    let mut buffer = Engine::new(refrain::Device::cpu()).unwrap().pinned::<i64>([10_000]).unwrap();
    buffer.as_mut_slice().unwrap().fill(2);
    step.feed_pinned("x", &buffer).unwrap();
    drop(buffer);
    assert_eq!(step.replay().unwrap().item::<i64>("y").unwrap(), 20_000);
}

#[test]
fn a_graph_with_nothing_to_do_still_replays() {
    let g = Graph::new();
    let engine = engine();
    engine.capture(&g).unwrap().replay().unwrap().wait().unwrap();
    g.output("y", g.input("x", DType::F32, [0, 3]) * g.state("w", DType::F32, [0, 1], Init::Zeros));
    let mut step = engine.capture(&g).unwrap();
    step.feed::<f32>("x", &[]).and_then(|()| engine.write::<f32>("w", &[])).unwrap();
    assert_eq!((step.replay().unwrap().vec::<f32>("y").unwrap(), engine.read::<f32>("w").unwrap()), (vec![], vec![]));
}
