//! Attention that skips what its mask hides: windows, packed documents, and masks whose values are known only at a launch.

use refrain::inspect::{Dump, Stage};
use refrain::nn::{Attention, Embedding, Layer, Linear, Packed, Rotary};
use refrain::{DType, Error, Graph, Init, Mode, Precision, Target, Tensor};

use crate::attention::{composed, with_gradients};
use crate::support::{assert_agrees, assert_close, engine, given, noise, run_once, workspace};

const LENGTH: usize = 330;

/// Ids for two rows. One has a document of a single token, and uses an id twice.
fn ids(g: &Graph) -> Tensor<'_> {
    let runs = [(7.0, 64), (3.0, 1), (7.0, 200), (0.0, 65), (1.0, 140), (2.0, 190)];
    given(g, DType::I32, &runs.map(|(id, count)| vec![id; count]).concat(), &[2, LENGTH])
}

fn same_document(g: &Graph) -> Tensor<'_> {
    let numbers = [64, 1, 200, 65, 140, 190].into_iter().zip(0..).flat_map(|(count, id)| vec![f64::from(id); count]);
    let numbers = given(g, DType::I64, &Vec::from_iter(numbers), &[2, 1, LENGTH]);
    numbers.unsqueeze(-1).eq(numbers.unsqueeze(-2))
}

/// For each case, its attention, the same as a plain mask, and the rule that has to fire.
fn case<'g>(g: &'g Graph, name: &str) -> (Attention<'g>, Tensor<'g>, &'static str) {
    let distance = g.arange(LENGTH).unsqueeze(1) - g.arange(LENGTH);
    let lengths = given(g, DType::I64, &[100.0, 0.0], &[2, 1, 1, 1]);
    let is_token = g.arange(LENGTH).lt(lengths);
    let stored = |mask: Tensor<'g>| mask ^ given(g, DType::Bool, &[0.0], &[]);
    let holes = noise(g, "holes", DType::F32, &[2, 1, LENGTH, LENGTH]).gt(-1) | distance.gt(20);
    let plain = |mask, rule| (Attention::new().mask(mask), mask, rule);
    match name {
        "window" => (Attention::new().window(70), distance.abs().lt(70), "mask-as-spans"),
        "segments" => (Attention::new().segments(ids(g)), same_document(g), "mask-as-spans"),
        "offsets" => {
            let offsets = given(g, DType::I32, &[0., 64., 65., 265., 330., 140., 140., 330., 330., 330.], &[2, 5]);
            (Attention::new().offsets(offsets).window(90), same_document(g) & distance.abs().lt(90), "mask-as-spans")
        }
        "lengths" => plain(is_token, "mask-as-spans"),
        "padding" => plain(stored(is_token), "spans-of-mask"),
        "padded queries" => plain(stored(is_token).t(), "spans-of-mask"),
        "stored triangle" => plain(stored(distance.ge(0)), "spans-of-mask"),
        "holes" => (Attention::new().segments(ids(g)).mask(holes), same_document(g) & holes, "spans-of-mask"),
        "additive" => plain(stored(distance.ge(-50)).if_else(g.zeros(DType::F32, []), -1e30), "spans-of-mask"),
        "hidden rows" => plain(stored(distance.ge(100)).if_else(g.zeros(DType::F32, []), -1e30), "spans-of-mask"),
        "bias" => {
            let bias = noise(g, "bias", DType::F32, &[LENGTH, LENGTH]);
            (
                Attention::new().window(33).mask(bias),
                distance.abs().lt(33).if_else(bias, f64::NEG_INFINITY),
                "spans-of-mask",
            )
        }
        _ => plain(noise(g, "heads", DType::F32, &[2, 1, LENGTH]).gt(0), "no spans: the mask differs between heads"),
    }
}

const CASES: [&str; 11] = [
    "window",
    "segments",
    "offsets",
    "lengths",
    "padding",
    "padded queries",
    "stored triangle",
    "holes",
    "additive",
    "bias",
    "heads",
];

fn operands(g: &Graph, dtype: DType, size: usize) -> [Tensor<'_>; 3] {
    [("q", 2), ("k", 1), ("v", 1)].map(|(name, heads)| noise(g, name, dtype, &[2, heads, LENGTH, size]))
}

