//! Reads the `metadata_props` in which PyTorch's exporter says where a node or a tensor came from. An entry that is not
//! understood is ignored.

use super::file::{ExporterKind, GradientStop};
use crate::base::Site;

/// A longer scope or file name is dropped.
const MAX_BYTES: usize = 512;

/// Pairs of a key and a value.
type MetadataProps<'a> = [[&'a [u8]; 2]];

fn lookup<'a>(metadata: &MetadataProps<'a>, key: &str) -> Option<&'a str> {
    metadata.iter().find(|[name, _]| *name == key.as_bytes()).and_then(|[_, value]| str::from_utf8(value).ok())
}

pub(super) fn exporter_kind(metadata: &MetadataProps<'_>) -> Option<ExporterKind> {
    let is_persistent = lookup(metadata, "pkg.torch.export.graph_signature.InputSpec.persistent") != Some("False");
    match lookup(metadata, "pkg.torch.export.graph_signature.InputSpec.kind")? {
        "PARAMETER" => Some(ExporterKind::Parameter),
        "BUFFER" if is_persistent => Some(ExporterKind::Buffer),
        "BUFFER" | "CONSTANT_TENSOR" => Some(ExporterKind::Constant),
        _ => None,
    }
}

/// The parameters that a node took in PyTorch, from an entry such as `.. (args = (%x, %p_fc_weight), ..)`.
pub(super) fn parameters<'a>(metadata: &MetadataProps<'a>) -> impl Iterator<Item = &'a str> + use<'a> {
    let names = lookup(metadata, "pkg.torch.onnx.fx_node").unwrap_or_default().split("%p_").skip(1);
    names.filter_map(|rest| rest.split([',', ')', ']', ' ']).next())
}

/// The names of the model's parameters, from the lines such as `p_fc_weight: PARAMETER target='fc.weight'` in an entry
/// of the graph.
pub(super) fn declared_parameters<'a>(metadata: &MetadataProps<'a>) -> impl Iterator<Item = &'a str> + use<'a> {
    let signature = lookup(metadata, "pkg.torch.export.ExportedProgram.graph_signature").unwrap_or_default();
    signature.lines().filter_map(|line| line.split_once(": PARAMETER target='")?.1.split('\'').next())
}

/// Finds a `detach` or a `padding_idx`, in an entry such as `..[target=torch.ops.aten.embedding.default](args =
/// (%p_weight, %x, 0), ..)`.
pub(super) fn gradient_stop(metadata: &MetadataProps<'_>) -> Option<GradientStop> {
    let (_, call) = lookup(metadata, "pkg.torch.onnx.fx_node")?.split_once("[target=torch.ops.aten.")?;
    match call.split_once(".default](args = (")? {
        ("detach", _) => Some(GradientStop::All),
        ("embedding", arguments) => arguments.split([',', ')']).nth(2)?.trim().parse().ok().map(GradientStop::Row),
        _ => None,
    }
}

/// Finds a call with an option that ONNX lacks, and that the exporter drops without a word.
pub(super) fn lost_option(operator: &str, metadata: &MetadataProps<'_>) -> Option<&'static str> {
    let call = lookup(metadata, "pkg.torch.onnx.fx_node")?;
    match operator {
        "ScatterElements" if call.contains("aten.scatter_reduce.") && call.contains(", mean)") => {
            Some("the mean of a `scatter_reduce` as an overwriting scatter; divide one `scatter_add` by another")
        }
        "Multinomial" if call.contains("aten.multinomial.") && !call.contains(", 1)") && !call.contains("True") => {
            Some("a `multinomial` without replacement as one with replacement")
        }
        _ => None,
    }
}

/// Whether the Python stack trace seems to pass through the `forward` of an `autograd.Function`. The exporter keeps only
/// the frames of functions named `forward`. So one shows by a call of `.apply(`, or as a frame outside PyTorch that is
/// not accounted for by a module, by a call such as `super().forward(x)`, or as a wrapper that passes on `*args`.
pub(super) fn is_in_autograd_function(metadata: &MetadataProps<'_>) -> bool {
    let is_users_forward =
        |frame: &&str| frame.lines().next().is_some_and(|line| line.ends_with(", in forward") && !is_in_pytorch(line));
    let trace = lookup(metadata, "pkg.torch.onnx.stack_trace").unwrap_or_default();
    let frames: Vec<_> = trace.split("File \"").filter(is_users_forward).collect();
    if frames.iter().rev().skip(1).any(|caller| caller.contains(".apply(")) {
        return true;
    }
    // The list has the class of each module, and then the operator.
    let classes = lookup(metadata, "pkg.torch.onnx.class_hierarchy").unwrap_or_default().trim_start_matches("['");
    let modules = classes.rsplit("', '").skip(1).filter(|class| !class.starts_with("torch.")).count();
    let relays = frames.iter().filter(|frame| frame.contains(".forward(") || frame.contains("(*args")).count();
    modules > 0 && frames.len() > modules + relays
}

/// A virtual environment may be named `torch` too, so only the folders inside its `site-packages` count.
fn is_in_pytorch(path: &str) -> bool {
    let folders = path.rsplit_once("-packages").map_or(path, |(_, package)| package);
    folders.split(['/', '\\']).any(|folder| folder == "torch")
}

/// The path of a node's module, from an entry such as `['', 'body', 'body.fc', 'linear']`, or else from a node name
/// such as `/body/fc/Gemm`.
pub(super) fn scope(name: &str, metadata: &MetadataProps<'_>) -> String {
    let from_metadata = lookup(metadata, "pkg.torch.onnx.name_scopes").and_then(|list| list.rsplit("', '").nth(1));
    let path = match from_metadata {
        Some(module) => module.trim_start_matches("['"),
        None => name.rsplit_once('/').map_or("", |(path, _)| path.trim_start_matches('/')),
    };
    if path.len() > MAX_BYTES { String::new() } else { path.replace('.', "/") }
}

/// The innermost line of the Python stack trace that is outside PyTorch. The file name has no folder.
pub(super) fn site(metadata: &MetadataProps<'_>) -> Option<Site> {
    let mut frames = lookup(metadata, "pkg.torch.onnx.stack_trace")?.lines().rev().filter_map(|line| {
        let (path, rest) = line.trim_start().strip_prefix("File \"")?.split_once("\", line ")?;
        Some((path, rest.split(',').next()?.parse().ok()?))
    });
    let (path, line) = frames.find(|(path, _)| !is_in_pytorch(path))?;
    let name = path.rsplit(['/', '\\']).next().filter(|name| name.len() <= MAX_BYTES)?;
    Some(Site::new(name.into(), line))
}
