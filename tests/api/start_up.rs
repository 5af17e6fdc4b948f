//! Settings are fixed once per process, so these tests start processes of their own.

#![cfg(feature = "cli")]

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;

use refrain::{Config, CustomOp, DType, Device, Engine, Error, Graph};

use crate::command::program;
use crate::support::{child, engine, passes, refused, role};

fn arguments(words: &[&str]) -> Vec<OsString> {
    words.iter().map(OsString::from).collect()
}

fn stderr(command: &mut std::process::Command) -> (std::process::ExitStatus, String) {
    let output = command.output().unwrap();
    (output.status, String::from_utf8_lossy(&output.stderr).into_owned())
}

#[test]
fn one_of_many_threads_fixes_the_settings_and_the_last_source_wins() {
    if role().is_none() {
        let mut command = child("start_up::one_of_many_threads_fixes_the_settings_and_the_last_source_wins", "");
        return passes(command.env("REFRAIN_MEMORY_BUDGET", "1 KiB").env("REFRAIN_THREADS", "5"));
    }
    refused(Config::new().threads(0).init(), "Config::threads cannot be \"0\"");
    let mut args = arguments(&[
        "program",
        "--refrain-memory-budget",
        "2MB",
        "--fast",
        "--refrain-device=CPU",
        "--",
        "--refrain-log",
    ]);
    let config = Config::new().memory_budget(5).args(&mut args).unwrap();
    assert_eq!(args, arguments(&["program", "--fast", "--", "--refrain-log"]));
    let firsts = std::thread::scope(|scope| {
        [(); 8].map(|()| scope.spawn(|| config.clone().init().unwrap())).map(|thread| thread.join().unwrap())
    });
    assert_eq!(firsts.iter().filter(|&&is_first| is_first).count(), 1);
    assert!(!Config::new().memory_budget(1).device("nothing").init().unwrap());

    let engine = engine();
    assert!(*engine.device() == Device::cpu() && engine.zeros(DType::U8, [1_900_000]).is_ok());
    assert!(matches!(engine.zeros(DType::U8, [2_000_000]), Err(Error::OutOfMemory { .. })));
    // A thread names itself once it runs, so the count is waited for.
    let team = || {
        let names = std::fs::read_dir("/proc/self/task")
            .unwrap()
            .flat_map(|task| std::fs::read_to_string(task?.path().join("comm")));
        names.filter(|name| name.starts_with("refrain-cpu")).count()
    };
    let is_complete = (0..2000).any(|_| {
        std::thread::sleep(std::time::Duration::from_millis(5));
        team() == 4
    });
    assert!(is_complete, "four threads help the queue's, not {}", team());
}

#[test]
fn a_bad_value_is_an_error_that_names_it() {
    let bad = [
        ("REFRAIN_DEVICES", "0,one"),
        ("REFRAIN_DEVICES", "cuda:"),
        ("REFRAIN_DEVICES", "cdua:1"),
        ("REFRAIN_THREADS", "0"),
        ("REFRAIN_THREADS", "1000000"),
        ("REFRAIN_SIMD", "sse9"),
        ("REFRAIN_LOG", "loud"),
        ("REFRAIN_MEMORY_BUDGET", "-1"),
        ("REFRAIN_MEMORY_BUDGET", "99999999999TiB"),
        ("REFRAIN_SIGNAL_REPORT", "maybe"),
        ("REFRAIN_TRACE_BUFFERS", "257"),
    ];
    if let Some(words) = role() {
        refused(Device::best(), &words);
        return refused(Engine::new(Device::cpu()), &words);
    }
    for (variable, value) in bad {
        let words = format!("{variable} cannot be {value:?}");
        passes(child("start_up::a_bad_value_is_an_error_that_names_it", &words).env(variable, value));
        let flag = format!("--{}", variable.to_lowercase().replace('_', "-"));
        let (status, text) = stderr(program().args(["devices", &flag, value]));
        assert!(status.code() == Some(2) && text.contains(&format!("{flag} cannot be {value:?}")), "{text}");
    }
    for (flag, words) in [("--refrain-thread=2", "did you mean --refrain-threads?"), ("--refrain-log", "needs a value")]
    {
        let mut args = arguments(&["--refrain-threads=2", flag]);
        refused(Config::new().args(&mut args), words);
        assert_eq!(args.len(), 2);
    }
}

