use std::io::Write;

use refrain::inspect::{Check, Dump, Feeds, Stage};
use refrain::{
    CustomOp, DType, Device, DeviceTensor, Element, Engine, Graph, HostTensor, Init, Kernel, Pinned, Run, Target,
    Tensor,
};

pub fn engine() -> Engine {
    Engine::new(Device::best().unwrap()).unwrap()
}

/// Says what was left out, past the test harness's capture of output.
pub fn skip(what: &str) {
    std::io::stderr().write_all(format!("skipped: {what}\n").as_bytes()).unwrap();
}

#[test]
fn says_when_the_gpu_is_not_tested() {
    let device = Device::best().unwrap();
    assert_eq!(device.to_string().parse::<Device>().unwrap(), device);
    if device == Device::cpu() {
        skip("the GPU; every test runs on the CPU back end instead");
    }
}

/// Replays a graph that has no inputs, once.
pub fn run_once(g: &Graph) -> Run {
    engine().capture(g).unwrap().replay().unwrap()
}

/// Given values that the compiler cannot fold, so that the device has to compute with them.
pub fn given<'g>(g: &'g Graph, dtype: DType, values: &[f64], shape: &[usize]) -> Tensor<'g> {
    g.state(format!("{dtype} {shape:?} {values:?}"), dtype, shape, Init::values(values)).get()
}

#[track_caller]
pub fn assert_close(what: &str, got: &[f64], want: &[f64], tolerance: f64) {
    let close = |(got, want): (&f64, &f64)| {
        got == want
            || (got.is_nan() && want.is_nan())
            || (want.is_finite() && (got - want).abs() <= tolerance * want.abs().max(1.0))
    };
    assert!(got.len() == want.len() && got.iter().zip(want).all(close), "{what}: {got:?} is not {want:?}");
}

/// Normal values, which the compiler cannot fold.
pub fn noise<'g>(g: &'g Graph, name: &str, dtype: DType, shape: &[usize]) -> Tensor<'g> {
    g.state(name, dtype, shape, Init::Normal { mean: 0.0, std: 1.0 }).get()
}

/// Compares each launch of a step with the reference, which has to give a verdict on nearly all elements. The graph is
/// first written as `.rfn` text and parsed again.
#[track_caller]
pub fn assert_agrees(what: &str, g: &Graph) {
    let g = Graph::parse(&Dump::new(Stage::Graph).render(g).unwrap()).unwrap();
    let mut feeds = Feeds::new(&g).unwrap();
    feeds.make_up().unwrap();
    let verdict = Check::new().steps(1).run(&engine(), &g, &feeds).unwrap();
    assert!(verdict.mismatch().is_none(), "{what}: {verdict}");
    let counts: serde_json::Value = serde_json::from_str(&verdict.to_json()).unwrap();
    let [decided, undecided] = ["elements", "undecided_elements"].map(|key| counts[key].as_u64().unwrap());
    assert!(decided > 20 * undecided, "{what}: {verdict}");
}

/// The title of each launch of the plan for an H100.
pub fn launches(g: &Graph) -> Vec<String> {
    let plan = Dump::new(Stage::Plan).target(Target::Sm(90)).format(refrain::inspect::Format::Json).render(g).unwrap();
    let plan: serde_json::Value = serde_json::from_str(&plan).unwrap();
    plan["nodes"].as_array().unwrap().iter().map(|node| node["title"].as_str().unwrap().to_owned()).collect()
}

pub fn workspace(g: &Graph, target: Target) -> usize {
    figure(&Dump::new(Stage::Plan).target(target).render(g).unwrap(), "workspace")
}

/// The number that stands before `word` in a plan's summary.
pub fn figure(plan: &str, word: &str) -> usize {
    plan[..plan.find(&format!(" {word}")).unwrap()].rsplit([' ', '(', '\n']).next().unwrap().parse().unwrap()
}

/// Work that keeps the device busy while the host runs ahead. It gives 0.
pub fn slow_zero(g: &Graph) -> Tensor<'_> {
    let ballast = g.state("ballast", DType::F32, [192, 192], Init::Zeros).get();
    (0..4).fold(ballast, |power, _| power.matmul(ballast)).sum_all()
}

