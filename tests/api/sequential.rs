//! Threads do random things to one engine, and what they saw must fit one sequential history.
//!
//! Every step mixes a number into the shared variable `hash`, in a way that depends on the order.
//! Launch numbers give that order, and each launch outputs the hash that it read.

use std::collections::BTreeMap;
use std::sync::{Mutex, RwLock};

use refrain::{DType, Engine, Error, Execution, Graph, Init, Run, Step};

use crate::support::{engine, slow_zero};

const MODULUS: i64 = 1_000_000_007;

fn mix(hash: i64, number: i64) -> i64 {
    (hash * 31 + number) % MODULUS
}

/// Kinds 1 and 2 fail on a negative number, and kind 3 leaves odd numbers out.
fn capture(engine: &Engine, kind: usize, execution: Execution) -> Step {
    let g = Graph::new();
    let hash = g.state("hash", DType::I64, [], Init::Zeros);
    let number =
        if kind == 2 { g.input("number", DType::I64, [5000]).amin_all() } else { g.scalar("number", DType::I64) };
    g.output("met", hash);
    let update = || hash.set((hash * 31 + number + slow_zero(&g).cast(DType::I64)) % MODULUS);
    match kind {
        1 => _ = g.arange(1000).index_select(0, number),
        2 => g.require_finite(number.cast(DType::F32).sqrt()),
        _ => {}
    }
    if kind == 3 {
        g.when((number % 2).eq(0), update)
    } else {
        update()
    }
    engine.capture_with(&g, execution).unwrap()
}

enum Event {
    Launch { kind: usize, number: i64, run: Option<Run> },
    Read(i64),
    Write(i64),
}

#[derive(Default)]
struct History {
    /// By the number of the launch that each event is or follows, and then in order.
    events: BTreeMap<(u64, usize), Event>,
    /// The failed launches whose errors some call has returned.
    reported: Vec<u64>,
    /// For each launch, the failures that had been returned before its `replay` was called.
    known_before: BTreeMap<u64, usize>,
}

impl History {
    fn note(&mut self, error: &Error) {
        match *error {
            Error::IndexOutOfRange { launch, .. } | Error::NotFinite { launch, .. } => self.reported.push(launch),
            Error::Discarded { .. } => {}
            ref other => panic!("{other}"),
        }
    }

    fn after_the_last_launch(&mut self, event: Event) {
        let last = self.events.keys().next_back().copied().unwrap_or((0, 0));
        self.events.insert((last.0, last.1 + 1), event);
    }
}

/// Launches share `turn`. Whatever reads or writes the hash takes it alone, only so that the test can
/// tell its place; launches are still in flight then.
fn act(engine: &Engine, history: &Mutex<History>, turn: &RwLock<()>, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut steps = vec![(0, capture(engine, 0, Execution::Graph))];
    let mut in_file = None;
    for _ in 0..150 {
        let action = random.usize(..24);
        let chosen = random.usize(..steps.len());
        let _alone = (action < 4).then(|| turn.write().unwrap());
        let _shared = (action >= 4).then(|| turn.read().unwrap());
        let record = |event| history.lock().unwrap().after_the_last_launch(event);
        let outcome = match (action, in_file) {
            (0, _) => engine.read::<i64>("hash").map(|hash| record(Event::Read(hash[0]))),
            (1, _) => Some(random.i64(0..MODULUS))
                .map(|hash| engine.write("hash", &[hash]).map(|()| record(Event::Write(hash))))
                .unwrap(),
            (2, Some(hash)) => engine.load(file.path()).map(|()| record(Event::Write(hash))),
            (2 | 3, _) => engine.save(file.path()).map(|()| in_file = Some(engine.read::<i64>("hash").unwrap()[0])),
            (4, _) => engine.sync(),
            (5 | 6, _) => {
                let kind = random.usize(..4);
                steps.push((
                    kind,
                    capture(engine, kind, if random.bool() { Execution::Graph } else { Execution::Stream }),
                ));
                Ok(())
            }
            (7, _) if steps.len() > 1 => {
                let removed = steps.swap_remove(chosen);
                if random.usize(..8) == 0 {
                    std::mem::forget(removed)
                }
                Ok(())
            }
            _ => {
                let (kind, step) = &mut steps[chosen];
                let number = if matches!(kind, 1 | 2) && random.usize(..6) == 0 { -1 } else { random.i64(0..1000) };
                if *kind == 2 { step.feed("number", &[number; 5000]) } else { step.set("number", number) }.unwrap();
                let known = history.lock().unwrap().reported.len();
                step.replay().and_then(|run| {
                    let launch = run.number();
                    let fate = random.usize(..8);
                    let waited = if fate == 0 { run.wait() } else { Ok(()) };
                    let run = match fate {
                        1 => (drop(run), None).1,
                        2 => (std::mem::forget(run), None).1,
                        _ => Some(run),
                    };
                    let mut history = history.lock().unwrap();
                    history.events.insert((launch, 0), Event::Launch { kind: *kind, number, run });
                    history.known_before.insert(launch, known);
                    waited
                })
            }
        };
        outcome.unwrap_or_else(|error| history.lock().unwrap().note(&error));
    }
}

