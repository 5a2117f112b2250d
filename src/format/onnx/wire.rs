//! Protobuf's wire format, read by range so that weight bytes are stepped over.

use crate::error::{Result, ensure, error};
use crate::source::Reader;
use crate::weight::Span;

/// The longest name or packed list that is read into memory.
const MAX_BYTES: u64 = 1 << 28;

pub enum Field {
    /// A varint or a fixed-width number, by its bits.
    Number(u64),
    /// A string, a message or a packed list that starts at the reader and ends at this offset.
    Until(u64),
}

pub struct Wire(pub Reader);

impl Wire {
    fn malformed(&self) -> crate::Error {
        error!(InvalidModel, "{} is not valid ONNX near byte {}", self.0.file().name(), self.0.position())
    }

    async fn varint(&mut self) -> Result<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let [byte] = self.0.array().await?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(self.malformed())
    }

    /// The number and head of the next field of the message that ends at `end`.
    /// The caller reads or skips the field before asking for another.
    pub async fn next(&mut self, end: u64) -> Result<Option<(u64, Field)>> {
        if self.0.position() == end {
            return Ok(None);
        }
        let key = self.varint().await?;
        let field = match key & 7 {
            0 => Field::Number(self.varint().await?),
            1 => Field::Number(u64::from_le_bytes(self.0.array().await?)),
            5 => Field::Number(u32::from_le_bytes(self.0.array().await?).into()),
            2 => {
                let length = self.varint().await?;
                Field::Until(self.0.file().range(self.0.position(), length)?.end)
            }
            _ => return Err(self.malformed()),
        };
        let reach = if let Field::Until(until) = field { until } else { self.0.position() };
        if reach > end { Err(self.malformed()) } else { Ok(Some((key >> 3, field))) }
    }

    pub fn skip(&mut self, field: Field) -> Result<()> {
        match field {
            Field::Number(_) => Ok(()),
            Field::Until(end) => self.span(end).map(drop),
        }
    }

    /// Steps over bytes and returns where they are.
    pub fn span(&mut self, end: u64) -> Result<Span> {
        let start = self.0.position();
        self.0.skip(end - start)?;
        Span::new(self.0.file(), start, end - start)
    }

    pub async fn bytes(&mut self, end: u64) -> Result<&[u8]> {
        let length = self.bounded(end)?;
        self.0.take(length).await
    }

    pub async fn text(&mut self, end: u64) -> Result<String> {
        Ok(String::from_utf8_lossy(self.bytes(end).await?).into_owned())
    }

    /// Adds one integer of a repeated field, or all of a packed one.
    pub async fn integers(&mut self, field: Field, list: &mut Vec<i64>) -> Result<()> {
        match field {
            Field::Number(number) => list.push(number.cast_signed()),
            Field::Until(end) => {
                self.bounded(end)?;
                while self.0.position() < end {
                    list.push(self.varint().await?.cast_signed());
                }
                if self.0.position() > end {
                    return Err(self.malformed());
                }
            }
        }
        Ok(())
    }

    fn bounded(&self, end: u64) -> Result<usize> {
        let length = end - self.0.position();
        ensure!(
            length <= MAX_BYTES,
            InvalidModel,
            "{} has a field of {length} bytes; the limit is {MAX_BYTES}",
            self.0.file().name()
        );
        Ok(length as usize)
    }
}
