//! The `devices` command.

use indicatif::ProgressBar;
use lanecast::{CheckOutcome, Code, Error, Result};

use crate::args::Devices;
use crate::console;

pub async fn run(args: Devices) -> Result<()> {
    if args.check { check(args).await } else { list(args.json).await }
}

async fn list(json: bool) -> Result<()> {
    let adapters = lanecast::adapters(&console::reporter()).await;
    match json {
        true => console::print_json(&adapters),
        false => adapters.iter().try_for_each(|adapter| console::print(&format!("{adapter}\n"))),
    }
}

async fn check(Devices { backend, baseline, only, json, .. }: Devices) -> Result<()> {
    let spinner = ProgressBar::new_spinner();
    let show = |outcome: &CheckOutcome| spinner.set_message(format!("checked {}", outcome.name));
    let report = lanecast::check_device(backend, baseline, &only.unwrap_or_default(), &console::reporter(), show).await;
    spinner.finish_and_clear();
    let report = report?;
    if json { console::print_json(&report) } else { console::print(&report.to_string()) }?;
    match report.checks.iter().filter(|check| !check.passed).count() {
        0 => Ok(()),
        failed => Err(Error::new(Code::Gpu, format!("{} fails {failed} of the checks", report.device.adapter))),
    }
}
