//! Decompresses a message in short steps, so that it can be charged and others can run in between.

use std::io::{self, BufRead, ErrorKind::WouldBlock, Read};
use std::sync::Arc;

use flate2::bufread::{MultiGzDecoder, ZlibDecoder};

use crate::http2::status::{self, Status};

/// Both are limited, since a message can take long and give nothing: it may be all empty blocks.
const STEP_IN_BYTES: usize = 32 << 10;
const STEP_OUT_BYTES: usize = 256 << 10;

pub struct Inflater<'a>(Box<dyn Read + Send + 'a>);

impl<'a> Inflater<'a> {
    /// `encoding` is the call's `grpc-encoding`.
    pub fn new(encoding: Option<&[u8]>, packed: &'a [u8]) -> Result<Self, Arc<Status>> {
        let input = Paced { rest: packed, until_pause: STEP_IN_BYTES };
        match encoding {
            Some(b"gzip") => Ok(Self(Box::new(MultiGzDecoder::new(input)))),
            Some(b"deflate") => Ok(Self(Box::new(ZlibDecoder::new(input)))),
            None | Some(b"identity") => {
                Err(Status::new(status::INTERNAL, "compressed, without a grpc-encoding"))
            }
            _ => Err(Status::new(status::UNIMPLEMENTED, "use gzip, deflate or identity")),
        }
    }

    /// Appends the next part to `body`. True after the last.
    pub fn step(&mut self, body: &mut Vec<u8>) -> Result<bool, Arc<Status>> {
        match (&mut self.0).take(STEP_OUT_BYTES as u64).read_to_end(body) {
            Ok(count) => Ok(count < STEP_OUT_BYTES),
            Err(error) if error.kind() == WouldBlock => Ok(false),
            Err(error) => {
                let message = format!("cannot decompress the message: {error}");
                Err(Status::new(status::INTERNAL, message))
            }
        }
    }
}

/// Bytes that give `WouldBlock` once after every `STEP_IN_BYTES`.
struct Paced<'a> {
    rest: &'a [u8],
    until_pause: usize,
}

impl BufRead for Paced<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.until_pause == 0 {
            self.until_pause = STEP_IN_BYTES;
            return Err(WouldBlock.into());
        }
        Ok(&self.rest[..self.rest.len().min(self.until_pause)])
    }

    fn consume(&mut self, count: usize) {
        self.rest = &self.rest[count..];
        self.until_pause -= count;
    }
}

impl Read for Paced<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use flate2::{Compression, bufread::GzEncoder};

    use super::*;

    fn gzip(bytes: &[u8]) -> Vec<u8> {
        let mut packed = Vec::new();
        GzEncoder::new(bytes, Compression::fast()).read_to_end(&mut packed).unwrap();
        packed
    }

    /// The body, and the steps that it took.
    fn inflate(packed: &[u8]) -> Option<(Vec<u8>, usize)> {
        let (mut inflater, mut body) = (Inflater::new(Some(b"gzip"), packed).ok()?, Vec::new());
        let mut steps = 1;
        while !inflater.step(&mut body).ok()? {
            steps += 1;
        }
        Some((body, steps))
    }

    #[test]
    fn steps_are_short_and_may_end_at_any_byte_of_a_member() {
        // Members of an odd size put the pauses at every place in a header and a trailer.
        let member = [gzip(b"a"), gzip(b"ab")].into_iter().find(|it| it.len() % 2 == 1).unwrap();
        let (text, _) = inflate(&member).unwrap();
        let (body, steps) = inflate(&member.repeat(STEP_IN_BYTES)).unwrap();
        assert!(body == text.repeat(STEP_IN_BYTES) && steps >= member.len());

        let zeros = vec![0; 4 * STEP_OUT_BYTES];
        assert!(inflate(&gzip(&zeros)).is_some_and(|(body, steps)| body == zeros && steps > 4));
        assert!(inflate(&member[..member.len() - 1]).is_none());
    }
}