/// A command that runs one test again in a process of its own, where [`role`] gives `role`.
pub fn child(test: &str, role: &str) -> std::process::Command {
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", test, "--nocapture"]).env("REFRAIN_TEST_ROLE", role);
    command.env("REFRAIN_DEVICE", Device::best().unwrap().to_string());
    command
}

/// What this process was started for by [`child`].
pub fn role() -> Option<String> {
    std::env::var("REFRAIN_TEST_ROLE").ok()
}

/// Runs a [`child`], whose one test must pass.
#[track_caller]
pub fn passes(command: &mut std::process::Command) {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
}

/// How long [`late`] takes at least.
pub const DELAY: std::time::Duration = std::time::Duration::from_millis(40);

/// The same `f32` values, after a [`DELAY`]. A reader that does not wait for them sees stale data.
pub fn late(x: Tensor<'_>) -> Tensor<'_> {
    const SOURCE: &str = r#"
        extern "C" __global__ void late(const float* x, float* y, long long count, long long nanoseconds) {
          long long start, now;
          asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
          do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now) :: "memory"); while (now - start < nanoseconds);
          for (long long i = threadIdx.x; i < count; i += blockDim.x) y[i] = x[i];
        }"#;
    let op = CustomOp::new("late", |x, y| {
        std::thread::sleep(DELAY);
        y[0].as_mut_slice::<f32>()?.copy_from_slice(x[0].as_slice()?);
        Ok(())
    });
    // The GPU's clock moves in steps, so it waits a little longer.
    let kernel =
        Kernel::new(SOURCE, "late", [1; 3], [64, 1, 1]).numbers([x.numel() as i64, DELAY.as_nanos() as i64 * 11 / 10]);
    // SAFETY: the kernel copies `count` elements.
    let op = unsafe { op.input(DType::F32, x.shape()).output(DType::F32, x.shape()).kernel(kernel) };
    x.graph().custom(&op, &[x])[0]
}

/// Queues a launch that fills `tensor` with `value` after a [`DELAY`], and returns a time before it began.
pub fn fill_late(tensor: &mut DeviceTensor, value: f32) -> std::time::Instant {
    let g = Graph::new();
    g.output("y", late(g.scalar("value", DType::F32)).broadcast_to(tensor.shape()));
    let mut step = tensor.engine().capture(&g).unwrap();
    step.set("value", value).and_then(|()| step.output_to("y", tensor)).unwrap();
    let start = std::time::Instant::now();
    step.replay().unwrap();
    start
}

pub fn on_device<T: Element>(engine: &Engine, values: &[T], shape: &[usize]) -> DeviceTensor {
    engine.upload(&HostTensor::new(values, shape).unwrap()).unwrap()
}

pub fn pinned<T: Element>(engine: &Engine, values: &[T], shape: &[usize]) -> Pinned<T> {
    let mut buffer = engine.pinned(shape).unwrap();
    buffer.as_mut_slice().unwrap().copy_from_slice(values);
    buffer
}

pub fn floats(tensor: &DeviceTensor) -> Vec<f32> {
    tensor.to_host().unwrap().wait().unwrap().to_vec().unwrap()
}

/// The call fails, with these words in its message.
#[track_caller]
pub fn refused<T: std::fmt::Debug>(result: refrain::Result<T>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
}

/// Builds `examples/plugin/sample.c` as `folder/name`, after replacing some of its text.
pub fn build_plugin(folder: &std::path::Path, name: &str, flags: &[&str], edits: &[(&str, &str)]) {
    let source =
        edits.iter().fold(std::fs::read_to_string("examples/plugin/sample.c").unwrap(), |source, (old, new)| {
            assert!(source.contains(old), "{old}");
            source.replace(old, new)
        });
    let file = folder.join("plugin.c");
    let mut cc = std::process::Command::new("cc");
    std::fs::write(&file, source).unwrap();
    cc.args(["-shared", "-fPIC", "-pthread", "-Iinclude"]).args(flags).arg(file).arg("-o").arg(folder.join(name));
    assert!(cc.status().unwrap().success());
}