#[test]
fn each_kind_of_mask_equals_its_composition() {
    for (name, causal) in CASES.into_iter().chain(["hidden rows"]).flat_map(|name| [(name, false), (name, true)]) {
        let g = Graph::new();
        let all @ [q, k, v] = operands(&g, DType::F64, 8);
        let (attention, mask, rule) = case(&g, name);
        let attention = if causal { attention.causal() } else { attention };
        g.output("got", with_gradients(attention.apply(q, k, v), &all));
        let rules = Dump::new(Stage::Simplified).target(Target::Sm(90)).render(&g).unwrap();
        assert!(rules.contains(rule), "{name}: {rules}");
        let mask = if mask.dtype() == DType::Bool { mask } else { mask.cast(DType::F64) };
        g.output("want", with_gradients(composed(all, causal, Some(mask)), &all));
        let run = run_once(&g);
        assert_close(&format!("{name}, causal {causal}"), &run.vec("got").unwrap(), &run.vec("want").unwrap(), 1e-11);
    }
}

#[test]
fn spans_agree_with_the_reference_on_tensor_cores() {
    let forms = [(Precision::Bf16, 64), (Precision::Tf32, 8), (Precision::F16, 16), (Precision::Bf16, 16)];
    for (number, name) in CASES.into_iter().enumerate() {
        let (precision, size) = forms[number % forms.len()];
        let g = Graph::new();
        let all @ [q, k, v] = operands(&g, DType::F32, size);
        let attention = case(&g, name).0.dropout(if number % 5 == 1 { 0.3 } else { 0.0 });
        let attention = if number % 3 == 1 { attention.causal() } else { attention };
        let mixed = g.with_mode(Mode::Train, || g.with_precision(precision, || attention.apply(q, k, v)));
        g.output("all", with_gradients(mixed, &all));
        assert_agrees(name, &g);
    }
}

#[test]
fn a_window_and_documents_take_memory_that_is_linear_in_the_length() {
    let [short, long] = [4096, 16_384].map(|length| {
        let g = Graph::new();
        let x = noise(&g, "x", DType::BF16, &[1, 2, length, 16]);
        let attention = Attention::new().causal().window(512).segments(g.input("ids", DType::I64, [1, length]));
        g.output("gradient", attention.apply(x, x, x).sum_all().grad(x));
        [Target::Cpu, Target::Sm(90)].map(|target| workspace(&g, target))
    });
    assert!(long[0] <= 5 * short[0] && long[1] <= 5 * short[1], "{short:?} {long:?}");
}

/// The summed loss of a small language model, and its gradients.
fn record_losses(g: &Graph, shape: [usize; 2]) {
    let [tokens, targets, positions, segments] =
        ["tokens", "targets", "positions", "segments"].map(|name| g.input(name, DType::I64, shape));
    let x = Embedding::new("embed", 11, 8).dtype(DType::F64).forward(tokens);
    let [q, k, v] = ["q", "k", "v"].map(|name| Linear::new(name, 8, 8).dtype(DType::F64).forward(x).unsqueeze(1));
    let [q, k] = [q, k].map(|x| Rotary::new().apply(x, positions.unsqueeze(1)));
    let mixed = Attention::new().causal().segments(segments).apply(q, k, v).squeeze(1);
    let logits = Linear::new("head", 8, 11).dtype(DType::F64).forward(x + mixed);
    let loss = logits.cross_entropy(targets) * targets.ge(0).cast(DType::F64).sum_all();
    let gradients = Vec::from_iter(loss.param_grads().iter().map(|(_, gradient)| gradient.flatten(0)));
    g.output("all", g.concat(&[&gradients[..], &[loss.reshape([1])]].concat(), 0));
}

#[test]
fn packed_losses_and_gradients_equal_those_of_each_document_alone() {
    let engine = engine();
    let mut random = fastrand::Rng::with_seed(1);
    let documents = [150, 2, 97, 40, 200, 61, 9].map(|length| Vec::from_iter((0..length).map(|_| random.i64(0..11))));
    let summed = |batches: Vec<(Packed, [usize; 2])>| {
        let each = batches.into_iter().map(|(batch, shape)| {
            let g = Graph::new();
            record_losses(&g, shape);
            let mut step = engine.capture(&g).unwrap();
            step.feed("tokens", &batch.tokens).and_then(|()| step.feed("targets", &batch.targets)).unwrap();
            step.feed("positions", &batch.positions).and_then(|()| step.feed("segments", &batch.segments)).unwrap();
            step.replay().unwrap().vec::<f64>("all").unwrap()
        });
        each.reduce(|a, b| a.iter().zip(b).map(|(a, b)| a + b).collect()).unwrap()
    };
    let batches = |documents: &[Vec<i64>], shape| {
        Packed::batches(documents, shape).unwrap().into_iter().map(move |batch| (batch, shape))
    };
    let packed = summed(batches(&documents, [2, 300]).collect());
    let alone = summed(documents.chunks(1).flat_map(|one| batches(one, [1, one[0].len()])).collect());
    assert_close("sums", &packed, &alone, 1e-10);
}

