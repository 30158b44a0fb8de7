use crate::{Context, GpuInfo, escape};

use super::text;

pub fn list() -> String {
    let row = |gpu: &GpuInfo| {
        vec![
            Context::Gpu(gpu.ordinal).to_string(),
            escape(&gpu.name).to_string(),
            text::size(gpu.bytes),
        ]
    };
    match crate::gpus() {
        Ok(gpus) if gpus.is_empty() => "no GPUs: the driver reports none\n".into(),
        Ok(gpus) => text::table(&["DEVICE", "NAME", ">MEMORY"], gpus.iter().map(row).collect()),
        Err(error) => format!("no GPUs: {error}\n"),
    }
}
