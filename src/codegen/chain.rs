//! The entry point of chains, each of which has some of the launch's blocks.
//!
//! A stage is handed those before it, and runs them once its own first loads are under way.

use super::fused::{Body, operations};
use super::text::{Text, emit};
use super::tiling::{MOST_THREADS, Share, Tiling};
use super::{Source, finish_with, product};
use crate::compile::{Chain, SIDE_BY_SIDE_THREADS};

pub(super) fn generate(chains: &[Chain]) -> Source {
    let mut text = Text::default();
    let mut calls = Vec::new();
    let products = || chains.iter().filter_map(|chain| chain.product.as_ref());
    if products().next().is_some() {
        emit!(text, "{}", include_str!("product.cuh"));
    }
    let mut end = 0;
    let mut widest = 0;
    let mut args = 0;
    for (number, chain) in chains.iter().enumerate() {
        emit!(text, "namespace chain{number} {{");
        let [blocks, threads] =
            define(&mut text, chain, end, if chains.len() > 1 { SIDE_BY_SIDE_THREADS } else { MOST_THREADS });
        emit!(text, "}}  // namespace chain{number}\n");
        calls.push((
            end + blocks,
            threads,
            format!("chain{number}::run(blockIdx.x - {end}, args.latch, args.at + {args})"),
        ));
        (end, widest, args) = (end + blocks, widest.max(threads), args + chain.args());
    }
    let kind = if chains[0].product.is_some() { "matmul" } else { chains[0].stages[0].template() };
    let names = chains[0].stages.iter().flat_map(|stage| operations(stage)).filter(|&name| name != "copy");
    let name = [kind].into_iter().chain(names.take(4)).collect::<Vec<_>>().join("_");
    let source = finish_with(text, name, args, [end, widest], 1, |text| {
        // A barrier does not wait for warps that have ended.
        for (end, threads, call) in calls {
            emit!(text, "if (blockIdx.x < {end}) {{ if (threadIdx.x < {threads}) {call}; return; }}");
        }
    });
    Source { shared: products().map(|tiled| tiled.tiles.shared_bytes()).max().unwrap_or(0), ..source }
}

/// Defines `run`, for blocks from `first` on, and returns their number and their threads.
fn define(text: &mut Text, chain: &Chain, first: usize, most_threads: usize) -> [usize; 2] {
    let free = Share::Free { most_threads };
    let (band, [blocks, threads]) = match &chain.product {
        Some(tiled) => {
            product::define(text, tiled, first);
            (tiled.tiles.sides()[0], [tiled.tiles.blocks(&tiled.product), tiled.tiles.threads()])
        }
        None => {
            let longest = chain.stages.iter().max_by_key(|stage| stage.lanes.len).expect("a chain has stages");
            let tiling = Tiling::new(longest, free);
            (tiling.slots, [tiling.blocks, tiling.threads()])
        }
    };
    let bodies = chain.stages.iter().enumerate().map(|(number, stage)| {
        let share = match (&chain.product, chain.rows) {
            (Some(tiled), _) if number == 0 => {
                Share::Tile { sides: tiled.tiles.sides(), width: tiled.product.n, threads }
            }
            (_, Some(rows)) => Share::Rows { band, rows, threads },
            _ => free,
        };
        Body::define(text, number, stage, share)
    });
    let bodies: Vec<_> = bodies.collect();
    text.block(format_args!("INLINE void run(u32 block, Latch* latch, const u64* at)"), |text| {
        emit!(
            text,
            "const auto before0 = [&] {{ {}; }};",
            if chain.product.is_some() { "Tile::multiply(at)" } else { "follow()" }
        );
        for (number, (body, (_, first))) in bodies.iter().zip(chain.stages_with_args()).enumerate() {
            let call = body.call("block", "latch", &format!("(at + {first})"), &format!("before{number}"));
            if number + 1 < bodies.len() {
                emit!(text, "const auto before{} = [&] {{ {call}; __syncthreads(); }};", number + 1);
            } else {
                emit!(text, "{call};");
            }
        }
    });
    [blocks, threads]
}
