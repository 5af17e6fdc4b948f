//! Tables in host memory, as recorded ops.

use refrain::inspect::{Dump, Stage};
use refrain::{DType, Error, Graph, Init, Table, Tensor};

use crate::rows::numbered;
use crate::support::{assert_agrees, engine, late, launches, refused};

const ROWS: usize = 23;

fn list<'g>(g: &'g Graph, name: &str, len: usize) -> Tensor<'g> {
    g.input(name, DType::I64, [len])
}

fn numbered_table(g: &Graph, width: usize) -> Table<'_> {
    g.table("t", DType::F32, [ROWS, width], Init::values(&numbered(ROWS, width)))
}

fn through_text(g: &Graph) -> Graph {
    let text = |g| Dump::new(Stage::Graph).render(g).unwrap();
    let read = Graph::parse(&text(g)).unwrap();
    assert_eq!(text(&read), text(g));
    read
}

/// Ranges that lie in the table and have at most `most` rows together.
fn ranges(random: &mut fastrand::Rng, len: usize, mut most: usize) -> [Vec<i64>; 2] {
    let each = (0..len).map(|_| {
        let count = random.usize(..=most.min(5));
        most -= count;
        (random.usize(..=ROWS - count) as i64, count as i64)
    });
    each.unzip::<_, _, Vec<_>, Vec<_>>().into()
}

fn spelled_out([offset, count]: &[Vec<i64>; 2]) -> impl Iterator<Item = i64> {
    offset.iter().zip(count).flat_map(|(&offset, &count)| offset..offset + count)
}

#[test]
fn reads_and_writes_with_fresh_indices_match_a_sequential_model() {
    let mut random = fastrand::Rng::with_seed(8);
    // The width, the rows of `dst`, the indices and the ranges.
    for (width, size, indices, len) in [(3, 12, 4, 3), (4, 9, 9, 0), (130, 40, 0, 7), (1, 1, 0, 1), (2, 7, 3, 0)] {
        let g = Graph::new();
        let table = numbered_table(&g, width);
        let s = g.scalar("s", DType::F32);
        let [index, offset, count, write_offset, write_count] =
            [("index", indices), ("offset", len), ("count", len), ("write_offset", len), ("write_count", len)]
                .map(|(name, len)| list(&g, name, len));
        let fresh = (s + g.arange(size).cast(DType::F32)).unsqueeze(1).broadcast_to([size, width]);
        g.output("before", table.async_read(-fresh, index, offset, count));
        table.async_write(fresh, write_offset, write_count);
        g.when(g.scalar("writes", DType::Bool), || table.write(index, fresh.slice(0, ..indices) * 2));
        table.add(index.flip(0), fresh.slice(0, ..indices));
        g.output("after", table.read(g.arange(ROWS)));

        let engine = engine();
        let mut step = engine.capture(&through_text(&g)).unwrap();
        let mut model = numbered(ROWS, 1);
        let wide = |rows: &[f32]| rows.iter().flat_map(|&row| vec![row; width]).collect::<Vec<_>>();
        let runs = (0..30).map(|round| {
            let s = 100.0 * round as f32;
            let writes = random.bool();
            let index: Vec<_> =
                (0..indices).map(|_| random.i64(0..if round % 2 == 0 { 3 } else { ROWS as i64 })).collect();
            let read = ranges(&mut random, len, size - indices);
            let written = ranges(&mut random, len, size);
            let given = [&index, &read[0], &read[1], &written[0], &written[1]];
            for (name, values) in ["index", "offset", "count", "write_offset", "write_count"].into_iter().zip(given) {
                step.feed(name, values).unwrap();
            }
            step.set("s", s).and_then(|()| step.set("writes", writes)).unwrap();

            let fresh = || (0..size).map(|row| s + row as f32);
            let mut before: Vec<_> = fresh().map(|value| -value).collect();
            before
                .iter_mut()
                .zip(spelled_out(&read).chain(index.clone()))
                .for_each(|(own, row)| *own = model[row as usize]);
            spelled_out(&written).zip(fresh()).for_each(|(row, value)| model[row as usize] = value);
            index.iter().zip(fresh()).filter(|_| writes).for_each(|(&row, value)| model[row as usize] = 2.0 * value);
            index.iter().rev().zip(fresh()).for_each(|(&row, value)| model[row as usize] += value);
            (step.replay().unwrap(), wide(&before), wide(&model))
        });
        for (run, before, after) in runs.collect::<Vec<_>>() {
            assert_eq!((run.vec("before").unwrap(), run.vec("after").unwrap()), (before, after), "width {width}");
        }
        assert_eq!(engine.read::<f32>("t").unwrap(), wide(&model));
    }
}

