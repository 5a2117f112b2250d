//! Writes a matrix in NumPy's `.npy` format.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use lanecast::Result;
use tempfile::NamedTempFile;

use crate::disk::{draft, io_error};

/// Opened before the work, so that a bad path costs nothing. A file already there stays until `write` succeeds.
pub struct Output {
    path: PathBuf,
    file: NamedTempFile,
}

impl Output {
    pub fn create(path: &Path) -> Result<Self> {
        Ok(Self { path: path.into(), file: draft(path).map_err(io_error(path))? })
    }

    pub fn write(self, [rows, cols]: [usize; 2], values: &[f32]) -> Result<()> {
        // With the ten bytes before it, the header ends on a multiple of 64.
        let header =
            format!("{:117}\n", format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {cols}), }}"));
        let write = || -> io::Result<()> {
            let mut out = BufWriter::new(self.file);
            out.write_all(
                &[b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes()].concat(),
            )?;
            values.iter().try_for_each(|value| out.write_all(&value.to_le_bytes()))?;
            out.into_inner()?.persist(&self.path)?;
            Ok(())
        };
        write().map_err(io_error(&self.path))
    }
}
