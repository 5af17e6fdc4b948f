//! A launch commits all of its updates or none, and no failure hides (hazards 16 and 23).

use std::mem::forget;

use refrain::optim::{Optimizer, Sgd};
use refrain::{DType, Engine, Error, Graph, Init, Result, Run, Step, Tensor};

use crate::support::{engine, slow_zero};

type Lookup = for<'g> fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g>;

#[test]
fn h16_a_bad_index_is_an_error_and_changes_nothing() {
    let lookups: [(&str, Lookup); 6] = [
        ("index_select", |table, indices| table.index_select(0, indices)),
        ("gather", |table, indices| table.gather(0, indices.unsqueeze(1))),
        ("scatter_add", |table, indices| table.scatter_add(0, indices.unsqueeze(1), table)),
        ("index_add", |table, indices| table.index_add(0, indices, table.slice(0, ..3))),
        ("cross_entropy", |table, indices| table.t().cross_entropy(indices)),
        ("one_hot", |table, indices| indices.one_hot(10) * table.t()),
    ];
    for (name, lookup) in lookups {
        let g = Graph::new();
        let engine = engine();
        let table = g.param("table", DType::F32, [10, 3], Init::Normal { mean: 0.0, std: 1.0 });
        let indices = g.input("shifted", DType::I64, [3]) - 1;
        Sgd::new(0.1).minimize((lookup(table.get(), indices) + g.uniform(DType::F32, [])).square().sum_all());
        let mut step = engine.capture(&g).unwrap();
        let state = || (engine.read::<f32>("table").unwrap(), engine.read::<i64>("refrain.draws").unwrap());
        for bad in [10, -1, 1 << 40, i64::MIN] {
            let before = state();
            step.feed("shifted", &[1, 2, bad.wrapping_add(1)]).unwrap();
            let run = step.replay().unwrap();
            let Err(Error::IndexOutOfRange { node, position: 2, index, bound: 10, launch, .. }) = run.wait() else {
                panic!("{name} took {bad}")
            };
            assert!(node.contains(name) && node.contains("failures.rs"), "{node}");
            assert_eq!((index, launch, state()), (bad, run.number(), before.clone()));

            step.feed("shifted", &[1_i64, 2, 3]).unwrap();
            step.replay().unwrap().wait().unwrap();
            assert_ne!(state().0, before.0);
        }
    }
}

#[test]
fn h16_the_first_recorded_check_and_its_first_position_are_reported() {
    const N: usize = 200_000;
    let g = Graph::new();
    let table = g.arange(5);
    let indices = g.input("indices", DType::I64, [N]);
    // The later check is ready sooner, and neither lookup is used.
    _ = table.index_select(0, indices + slow_zero(&g).cast(DType::I64));
    _ = table.index_select(0, indices - 100);
    let mut step = engine().capture(&g).unwrap();
    for first in [N - 1, 77_777, 0] {
        step.feed("indices", &(0..N).map(|i| if i < first { 0 } else { i as i64 + 5 }).collect::<Vec<_>>()).unwrap();
        let Err(Error::IndexOutOfRange { position, index, .. }) = step.replay().unwrap().wait() else { panic!() };
        assert_eq!((position, index), (first, first as i64 + 5));
    }
}

#[test]
fn dividing_an_integer_by_zero_fails_the_launch() {
    let g = Graph::new();
    g.output("y", g.arange(3).floor_divide(g.input("divisor", DType::I64, [3])));
    let mut step = engine().capture(&g).unwrap();
    step.feed("divisor", &[1_i64, 0, 1]).unwrap();
    assert!(matches!(step.replay().unwrap().vec::<i64>("y"), Err(Error::DivisionByZero { position: 1, .. })));
}

/// Two slow steps that each count their launches. Only `a` has a check.
struct Pair {
    engine: Engine,
    a: Step,
    b: Step,
}

impl Pair {
    fn new() -> Self {
        let engine = engine();
        let [a, b] = ["a", "b"].map(|name| {
            let g = Graph::new();
            let count = g.state(name, DType::F32, [], Init::Zeros);
            let one = if name == "a" {
                g.ones(DType::F32, [2]).index_select(0, g.input("index", DType::I64, []))
            } else {
                g.ones(DType::F32, [])
            };
            count.set(count + one + slow_zero(&g));
            engine.capture(&g).unwrap()
        });
        Self { engine, a, b }
    }

    fn replay_a(&mut self, index: i64) -> Result<Run> {
        self.a.feed("index", &[index])?;
        self.a.replay()
    }

    fn counts(&self) -> [f32; 2] {
        ["a", "b"].map(|name| self.engine.read(name).unwrap()[0])
    }

