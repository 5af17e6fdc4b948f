//! ONNX's own tests of its operators.
//!
//! Each `.tar.gz` file holds one folder with a folder for each case, as ONNX lays them out: `model.onnx`, and
//! `test_data_set_0/{input,output}_N.pb`. `REFRAIN_ONNX_CASES` keeps to the cases whose names contain it.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use refrain::inspect::Feeds;
use refrain::onnx::Model;
use refrain::{Device, Engine, Error, HostTensor, Result};

/// ONNX's tolerances.
const RELATIVE: f64 = 1e-3;
const ABSOLUTE: f64 = 1e-7;

const MANUAL: &str = include_str!("../../docs/onnx.md");

fn tensor(case: &Path, kind: &str, number: usize) -> Result<HostTensor> {
    HostTensor::load(case.join(format!("test_data_set_0/{kind}_{number}.pb")), "")
}

fn outputs(case: &Path) -> Result<Vec<HostTensor>> {
    let mut model = Model::load(case.join("model.onnx"))?;
    let mut fed = Vec::new();
    for (number, input) in model.inputs().into_iter().enumerate() {
        let values = tensor(case, "input", number)?;
        if input.decides_shapes() {
            model = model.bind(input.name(), &values)?;
        } else {
            model = model.shape(input.name(), values.shape())?;
            fed.push((input, values));
        }
    }
    let graph = model.to_graph()?;
    let mut feeds = Feeds::new(&graph)?;
    let mut step = Engine::new(Device::best()?)?.capture(&graph)?;
    fed.iter().try_for_each(|(input, values)| feeds.feed(input.name(), values))?;
    feeds.supply(&mut step, 0)?;
    let run = step.replay()?;
    model.outputs().iter().map(|name| run.tensor(name)).collect()
}

fn difference(name: &str, found: &HostTensor, expected: &HostTensor) -> Option<String> {
    let own = (found.dtype(), found.shape());
    let theirs = (expected.dtype(), expected.shape());
    if own != theirs {
        return Some(format!("is {own:?}, not {theirs:?}"));
    }
    // These hold what NumPy drew, which no other generator repeats. `tests/api` checks the distribution.
    if name.starts_with("test_bernoulli") {
        let is_drawn = found.to_vec::<f64>().unwrap().iter().all(|value| [0.0, 1.0].contains(value));
        return (!is_drawn).then(|| format!("is {found:?}, not zeros and ones"));
    }
    if !found.dtype().is_float() {
        return (found != expected).then(|| format!("is {found:?}, not {expected:?}"));
    }
    let is_close = |x: f64, y: f64| y.is_finite() && (x - y).abs() <= ABSOLUTE + RELATIVE * y.abs();
    let agrees = |x: f64, y: f64| x == y || x.is_nan() && y.is_nan() || is_close(x, y);
    let mut pairs = found.to_vec::<f64>().unwrap().into_iter().zip(expected.to_vec::<f64>().unwrap()).enumerate();
    pairs.find(|&(_, (x, y))| !agrees(x, y)).map(|(place, (x, y))| format!("has {x} at {place}, not {y}"))
}

/// Whether the case passed, or was refused as the manual says.
fn verdict(case: &Path, name: &str) -> Result<bool, String> {
    let is_listed = MANUAL.contains(&format!("`{name}`"));
    match outputs(case) {
        Err(Error::Unsupported { .. }) if is_listed => Ok(false),
        Err(error) => Err(error.to_string()),
        Ok(_) if is_listed => Err("the manual says that it is refused".to_owned()),
        Ok(outputs) => {
            let wrong = outputs.iter().enumerate().find_map(|(number, found)| {
                Some(format!("output {number} {}", difference(name, found, &tensor(case, "output", number).unwrap())?))
            });
            wrong.map_or(Ok(true), Err)
        }
    }
}

fn folders(parent: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    parent.read_dir().unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_dir())
}

#[test]
fn each_case_matches_or_is_refused_as_the_manual_says() {
    let wanted = std::env::var("REFRAIN_ONNX_CASES").unwrap_or_default();
    for archive in crate::cases("onnx", "gz") {
        let unpacked = tempfile::tempdir().unwrap();
        let packed = flate2::read::GzDecoder::new(std::fs::File::open(&archive).unwrap());
        tar::Archive::new(packed).unpack(&unpacked).unwrap();
        let left = Mutex::new(folders(unpacked.path()).flat_map(|top| folders(&top)));
        let verdicts = Mutex::new(Vec::new());
        let next = || left.lock().unwrap().next();
        std::thread::scope(|scope| {
            for _ in 0..std::thread::available_parallelism().map_or(1, usize::from).min(8) {
                scope.spawn(|| {
                    while let Some(case) = next() {
                        let name = case.file_name().unwrap().to_string_lossy().into_owned();
                        if name.contains(&wanted) {
                            let verdict = verdict(&case, &name);
                            verdicts.lock().unwrap().push((name, verdict));
                        }
                    }
                });
            }
        });
        let mut verdicts = verdicts.into_inner().unwrap();
        verdicts.sort();
        let count = |wanted: bool| verdicts.iter().filter(|(_, verdict)| *verdict == Ok(wanted)).count();
        println!("{} of {} cases match, and {} are refused", count(true), verdicts.len(), count(false));
        let failures =
            verdicts.iter().filter_map(|(name, verdict)| Some(format!("{name}: {}\n", verdict.as_ref().err()?)));
        let failures: String = failures.collect();
        assert!(failures.is_empty() && count(true) > 0, "{}:\n{failures}", archive.display());
    }
}
