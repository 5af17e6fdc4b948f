//! Resize, and Upsample, which is its earlier form.

use super::InputUse::{Data, DecidesShape};
use super::shape::{axes, sizes};
use super::window::align_to_axis;
use super::{NodeContext, Operator, Outputs, one, op};
use crate::base::Value;
use crate::graph::{Mistake, Recorded, ResizeFilter, Taps};
use crate::onnx::file::Attribute;

const TRANSFORMATION: &str = "coordinate_transformation_mode";
const CROP: &str = "tf_crop_and_resize";

pub(super) const OPERATORS: &[Operator] = &[
    op(
        "Resize",
        &[Data, DecidesShape, DecidesShape, DecidesShape],
        &[
            "antialias",
            "axes",
            TRANSFORMATION,
            "cubic_coeff_a",
            "exclude_outside",
            "extrapolation_value",
            "keep_aspect_ratio_policy",
            "mode",
            "nearest_mode",
        ],
        |c| if (1..11).contains(&c.opset) { upsample(c) } else { resize(c) },
    )
    .with_choices(&[
        (
            TRANSFORMATION,
            &[
                "half_pixel",
                "half_pixel_symmetric",
                "pytorch_half_pixel",
                "align_corners",
                "asymmetric",
                "tf_half_pixel_for_nn",
                CROP,
            ],
        ),
        ("keep_aspect_ratio_policy", &["stretch", "not_larger", "not_smaller"]),
        ("mode", &["nearest", "linear", "cubic"]),
        ("nearest_mode", &["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
    ]),
    op("Upsample", &[Data, DecidesShape], &["mode", "scales"], upsample)
        .with_choices(&[("mode", &["nearest", "linear"])]),
];

/// One axis of a resizing.
#[derive(Clone, Copy)]
struct ResizedAxis {
    axis: usize,
    old: usize,
    size: usize,
    /// The scale, as a numerator and a denominator, so that a position that is whole comes out whole.
    scale: [f64; 2],
    /// The start and the end of the crop, as shares of the axis.
    region: [f64; 2],
}

impl ResizedAxis {
    fn scaled(axis: usize, old: usize, scale: f64) -> Recorded<Self> {
        if !(scale.is_finite() && scale > 0.0) {
            return Err(Mistake::argument(format!("the scale {scale} is not a positive number")));
        }
        let size = Self::scaled_size(old, scale) as usize;
        Ok(Self { axis, old, size, scale: [scale, 1.0], region: [0.0, 1.0] })
    }

    /// A scale is an `f32`, and 0.7 of 10 is 7 only if the product is one too.
    fn scaled_size(old: usize, scale: f64) -> f64 {
        if scale.fract() == 0.0 { old as f64 * scale } else { f64::from((old as f64 * scale) as f32) }
    }

    /// Where an element of the result lies among those of the input.
    fn position(self, transformation: &str, target: usize) -> f64 {
        let [x, old, size] = [target, self.old, self.size].map(|count| count as f64);
        let [start, end] = self.region;
        let unscaled = |x: f64| x * self.scale[1] / self.scale[0];
        match transformation {
            "align_corners" | "pytorch_half_pixel" if self.size == 1 => 0.0,
            "align_corners" => x * (old - 1.0) / (size - 1.0),
            "asymmetric" => unscaled(x),
            "tf_half_pixel_for_nn" => unscaled(x + 0.5),
            "half_pixel_symmetric" => (old - unscaled(size)) / 2.0 + unscaled(x + 0.5) - 0.5,
            CROP if self.size == 1 => (start + end) * (old - 1.0) / 2.0,
            CROP => start * (old - 1.0) + x * (end - start) * (old - 1.0) / (size - 1.0),
            _ => unscaled(x + 0.5) - 0.5,
        }
    }
}

/// The elements of an input, or none if it is omitted.
fn numbers(c: &NodeContext<'_, '_>, index: usize) -> Recorded<Vec<f64>> {
    c.value(index).map_or(Ok(Vec::new()), |_| Ok(c.known_elements(index)?.into_iter().map(Value::float).collect()))
}

fn upsample<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let dims = c.dtype_and_shape(0)?.1;
    let scales = match c.node.attribute("scales") {
        Some(Attribute::Floats(scales)) => scales.iter().map(|&scale| scale.into()).collect(),
        _ => numbers(c, 1)?,
    };
    if scales.len() != dims.len() {
        return Err(Mistake::argument(format!("the scales are not one for each of {} axes", dims.len())));
    }
    if c.choice("mode")? == "nearest" && scales.iter().any(|&scale| scale < 1.0) {
        return Err(Mistake::argument(
            "before opset 11, ONNX does not say which element is nearest for a scale below 1",
        ));
    }
    let resized = (0..dims.len()).map(|axis| ResizedAxis::scaled(axis, dims[axis], scales[axis]));
    resample(c, &resized.collect::<Recorded<Vec<_>>>()?, "asymmetric", "floor")
}

fn resize<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let dims = c.dtype_and_shape(0)?.1;
    let listed = c.ints("axes")?.map_or(Ok(Vec::from_iter(0..dims.len())), |given| axes(given, dims.len()))?;
    let transformation = c.choice(TRANSFORMATION)?;
    let scales = numbers(c, 2)?;
    let wanted = sizes(&c.input_or_ints("sizes", 3)?.unwrap_or_default())?;
    if scales.len() + wanted.len() != listed.len() || scales.len().min(wanted.len()) > 0 {
        return Err(Mistake::argument(format!("it needs either scales or sizes, for each of {} axes", listed.len())));
    }
    let mut resized = Vec::new();
    for (&axis, &scale) in listed.iter().zip(&scales) {
        let fraction = ResizedAxis::scaled_size(dims[axis], scale).fract();
        // PyTorch's files mean what PyTorch computes.
        if transformation == CROP || (transformation == "align_corners" && fraction > 0.0 && !c.node.is_from_pytorch) {
            let form = if transformation == CROP { "scales" } else { "scales that give a fractional size" };
            return Err(Mistake::Unsupported(format!("{TRANSFORMATION}={transformation} of Resize with {form}")));
        }
        resized.push(ResizedAxis::scaled(axis, dims[axis], scale)?);
    }
    let ratios = || listed.iter().zip(&wanted).map(|(&axis, &size)| [size as f64, dims[axis] as f64]);
    let order = |a: &[f64; 2], b: &[f64; 2]| (a[0] / a[1]).total_cmp(&(b[0] / b[1]));
    let common = match c.choice("keep_aspect_ratio_policy")? {
        "not_larger" => ratios().min_by(order),
        "not_smaller" => ratios().max_by(order),
        _ => None,
    };
    for (&axis, own) in listed.iter().zip(ratios()) {
        let size = common.map_or(own[0], |[above, below]| (own[1] * above / below).round()) as usize;
        resized.push(ResizedAxis { axis, old: dims[axis], size, scale: common.unwrap_or(own), region: [0.0, 1.0] });
    }
    if transformation == CROP {
        let region = numbers(c, 1)?;
        if region.len() != 2 * listed.len() || !region.iter().all(|bound| bound.is_finite()) {
            return Err(Mistake::argument("the roi is not a finite start and end for each axis"));
        }
        resized.iter_mut().enumerate().for_each(|(i, axis)| axis.region = [region[i], region[listed.len() + i]]);
    }
    resample(c, &resized, transformation, c.choice("nearest_mode")?)
}

