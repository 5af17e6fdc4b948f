//! What exporters note of where a node or a tensor came from. A note that is not understood is passed over.

use super::file::{Mark, Stop};
use crate::base::Site;

/// A longer scope or file name is dropped.
const MAX_BYTES: usize = 512;

/// Keys with their values.
type Notes<'a> = [[&'a [u8]; 2]];

fn note<'a>(notes: &Notes<'a>, key: &str) -> Option<&'a str> {
    notes.iter().find(|[own, _]| *own == key.as_bytes()).and_then(|[_, value]| str::from_utf8(value).ok())
}

pub(super) fn mark(notes: &Notes<'_>) -> Option<Mark> {
    let is_saved = note(notes, "pkg.torch.export.graph_signature.InputSpec.persistent") != Some("False");
    match note(notes, "pkg.torch.export.graph_signature.InputSpec.kind")? {
        "PARAMETER" => Some(Mark::Parameter),
        "BUFFER" if is_saved => Some(Mark::Buffer),
        "BUFFER" | "CONSTANT_TENSOR" => Some(Mark::Constant),
        _ => None,
    }
}

/// The parameters that a node took in PyTorch, from a note such as `.. (args = (%x, %p_fc_weight), ..)`.
pub(super) fn parameters<'a>(notes: &Notes<'a>) -> impl Iterator<Item = &'a str> + use<'a> {
    let names = note(notes, "pkg.torch.onnx.fx_node").unwrap_or_default().split("%p_").skip(1);
    names.filter_map(|rest| rest.split([',', ')', ']', ' ']).next())
}

/// From a note such as `..[target=torch.ops.aten.embedding.default](args = (%p_weight, %x, 0), ..)`.
pub(super) fn stop(notes: &Notes<'_>) -> Option<Stop> {
    let (_, call) = note(notes, "pkg.torch.onnx.fx_node")?.split_once("[target=torch.ops.aten.")?;
    match call.split_once(".default](args = (")? {
        ("detach", _) => Some(Stop::All),
        ("embedding", arguments) => arguments.split([',', ')']).nth(2)?.trim().parse().ok().map(Stop::Row),
        _ => None,
    }
}

/// The path of a node's module, from a note such as `['', 'body', 'body.fc', 'linear']` or a name such as `/body/fc/Gemm`.
pub(super) fn scope(name: &str, notes: &Notes<'_>) -> String {
    let noted = note(notes, "pkg.torch.onnx.name_scopes").and_then(|list| list.rsplit("', '").nth(1));
    let path = match noted {
        Some(module) => module.trim_start_matches("['"),
        None => name.rsplit_once('/').map_or("", |(path, _)| path.trim_start_matches('/')),
    };
    if path.len() > MAX_BYTES { String::new() } else { path.replace('.', "/") }
}

/// The innermost line of Python that is not PyTorch's own, with its file's name but no folder.
pub(super) fn site(notes: &Notes<'_>) -> Option<Site> {
    let mut frames = note(notes, "pkg.torch.onnx.stack_trace")?.lines().rev().filter_map(|line| {
        let (path, rest) = line.trim_start().strip_prefix("File \"")?.split_once("\", line ")?;
        Some((path, rest.split(',').next()?.parse().ok()?))
    });
    let (path, line) = frames.find(|(path, _)| !path.split(['/', '\\']).any(|folder| folder == "torch"))?;
    let name = path.rsplit(['/', '\\']).next().filter(|name| name.len() <= MAX_BYTES)?;
    Some(Site::new(name.into(), line))
}
