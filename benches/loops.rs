//! Times training steps with a `scan`, and prints one JSON line for each.
//!
//! ```text
//! cargo bench --bench loops -- [--profile | --graph] [START OF A CASE'S NAME]..
//! ```
//!
//! A case's sizes are its batch, its length and its width. `first_step_s` covers recording, capturing and the first replay. It includes compiling whatever the kernel cache lacks.
//! `--profile` prints the time of each launch instead, and `--graph` the step as `.rfn`.

#[path = "../examples/support/cart_pole.rs"]
mod cart_pole;
mod cases;
mod ppo;
#[path = "../examples/support/ssm.rs"]
mod ssm;
mod timing;

use refrain::nn::{Layer, Linear, Lstm};
use refrain::optim::{AdamW, Optimizer};
use refrain::{DType, Graph, Init, Precision, Result, Tensor};

fn noise<'g>(g: &'g Graph, shape: [usize; 3]) -> Tensor<'g> {
    g.state("x", DType::F32, shape, Init::Normal { mean: 0.0, std: 1.0 }).get()
}

fn scanned_lstm(g: &Graph, [batch, length, width]: [usize; 3]) -> Tensor<'_> {
    let [input, hidden] = ["input", "hidden"].map(|name| Linear::new(name, width, 4 * width));
    let (_, all) =
        g.scan([g.zeros(DType::F32, [batch, width]); 2], noise(g, [length, batch, width]), |[h, cell], x| {
            let gates = (input.forward(x) + hidden.forward(h)).chunk(4, -1);
            let cell = gates[1].sigmoid() * cell + gates[0].sigmoid() * gates[2].tanh();
            let h = gates[3].sigmoid() * cell.tanh();
            ([h, cell], h)
        });
    all.square().mean_all()
}

fn lstm_layer(g: &Graph, [batch, length, width]: [usize; 3]) -> Tensor<'_> {
    let states = || Lstm::new("lstm", width, width).forward(noise(g, [batch, length, width]));
    g.with_precision(Precision::Bf16, states).cast(DType::F32).square().mean_all()
}

fn mlp(g: &Graph, [batch, _, width]: [usize; 3]) -> Tensor<'_> {
    let hidden = (0..2).fold(noise(g, [1, batch, width]), |x, number| {
        Linear::new(format!("layer.{number}"), width, width).forward(x).tanh()
    });
    Linear::new("head", width, 4).forward(hidden).square().mean_all()
}

fn state_space(g: &Graph, [batch, length, width]: [usize; 3]) -> Tensor<'_> {
    ssm::SelectiveSsm::new("ssm", width, 16).forward(noise(g, [length, batch, width])).square().mean_all()
}

fn decaying(g: &Graph, [_, length, width]: [usize; 3]) -> Tensor<'_> {
    let decay = g.param("decay", DType::F32, [1, width], Init::Zeros).get().sigmoid();
    let (_, all) = g.scan(decay.zeros_like(), noise(g, [length, 1, width]), |h, x| (decay * h + x, decay * h));
    all.square().mean_all()
}

fn ctc(g: &Graph, [batch, length, width]: [usize; 3]) -> Tensor<'_> {
    let scores = Linear::new("head", width, 32).forward(noise(g, [length, batch, width])).log_softmax(-1);
    let [frames, labels] = [length, length / 4].map(|count| g.full(DType::I64, [batch], count as i64));
    scores.ctc_loss(g.randint(1, 32, [batch, length / 4]), frames, labels).mean_all()
}

fn main() -> Result<()> {
    type Record = Box<dyn Fn(&Graph, [usize; 3])>;
    let trains = |loss: fn(&Graph, [usize; 3]) -> Tensor<'_>| -> Record {
        Box::new(move |g, sizes| AdamW::new(1e-4).minimize(loss(g, sizes)))
    };
    let all = [
        ("ctc", trains(ctc), [16, 200, 256]),
        ("state space", trains(state_space), [4, 2048, 256]),
        ("scanned lstm", trains(scanned_lstm), [16, 100, 256]),
        ("scanned lstm", trains(scanned_lstm), [16, 10_000, 256]),
        ("lstm", trains(lstm_layer), [16, 1024, 768]),
        ("ppo", Box::new(ppo::iteration), [4096, 128, 64]),
        // The rest lie on both sides of a threshold. Up to the first width, the CPU takes a parallel scan.
        ("decay", trains(decaying), [1, 2048, 464]),
        ("decay", trains(decaying), [1, 2048, 480]),
        // An H100 takes a parallel scan for the first, and a persistent kernel for the second.
        ("decay", trains(decaying), [1, 512, 49_152]),
        ("decay", trains(decaying), [1, 512, 98_304]),
        // Persistent kernels for the first two, and loop nodes for the third.
        ("lstm", trains(lstm_layer), [640, 128, 512]),
        ("lstm", trains(lstm_layer), [1024, 128, 512]),
        ("lstm", trains(lstm_layer), [2048, 128, 512]),
        // A launch for each layer, and then blocks of rows.
        ("mlp", trains(mlp), [49_152, 1, 64]),
        ("mlp", trains(mlp), [98_304, 1, 64]),
    ];
    cases::run(all.map(|(name, step, sizes @ [batch, length, width])| -> cases::Case {
        let record = move |g: &Graph| g.with_precision(Precision::Tf32, || step(g, sizes));
        (format!("{name} {batch} x {length} x {width}"), Box::new(record))
    }))
}
