//! Tests that need a second process. Each runs itself again as a child, and tells the child its role.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use refrain::inspect::{Dump, Format, Stage};
use refrain::nn::{Embedding, Layer, Linear};
use refrain::optim::{Adam, Optimizer};
use refrain::{DType, Device, Engine, Error, Execution, Graph, Init};

use crate::checkpoints::{saved, train, training_step};
use crate::support::{child, engine, passes, role, run_once, skip};

#[test]
fn h4_a_run_resumed_in_a_new_process_has_the_bits_of_an_unbroken_one() {
    let engine = engine();
    if let Some(path) = role() {
        engine.load(&path).unwrap();
        train(&engine, 5);
        return engine.save(&path).unwrap();
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    engine.seed(3).unwrap();
    train(&engine, 5);
    engine.save(file.path()).unwrap();
    passes(&mut child(
        "processes::h4_a_run_resumed_in_a_new_process_has_the_bits_of_an_unbroken_one",
        file.path().to_str().unwrap(),
    ));
    train(&engine, 5);
    assert!(std::fs::read(file.path()).unwrap() == saved(&engine));
}

/// Two large variables that are equal after every launch.
fn equal_variables(engine: &Engine) -> refrain::Step {
    let g = Graph::new();
    ["a", "b"]
        .map(|name| g.state(name, DType::I64, [200_000], Init::Zeros))
        .iter()
        .for_each(|twin| twin.set(*twin + 1));
    engine.capture(&g).unwrap()
}

#[test]
fn a_process_that_is_killed_while_it_saves_leaves_a_whole_checkpoint() {
    let engine = engine();
    let mut step = equal_variables(&engine);
    if let Some(path) = role() {
        engine.load(&path).unwrap();
        loop {
            step.replay().and_then(|_| engine.save(&path)).unwrap();
            println!("saved");
        }
    }
    let directory = tempfile::tempdir().unwrap();
    let mut random = fastrand::Rng::with_seed(0);
    let path = directory.path().join("run.safetensors");
    engine.save(&path).unwrap();
    let mut last = 0;
    let mut interrupted = 0;
    for _ in 0..50 {
        let mut saver = child(
            "processes::a_process_that_is_killed_while_it_saves_leaves_a_whole_checkpoint",
            path.to_str().unwrap(),
        )
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
        let mut lines = BufReader::new(saver.stdout.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().ends_with("saved")));
        std::thread::sleep(std::time::Duration::from_micros(random.u64(..20_000)));
        saver.kill().and_then(|()| saver.wait()).unwrap();

        engine.load(&path).unwrap();
        let [a, b] = ["a", "b"].map(|name| engine.read::<i64>(name).unwrap());
        assert!(a == b && a[0] > last && a.iter().all(|&count| count == a[0]));
        let files = directory.path().read_dir().unwrap().count();
        assert!(files <= 2, "stray files do not pile up");
        last = a[0];
        interrupted += files - 1;
    }
    assert!(interrupted > 0, "some kills came in the middle of a save");
}

#[test]
fn a_disk_that_takes_no_more_is_named_and_the_old_checkpoint_stays() {
    let engine = engine();
    let mut step = equal_variables(&engine);
    if let Some(path) = role() {
        // SAFETY: both calls only change settings of this process, which runs this test alone.
        unsafe {
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
            libc::setrlimit(libc::RLIMIT_FSIZE, &libc::rlimit { rlim_cur: 2 << 20, rlim_max: 2 << 20 });
        }
        step.replay().unwrap();
        assert!(
            matches!(engine.save(&path), Err(Error::Io { kind: std::io::ErrorKind::FileTooLarge, path: named, .. }) if named == Path::new(&path))
        );
        step.replay().unwrap();
        return assert_eq!(engine.read::<i64>("a").unwrap()[0], 2);
    }
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("run.safetensors");
    engine.save(&path).unwrap();
    passes(&mut child(
        "processes::a_disk_that_takes_no_more_is_named_and_the_old_checkpoint_stays",
        path.to_str().unwrap(),
    ));
    assert!(std::fs::read(&path).unwrap() == saved(&engine) && directory.path().read_dir().unwrap().count() == 1);
}

#[test]
fn after_a_fork_every_call_says_that_the_device_is_lost() {
    if role().is_none() {
        return passes(&mut child("processes::after_a_fork_every_call_says_that_the_device_is_lost", ""));
    }
    let directory = tempfile::tempdir().unwrap();
    let engine = engine();
    let mut step = training_step(&engine).unwrap();
    let path = directory.path().join("unwritten");
    let mut status = 1;
    let run = step.replay().unwrap();
    // SAFETY: the forked process only makes calls that refuse at once, and then exits.
    unsafe {
        let forked = libc::fork();
        if forked == 0 {
            let results = [
                run.wait(),
                step.replay().map(drop),
                step.set("x", 1),
                engine.sync(),
                engine.save(&path),
                engine.capture(&Graph::new()).map(drop),
            ];
            drop((run, step, engine));
            libc::_exit(results.iter().filter(|result| !matches!(result, Err(Error::DeviceLost { .. }))).count() as i32);
        }
        libc::waitpid(forked, &mut status, 0);
    }
    assert!(status == 0 && !path.exists() && run.wait().is_ok());
}