/// Every hash that sequential execution could have, with the failure that is stopping it, if any.
/// Where a run was dropped, the test cannot always see whether the error had been returned yet.
fn check(history: History) -> usize {
    let mut worlds: Vec<(i64, Option<u64>)> = vec![(0, None)];
    let mut failures = 0;
    for (&(launch, _), event) in &history.events {
        // A failure stops the engine until it has been returned, and no longer.
        let is_known = |failed: u64| {
            history.known_before.get(&launch).is_some_and(|&known| history.reported[..known].contains(&failed))
        };
        let resumed = worlds
            .iter()
            .filter(|(_, failed)| failed.is_none_or(|failed| history.reported.contains(&failed)))
            .map(|&(hash, _)| hash);
        worlds = match *event {
            Event::Read(seen) => resumed.filter(|&hash| hash == seen).map(|hash| (hash, None)).collect(),
            Event::Write(written) => resumed.map(|_| (written, None)).collect(),
            Event::Launch { kind, number, ref run } => {
                let seen = run.as_ref().map(|run| run.item::<i64>("met"));
                failures += usize::from(matches!(seen, Some(Err(_))));
                let discarded = worlds.iter().copied().filter(|&(_, failed)| match (failed, &seen) {
                    (Some(failed), None) => !is_known(failed),
                    (Some(failed), Some(Err(Error::Discarded { failed: named, .. }))) => {
                        failed == *named && !is_known(failed)
                    }
                    _ => false,
                });
                let ran = resumed.filter_map(|hash| match &seen {
                    None | Some(Err(Error::IndexOutOfRange { .. } | Error::NotFinite { .. })) if number < 0 => {
                        Some((hash, Some(launch)))
                    }
                    Some(seen) if number < 0 || *seen != Ok(hash) => None,
                    _ => Some((if kind == 3 && number % 2 == 1 { hash } else { mix(hash, number) }, None)),
                });
                discarded.chain(ran).collect()
            }
        };
        worlds.sort_unstable();
        worlds.dedup();
        assert!(!worlds.is_empty(), "no sequential history explains launch {launch}, or what follows it");
    }
    failures
}

#[test]
fn random_use_from_several_threads_equals_sequential_execution() {
    let failures = (0..8).map(|seed| {
        let engine = engine();
        let history = Mutex::new(History::default());
        let turn = RwLock::new(());
        std::thread::scope(|scope| {
            let engine = &engine;
            let history = &history;
            let turn = &turn;
            (0..=seed % 4).for_each(|thread| _ = scope.spawn(move || act(engine, history, turn, 10 * seed + thread)));
        });
        let mut history = history.into_inner().unwrap();
        engine.sync().unwrap_or_else(|error| history.note(&error));
        history.after_the_last_launch(Event::Read(engine.read("hash").unwrap()[0]));
        check(history)
    });
    assert!(failures.sum::<usize>() > 20);
}
