//! The examples' own steps, and some layers, against PyTorch in `f64`. `tests/pytorch/generate.py` wrote the files.

use refrain::nn::{self, CrossEntropy, Gru, Layer, Lstm};
use refrain::optim::{Optimizer, Sgd};
use refrain::{DType, Graph, LoadOptions, Mode, StepCache, Tensor};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::examples::{gan, lora, pinn, sequences};
use crate::support::{assert_close, engine};

const BATCH: usize = 6;
const TOLERANCE: f64 = 1e-10;

fn elements<T>(tensor: &TensorView, read: fn([u8; 8]) -> T) -> Vec<T> {
    tensor.data().as_chunks().0.iter().map(|&bytes| read(bytes)).collect()
}

/// Replays each step of a file without waiting. `record` is given the shapes of that step's inputs, in order of name.
fn matches(name: &str, record: impl Fn(&Graph, &[Vec<usize>])) {
    let path = format!("tests/pytorch/{name}.safetensors");
    let bytes = std::fs::read(&path).unwrap();
    let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    let under = |prefix: &str, suffix: String| -> Vec<_> {
        tensors
            .iter()
            .filter_map(|(key, tensor)| Some((key.strip_prefix(prefix)?.strip_suffix(&suffix)?, tensor)))
            .collect()
    };
    let engine = engine();
    engine.load_with(&path, &LoadOptions::new().rename(|name| format!("init/{name}"))).unwrap();
    let mut steps = StepCache::new(&engine, 4, |g, shapes: &Vec<Vec<usize>>| {
        _ = g.scalar("lr", DType::F64);
        record(g, shapes);
    });

    let mut runs = Vec::new();
    for i in (0..).take_while(|i| !under("want/", format!("/{i}")).is_empty()) {
        let feeds = under("feed/", format!("/{i}"));
        steps.set("lr", 0.02 / f64::from(1 + i)).unwrap();
        let step = steps.get(feeds.iter().map(|(_, tensor)| tensor.shape().to_vec()).collect()).unwrap();
        for (key, tensor) in feeds {
            match tensor.dtype() {
                Dtype::I64 => step.feed(key, &elements(tensor, i64::from_le_bytes)).unwrap(),
                _ => step.feed(key, &elements(tensor, f64::from_le_bytes)).unwrap(),
            }
        }
        runs.push(step.replay().unwrap());
    }
    assert!(!runs.is_empty());
    for (i, run) in runs.iter().enumerate() {
        for (key, want) in under("want/", format!("/{i}")) {
            assert_close(
                &format!("{key} of step {i}"),
                &run.vec(key).unwrap(),
                &elements(want, f64::from_le_bytes),
                TOLERANCE,
            );
        }
    }
    for (key, want) in under("final/", String::new()) {
        assert_close(key, &engine.read(key).unwrap(), &elements(want, f64::from_le_bytes), TOLERANCE);
    }
}

#[test]
fn the_gan() {
    matches("gan", |g, _| _ = gan::Gan::new(8, DType::F64).record_training(g, BATCH));
}

#[test]
fn the_physics_informed_net() {
    matches("pinn", |g, _| pinn::Pinn::new(8, DType::F64).record_training(g, BATCH));
}

#[test]
fn lora_with_and_without_recomputation() {
    for recompute in [false, true] {
        let mut model =
            lora::adapted(lora::gpt::Sizes { vocab: 10, width: 8, layers: 2, heads: 2, context: 12 }, 2, DType::F64);
        model.recompute = recompute;
        matches("lora", |g, _| lora::record_tuning(g, &model, BATCH));
    }
}

#[test]
fn the_sequence_model() {
    matches("sequences", |g, shapes| sequences::Model::new(6, DType::F64).record_training(g, &shapes[0]));
}

#[test]
fn stacked_bidirectional_layers_over_padded_sequences() {
    matches("recurrent", |g, shapes| {
        let [c, h, x] = [("c", 0), ("h", 1), ("x", 3)].map(|(name, i)| g.input(name, DType::F64, &shapes[i]));
        let lengths = Some(g.input("lengths", DType::I64, &shapes[2]));
        let (gru, gru_h) =
            Gru::new("gru", 2, 3).layers(2).bidirectional().dtype(DType::F64).unroll(x, Some(h), lengths);
        let layer = Lstm::new("lstm", 2, 3).layers(2).bidirectional().no_bias().dtype(DType::F64);
        let (lstm, (lstm_h, lstm_c)) = layer.unroll(x, Some((h, c)), lengths);
        assert_eq!(layer.weights(g)[7].name(), "lstm.weight_hh_l1_reverse");
        let results = [("gru", gru), ("gru_h", gru_h), ("lstm", lstm), ("lstm_h", lstm_h), ("lstm_c", lstm_c)];
        results.iter().for_each(|&(name, result)| g.output(name, result));
        Sgd::new(1.0).minimize(g.stack(&results.map(|(_, result)| result.sin().sum_all()), 0).sum_all());
    });
}

