//! A diff shows an edit where it was made, and nothing else.

use refrain::inspect::{Diff, Stage};
use refrain::nn::{Layer, Linear};
use refrain::optim::{Optimizer, Sgd};
use refrain::{DType, Graph, Mode, Tensor};

/// Three blocks with dropout, of which the second has this activation.
fn model(activation: impl for<'g> Fn(Tensor<'g>) -> Tensor<'g>) -> Graph {
    let g = Graph::new();
    let block = |x, i: usize| {
        let hidden = Linear::new(format!("fc{i}"), 8, 8).forward(x);
        x + if i == 1 { activation(hidden) } else { hidden.tanh() }.dropout(0.1)
    };
    let y = g.with_mode(Mode::Train, || {
        (0..3).fold(g.input("x", DType::F32, [4, 8]), |x, i| g.scope(format!("block {i}"), || block(x, i)))
    });
    Sgd::new(0.1).minimize(y.sum_all());
    g
}

fn parsed(lines: &str) -> Graph {
    Graph::parse(&format!("rfn 1\n%x: f32[4] = input\n%y: f32[4] = input\n{}\nend", lines.replace("; ", "\n"))).unwrap()
}

#[test]
fn an_edit_stays_in_its_scope() {
    let plain = model(|x| x.tanh());
    let edits: [fn(Tensor<'_>) -> Tensor<'_>; 3] = [|x| x.sin(), |x| (x * 2).tanh(), |x| x.tanh().dropout(0.5)];
    for edited in edits.map(model) {
        for [old, new] in [[&plain, &edited], [&edited, &plain]] {
            let difference = Diff::new(Stage::Graph).between(old, new).unwrap();
            assert!(
                !difference.is_empty() && difference.scopes().all(|scope| scope.starts_with("block 1")),
                "{difference}"
            );
        }
    }
    for stage in [Stage::Graph, Stage::Plan] {
        assert_eq!(Diff::new(stage).between(&plain, &model(|x| x.tanh())).unwrap().to_string(), "no difference\n");
    }
}

#[test]
fn names_and_order_do_not_count_but_wiring_and_numbers_do() {
    let old = parsed("%a = exp %x; %b = exp %y; %c = sub %a, %b; %d = mul %c, 2; output \"z\" = %d");
    let diff = |lines| Diff::new(Stage::Graph).between(&old, &parsed(lines)).unwrap().to_string();
    assert_eq!(
        diff("%2 = exp %y; %1 = exp %x; %3 = sub %1, %2; %0 = mul %3, 2.0; output \"z\" = %0"),
        "no difference\n"
    );
    assert_eq!(
        diff("%a = exp %x; %b = exp %y; %c = sub %b, %a; %d = mul %c, 2; output \"z\" = %d"),
        "outside any scope: 1 changed\n  @ sub at <text>:6\n  - %sub_1: f32[4] = sub %exp_1, %exp_2\n  + %sub_1: f32[4] = sub %exp_2, %exp_1\n"
    );
    for (lines, counts) in [
        ("%a = exp %x; %b = exp %y; %c = sub %a, %b; %d = mul %c, 2.0000002; output \"z\" = %d", ": 1 changed\n"),
        ("%a = exp %x; %b = exp %y; %c = sub %a, %b; %d = mul %c, 2; output \"w\" = %d", ": 1 added, 1 removed\n"),
        ("%a = exp %x; %c = sub %a, %y; %d = mul %c, 2; output \"z\" = %d", ": 1 removed, 1 changed\n"),
    ] {
        assert!(diff(lines).contains(counts), "{}", diff(lines));
    }
    let draws = |second| {
        parsed(&format!("%a: f32[4] = uniform; %b: f32[4] = uniform {second}; %c = sub %a, %b; output \"z\" = %c"))
    };
    let differs = |second| !Diff::new(Stage::Graph).between(&draws(""), &draws(second)).unwrap().is_empty();
    assert!(differs("stream=0") && !differs("stream=5"));
}

#[test]
fn plans_differ_by_their_launches_and_figures() {
    let plain = model(|x| x.tanh());
    let text = Diff::new(Stage::Plan).between(&plain, &model(|x| x.cumsum(0).tanh())).unwrap().to_string();
    assert!(
        text.starts_with("launches: ")
            && text.contains("in \"block 1\": ")
            && text.contains(" cumsum 1 x 4 x 8: cumsum"),
        "{text}"
    );
    assert!(!text.contains("block 2"), "{text}");
    let scaled = |factor| parsed(&format!("%a = mul %x, {factor}; output \"z\" = %a"));
    assert!(Diff::new(Stage::Plan).between(&scaled(2), &scaled(3)).unwrap().to_string().contains("(with other code)"));
}

#[test]
fn no_change_hides_behind_equal_launches_long_lists_or_moved_draws() {
    let diff = |stage, [old, new]: [&str; 2]| {
        let [old, new] = [old, new].map(|lines| parsed(&format!("{lines}; output \"z\" = %z")));
        Diff::new(stage).between(&old, &new).unwrap().to_string()
    };
    assert!(
        diff(
            Stage::Plan,
            ["%a, %b", "%b, %a"]
                .map(|order| format!("%a: f32[9000] = input; %b: f32[9000] = input; %z = sub {order}"))
                .each_ref()
                .map(String::as_str)
        )
        .starts_with("the launches are the same, but the ops are not")
    );
    let [old, new] = [1, 2].map(|last| format!("%z: i64[301] = constant values=[{}{last}]", "0, ".repeat(300)));
    assert!(diff(Stage::Graph, [&old, &new]).ends_with("values=[300 equal, 2]\n"));
    let moved = [
        "%a: f32[2] = uniform; %b: f32[2] = uniform; %z = sub %a, %b",
        "%b: f32[2] = uniform stream=1; %a: f32[2] = uniform stream=0; %z = sub %a, %b",
    ];
    assert_eq!(diff(Stage::Graph, moved), "no difference\n");
}
