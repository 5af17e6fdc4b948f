use std::io::Write;

use refrain::inspect::{Check, Dump, Feeds, Stage};
use refrain::{DType, Device, Engine, Graph, Init, Run, Target, Tensor};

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

/// Compares each launch of a step with the reference, which has to decide nearly all elements. The graph goes by way
/// of its text.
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
    (0..4).fold(ballast, |product, _| product.matmul(ballast)).sum_all()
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
