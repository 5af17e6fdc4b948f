//! A GAN that learns a ring of eight Gaussians.
//!
//! One step trains the discriminator, then the generator against the new discriminator, and keeps an
//! average of the generator. The data and the noise are drawn on the device.

use std::error::Error;
use std::f64::consts::TAU;

use refrain::nn::{Layer, Linear, Sequential};
use refrain::optim::{Adam, Average, Ema, Optimizer, Schedule};
use refrain::{DType, Device, Engine, Graph, Tensor};

const MODES: i64 = 8;
const RADIUS: f64 = 2.0;
const STD: f64 = 0.05;
const NOISE: usize = 2;

pub struct Gan {
    generator: Sequential,
    discriminator: Sequential,
    dtype: DType,
}

impl Gan {
    pub fn new(width: usize, dtype: DType) -> Self {
        let net = |name: &str, inputs, outputs| {
            let linear = |i: usize, inputs, outputs| Linear::new(format!("{name}.{i}"), inputs, outputs).dtype(dtype);
            Sequential::new()
                .then(linear(0, inputs, width))
                .map(|x| x.leaky_relu(0.2))
                .then(linear(2, width, width))
                .map(|x| x.leaky_relu(0.2))
                .then(linear(4, width, outputs))
        };
        Self { generator: net("generator", NOISE, 2), discriminator: net("discriminator", 2, 1), dtype }
    }

    fn generate<'g>(&self, g: &'g Graph, count: usize) -> Tensor<'g> {
        self.generator.forward(g.normal(self.dtype, [count, NOISE]))
    }

    fn centres<'g>(&self, modes: Tensor<'g>) -> Tensor<'g> {
        let angles = modes.cast(self.dtype) * (TAU / MODES as f64);
        RADIUS * modes.graph().stack(&[angles.cos(), angles.sin()], -1)
    }

    pub fn record_training(&self, g: &Graph, batch: usize) -> Average {
        let real = self.centres(g.randint(0, MODES, [batch])) + STD * g.normal(self.dtype, [batch, 2]);
        let fake = self.generate(g, batch);
        // Instance noise: real and fake points get noise that fades out, so the generator first finds the whole ring.
        let blur = Schedule::linear(0.7, 0.0, 3000).rate(g, "blur");
        let discriminator_loss = |points, is_real: f64| {
            self.discriminator
                .forward(blur * g.normal(self.dtype, [batch, 2]) + points)
                .binary_cross_entropy_with_logits(is_real)
        };

        let d_loss = discriminator_loss(real, 1.0) + discriminator_loss(fake.detach(), 0.0);
        Adam::new(2e-3).betas(0.5, 0.999).name("d_adam").apply(d_loss.grads(g.params("discriminator.")));

        let g_loss = discriminator_loss(fake, 1.0);
        Adam::new(2e-3).betas(0.5, 0.999).name("g_adam").apply(g_loss.grads(g.params("generator.")));

        g.output("d_loss", d_loss);
        g.output("g_loss", g_loss);
        Ema::new(0.99).accumulate(g.params("generator."))
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let engine = Engine::new(Device::best()?)?;
    let gan = Gan::new(64, DType::F32);
    let g = Graph::new();
    let average = gan.record_training(&g, 256);
    let mut train = engine.capture(&g)?;
    for step in 1..=5000 {
        let run = train.replay()?;
        if step % 1000 == 0 {
            println!("step {step}  d_loss {:.3}  g_loss {:.3}", run.item::<f32>("d_loss")?, run.item::<f32>("g_loss")?);
        }
    }

    // The share of the averaged generator's points that lie within three standard deviations of each centre.
    let g = Graph::new();
    let offsets = gan.generate(&g, 10_000).unsqueeze(1) - gan.centres(g.arange(MODES as usize));
    g.output("shares", offsets.square().sum(-1).sqrt().lt(3.0 * STD).cast(DType::F32).mean(0));
    average.apply(&engine)?;
    let shares = engine.capture(&g)?.replay()?.vec::<f32>("shares")?;
    println!("share of points at each mode: {shares:.3?}");
    if !shares.iter().all(|&share| share > 0.5 / MODES as f32) {
        return Err("a mode has less than half of its share".into());
    }
    Ok(())
}