#[test]
fn h19_the_same_program_gives_the_same_bits() {
    let trained = |execution| {
        let g = Graph::new();
        let engine = engine();
        let rows = (g.uniform(DType::F32, [65_536]) * 8).cast(DType::I64);
        let hidden = Linear::new("fc", 4, 4).forward(Embedding::new("table", 8, 4).forward(rows));
        Adam::new(0.01).minimize((hidden * g.uniform(DType::F32, [65_536, 4])).square().mean_all());
        let mut step = engine.capture_with(&g, execution).unwrap();
        (0..100).for_each(|_| drop(step.replay().unwrap()));
        saved(&engine)
    };
    if let Some(path) = role() {
        return std::fs::write(path, trained(Execution::Graph)).unwrap();
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    // On the CPU, not even the number of threads matters.
    passes(
        child("processes::h19_the_same_program_gives_the_same_bits", file.path().to_str().unwrap())
            .env("RAYON_NUM_THREADS", "3"),
    );
    let theirs = std::fs::read(file.path()).unwrap();
    assert!(theirs == trained(Execution::Graph) && theirs == trained(Execution::Stream));
}

fn layers(count: usize) -> Graph {
    let g = Graph::new();
    let x = g.state("x", DType::F32, [8, 16], Init::Constant(1.0)).get();
    g.output(
        "y",
        (0..count).fold(x, |x, i| Linear::new(format!("fc\"{i}<{{é}}>"), 16, 16).forward(x).layer_norm(1e-5).tanh()),
    );
    g
}

#[test]
fn h22_dumps_are_the_same_in_every_process() {
    let dumps = || {
        let settings = [
            (Stage::Graph, Format::Dot),
            (Stage::Plan, Format::Dot),
            (Stage::Plan, Format::Text),
            (Stage::Kernels, Format::Text),
        ];
        settings.map(|(stage, format)| Dump::new(stage).format(format).render(&layers(3)).unwrap()).concat()
    };
    if let Some(path) = role() {
        return std::fs::write(path, dumps()).unwrap();
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    passes(&mut child("processes::h22_dumps_are_the_same_in_every_process", file.path().to_str().unwrap()));
    assert!(std::fs::read_to_string(file.path()).unwrap() == dumps());
}

#[test]
fn h22_equal_kernels_compile_once_and_a_damaged_entry_is_rebuilt() {
    if let Some(count) = role() {
        return assert!(
            run_once(&layers(count.parse().unwrap())).vec::<f32>("y").unwrap().iter().all(|y| y.abs() < 1.0)
        );
    }
    let cache = tempfile::tempdir().unwrap();
    let has_gpu = Device::best().unwrap() != Device::cpu();
    let builder = |count: &str| {
        let mut command = child("processes::h22_equal_kernels_compile_once_and_a_damaged_entry_is_rebuilt", count);
        command.env("REFRAIN_CACHE", cache.path()).env("REFRAIN_CROSS_COMPILE", if has_gpu { "" } else { "sm_90" });
        command
    };
    if !has_gpu && String::from_utf8_lossy(&builder("1").output().unwrap().stderr).contains("LibraryNotFound") {
        return skip("the kernel cache, which needs NVRTC");
    }
    // An entry that is written again gets a new inode.
    let build = |count: &str| {
        passes(&mut builder(count));
        let entries = cache.path().read_dir().unwrap().map(Result::unwrap);
        entries
            .map(|entry| {
                (entry.path(), (std::os::unix::fs::DirEntryExt::ino(&entry), std::fs::read(entry.path()).unwrap()))
            })
            .collect::<std::collections::BTreeMap<_, _>>()
    };
    let first = build("1");
    assert!(!first.is_empty() && build("48") == first && build("48") == first);
    let (path, (_, bytes)) = first.first_key_value().unwrap();
    std::fs::write(path, &bytes[..bytes.len() / 2]).unwrap();
    assert!(build("48")[path].1 == *bytes);
}

/// Builds a stand-in for the driver, in which `cuInit` finds no GPU.
fn mock_driver(directory: &Path, version: u32) {
    let calls = [
        "cuStreamBeginCaptureToGraph",
        "cuStreamGetCaptureInfo_v3",
        "cuGraphConditionalHandleCreate",
        "cuGraphAddNode_v2",
        "cuGraphNodeGetDependencies_v2",
        "cuGraphNodeGetDependentNodes_v2",
        "cuInit",
        "cuGetErrorString",
    ];
    let failing: String = calls.iter().map(|call| format!("int {call}(void) {{ return 100; }}\n")).collect();
    std::fs::write(
        directory.join("mock.c"),
        format!("{failing}int cuDriverGetVersion(int* v) {{ *v = {version}; return 0; }}"),
    )
    .unwrap();
    assert!(
        Command::new("cc")
            .current_dir(directory)
            .args(["-shared", "-fPIC", "-o", "libcuda.so", "mock.c"])
            .status()
            .unwrap()
            .success()
    );
}

/// The search for NVRTC and cuBLASLt has its own tests, in `src/backend/cuda/libraries.rs`.
#[test]
fn h21_without_a_usable_driver_everything_else_works() {
    if let Some(role) = role() {
        match Device::cuda(0) {
            Err(Error::DriverNotFound { .. }) => assert_eq!(role, "13000"),
            Err(Error::VersionMismatch { found, .. }) => assert_eq!((role.as_str(), found.as_str()), ("11080", "11.8")),
            other => panic!("{other:?}"),
        }
        assert!(Dump::new(Stage::Kernels).render(&layers(1)).unwrap().contains("__global__"));
        let g = Graph::new();
        g.output("sum", g.state("one", DType::I64, [], Init::Constant(1.0)) + 2);
        return assert_eq!((Device::best().unwrap(), run_once(&g).item::<i64>("sum").unwrap()), (Device::cpu(), 3));
    }
    for version in [13000, 11080] {
        let directory = tempfile::tempdir().unwrap();
        mock_driver(directory.path(), version);
        let mut command = child("processes::h21_without_a_usable_driver_everything_else_works", &version.to_string());
        passes(command.env("LD_LIBRARY_PATH", directory.path()).env_remove("REFRAIN_DEVICE"));
    }
}
