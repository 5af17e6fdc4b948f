//! The `.rfn` format: what it keeps, what it accepts, and what it says about the rest.

use refrain::inspect::{Check, Dump, Feeds, Stage};
use refrain::{DType, Error, Graph, HostTensor, Init, bf16};

use crate::support::{assert_close, engine, refused, run_once};

const SAMPLE: &str = "tests/samples/graph-v1.rfn";
/// From Python's `math`, and from the generator of `tests/pytorch/generate.py`.
const FUNCTIONS: f64 = 0.09081800344511404;
const NOISE: [f64; 2] = [0.3990464210510254, 0.9722411632537842];

fn text(g: &Graph) -> String {
    Dump::new(Stage::Graph).source_lines(false).render(g).unwrap()
}

#[test]
fn the_coarse_ops_of_version_1_keep_their_meaning() {
    let run = run_once(&Graph::load("tests/samples/graph-v1-coarse.rfn").unwrap());
    let wanted: [(_, &[f64]); 10] = [
        ("sums", &[20., 42., 6000., 8600.]),
        ("back", &[0., 11., 0., 10., 0., 1100., 0., 1000.]),
        ("taps", &[2., 6., 6., 14.]),
        ("mixed", &[4., 6.]),
        ("known", &[3., 1., 3., 0.5]),
        ("dq", &[0., 0.]),
        ("dk", &[-1., 1.]),
        ("dv", &[1.5, 0.5]),
        ("dropped", &[0., 0.]),
        ("patched", &[1., 2., 20., 42., 5., 6., 6000., 8600.]),
    ];
    wanted.into_iter().for_each(|(name, values)| assert_close(name, &run.vec(name).unwrap(), values, 1e-14));
}

#[test]
fn the_grouped_ops_of_version_1_keep_their_meaning() {
    let run = run_once(&Graph::load("tests/samples/graph-v1-groups.rfn").unwrap());
    assert_eq!(run.vec::<f64>("products").unwrap(), [10., 20., 3000., 0.]);
    assert_eq!(run.vec::<f64>("squares").unwrap(), [5., 0., 9.]);
    assert_eq!(run.vec::<f64>("patched").unwrap(), [0., 0., 5., 6., 0., 0.]);
}

#[test]
fn version_1_keeps_its_meaning() {
    let g = Graph::load(SAMPLE).unwrap();
    let engine = engine();
    let mut step = engine.capture(&g).unwrap();
    let mut feeds = Feeds::new(&g).unwrap();
    feeds.feed("x", &HostTensor::new(&[1, 3, 2, 6, 5, 4], [2, 3]).unwrap()).unwrap();
    feeds.feed("row \"ids\"\n", &HostTensor::new(&[2, 2, 0, 1, 0, 3], [3, 2]).unwrap()).unwrap();
    feeds.set("rate", 1.5).unwrap();
    let runs = [0, 1, 2].map(|number| feeds.supply(&mut step, number).and_then(|()| step.replay()).unwrap());
    let rounded = [
        [-2., -1., 0., 2.],
        [-1., 0., 1., 3.],
        [-2., 0., 0., 2.],
        [-1., 0., 0., 2.],
        [-1., -1., 1., 1.],
        [0.5, 1.5, 0.5, 0.5],
        [-2.5, -1.5, -0.5, 1.5],
    ];
    for (name, want) in [
        ("product", &[20., 13., 41., 30.][..]),
        ("flat", &[2., 4., 3., 5., 1., 6.]),
        ("total", &[42.]),
        ("ends", &[1., 3., 4., 6.]),
        ("running", &[1., 4., 6., 6., 11., 15.]),
        ("top", &[1., 2., 0., 1.]),
        ("spread", &[0., 0., 4., 0., 0., 8.]),
        ("functions", &[FUNCTIONS]),
        ("rounded", rounded.as_flattened()),
        ("odd", &[f64::NAN, f64::NAN, 0.]),
        ("small", &[0.5]),
        ("narrow", &[7.; 4]),
        ("places", &[0., 1., 2.]),
        ("copy", &[1., 2., 3., 4., 5., -0.5]),
        ("noise", &NOISE),
        ("same", &[1., 1.]),
    ] {
        assert_close(name, &runs[0].tensor(name).unwrap().to_vec().unwrap(), want, 1e-12);
    }
    assert!(matches!(runs[0].tensor("late"), Err(Error::DeadOutput { .. })) && runs[1].item::<i64>("late") == Ok(2));
    assert!(matches!(runs[2].wait(), Err(Error::IndexOutOfRange { index: 3, bound: 3, .. })));
    assert_eq!(engine.read::<f32>("w").unwrap(), [2., 4., 6., 8., 10., -1.]);
    assert_eq!(text(&Graph::parse(&text(&g)).unwrap()), text(&g));
}