#[test]
fn packing_loses_no_token_and_no_target() {
    let mut random = fastrand::Rng::with_seed(2);
    let mut next = 0;
    let mut document = |length: i64| {
        next += length;
        Vec::from_iter(next - length + 1..=next)
    };
    let documents =
        Vec::from_iter((0..500).map(|number| document(random.i64(0..if number % 50 == 0 { 300 } else { 40 }))));
    let batches = Packed::batches(&documents, [3, 100]).unwrap();
    let mut pairs = Vec::from_iter(batches.iter().flat_map(|batch| batch.tokens.iter().zip(&batch.targets)));
    assert!(pairs.len() == 300 * batches.len() && (pairs.len() as i64) < next * 21 / 20 + 300);
    pairs.retain(|&(&token, _)| token > 0);
    pairs.sort();
    let wanted = documents.iter().flat_map(|tokens| tokens.iter().zip(tokens.iter().skip(1).chain([&-100])));
    assert!(pairs.into_iter().eq(wanted));
    assert!(batches[0].loss_mask().into_iter().eq(batches[0].targets.iter().map(|&target| target > 0)));
    assert_eq!(Packed::batches([&[1, 2, 3]], [1, 2]).unwrap().len(), 1, "the last token alone has no target");
    assert!(Packed::batches(&documents, [3, 0]).is_err() && Packed::batches(&documents, [usize::MAX, 2]).is_err());
}

#[test]
fn one_graph_serves_any_offsets_and_refuses_those_past_its_capacity() {
    let g = Graph::new();
    let zeros = g.zeros(DType::F32, [200, 1]);
    let attention = Attention::new().causal().offsets(g.input("offsets", DType::I64, [3]));
    // Equal scores give the mean of the positions that a query sees.
    g.output("means", attention.apply(zeros, zeros, g.arange(200).cast(DType::F32).unsqueeze(1)).cast(DType::F64));
    let count = g.state("count", DType::I64, [], Init::Zeros);
    count.set(count + 1);
    let engine = engine();
    let mut step = engine.capture(&Graph::parse(&Dump::new(Stage::Graph).render(&g).unwrap()).unwrap()).unwrap();
    let mut means =
        |offsets: [i64; 3]| step.feed("offsets", &offsets).and_then(|()| step.replay()?.vec::<f64>("means"));
    let mut random = fastrand::Rng::with_seed(3);
    means([0; 3]).unwrap();
    let memory = engine.memory();
    for _ in 0..1000 {
        let mut offsets = [0; 3].map(|_| random.i64(0..=200));
        offsets.sort();
        let start = |position| offsets.into_iter().filter(|&offset| offset <= position).max().unwrap_or(0);
        let wanted = Vec::from_iter((0..200).map(|position| (start(position) + position) as f64 / 2.0));
        assert_close(&format!("{offsets:?}"), &means(offsets).unwrap(), &wanted, 1e-5);
    }
    assert_eq!(engine.memory(), memory);
    assert!(matches!(means([0, 50, 201]), Err(Error::CapacityExceeded { size: 201, capacity: 200, .. })));
    for offsets in [[0, 50, 49], [-1, 0, 0]] {
        assert!(means(offsets).unwrap_err().to_string().contains("ascending order"));
    }
    assert_eq!(engine.read::<i64>("count").unwrap(), [1001]);
}

#[test]
fn mistakes_are_named() {
    let cases: [(&[usize], DType, usize, &str); 4] = [
        (&[7], DType::I64, 8, "an id for each of the 8 positions"),
        (&[], DType::I64, 8, "an id for each of the 8 positions"),
        (&[8], DType::F32, 8, "f32"),
        (&[8], DType::I64, 9, "a key for each of the 8 packed queries"),
    ];
    for (shape, dtype, keys, reason) in cases {
        let g = Graph::new();
        let [q, k] = [8, keys].map(|length| g.zeros(DType::F32, [length, 4]));
        _ = Attention::new().segments(g.zeros(dtype, shape)).apply(q, k, k);
        let error = g.check().unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
}
