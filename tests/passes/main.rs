//! File tests for the compiler's passes. They need no GPU.
//!
//! Each pass has a folder. A case there is a small `.rfn` file, and beside it a `.txt` file with what the pass made of
//! it. A line `# target: cpu`, `# ranks: 2` or `# budget: 4096` changes the defaults, which are `sm_90`, one rank and no budget.
//!
//! `REFRAIN_UPDATE_GRAPHS=1 cargo passes` rewrites the snapshots. Read their diff before you commit it.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use refrain::inspect::{Dump, Stage};
use refrain::{Graph, Target};

const FOLDER: &str = "tests/passes";

/// Each pass's name, and its part of the dump.
fn sections(case: &str) -> Vec<(String, String)> {
    let setting = |key: &str| case.lines().find_map(|line| line.strip_prefix(&format!("# {key}: ")));
    let target = match setting("target").unwrap_or("sm_90") {
        "cpu" => Target::Cpu,
        gpu => Target::Sm(gpu.trim_start_matches("sm_").parse().unwrap()),
    };
    let ranks = setting("ranks").map_or(1, |ranks| ranks.parse().unwrap());
    let dump = Dump::new(Stage::Passes).target(target).ranks(ranks).source_lines(false);
    let dump = dump.memory_budget(setting("budget").map(|bytes| bytes.parse().unwrap()));
    let text = dump.render(&Graph::parse(case).unwrap()).unwrap();
    let named = |section: &str| (section.split([':', '\n']).next().unwrap().to_owned(), format!("== {section}"));
    text.split("\n== ").skip(1).map(named).collect()
}

/// What `pass` makes of a case. If that is no graph, the graph that names its values comes first.
fn snapshot(pass: &str, case: &str) -> String {
    let sections = sections(case);
    let position = sections.iter().position(|(name, _)| name == pass).expect("the pass runs for this target");
    let first_after_graphs = sections.iter().position(|(name, _)| name == "realize").unwrap();
    let own = &sections[position].1;
    if position < first_after_graphs {
        return own.clone();
    }
    let (_, graph) = sections[..first_after_graphs].iter().rfind(|(_, text)| text.lines().count() > 1).unwrap();
    let statements = graph.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with(['=', '#', '@']));
    statements.flat_map(|line| [line, "\n"]).chain(["\n", own]).collect()
}

fn entries(folder: impl AsRef<Path>) -> BTreeSet<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn run_cases(pass: &str) {
    let files = entries(Path::new(FOLDER).join(pass));
    let cases: BTreeSet<_> = files.iter().map(|file| file.with_extension("rfn")).collect();
    assert!(!cases.is_empty(), "`{pass}` has no case");
    let mut differences = String::new();
    for case in cases {
        let found = snapshot(pass, &fs::read_to_string(&case).unwrap_or_else(|_| panic!("{case:?} is missing")));
        let path = case.with_extension("txt");
        if std::env::var_os("REFRAIN_UPDATE_GRAPHS").is_some() {
            fs::write(&path, &found).unwrap();
        }
        let reviewed = fs::read_to_string(&path).unwrap_or_default();
        let diff = similar::TextDiff::from_lines(&reviewed, &found);
        differences += &diff.unified_diff().header(&path.to_string_lossy(), "now").to_string();
    }
    assert!(differences.is_empty(), "if this is right, run with REFRAIN_UPDATE_GRAPHS=1:\n{differences}");
}

macro_rules! passes {
    ($($test:ident)*) => {
        const TESTS: &[&str] = &[$(stringify!($test)),*];
        $(#[test]
        fn $test() {
            run_cases(&stringify!($test).replace('_', "-"));
        })*
    };
}

passes! {
    loops table_writes simplify loop_bodies attention attention_spans cache_reads crop_filters relu_masks layout sliced_rows row_blocks join_sums logit_chunks
    sibling_matmuls pad_matmuls epilogues lower rotary rounded_copies gemv slice_chains activations
    realize commit fuse schedule buckets attention_sums multi_tensor row_fusion horizontal_fusion assemble literals
    recompute in_place place edges pdl
}

#[test]
fn every_pass_has_a_test_and_every_folder_a_pass() {
    let passes: Vec<_> = sections("rfn 1\n%x: f32[] = input\noutput \"x\" = %x\nend\n");
    assert_eq!(Vec::from_iter(passes.iter().map(|(name, _)| name.replace('-', "_"))), TESTS);
    let folders: BTreeSet<_> = entries(FOLDER).into_iter().filter(|entry| entry.is_dir()).collect();
    assert_eq!(folders, passes.iter().map(|(name, _)| Path::new(FOLDER).join(name)).collect());
}
