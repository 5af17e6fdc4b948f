//! `refrain devices`

use std::io::Write;

use refrain::Device;
use serde_json::json;

use crate::CommandResult;

/// List the devices, and mark the one that programs get
///
/// REFRAIN_DEVICE chooses it: cpu, cuda, cuda:1 or a plug-in's. Unset, it is the first GPU, or else the CPU. Plug-ins are
/// the *.so files in CUSTOM_DEVICE_ROOT. A line that starts with ! says why something cannot be used.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  REFRAIN_DEVICE=cpu refrain devices --json")]
pub struct DevicesArgs {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl DevicesArgs {
    pub fn run(&self, out: &mut impl Write) -> CommandResult {
        let all = Device::all();
        let problems: Vec<_> = all.iter().filter_map(|device| device.as_ref().err()).map(ToString::to_string).collect();
        let devices: Vec<_> = all.into_iter().flatten().collect();
        let chosen = Device::best();
        let is_chosen = |device: &Device| chosen.as_ref() == Ok(device);
        if self.json {
            let describe = |device: &Device| {
                json!({
                    "name": device.to_string(),
                    "target": device.target().to_string(),
                    "description": device.description(),
                    "default": is_chosen(device),
                })
            };
            writeln!(
                out,
                "{}",
                json!({ "devices": devices.iter().map(describe).collect::<Vec<_>>(), "problems": problems })
            )?;
        } else {
            for device in &devices {
                writeln!(out, "{} {device:<9} {}", if is_chosen(device) { '*' } else { ' ' }, device.description())?;
            }
            for problem in problems {
                writeln!(out, "! {problem}")?;
            }
        }
        Ok(chosen.map(drop)?)
    }
}