#[test]
fn the_manuals_example_trains() {
    let manual = std::fs::read_to_string("docs/formats.md").unwrap();
    let g = Graph::parse(manual.split("```").nth(1).unwrap().trim_start_matches("text")).unwrap();
    let mut step = engine().capture(&g).unwrap();
    let mut feeds = Feeds::new(&g).unwrap();
    feeds.make_up().unwrap();
    let [first, second] =
        [0, 1].map(|i| feeds.supply(&mut step, i).and_then(|()| step.replay()?.item::<f32>("loss")).unwrap());
    assert!(second < first);
}

#[test]
fn floats_names_and_lines_survive_a_file() {
    let folder = tempfile::tempdir().unwrap();
    let (hostile, _) = crate::dumps::hostile_graph();
    let path = folder.path().join("saved.rfn");
    hostile.save(&path).unwrap();
    for stage in [Stage::Graph, Stage::Plan, Stage::Kernels] {
        assert_eq!(Dump::new(stage).render(&Graph::load(&path).unwrap()), Dump::new(stage).render(&hostile));
    }

    let doubles = [0.1, -0.0, 5e-324, f64::MAX, f64::NEG_INFINITY, 1.0 + f64::EPSILON];
    let singles = [0.1, f32::MIN_POSITIVE / 3.0, 7.038531e-26, 16_777_217.0];
    let g = Graph::new();
    g.output("doubles", g.state("x", DType::F64, [6], Init::values(&doubles)) * 1.0000000000000002);
    g.output("singles", g.constant(&singles, [4]));
    g.output("brains", g.constant(&[bf16::from_bits(1), bf16::MAX], [2]));
    g.output("x", g.full(DType::I64, [], i64::MIN));
    let [before, after] = [&g, &Graph::parse(&text(&g)).unwrap()].map(run_once);
    g.outputs().iter().for_each(|port| assert_eq!(before.tensor(port.name()), after.tensor(port.name())));
}

