//! Trains an embedding table that stays in host memory. Each step reads and updates only the rows of its batch.
//!
//! Every id has a hidden class, which only its own row can learn. The optional argument is the number of ids.

use std::error::Error;

use refrain::nn::{Layer, Linear};
use refrain::optim::{Adam, Optimizer};
use refrain::{DType, Device, Engine, Graph, Init};

const WIDTH: usize = 64;
const CLASSES: usize = 16;
const BATCH: usize = 2048;
/// How often an id is seen, on average.
const VISITS: usize = 8;

fn class_of(id: i64) -> i64 {
    fastrand::Rng::with_seed(id as u64).i64(0..CLASSES as i64)
}

fn main() -> Result<(), Box<dyn Error>> {
    let ids: usize = std::env::args().nth(1).map_or(Ok(200_000), |text| text.parse())?;
    if ids == 0 {
        return Err("there has to be at least one id".into());
    }
    let g = Graph::new();
    let table = g.table("embedding", DType::F32, [ids, WIDTH], Init::Normal { mean: 0.0, std: 0.01 });
    let squares = g.table("embedding.squares", DType::F32, [ids, 1], Init::Zeros);
    let id = g.input("id", DType::I64, [BATCH]);
    let class = g.input("class", DType::I64, [BATCH]);
    let rows = table.read(id);
    let logits = Linear::new("head", WIDTH, CLASSES).forward(rows);
    let loss = logits.cross_entropy(class);

    // Row-wise Adagrad. The `read` sees the `add` before it, which has summed over duplicate ids.
    let gradient = loss.grad(rows);
    squares.add(id, gradient.square().mean_keepdim(1));
    table.add(id, -0.3 * gradient / (squares.read(id) + 1e-20).sqrt());
    Adam::new(0.003).minimize(loss);
    g.output("loss", loss);
    g.output("accuracy", logits.argmax(1).eq(class).cast(DType::F32).mean_all());

    let engine = Engine::new(Device::best()?)?;
    let mut step = engine.capture(&g)?;
    let mut random = fastrand::Rng::with_seed(0);
    let steps = (VISITS * ids / BATCH).max(100);
    let mut accuracy = 0.0;
    for number in 0..=steps {
        let batch: Vec<_> = (0..BATCH).map(|_| random.i64(0..ids as i64)).collect();
        step.feed("id", &batch)?;
        step.feed("class", &batch.into_iter().map(class_of).collect::<Vec<_>>())?;
        let run = step.replay()?;
        if number % (steps / 5) == 0 || number == steps {
            accuracy = run.item::<f32>("accuracy")?;
            println!("step {number}: loss {:.3}, accuracy {:.1}%", run.item::<f32>("loss")?, 100.0 * accuracy);
        }
    }
    let [pinned, device] = [engine.memory().pinned, engine.memory().peak_device].map(|bytes| bytes as f64 / 1e6);
    println!("{pinned:.1} MB in host memory, and {device:.1} MB on {}", engine.device());
    if accuracy > 0.95 { Ok(()) } else { Err("the table has not learned its classes".into()) }
}