#[test]
fn many_rows_of_any_type_keep_the_last_of_equal_indices() {
    let engine = engine();
    let mut random = fastrand::Rng::with_seed(1);
    let size = 3000;
    let count = 9000;
    let index: Vec<_> = (0..count).map(|_| random.i64(0..size as i64)).collect();
    for (dtype, width) in [(DType::U8, 3), (DType::BF16, 8), (DType::I64, 1), (DType::F32, 128)] {
        let g = Graph::new();
        let table = g.table(dtype.to_string(), dtype, [size, width], Init::Zeros);
        let rows = list(&g, "index", count);
        table.write(rows, (g.arange(count) % 199).cast(dtype).unsqueeze(1).broadcast_to([count, width]));
        let mut step = engine.capture(&g).unwrap();
        step.feed("index", &index).and_then(|()| step.replay()).unwrap();

        let g = Graph::new();
        g.output("all", g.table(dtype.to_string(), dtype, [size, width], Init::Zeros).read(g.arange(size)));
        let all = engine.capture(&g).unwrap().replay().unwrap().tensor("all").unwrap().to_vec::<i64>().unwrap();
        let mut model = vec![0; size];
        index.iter().zip(0..).for_each(|(&row, place)| model[row as usize] = place % 199);
        assert!(all.chunks(width).zip(model).all(|(row, value)| row.iter().all(|&own| own == value)), "{dtype}");
    }
}

#[test]
fn a_bad_index_or_range_fails_the_launch_and_writes_no_row() {
    let engine = engine();
    let g = Graph::new();
    let table = numbered_table(&g, 2);
    // This write is good, and is recorded first.
    table.write(g.arange(1), g.full(DType::F32, [1, 2], -1));
    let rows = table.async_read(
        g.zeros(DType::F32, [5, 2]),
        list(&g, "index", 1),
        list(&g, "offset", 2),
        list(&g, "count", 2),
    );
    table.async_write(rows, list(&g, "to", 2), list(&g, "many", 2));
    let mut step = engine.capture(&g).unwrap();
    let faults: [(&str, &[i64], &str); 11] = [
        ("index", &[23], "index 23 at position 0 is outside 0..23"),
        ("index", &[-1], "index -1"),
        ("offset", &[0, -1], "negative"),
        ("count", &[1, -1], "negative"),
        ("offset", &[0, 23], "past the table's 23 rows"),
        ("offset", &[0, i64::MAX], "past the table's"),
        ("count", &[i64::MAX, i64::MAX], "past the table's"),
        ("count", &[2, 3], "`dst` has too few rows"),
        ("to", &[0, i64::MIN], "negative"),
        ("to", &[0, 23], "past the table's"),
        ("many", &[3, 3], "`src` has too few rows"),
    ];
    for (name, values, words) in faults {
        ["offset", "count", "to", "many"].iter().for_each(|good| step.feed(good, &[1_i64, 1]).unwrap());
        step.feed("index", &[0_i64]).and_then(|()| step.feed(name, values)).unwrap();
        refused(step.replay().unwrap().wait(), words);
        assert_eq!(engine.read::<f32>("t").unwrap(), numbered(ROWS, 2));
    }
}

#[test]
fn no_row_is_written_behind_a_late_failure() {
    let engine = engine();
    let failing = Graph::new();
    let writing = Graph::new();
    numbered_table(&failing, 2).write(failing.arange(1), failing.full(DType::F32, [1, 2], -1));
    failing.require_finite(late(failing.scalar("x", DType::F32)));
    numbered_table(&writing, 2).write(writing.arange(2), writing.full(DType::F32, [2, 2], -2));
    let [mut failing, mut writing] = [failing, writing].map(|g| engine.capture(&g).unwrap());
    failing.set("x", f32::NAN).unwrap();
    let queued = failing.replay().and_then(|_| writing.replay()).and_then(|_| engine.sync());
    assert!(matches!(queued, Err(Error::NotFinite { .. })));
    assert_eq!(engine.read::<f32>("t").unwrap(), numbered(ROWS, 2));
}