#[test]
fn files_as_people_save_them_are_the_same_graph() {
    let folder = tempfile::tempdir().unwrap();
    let plain = std::fs::read_to_string(SAMPLE).unwrap();
    let windows = format!("\u{feff}{}", plain.replace('\n', "\r\n"));
    let load = |bytes: Vec<u8>| {
        std::fs::write(folder.path().join("g.rfn"), bytes).unwrap();
        Graph::load(folder.path().join("g.rfn")).map(|g| text(&g))
    };
    let expected = load(plain.clone().into()).unwrap();
    for bytes in [
        windows.clone().into(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        plain.replace('\n', "\r").into(),
        plain.replace(" = ", "\t=\t").replace(", %", ",\u{a0}%").replace("\n  ", "\n\t").into(),
        plain.replace(" = ", "=").replace(", ", ",").replace(": ", ":").into(),
        format!("\n# a title\n\n{}\n \t\n# the end", plain.replace('\n', " # \"a remark\n\n")).into(),
        plain.trim_end().into(),
    ] {
        assert_eq!(load(bytes).unwrap(), expected);
    }
    let latin1 = plain.chars().map(|character| character as u8).collect();
    for (bytes, cause) in [
        (latin1, "line 14 is not UTF-8"),
        (vec![b'r', 0, b'f', 0], "binary"),
        (vec![0xff, 0xfe, 0], "damaged"),
        (vec![0xff, 0xfe, 0, 0, b'r', 0, 0, 0], "UTF-32"),
        (b"rfn 1\n\x1b[32m# green\nend".into(), "colour codes"),
    ] {
        assert!(load(bytes).unwrap_err().to_string().contains(cause), "{cause}");
    }
    assert!(Graph::load(folder.path()).unwrap_err().to_string().contains("not a regular file"));
}

#[test]
fn an_error_shows_the_line_with_a_caret() {
    let error = Graph::parse("rfn 1\n%input: f32[2] = input\n\toutput \"é漢\" = %inptu\nend").unwrap_err();
    let expected = "<text>:3:16: no line above defines this; did you mean `%input`?\n\
                    3 |  output \"é漢\" = %inptu\n  |                 ^^^^^^";
    assert_eq!(error.to_string(), expected);

    let many = "1, ".repeat(17);
    for (line, marked, cause) in [
        ("%y = exxp %x", "exxp", "did you mean `exp`?"),
        ("%y = add %x, %i", "add", "two operands of one number type that broadcast, but has (f32[2, 3], i64[2])"),
        ("%y: f32[3] = exp %x", "exp", "to give f32[3]"),
        ("%y = add %i, 0.5", "0.5", "a whole number"),
        ("%y = add %x, 1e39", "1e39", "does not fit f32"),
        ("%y = add %x, 1,5", "add", "a number, a number"),
        ("%y = add %x 1", "1", "a comma"),
        ("%y = reshape %x", "reshape", "needs the type of its result"),
        ("%y = sum %x", "sum", "needs `axes=..`"),
        ("%y = sum %x axes=[2]", "[2]", "no axis 2"),
        ("%y = sum %x axes=[1, 0]", "[1, 0]", "neighbouring"),
        ("%y = exp %x axis=1", "axis", "no such setting"),
        ("%y = cumsum %x axis=1 axis=0", "axis", "too many"),
        ("%y: f32[2, 2] = slice %x axis=1 start=2", "slice", "stays within it"),
        ("%y: f32[2, 2] = slice %x axis=1 step=9223372036854775807", "slice", "stays within it"),
        ("%x = exp %x", "%x", "defined twice"),
        ("%y: f32[2, 3] = input name=\"x\"", "%y", "given twice"),
        ("%y: f33[2] = input", "f33", "the types are"),
        ("%y: f32[-1] = input", "-1", "whole number"),
        (&format!("%y: f32[{many}] = input"), "1", "at most 16 axes"),
        ("%y: f32[4294967296, 4294967296] = input", "input", "2^40 elements"),
        ("%y: f32[2] = scalar", "scalar", "`[]`"),
        ("%y: f32[2] = constant values=[1]", "[1]", "1 values do not fill"),
        ("%y: f32[2] = constant values=[[1], [2]]", "[", "do not nest"),
        ("%y: i64[] = param", "param", "only floats are trained"),
        ("%y: i64[] = state name=\"refrain.seed\"", "state", "keeps for itself"),
        ("%y: f32[] = state value=1 std=1", "std", "no such setting"),
        ("%y: f32[] = state mean=1", "state", "needs `std=..`"),
        ("%y: i64[] = state value=9007199254740993", "9007199254740993", "53 significant bits"),
        (&format!("@ call in \"{}\"", "a/".repeat(1000)), "call", "at most 1024 bytes"),
        ("set %x = %x", "%x", "`param`, `state` or `data`"),
        ("output y = %x", "y", "double quotes"),
        ("output “y” = %x", "“", "expected a name"),
        ("output \"y = %x", "\"", "no closing quote"),
        ("output \"\\q\" = %x", "\"\\q\"", "escapes"),
        ("output \"y\" = %x if=%i", "%x", "bool"),
        ("fail_if %x message=\"\"", "%x", "bool"),
        ("y = exp %x", "y", "starts with `%name`"),
        ("end end", "e", "end of the line"),
    ] {
        let error =
            Graph::parse(&format!("rfn 1\n%x: f32[2, 3] = input\n%i: i64[2] = input\n{line}\nend")).unwrap_err();
        let Error::Syntax { line: 4, column, reason, excerpt, .. } = &error else { panic!("{error}") };
        let under: String = line.chars().skip(column - 1).take(excerpt.matches('^').count()).collect();
        assert!(under == marked && reason.contains(cause), "{error}");
    }
    for (text, cause) in [
        ("", "empty"),
        ("%x: f32[] = input", "starts with `rfn 1`"),
        ("rfn 2\nend", "newer Refrain"),
        ("rfn 1\n%x: f32[] = input\n", "cut short"),
        ("rfn 1\nend\nrfn 1\nend", "only comments"),
        (&"\n".repeat(5 << 20), "4194304 lines"),
        (&format!("rfn 1\n%x: f32{} = input", "[".repeat(1 << 20)), "do not nest"),
    ] {
        let message = Graph::parse(text).unwrap_err().to_string();
        assert!(message.contains(cause) && message.len() < 400, "{message}");
    }
}

/// Whatever still parses has to plan, print and run correctly. `REFRAIN_MUTATIONS` tries more.
#[test]
fn no_mutation_of_a_file_panics() {
    let source = std::fs::read_to_string(SAMPLE).unwrap();
    let pieces: Vec<_> = source.split_inclusive([' ', '\n', '[', ']', ',', '=']).collect();
    let extras = [
        "0",
        "1",
        "-1",
        "7",
        "99999999999",
        "18446744073709551615",
        "é",
        "\"",
        "\\",
        "\u{feff}",
        "\r",
        "#",
        "[]",
        "\0",
    ];
    let mut parsed = 0;
    for seed in 0..std::env::var("REFRAIN_MUTATIONS").map_or(4000, |count| count.parse().unwrap()) {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut mutant = pieces.iter().map(|piece| piece.to_string()).collect::<Vec<_>>();
        for _ in 0..random.usize(1..3) {
            let place = random.usize(..pieces.len());
            let (word, end) = pieces[place].split_at(pieces[place].len() - 1);
            let alike: Vec<_> = pieces
                .iter()
                .filter(|other| {
                    other.as_bytes()[0].is_ascii_alphabetic() == pieces[place].as_bytes()[0].is_ascii_alphabetic()
                        && other.starts_with('%') == word.starts_with('%')
                })
                .collect();
            let other = alike[random.usize(..alike.len())];
            mutant[place] = match random.usize(..6) {
                0 => String::new(),
                1 => extras[random.usize(..extras.len())].to_owned() + end,
                2 => format!("{word}{}{end}", extras[random.usize(..extras.len())]),
                _ => other[..other.len() - 1].to_owned() + end,
            };
        }
        let Ok(g) = Graph::parse(&mutant.concat()) else { continue };
        parsed += 1;
        assert_eq!(text(&Graph::parse(&text(&g)).unwrap()), text(&g), "{seed}");
        Dump::new(Stage::Kernels).render(&g).unwrap();
        // Each graph is compiled, so only some run.
        if parsed % 16 == 0 || std::env::var_os("REFRAIN_MUTATIONS").is_some() {
            let mut feeds = Feeds::new(&g).unwrap();
            if let Ok(verdict) = feeds.make_up().and_then(|()| Check::new().run(&engine(), &g, &feeds)) {
                assert!(verdict.mismatch().is_none(), "{seed}: {verdict}");
            }
        }
    }
    assert!(parsed > 200, "{parsed}");
}

/// Its lists have names that clash with a constant's key and with the one that safetensors reserves.
fn with_long_lists(first: f32) -> Graph {
    let g = Graph::new();
    let values = Vec::from_iter((0..1100).map(|index| first + index as f32));
    let constant = g.constant(&values, [2, 550]);
    let variables = [("constant.0", DType::F32), ("__metadata__", DType::BF16)]
        .map(|(name, dtype)| g.param(name, dtype, [2, 550], Init::values(&values)).get().cast(DType::F32));
    g.output("y", (constant + variables[0] + variables[1]).sum(1) + g.constant(&[1.0_f32, 2.0], [2]));
    g
}

#[test]
fn long_lists_may_stand_in_a_file_beside_the_text() {
    let folder = tempfile::tempdir().unwrap();
    let [path, older] = ["é model.rfn", "older.rfn"].map(|name| folder.path().join(name));
    with_long_lists(0.0).save_with_values_beside(&path).unwrap();
    std::fs::copy(&path, &older).unwrap();
    with_long_lists(5.0).save_with_values_beside(&path).unwrap();
    assert!(path.metadata().unwrap().len() < 2000);
    assert_eq!(text(&Graph::load(&path).unwrap()), text(&with_long_lists(5.0)));
    assert_eq!(text(&Graph::load(&older).unwrap()), text(&with_long_lists(0.0)));

    let elsewhere = tempfile::tempdir().unwrap();
    let link = elsewhere.path().join("link.rfn");
    std::os::unix::fs::symlink(&path, &link).unwrap();
    with_long_lists(7.0).save_with_values_beside(&link).unwrap();
    assert_eq!(text(&Graph::load(&path).unwrap()), text(&Graph::load(&link).unwrap()));

    let saved = std::fs::read_to_string(&path).unwrap();
    refused(Graph::parse(&saved), "loaded from a file");
    for (old, new, words) in [
        ("file=\"", "file=\"../", "own folder"),
        ("file=\"", "file=\"x", "cannot read"),
        ("key=\"", "key=\"x", "no such tensor"),
        ("f32[2, 550] = constant", "f32[550, 2] = constant", "it is f32[2, 550] in the file"),
        ("f32[2, 550] = constant", "i64[2, 550] = constant", "and not i64"),
    ] {
        std::fs::write(&older, saved.replacen(old, new, 1)).unwrap();
        refused(Graph::load(&older), words);
    }
}

#[test]
fn values_beside_a_graph_of_version_1_still_load() {
    let run = run_once(&Graph::load("tests/samples/graph-v1-beside.rfn").unwrap());
    assert_eq!(run.vec::<f32>("sum").unwrap(), [(0..1100).map(|index| index % 7).sum::<i32>() as f32]);
}
