//! Times copies between host and device against cudarc's, their overlap with a step, and access to the rows of a pinned
//! table.

use std::error::Error;
use std::time::Instant;

use cudarc::driver::CudaContext;
use refrain::{After, DType, Device, Engine, Graph, Init, Precision, Transfer};
use serde_json::json;

type BenchResult<T = ()> = Result<T, Box<dyn Error>>;

const COPY_BYTES: usize = 256 << 20;
const TABLE_ROWS: usize = 1 << 21;
const WIDTH: usize = 128;
const READ_ROWS: usize = 1 << 16;
/// The copies that are queued before the host waits.
const BATCHES: usize = 8;

/// The median seconds of seven calls, after one to warm up.
fn seconds(mut work: impl FnMut() -> BenchResult) -> BenchResult<f64> {
    work()?;
    let timed = (0..7).map(|_| {
        let start = Instant::now();
        work().map(|()| start.elapsed().as_secs_f64())
    });
    let mut times = timed.collect::<BenchResult<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[3])
}

fn report(what: &str, bytes: usize, seconds: f64) {
    println!("{}", json!({ "measurement": what, "gb_per_s": (bytes as f64 / seconds / 1e8).round() / 10.0 }));
}

/// The bandwidth of a single copy, and of several that are queued back to back.
fn copies(engine: &Engine) -> BenchResult {
    let mut host = engine.pinned::<u8>([COPY_BYTES])?;
    let mut tensor = engine.zeros(DType::U8, [COPY_BYTES])?;
    let stream = match engine.device().to_string().strip_prefix("cuda:") {
        Some(ordinal) => Some(CudaContext::new(ordinal.parse()?)?.new_stream()?),
        None => None,
    };
    for (direction, count) in [("upload", 1), ("download", 1), ("upload", BATCHES), ("download", BATCHES)] {
        let what = format!("{count} x {direction}");
        let is_upload = direction == "upload";
        let time = seconds(|| {
            let transfers = (0..count)
                .map(|_| if is_upload { tensor.upload(&host, After::Uses) } else { tensor.download(&mut host) });
            Ok(transfers.collect::<Result<Vec<_>, _>>()?.into_iter().try_for_each(Transfer::wait)?)
        })?;
        report(&what, count * COPY_BYTES, time);
        let Some(stream) = &stream else { continue };
        let mut cudarc_buffer = stream.alloc_zeros::<u8>(COPY_BYTES)?;
        let host = host.as_mut_slice()?;
        let time = seconds(|| {
            let copy = |_| {
                if is_upload {
                    stream.memcpy_htod(&*host, &mut cudarc_buffer)
                } else {
                    stream.memcpy_dtoh(&cudarc_buffer, &mut *host)
                }
            };
            Ok((0..count).try_for_each(copy).and_then(|()| stream.synchronize())?)
        })?;
        report(&format!("{what} by cudarc"), count * COPY_BYTES, time);
    }
    Ok(())
}

fn overlap(engine: &Engine) -> BenchResult {
    let side = if engine.device().to_string().starts_with("cuda") { 4096 } else { 256 };
    let g = Graph::new();
    let w = g.state("w", DType::F32, [side, side], Init::Normal { mean: 0.0, std: 0.01 }).get();
    g.output("y", g.with_precision(Precision::Tf32, || (0..14).fold(w, |x, _| x.matmul(w).tanh())).sum_all());
    let mut step = engine.capture(&g)?;
    let host = engine.pinned::<u8>([COPY_BYTES])?;
    let mut tensor = engine.zeros(DType::U8, [COPY_BYTES])?;
    let mut back = engine.pinned::<u8>([COPY_BYTES])?;
    let mut row = json!({ "measurement": "overlap" });
    let cases = [
        ("step_ms", false, true, None),
        ("upload_ms", false, false, Some(After::Uses)),
        ("step_and_upload_ms", false, true, Some(After::Uses)),
        ("step_then_upload_ms", false, true, Some(After::Launches)),
        ("download_and_step_ms", true, true, None),
    ];
    for (key, downloads, replays, upload) in cases {
        let time = seconds(|| {
            downloads.then(|| tensor.download(&mut back)).transpose()?;
            replays.then(|| step.replay()).transpose()?;
            upload.map(|after| tensor.upload(&host, after)).transpose()?;
            Ok(engine.sync_all()?)
        })?;
        row[key] = ((time * 1e5).round() / 100.0).into();
    }
    println!("{row}");
    Ok(())
}

fn rows(engine: &Engine) -> BenchResult {
    let mut random = fastrand::Rng::with_seed(0);
    let batches: Vec<Vec<_>> =
        (0..BATCHES).map(|_| (0..READ_ROWS).map(|_| random.i64(0..TABLE_ROWS as i64)).collect()).collect();
    let mut rows = engine.zeros(DType::F32, [READ_ROWS, WIDTH])?;
    let measure = |what: &str, run_batch: &mut dyn FnMut(&[i64]) -> refrain::Result<()>| -> BenchResult {
        let time =
            seconds(|| Ok(batches.iter().try_for_each(|index| run_batch(index)).and_then(|()| engine.sync_all())?))?;
        report(what, BATCHES * READ_ROWS * WIDTH * size_of::<f32>(), time);
        Ok(())
    };
    for what in ["recorded read", "recorded write"] {
        let g = Graph::new();
        let reads = what == "recorded read";
        let table = g.table("table", DType::F32, [TABLE_ROWS, WIDTH], Init::Zeros);
        let index = g.input("index", DType::I64, [READ_ROWS]);
        if reads {
            g.output("rows", table.read(index));
        } else {
            table.write(index, g.state("fresh", DType::F32, [READ_ROWS, WIDTH], Init::Zeros).get());
        }
        let mut step = engine.capture(&g)?;
        measure(what, &mut |index| {
            step.feed("index", index)?;
            reads.then(|| step.output_to("rows", &mut rows)).transpose()?;
            step.replay().map(drop)
        })?;
    }
    let table = engine.pinned::<f32>([TABLE_ROWS, WIDTH])?;
    let mut staging = engine.pinned::<f32>([READ_ROWS, WIDTH])?;
    measure("async_read", &mut |index| engine.async_read(&table, &mut rows, index, &[], &[]).map(drop))?;
    measure("host gather, then upload", &mut |index| {
        let all = table.as_slice();
        let gathered = staging.as_mut_slice()?.chunks_exact_mut(WIDTH);
        gathered.zip(index).for_each(|(row, &index)| row.copy_from_slice(&all[index as usize * WIDTH..][..WIDTH]));
        rows.upload(&staging, After::Uses).map(drop)
    })
}

fn main() -> BenchResult {
    [copies, overlap, rows]
        .into_iter()
        .try_for_each(|measure: fn(&Engine) -> BenchResult| measure(&Engine::new(Device::best()?)?))
}
