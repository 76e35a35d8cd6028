//! Bytes in the pieces in which they arrived, so that a reply is walked without being copied.

use std::collections::VecDeque;

use bytes::{Buf, Bytes};

use super::{Failure, PREFIX_BYTES};

#[derive(Default)]
pub struct Pieces {
    /// None is empty.
    pieces: VecDeque<Bytes>,
    size: usize,
}

pub enum Value {
    Integer(u64),
    Bytes(Pieces),
}

impl Pieces {
    pub fn push(&mut self, piece: Bytes) {
        if !piece.is_empty() {
            self.size += piece.len();
            self.pieces.push_back(piece);
        }
    }

    pub fn into_vec(mut self) -> Vec<u8> {
        self.pieces.make_contiguous().concat()
    }

    /// Takes the first gRPC message, if all of it is here.
    pub fn message(&mut self) -> Option<Self> {
        let length = self.pieces.iter().flatten().take(PREFIX_BYTES).skip(1);
        let size = length.fold(0, |size, &byte| size << 8 | byte as usize);
        let mut message = self.split(PREFIX_BYTES + size)?;
        (0..PREFIX_BYTES).try_for_each(|_| message.byte().map(drop))?;
        Some(message)
    }

    /// Takes the first field of a protobuf message, with its number.
    pub fn field(&mut self) -> Result<Option<(u64, Value)>, Failure> {
        if self.size == 0 {
            return Ok(None);
        }
        let mut read = || {
            let key = self.varint()?;
            let size = match key & 7 {
                0 => return Some((key >> 3, Value::Integer(self.varint()?))),
                1 => 8,
                2 => self.varint()? as usize,
                5 => 4,
                _ => return None,
            };
            Some((key >> 3, Value::Bytes(self.split(size)?)))
        };
        read().map(Some).ok_or(Failure::INTERNAL)
    }

    fn split(&mut self, size: usize) -> Option<Self> {
        self.size = self.size.checked_sub(size)?;
        let mut head = Self::default();
        while head.size < size {
            let first = self.pieces.front_mut()?;
            match size - head.size {
                wanted if wanted < first.len() => head.push(first.split_to(wanted)),
                _ => head.push(self.pieces.pop_front()?),
            }
        }
        Some(head)
    }

    fn byte(&mut self) -> Option<u8> {
        let first = self.pieces.front_mut()?;
        let byte = first.get_u8();
        if first.is_empty() {
            self.pieces.pop_front();
        }
        self.size -= 1;
        Some(byte)
    }

    fn varint(&mut self) -> Option<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            value |= u64::from(byte & 0x7F) << shift;
            if byte < 0x80 {
                return Some(value);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_reads_the_same_wherever_it_is_cut() {
        let wire = Bytes::from_static(&[0, 0, 0, 0, 8, 0x08, 0xAC, 0x02, 0x1A, 3, 7, 8, 9]);
        for cut in 0..wire.len() {
            let mut pieces = Pieces::default();
            pieces.push(wire.slice(..cut));
            assert!(pieces.message().is_none());
            pieces.push(wire.slice(cut..));
            let mut message = pieces.message().unwrap();
            assert!(matches!(message.field(), Ok(Some((1, Value::Integer(300))))));
            let Ok(Some((3, Value::Bytes(bytes)))) = message.field() else { panic!() };
            assert_eq!(bytes.into_vec(), [7, 8, 9]);
            assert!(matches!(message.field(), Ok(None)));
        }
    }
}
