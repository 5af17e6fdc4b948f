//! A physics-informed net that solves the heat equation `u_t = α u_xx` on the unit square.
//!
//! The collocation points live on the device, batches are drawn there, and the learning rate follows a
//! schedule there. The loop feeds nothing.

use std::error::Error;
use std::f64::consts::PI;

use refrain::nn::{Layer, Linear, Sequential};
use refrain::optim::{Adam, Optimizer, Schedule};
use refrain::{DType, Device, Engine, Graph, Init, Tensor};

const ALPHA: f64 = 0.1;
const STEPS: u64 = 3000;
/// The collocation points form a `SIDE` by `SIDE` grid.
const SIDE: usize = 41;

pub struct Pinn {
    net: Sequential,
    dtype: DType,
}

impl Pinn {
    pub fn new(width: usize, dtype: DType) -> Self {
        let linear = |i: usize, inputs, outputs| Linear::new(format!("net.{i}"), inputs, outputs).dtype(dtype);
        let net = Sequential::new()
            .then(linear(0, 2, width))
            .map(|x| x.tanh())
            .then(linear(2, width, width))
            .map(|x| x.tanh())
            .then(linear(4, width, 1));
        Self { net, dtype }
    }

    fn u<'g>(&self, x: Tensor<'g>, t: Tensor<'g>) -> Tensor<'g> {
        self.net.forward(2.0 * x.graph().stack(&[x, t], -1) - 1.0).squeeze(-1)
    }

    /// Every `(x, t)`. As `data`, it is uploaded once and left out of checkpoints.
    fn points<'g>(&self, g: &'g Graph) -> Tensor<'g> {
        let grid = (0..SIDE * SIDE).flat_map(|i| [i / SIDE, i % SIDE]).map(|i| i as f64 / (SIDE - 1) as f64);
        g.data("points", self.dtype, [SIDE * SIDE, 2], Init::values(&grid.collect::<Vec<_>>())).get()
    }

    pub fn record_training(&self, g: &Graph, batch: usize) {
        let points = self.points(g).index_select(0, g.randint(0, (SIDE * SIDE) as i64, [batch]));
        let x = points.select(1, 0);
        let t = points.select(1, 1);

        // Each `u` depends on its own point alone, so the gradient of the sum holds every derivative.
        let total = self.u(x, t).sum_all();
        let u_t = total.grad(t);
        let u_xx = total.grad(x).sum_all().grad(x);

        let equation = u_t.mse_loss(ALPHA * u_xx);
        let start = self.u(x, t.zeros_like()).mse_loss((PI * x).sin());
        let ends = self.u(x.round(), t).mse_loss(0.0);
        let loss = equation + start + ends;
        Adam::new(Schedule::cosine(1e-2, 1e-4, STEPS).rate(g, "schedule")).minimize(loss);
        g.output("loss", loss);
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let engine = Engine::new(Device::best()?)?;
    let pinn = Pinn::new(32, DType::F32);
    let g = Graph::new();
    pinn.record_training(&g, 256);
    let mut train = engine.capture(&g)?;
    for step in 1..=STEPS {
        let run = train.replay()?;
        if step % 500 == 0 {
            println!("step {step:>4}  loss {:.2e}", run.item::<f32>("loss")?);
        }
    }

    let g = Graph::new();
    let [x, t] = [0, 1].map(|column| pinn.points(&g).select(1, column));
    let exact = (PI * x).sin() * (-ALPHA * PI * PI * t).exp();
    g.output("error", (pinn.u(x, t).mse_loss(exact) / exact.square().mean_all()).sqrt());
    let error = engine.capture(&g)?.replay()?.item::<f32>("error")?;
    println!("relative L2 error against the closed form: {:.2}%", 100.0 * error);
    if error < 0.01 { Ok(()) } else { Err("the error is not within 1%".into()) }
}