fn resample<'g>(c: &NodeContext<'_, 'g>, axes: &[ResizedAxis], transformation: &str, rounding: &str) -> Outputs<'g> {
    let mode = c.choice("mode")?;
    let x = if mode == "nearest" { c.input(0)? } else { c.float_input(0)? };
    let changed = || {
        axes.iter().filter(|axis| axis.size != axis.old || axis.scale[0] != axis.scale[1] || axis.region != [0.0, 1.0])
    };
    let mut maps = Vec::new();
    for axis in changed() {
        if axis.old == 0 && axis.size > 0 {
            return Err(Mistake::shape(format!("elements on axis {} to resize", axis.axis), &x.dims()?));
        }
        let position = |target| axis.position(transformation, target);
        let map = if mode == "nearest" {
            Taps::copying(axis.old, axis.size, &|target| {
                // The rounding error of a scale must not move a whole position, or a tie, to one side.
                let position =
                    if axis.scale[0].fract() == 0.0 { position(target) } else { f64::from(position(target) as f32) };
                let nearest = match rounding {
                    "floor" => position.floor(),
                    "ceil" => position.ceil(),
                    "round_prefer_ceil" => (position + 0.5).floor(),
                    _ => (position - 0.5).ceil(),
                };
                Some((nearest as usize).min(axis.old - 1))
            })
        } else {
            let filter = ResizeFilter {
                cubic: (mode == "cubic").then_some(c.float_or("cubic_coeff_a", -0.75)?),
                stretch: if c.flag("antialias", false)? { (axis.scale[1] / axis.scale[0]).max(1.0) } else { 1.0 },
                excludes_outside: c.flag("exclude_outside", false)?,
            };
            Taps::interpolating(axis.old, axis.size, filter, &position)
        };
        maps.push((axis.axis, map?));
    }
    let mut result = Taps::apply_all(maps, x)?;
    for axis in changed().filter(|_| transformation == CROP) {
        let is_outside = |target| !(0.0..=axis.old as f64 - 1.0).contains(&axis.position(CROP, target));
        let mask = c.graph.constant(&Vec::from_iter((0..axis.size).map(is_outside)), [axis.size]);
        let value = c.graph.literal(Value::Float(c.float_or("extrapolation_value", 0.0)?), x.dtype(), &[])?;
        result = align_to_axis(mask, result, axis.axis).if_else(value, result);
    }
    one(result)
}