#[test]
fn with_no_gpu_selected_it_warns_once_and_takes_the_cpu() {
    if role().is_some() {
        refused(Device::cuda(0), "REFRAIN_DEVICES does not select it");
        return assert_eq!([Device::best().unwrap(), Device::best().unwrap()], [Device::cpu(), Device::cpu()]);
    }
    let mut command = child("start_up::with_no_gpu_selected_it_warns_once_and_takes_the_cpu", "");
    let (status, text) = stderr(command.env("REFRAIN_DEVICES", "-1").env_remove("REFRAIN_DEVICE"));
    assert!(
        status.success()
            && text.matches("running on the CPU").count() == 1
            && text.contains("negative device number -1"),
        "{text}"
    );
}

#[test]
fn the_log_shows_each_allocation() {
    if role().is_some() {
        return assert!(engine().pinned::<u8>([12_288]).is_ok());
    }
    let log = |level| stderr(child("start_up::the_log_shows_each_allocation", "").env("REFRAIN_LOG", level)).1;
    let text = log("TRACE");
    for (event, bytes) in [("reserve", 1 << 20), ("allocate", 12_288), ("free", 12_288), ("release", 1 << 20)] {
        let words = [format!("refrain::memory: {event} place=Pinned"), format!("bytes={bytes}")];
        assert_eq!(text.lines().filter(|line| words.iter().all(|word| line.contains(word))).count(), 1, "{text}");
    }
    assert!(!log("warn").contains("refrain::memory"));
}

fn handlers() -> [usize; 6] {
    [libc::SIGSEGV, libc::SIGILL, libc::SIGFPE, libc::SIGABRT, libc::SIGBUS, libc::SIGTERM].map(|signal| {
        // SAFETY: it only reads the action.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            action.sa_sigaction
        }
    })
}

#[inline(never)]
fn the_culprit(fate: &str, depth: u64) -> u64 {
    // SAFETY: the process is meant to die here.
    unsafe {
        match fate {
            "overflow" if depth < u64::MAX => return std::hint::black_box([the_culprit(fate, depth + 1); 64])[7],
            "fault" => std::hint::black_box(64 as *mut u64).write_volatile(1),
            "abort" => std::process::abort(),
            signal => _ = libc::raise(signal.parse().unwrap()),
        }
    }
    std::hint::black_box(depth)
}

#[test]
fn a_fatal_signal_is_reported_on_request_and_still_kills() {
    const TEST: &str = "start_up::a_fatal_signal_is_reported_on_request_and_still_kills";
    if let Some(role) = role() {
        // SAFETY: it only keeps this process from leaving a core file.
        unsafe { libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 }) };
        let before = handlers();
        let (mode, fate) = role.split_once(' ').unwrap();
        let engine = Engine::new(Device::cpu()).unwrap();
        let g = Graph::new();
        let fate = fate.to_owned();
        assert_eq!(handlers() == before, mode == "default");
        if mode == "off" {
            refrain::set_signal_report(true);
            refrain::set_signal_report(false);
            assert_eq!(handlers(), before);
        }
        let op = CustomOp::new("fatal", move |_, y| y[0].as_mut_slice().map(|y| y[0] = the_culprit(&fate, 0) as i64));
        g.output("doomed", g.custom(&op.output(DType::I64, []), &[])[0]);
        return engine.capture(&g).unwrap().replay().unwrap().wait().unwrap();
    }
    let raised =
        [(libc::SIGILL, "SIGILL"), (libc::SIGFPE, "SIGFPE"), (libc::SIGBUS, "SIGBUS"), (libc::SIGTERM, "SIGTERM")];
    let caused = [
        ("fault", libc::SIGSEGV, "at address 0x40"),
        ("overflow", libc::SIGSEGV, "SIGSEGV"),
        ("abort", libc::SIGABRT, "SIGABRT"),
    ];
    let raised = raised.map(|(signal, words)| (signal.to_string(), signal, words));
    for (fate, signal, words) in
        caused.map(|(fate, signal, words)| (fate.to_owned(), signal, words)).into_iter().chain(raised)
    {
        let (status, text) = stderr(child(TEST, &format!("on {fate}")).env("REFRAIN_SIGNAL_REPORT", "1"));
        let step = format!("launch 1: step 1 on cpu, captured at {}", file!());
        let parts = [words, "refrain: fatal signal", " UTC", "\"refrain-queue\"", &step, "[\"doomed\"]"];
        assert!(status.signal() == Some(signal) && parts.iter().all(|part| text.contains(part)), "{status} {text}");
        assert_eq!(text.contains("the_culprit"), fate != "overflow", "{text}");
    }
    for (mode, variable) in [("default", ""), ("off", "1")] {
        let (status, text) =
            stderr(child(TEST, &format!("{mode} {}", libc::SIGTERM)).env("REFRAIN_SIGNAL_REPORT", variable));
        assert!(status.signal() == Some(libc::SIGTERM) && !text.contains("fatal signal"), "{status} {text}");
    }
}
