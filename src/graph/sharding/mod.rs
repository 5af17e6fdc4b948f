//! Sharding: rewrites a data-parallel step so that each rank keeps and updates only its share of the large variables.
//!
//! A *share* is a run of a tensor's elements in row-major order. All ranks' shares have one length, so the last are padded.
//! An all-reduce becomes a reduce-scatter, the elementwise ops after it work on shares, and any other op gathers what it needs.
//!
//! - `analysis`: which values are equal on all ranks, and which variables and nodes are kept as shares
//! - `rewrite`: the new graph

mod analysis;
mod rewrite;

use std::ops::Range;
use std::str::FromStr;

use self::analysis::ShareAnalysis;
use super::{Init, Port, Role, Trace, Variable, outline};
use crate::base::{DType, Error, Result, Shape, shape};

/// The variable that holds the rank's number, so that all ranks have one plan.
const RANK: &str = "refrain.rank";
/// A smaller tensor stays whole.
const MIN_ELEMENTS: usize = 1024;

/// What [ranks](crate::Ranks) divide among them, so that a model need not fit one device. The results stay those of plain
/// data parallelism, up to rounding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Sharding {
    /// Each rank has everything.
    #[default]
    None,
    /// The reduced gradients, and the state that follows from them, such as Adam's moments.
    #[doc(alias = "ZeRO")]
    Optimizer,
    /// The weights too. Each is gathered for as long as it is used.
    #[doc(alias = "FSDP")]
    Weights,
}

/// From `none`, `optimizer` or `weights`.
impl FromStr for Sharding {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match &*text.trim().to_lowercase() {
            "none" => Ok(Self::None),
            "optimizer" => Ok(Self::Optimizer),
            "weights" => Ok(Self::Weights),
            _ => Err(Error::argument(format!("the sharding {text:?}"), "expected none, optimizer or weights")),
        }
    }
}

/// The part of a variable that one rank holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Share {
    /// That of the whole variable.
    pub shape: Shape,
    /// The rank's memory has these first, and then any padding.
    pub elements: Range<usize>,
}

impl Share {
    /// The whole variable, from the port of the rank's memory.
    pub fn whole(share: Option<&Self>, port: &Port) -> Port {
        Port { shape: share.map_or(&port.shape, |share| &share.shape).clone(), ..port.clone() }
    }
}

/// The length of each rank's share of so many elements. In any type, it is a multiple of 8 bytes.
fn share_len(count: usize, ranks: usize) -> usize {
    count.div_ceil(ranks).next_multiple_of(8)
}

impl Trace {
    /// The step that [`for_rank`](Self::for_rank) has made, with its large variables sharded. For a variable that
    /// exists already, `is_sharded` says what it is.
    pub fn sharded(
        self,
        sharding: Sharding,
        [rank, ranks]: [usize; 2],
        is_sharded: &dyn Fn(&str) -> Option<bool>,
    ) -> Result<Self> {
        if ranks == 1 || sharding == Sharding::None {
            return Ok(self);
        }
        let mut trace = outline(&self).expect("its loops are whole").unwrap_or(self);
        let analysis = ShareAnalysis::new(&trace, sharding, is_sharded)?;
        if !analysis.is_share.contains(&true) && !analysis.is_sharded.contains(&true) {
            return Ok(trace);
        }
        for (variable, _) in trace.variables.iter_mut().zip(&analysis.is_sharded).filter(|(_, is_sharded)| **is_sharded)
        {
            let count = shape::count(&variable.port.shape);
            let len = share_len(count, ranks);
            let elements = count.min(rank * len)..count.min((rank + 1) * len);
            variable.share =
                Some(Share { shape: std::mem::replace(&mut variable.port.shape, [len][..].into()), elements });
        }
        trace.variables.push(Variable {
            port: Port { name: RANK.to_owned(), dtype: DType::I64, shape: [1][..].into() },
            init: Init::Constant(rank as f64),
            role: Role::Data,
            site: trace.dag[super::NodeId::new(0)].origin.site.clone(),
            aliases: Default::default(),
            share: None,
        });
        Ok(rewrite::rewrite(&trace, &analysis, ranks))
    }
}