    /// A good launch of each, a bad one of `a`, and then one more of `b` and of `a`, if the host gets
    /// that far before it sees the failure. Returns the runs, and that error.
    fn queue_around_a_failure(&mut self) -> (Vec<Run>, Result<()>) {
        let mut runs = Vec::new();
        let queued = [Some(0), None, Some(2), None, Some(0)].into_iter().try_for_each(|index| {
            runs.push(if let Some(index) = index { self.replay_a(index) } else { self.b.replay() }?);
            Ok(())
        });
        (runs, queued)
    }
}

fn is_the_failure<T>(result: &Result<T>, number: u64) -> bool {
    matches!(result, Err(Error::IndexOutOfRange { index: 2, launch, .. }) if *launch == number)
}

#[test]
fn h23_nothing_commits_behind_a_failure_whose_run_is_forgotten() {
    let mut pair = Pair::new();
    for round in 0..20_u8 {
        let (runs, queued) = pair.queue_around_a_failure();
        let bad = runs[2].number();
        let launched = runs.len();
        runs.into_iter().for_each(forget);
        assert!(is_the_failure(&queued.clone().and_then(|()| pair.engine.sync()), bad));
        assert_eq!(pair.counts(), [f32::from(2 * round + 1); 2]);

        // A step that lost a launch says so once.
        if launched > 3 {
            assert!(
                matches!(pair.b.replay(), Err(Error::Discarded { launch, failed, .. }) if (launch, failed) == (bad + 1, bad))
            );
        }
        if queued.is_ok() || launched == 3 {
            assert!(matches!(pair.replay_a(0), Err(Error::Discarded { launch, .. }) if launch == bad));
        }
        pair.replay_a(0).and_then(|_| pair.b.replay()).unwrap();
        assert_eq!(pair.counts(), [f32::from(2 * round + 2); 2]);
    }
}

#[test]
fn h23_kept_runs_tell_their_own_fate() {
    let mut pair = Pair::new();
    let (runs, _) = pair.queue_around_a_failure();
    for _ in 0..2 {
        assert!(runs[3..].iter().all(|run| matches!(run.wait(), Err(Error::Discarded { failed: 3, .. }))));
        assert!(is_the_failure(&runs[2].wait(), 3));
        assert!(runs[..2].iter().all(|run| run.wait().is_ok()));
    }
    pair.replay_a(1).and_then(|_| pair.b.replay()).unwrap();
    assert_eq!(pair.counts(), [2.0; 2]);
}

#[test]
fn h23_the_engine_returns_the_error_and_does_nothing_else() {
    let calls: [fn(&Engine) -> Result<()>; 6] = [
        Engine::sync,
        |engine| engine.read::<f32>("b").map(drop),
        |engine| engine.write("b", &[9.0_f32]),
        |engine| engine.seed(9),
        |engine| engine.save("absent/unwritten"),
        |engine| engine.load("absent/unread"),
    ];
    let mut pair = Pair::new();
    for call in calls {
        let bad = pair.replay_a(2).unwrap();
        assert!(is_the_failure(&call(&pair.engine), bad.number()));
        assert_eq!(pair.counts(), [0.0; 2]);
        assert_eq!(pair.engine.read::<i64>("refrain.seed").unwrap(), [0]);
        assert!(matches!(pair.replay_a(0), Err(Error::Discarded { .. })));
    }
    let bad = pair.replay_a(2).unwrap().number();
    drop(pair.a);
    assert!(is_the_failure(&pair.engine.sync(), bad), "the error outlives its step");
}

#[test]
fn h23_a_loop_that_never_waits_still_stops() {
    let mut pair = Pair::new();
    let stopped = (0..100).try_for_each(|i| pair.replay_a(if i == 7 { 2 } else { 0 }).map(drop));
    assert!(is_the_failure(&stopped, 8));
    assert_eq!(pair.counts()[0], 7.0);
    pair.a.replay().expect("the refused replay left its input fed").wait().unwrap();
}

#[test]
fn h23_a_step_hears_of_its_failure_when_another_thread_got_the_error() {
    let mut pair = Pair::new();
    pair.replay_a(2).unwrap();
    assert!(is_the_failure(&std::thread::scope(|scope| scope.spawn(|| pair.engine.sync()).join().unwrap()), 1));
    let Err(Error::Discarded { launch: 1, failed: 1, cause, .. }) = pair.replay_a(0) else { panic!() };
    assert!(is_the_failure(&Err::<(), _>(*cause), 1));
    pair.replay_a(0).unwrap().wait().unwrap();
}