#[test]
fn smoothing_resizing_and_sorting() {
    matches("functions", |g, shapes| {
        let labels = g.input("labels", DType::I64, &shapes[0]);
        let x = g.input("x", DType::F64, &shapes[2]);
        let loss = CrossEntropy::new().weights(g.input("weights", DType::F64, &shapes[1])).ignore(3).smoothing(0.2);
        let results: [(_, Tensor); 6] = [
            ("mean", loss.mean(x, labels)),
            ("each", loss.each(x, labels)),
            ("upsampled", x.upsample_nearest([2, 3])),
            ("resized", x.resize_nearest([4, 46])),
            ("topk", x.topk(5, -1).0),
            ("sorted", x.sort(2).0),
        ];
        for (name, result) in results {
            g.output(name, result);
            g.output(format!("{name}.grad"), result.sin().sum_all().grad(x));
        }
    });
}

#[test]
fn convolutions_pools_and_norms() {
    const F64: DType = DType::F64;
    let layers: [(&str, &dyn Layer); 14] = [
        ("conv1d", &nn::Conv1d::new("conv1d", 4, 6, 3).stride(2).padding(2).dilation(2).groups(2).dtype(F64)),
        ("conv2d", &nn::Conv2d::new("conv2d", 4, 5, [3, 4]).stride([2, 1]).padding([1, 2]).dilation([1, 2]).dtype(F64)),
        ("depthwise", &nn::Conv2d::new("depthwise", 4, 8, 3).padding(1).groups(4).no_bias().dtype(F64)),
        ("up1d", &nn::ConvTranspose1d::new("up1d", 4, 3, 3).padding(1).output_padding(2).dilation(3).dtype(F64)),
        (
            "up2d",
            &nn::ConvTranspose2d::new("up2d", 4, 6, [4, 3])
                .stride([2, 3])
                .padding([1, 0])
                .output_padding([1, 2])
                .groups(2)
                .dtype(F64),
        ),
        ("batch", &nn::BatchNorm::new("batch", 4).momentum(0.3).dtype(F64)),
        ("frozen", &nn::BatchNorm::new("frozen", 4).dtype(F64)),
        ("group", &nn::GroupNorm::new("group", 2, 4).dtype(F64)),
        ("max_tiled", &nn::MaxPool2d::new(2)),
        ("max2d", &nn::MaxPool2d::new([3, 2]).stride(2).padding(1).dilation([1, 2]).ceil_mode()),
        ("max1d", &nn::MaxPool1d::new(3).stride(2).padding(1)),
        ("avg_tiled", &nn::AvgPool2d::new([7, 2])),
        ("avg2d", &nn::AvgPool2d::new(3).stride([2, 3]).padding(1).ceil_mode()),
        ("avg1d", &nn::AvgPool1d::new(4).stride(3).padding(2).ceil_mode().ignore_padding()),
    ];
    matches("spatial", |g, shapes| {
        let x = g.input("x", F64, &shapes[0]);
        let losses = layers.map(|(name, layer)| {
            let (mode, is_flat) =
                if name == "frozen" { (Mode::Eval, true) } else { (Mode::Train, name.ends_with("1d")) };
            let result = g.with_mode(mode, || layer.forward(if is_flat { x.select(2, 0) } else { x }));
            let loss = result.sin().sum_all();
            g.output(name, result);
            g.output(format!("{name}.grad"), loss.grad(x));
            g.output(format!("{name}.second"), loss.grad(x).square().sum_all().grad(x));
            loss
        });
        Sgd::new(1.0).minimize(g.stack(&losses, 0).sum_all());
    });
}

#[test]
fn rotary_attention_under_a_learned_bias() {
    matches("attention", |g, shapes| {
        let given =
            [("bias", 0), ("k", 1), ("q", 2), ("v", 3)].map(|(name, i)| (name, g.input(name, DType::F64, &shapes[i])));
        let [bias, k, q, v] = given.map(|(_, x)| x);
        let rotary = nn::Rotary::new().base(100.0);
        let q = rotary.apply(q, g.arange(5));
        let k = rotary.interleaved().apply(k, g.arange(7));
        let mixed = nn::Attention::new().causal().mask(bias).apply(q, k, v);
        let gradients = given.map(|(_, x)| mixed.sin().sum_all().grad(x));
        let size = g.stack(&gradients.map(|gradient| gradient.square().sum_all()), 0).sum_all();
        g.output("mixed", mixed);
        for ((name, x), gradient) in given.into_iter().zip(gradients) {
            g.output(format!("{name}.grad"), gradient);
            g.output(format!("{name}.second"), size.grad(x));
        }
    });
}
