use refrain::inspect::{Check, Dump, Feeds, Format, Stage};
use refrain::{CustomOp, DType, Error, Execution, Graph, Init, Kernel, Target};

use crate::support::{engine, launches, refused, skip};

const SOURCE: &str = r#"
    extern "C" __global__ void product(const float* a, const float* b, float* y, int* signs, long long count) {
      extern __shared__ float room[];
      const long long i = blockIdx.y * blockDim.x + threadIdx.x;
      if (i >= count) return;
      room[threadIdx.x] = a[i] * b[i];
      y[i] = room[threadIdx.x];
      signs[i] = y[i] < 0 ? -1 : 1;
    }"#;

/// `a * b`, and its signs.
fn product_from(source: &str, entry: &str, count: usize) -> CustomOp {
    let op = CustomOp::new("pro\"duct<", |inputs, outputs| {
        let ([a, b], [y, signs]) = (inputs, outputs) else { unreachable!() };
        let a = a.as_slice::<f32>()?;
        let b = b.as_slice::<f32>()?;
        let y = y.as_mut_slice()?;
        let signs = signs.as_mut_slice()?;
        (0..a.len()).for_each(|i| (y[i], signs[i]) = (a[i] * b[i], if a[i] * b[i] < 0.0 { -1_i32 } else { 1 }));
        Ok(())
    });
    let op = op
        .input(DType::F32, [count])
        .input(DType::F32, [count])
        .output(DType::F32, [count])
        .output(DType::I32, [count]);
    let kernel = Kernel::new(source, entry, [1, count.div_ceil(64) as u32, 1], [64, 1, 1]);
    // SAFETY: the kernel stays below `count`.
    unsafe { op.kernel(kernel.numbers([count as i64]).shared_bytes(256)) }
}

fn product(count: usize) -> CustomOp {
    product_from(SOURCE, "product", count)
}

#[test]
fn a_custom_op_trains_as_its_composition_does() {
    let plain = product(100);
    let op = plain.clone().gradient(move |grad, x, y| {
        assert_eq!(y[1].dtype(), DType::I32);
        [x[1], x[0]].map(|other| grad.graph().custom(&plain, &[grad, other])[0]).into()
    });
    let trained = |is_custom: bool, execution| {
        let g = Graph::new();
        let engine = engine();
        let w = g.param("w", DType::F32, [100], Init::Normal { mean: 0.0, std: 1.0 });
        let x = g.input("x", DType::F32, [10, 10]).t().flatten(0);
        let y = g.recompute(|| if is_custom { g.custom(&op, &[w.get(), x])[0] } else { w.get() * x }.tanh());
        w.set(w - 0.25 * y.square().sum_all().grad(w));
        let mut step = engine.capture_with(&g, execution).unwrap();
        for round in 0..5 {
            step.feed("x", &Vec::from_iter((0..100).map(|i| (i + round) as f32 / 64.0)))
                .and_then(|()| step.replay())
                .unwrap();
        }
        engine.read::<f32>("w").unwrap()
    };
    let composed = trained(false, Execution::Graph);
    assert!(trained(true, Execution::Graph) == composed && trained(true, Execution::Stream) == composed);
}

#[test]
fn outputs_share_one_launch_also_on_constants_and_in_a_block() {
    let g = Graph::new();
    let op = product(2);
    let a = g.constant(&[2.0_f32, -3.0], [2]);
    let b = g.full(DType::F32, [2], 5);
    g.output("y", g.custom(&op, &[a, b])[0]);
    g.output("signs", g.custom(&op, &[a, b])[1]);
    g.when(g.scalar("go", DType::Bool), || g.output("alone", g.custom(&op, &[a, -b])[1]));
    assert_eq!(launches(&g).iter().filter(|title| title.starts_with("custom")).count(), 2);
    let mut step = engine().capture(&g).unwrap();
    let [skipped, run] = [false, true].map(|go| step.set("go", go).and_then(|()| step.replay()).unwrap());
    assert_eq!((run.vec("y").unwrap(), run.vec("signs").unwrap()), (vec![10.0_f32, -15.0], vec![1, -1]));
    assert!(skipped.is_dead("alone").unwrap() && run.vec::<i32>("alone").unwrap() == [-1, 1]);
}

#[test]
fn the_cpu_version_is_spared_what_a_check_has_refused() {
    let op = CustomOp::new("look up", |x, y| {
        y[0].as_mut_slice()?[0] = [7_i64, 8][x[0].as_slice::<i64>()?[0] as usize];
        Ok(())
    });
    let g = Graph::new();
    let place = g.scalar("place", DType::I64);
    g.require(place.lt(2), "too far");
    g.output("y", g.custom(&op.input(DType::I64, []).output(DType::I64, []), &[place])[0]);
    let mut step = refrain::Engine::new(refrain::Device::cpu()).unwrap().capture(&g).unwrap();
    let mut look_up = |place: i64| step.set("place", place).and_then(|()| step.replay()?.item::<i64>("y"));
    refused(look_up(2), "too far");
    assert_eq!(look_up(1), Ok(8));
}