#[test]
fn mistakes_in_a_recording_are_named() {
    type Record = for<'g> fn(&'g Graph, Table<'g>, Tensor<'g>, Tensor<'g>);
    let mistakes: [(&str, Record); 13] = [
        ("`dst` to have rows of shape [2]", |g, t, _, i| _ = t.async_read(g.zeros(DType::F32, [8]), i, i, i)),
        ("`dst` to have rows of shape [2]", |g, t, _, i| _ = t.async_read(g.zeros(DType::F32, [4, 3]), i, i, i)),
        ("`dst` to be f32", |_, t, x, i| _ = t.async_read(x.cast(DType::F64), i, i, i)),
        ("`index` to have one axis", |_, t, x, i| _ = t.async_read(x, i.unsqueeze(0), i, i)),
        ("`offset` to have one axis", |_, t, x, i| _ = t.async_read(x, i, i.unsqueeze(0), i)),
        ("`count` to have one axis", |_, t, x, i| t.async_write(x, i, i.unsqueeze(0))),
        ("a `count` for each of 2 offsets", |g, t, x, i| t.async_write(x, i, g.arange(3))),
        ("a row for each of 5 indices", |g, t, x, i| _ = t.async_read(x, g.arange(5), i, i)),
        ("`src` to have rows of shape [2]", |_, t, x, i| t.async_write(x.t(), i, i)),
        ("an integer type", |_, t, x, _| _ = t.read(x)),
        ("values of shape [2, 2]", |_, t, x, i| t.add(i, x)),
        ("a first axis of rows", |g, _, _, _| _ = g.table("single", DType::F32, [], Init::Zeros)),
        ("is already table", |g, _, _, _| _ = g.state("t", DType::F32, [ROWS, 2], Init::Zeros)),
    ];
    for (words, record) in mistakes {
        let g = Graph::new();
        record(&g, numbered_table(&g, 2), g.zeros(DType::F32, [4, 2]), g.arange(2));
        refused(g.check(), words);
        refused(g.check(), file!());
    }
    for (lines, words) in [
        ("%y = neg %t", "only a `gather`"),
        ("%y = gather %t, %i axis=1", "only a `gather`"),
        ("output \"y\" = %t", "only a `gather`"),
        ("set %t = %x", "expected a `param`"),
        ("put %x = %x rows=%i", "expected a `table`"),
        ("put %t = %i rows=%i", "rows of shape [2]"),
        ("put %t = %x rows=%x", "expected i64[2]"),
    ] {
        refused(
            Graph::parse(&format!(
                "rfn 1\n%t: f32[2, 2] = table\n%x: f32[2, 2] = input\n%i: i64[2] = iota\n{lines}\nend"
            )),
            words,
        );
    }
}

#[test]
fn a_table_stays_on_the_host_and_is_a_variable_in_all_else() {
    let engine = engine();
    let g = Graph::new();
    let table = g.table("t", DType::F32, [1 << 16, 16], Init::Normal { mean: 0.0, std: 1.0 });
    let index = list(&g, "index", 2);
    let sum = g.state("sum", DType::F32, [2, 16], Init::Zeros);
    let rows = table.read(index);
    // Each of these reads what the other changes.
    table.write(index, sum.get());
    sum.set(rows + rows.square().sum_all().grad(rows));
    assert_eq!(launches(&g).iter().filter(|title| title.contains("into a table")).count(), 1);
    assert_agrees("a table", &g);
    engine.set_memory_budget(Some(1 << 20));
    let mut step = engine.capture(&g).unwrap();
    assert!(engine.memory().pinned >= 4 << 20);

    for value in [1.0_f32, 2.0] {
        engine.write_rows("t", 7..9, &[value; 32]).unwrap();
        step.feed("index", &[8_i64, 7]).and_then(|()| step.replay()).unwrap();
        assert_eq!(engine.read_rows::<f32>("t", 7..9).unwrap(), [3.0 * (value - 1.0); 32]);
        assert_eq!(engine.read::<f32>("sum").unwrap(), [3.0 * value; 32]);
    }
    refused(engine.read_rows::<f32>("t", 1..1 << 17), "has no rows 1..131072");
    refused(engine.write_rows("t", 0..1, &[0.0_f32; 15]), "16 elements");

    let file = tempfile::NamedTempFile::new().unwrap();
    let resumed = crate::support::engine();
    engine.save(file.path()).and_then(|()| resumed.load(file.path())).and_then(|()| resumed.capture(&g)).unwrap();
    assert!(resumed.read::<f32>("t").unwrap() == engine.read::<f32>("t").unwrap());
    let g = Graph::new();
    g.state("t", DType::F32, [1 << 16, 16], Init::Zeros);
    refused(engine.capture(&g), "both on the device and on the host");
}

#[test]
fn the_sample_of_version_1_with_a_table_runs() {
    let engine = engine();
    let mut step = engine.capture(&Graph::load("tests/samples/graph-v1-table.rfn").unwrap()).unwrap();
    step.feed("index", &[2_i64, 7, 2, 0]).unwrap();
    assert_eq!(step.replay().unwrap().vec::<f32>("rows").unwrap(), [3.0, 3.0, 3.0, 1.0]);
    assert_eq!(engine.read::<f32>("words").unwrap(), [31.0, 2.0, 23.0]);
}
