//! The CPU back end under `ulimit -v`: what does not fit is an `OutOfMemory`, and a launch needs nothing more than its
//! build has got. Each test runs in a process of its own.
#![cfg(target_os = "linux")]

use refrain::{DType, Device, Engine, Error, Graph, HostTensor, Init, Ranks, Reduction};

use crate::support::{child, passes, role};

const NORMAL: Init = Init::Normal { mean: 0.0, std: 1.0 };

/// Whether this is the test's own process. If not, it runs the test in one.
fn is_alone() -> bool {
    if role().is_none() {
        // glibc's further arenas would hold address space that a launch could allocate from.
        let settings = [("MALLOC_ARENA_MAX", "1"), ("REFRAIN_THREADS", "2"), ("REFRAIN_CROSS_COMPILE", "")];
        passes(child(std::thread::current().name().unwrap(), "").envs(settings));
    }
    role().is_some()
}

/// Lets the process map only so many more MiB, and returns that limit.
fn allow(mebibytes: usize) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let size = status.lines().find_map(|line| line.strip_prefix("VmSize:")?.split_whitespace().next()).unwrap();
    let bytes = (size.parse::<usize>().unwrap() << 10) + (mebibytes << 20);
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls take one `rlimit`.
    unsafe {
        assert_eq!(libc::getrlimit(libc::RLIMIT_AS, &mut limit), 0);
        assert_eq!(libc::setrlimit(libc::RLIMIT_AS, &libc::rlimit { rlim_cur: bytes as _, ..limit }), 0);
    }
    bytes
}

#[test]
fn what_does_not_fit_is_an_error_at_capture() {
    if !is_alone() {
        return;
    }
    let engine = Engine::new(Device::cpu()).unwrap();
    let too_large: [fn(&Graph); 5] = [
        |g| _ = g.param("w", DType::F32, [1 << 27], NORMAL),
        |g| g.output("y", g.uniform(DType::F32, [1 << 24]).argsort(0).amax_all()),
        |g| g.output("y", g.randperm(1 << 24).amax_all()),
        |g| g.output("y", g.uniform(DType::F32, [1 << 25]).topk(2, 0).0),
        |g| {
            let w = g.param("filters", DType::F32, [2048, 2048, 2, 2], Init::Zeros);
            let y = g.input("x", DType::F32, [64, 2048, 9, 9]).conv2d(w.get(), 1, 0, 1, 1);
            w.set(y.tanh().sum_all().grad(w.get()));
        },
    ];
    assert_eq!(Some(allow(300)), refrain::address_limit());
    for (number, record) in too_large.into_iter().enumerate() {
        let g = Graph::new();
        record(&g);
        let captured = engine.capture(&g);
        assert!(matches!(captured, Err(Error::OutOfMemory { .. })), "{number}: {captured:?}");
    }
    let values = vec![0_u8; 200 << 20];
    assert!(matches!(HostTensor::new(&values, [values.len()]), Err(Error::OutOfMemory { .. })));
    let [with_data, with_constant] = [Graph::new(), Graph::new()];
    with_data.data("values", DType::U8, [values.len()], Init::values(&values));
    with_constant.output("values", with_constant.constant(&values, [values.len()]));
    assert!([with_data, with_constant].iter().all(|g| matches!(g.check(), Err(Error::OutOfMemory { .. }))));

    let g = Graph::new();
    g.output("sum", g.randperm(100).sum_all());
    assert_eq!(engine.capture(&g).unwrap().replay().unwrap().item::<i64>("sum"), Ok(4950));
}

#[test]
fn initial_values_need_no_second_copy() {
    const LEN: usize = 1 << 23;
    if !is_alone() {
        return;
    }
    let engine = Engine::new(Device::cpu()).unwrap();
    let inits = [
        (NORMAL, None),
        (Init::Constant(2.0), Some(2.0)),
        (Init::Zeros, Some(0.0)),
        (Init::values(&vec![3_u8; LEN]), Some(3.0)),
        (Init::CopyOf("v3".to_owned()), Some(3.0)),
    ];
    let g = Graph::new();
    for (number, (init, expected)) in inits.into_iter().enumerate() {
        let name = format!("v{number}");
        g.state(&name, DType::F32, [LEN], init);
        allow(32 + 16);
        engine.capture(&g).unwrap();
        let [last] = engine.read_rows::<f32>(&name, LEN - 1..LEN).unwrap()[..] else { panic!() };
        assert!(expected.map_or(last != 0.0, |expected| last == expected), "{name} ends with {last}");
    }
}

#[test]
fn a_launch_needs_no_memory_beyond_its_build() {
    const LEN: usize = 1 << 20;
    if !is_alone() {
        return;
    }
    let record = |g: &Graph| {
        let ramp = g.state("ramp", DType::F32, [2, LEN], Init::Zeros).get() + g.arange(LEN);
        g.output("first", (-ramp).argsort(1).narrow(1, 0, 1));
        g.output("softmax", (ramp * 1000).softmax(1).narrow(1, LEN - 1, 1));
        let w = g.param("filters", DType::F32, [8, 1 << 15, 1, 1], Init::Zeros).get();
        let y = g.state("x", DType::F32, [8, 1 << 15, 4, 8], Init::Constant(1.0)).get().conv2d(w, 1, 0, 1, 1);
        g.output("gradient", y.sum_all().grad(w).amin_all());
        g.output("reduced", ramp.all_reduce(Reduction::Sum).amax_all());
    };
    let build = move |ranks| {
        let g = Graph::new();
        record(&g);
        Engine::with_ranks(Device::cpu(), ranks).unwrap().capture(&g).unwrap()
    };
    let builders: Vec<_> =
        Ranks::threads(2).unwrap().into_iter().map(|ranks| std::thread::spawn(move || build(ranks))).collect();
    let mut steps: Vec<_> = builders.into_iter().map(|builder| builder.join().unwrap()).collect();
    allow(1);
    for run in steps.iter_mut().map(|step| step.replay().unwrap()).collect::<Vec<_>>() {
        assert_eq!(run.vec::<i64>("first").unwrap(), [LEN as i64 - 1; 2]);
        assert_eq!(run.vec::<f32>("softmax").unwrap(), [1.0; 2]);
        assert_eq!(run.item::<f32>("gradient"), Ok(256.0));
        assert_eq!(run.item::<f32>("reduced"), Ok(2.0 * (LEN - 1) as f32));
    }
}
