//! The `lanecast` binary: the command line and the server.

mod args;
mod commands;
mod console;
mod files;
mod host;
mod interrupt;
mod npy;
mod profile;
mod reply;
mod svg;

use std::env;
use std::process::ExitCode;

use clap::Parser;
use commands::Cli;
use lanecast::internal::native;

const BAD_USAGE: u8 = 2;

fn main() -> ExitCode {
    // Without a desktop, Mesa's layer for ordering GPUs prints an error of its own each time it looks for one.
    if ["XDG_RUNTIME_DIR", "MESA_VK_DEVICE_SELECT", "DRI_PRIME"].iter().all(|name| env::var_os(name).is_none()) {
        // SAFETY: no other thread has started.
        unsafe { env::set_var("NODEVICE_SELECT", "1") };
    }
    native::offer_cuda();
    let command = Cli::parse();
    let outcome = match command.check() {
        Ok(()) => pollster::block_on(command.run()).map_err(|error| (error, ExitCode::FAILURE)),
        Err(error) => Err((error, ExitCode::from(BAD_USAGE))),
    };
    console::end_loading();
    outcome.map_or_else(
        |(error, status)| {
            console::say(&error.to_string());
            status
        },
        |()| ExitCode::SUCCESS,
    )
}