#[test]
fn dumps_show_the_op_and_a_file_refuses_it() {
    let g = Graph::new();
    let x = g.input("x", DType::F32, [2]);
    g.output("y", g.custom(&product(2), &[x, x])[0]);
    let text = Dump::new(Stage::Graph).render(&g).unwrap();
    assert!(text.contains(r#"custom %x, %x name="pro\"duct<" output=0"#), "{text}");
    assert!(!Dump::new(Stage::Plan).format(Format::Html).render(&g).unwrap().contains("duct<"));
    refused(Graph::parse(&text), "no file can hold one");
    let folder = tempfile::tempdir().unwrap();
    refused(g.save(folder.path().join("g.rfn")), "cannot hold the code of a custom op");
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn check_compares_the_kernel_with_the_cpu_version() {
    let engine = engine();
    let is_gpu = engine.device().target() != Target::Cpu;
    for (source, is_wrong) in [(SOURCE.to_owned(), false), (SOURCE.replace("a[i] * b[i]", "a[i] + b[i]"), is_gpu)] {
        let g = Graph::new();
        let inputs = ["a", "b"].map(|name| g.input(name, DType::F32, [300]));
        g.output("y", g.custom(&product_from(&source, "product", 300), &inputs)[0]);
        let mut feeds = Feeds::new(&g).unwrap();
        feeds.make_up().unwrap();
        let verdict = Check::new().run(&engine, &g, &feeds).unwrap();
        assert_eq!(verdict.mismatch().is_some(), is_wrong, "{verdict}");
    }
}

#[test]
fn mistakes_with_a_custom_op_are_named() {
    type Record = fn(&Graph);
    fn x(g: &Graph) -> refrain::Tensor<'_> {
        g.input("x", DType::F32, [2])
    }
    fn idle() -> CustomOp {
        CustomOp::new("idle", |_, _| Ok(()))
    }
    let mistakes: [(&str, Record); 10] = [
        ("takes 2 inputs, and is given 1", |g| _ = g.custom(&product(2), &[x(g)])[1]),
        ("shape [3] for input 0", |g| _ = g.custom(&product(3), &[x(g), x(g)])),
        ("f32 for input 1", |g| _ = g.custom(&product(2), &[x(g), g.arange(2)])),
        ("has no gradient", |g| _ = g.custom(&product(2), &[x(g), x(g)])[0].sum_all().grad(x(g))),
        ("one gradient for each input", |g| {
            _ = g.custom(&product(2).gradient(|grad, _, _| vec![grad]), &[x(g), x(g)])[0].sum_all().grad(x(g));
        }),
        ("output 1 of \"idle\" has no gradient", |g| {
            let op = idle().input(DType::F32, [2]).output(DType::F32, [2]).output(DType::F32, [2]);
            let y = g.custom(&op.gradient(|grad, _, y| vec![grad * y[1]]), &[x(g)])[0];
            let slope = y.sum_all().grad(x(g));
            g.check().unwrap();
            _ = slope.sum_all().grad(x(g));
        }),
        ("needs an output", |g| _ = g.custom(&idle(), &[])[0]),
        ("empty", |g| _ = g.custom(&idle().output(DType::U8, [0]), &[])),
        ("beyond the limit", |g| _ = g.custom(&idle().output(DType::U8, [1 << 40, 1 << 40]), &[])),
        ("NUL", |g| _ = g.custom(&product_from("\0", "product", 2), &[x(g), x(g)])),
    ];
    for (words, record) in mistakes {
        let g = Graph::new();
        record(&g);
        refused(g.check(), words);
    }
}

#[test]
fn faulty_code_is_an_error_that_names_the_op() {
    let engine = engine();
    let capture = |op: &CustomOp, inputs: usize| {
        let g = Graph::new();
        g.output("y", g.custom(op, &vec![g.ones(DType::F32, [2]); inputs])[0]);
        engine.capture(&g)
    };
    let mistyped = CustomOp::new("mistyped", |_, y| y[0].as_mut_slice::<f64>().map(drop)).output(DType::F32, [2]);
    if engine.device().target() == Target::Cpu {
        skip("faulty CUDA code in a custom op, which needs a GPU");
        let lost = capture(&mistyped, 0).unwrap().replay().and_then(|run| run.wait());
        assert!(
            matches!(lost, Err(Error::DeviceLost { reason, .. }) if reason.contains("\"mistyped\"") && reason.contains("f64"))
        );
        return assert!(matches!(engine.zeros(DType::U8, [1]), Err(Error::DeviceLost { .. })));
    }
    refused(capture(&mistyped, 0), "\"mistyped\" failed: it has only a CPU version");
    refused(capture(&product(2).input(DType::F32, [2]), 3), "only a CPU version");
    refused(capture(&product_from("not code", "product", 2), 2), "kernel.cu(1)");
    refused(capture(&product_from(SOURCE, "absent", 2), 2), "function \"absent\"");
    // SAFETY: neither queues any work.
    let [failing, panicking] = unsafe {
        [mistyped.clone().stream_work(|_, _| Err("no luck".into())), mistyped.stream_work(|_, _| panic!("on purpose"))]
    };
    refused(capture(&failing, 0), "no luck");
    refused(capture(&panicking, 0), "on purpose");
    assert_eq!(capture(&product(2), 2).unwrap().replay().unwrap().vec::<f32>("y").unwrap(), [1.0; 2]);
}
