//! The `lanecast` binary: the library's host on a desktop or server.

mod args;
mod bench;
mod cache;
mod commands;
mod console;
mod devices;
mod disk;
mod graphs;
mod host;
mod http;
mod interrupt;
mod npy;
mod prune;
mod serve;
mod speech;
mod svg;

use std::env;
use std::process::ExitCode;

use args::Command;
use clap::Parser;

const BAD_USAGE: u8 = 2;

fn main() -> ExitCode {
    // Without a desktop, Mesa's layer for ordering GPUs prints an error of its own each time it looks for one.
    if ["XDG_RUNTIME_DIR", "MESA_VK_DEVICE_SELECT", "DRI_PRIME"].iter().all(|name| env::var_os(name).is_none()) {
        // SAFETY: no other thread has started.
        unsafe { env::set_var("NODEVICE_SELECT", "1") };
    }
    #[cfg(feature = "cuda")]
    host::offer_cuda();
    let command = Command::parse();
    let outcome = match command.check() {
        Ok(()) => pollster::block_on(commands::run(command)).map_err(|error| (error, ExitCode::FAILURE)),
        Err(error) => Err((error, ExitCode::from(BAD_USAGE))),
    };
    outcome.map_or_else(
        |(error, status)| {
            console::say(&error.to_string());
            status
        },
        |()| ExitCode::SUCCESS,
    )
}
